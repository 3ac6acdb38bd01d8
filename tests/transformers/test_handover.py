"""What one layer leaves to the next must never change a result, or outlast its use."""

import copy
import gc
import weakref

import pytest
import torch

import vk_sdpa
from tests.helpers import assert_close
from tests.transformers.models import WINDOW, tiny
from vk_sdpa import reference
from vk_sdpa.transformers import VulkanCache
from vk_sdpa.transformers.attention import vulkan_attention
from vk_sdpa.transformers.layer_store import LayerStore

pytestmark = [
    pytest.mark.filterwarnings("ignore::vk_sdpa.PerformanceWarning"),
    pytest.mark.usefixtures("unpaced"),
]


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def new_cache(family="llama"):
    return VulkanCache(tiny(family).config)


@torch.no_grad()
def prompt(cache, layer, batch=2, tokens=21, dim=16, dtype=torch.float32, scaling=None):
    """Checks a layer's first result, and returns the number of submissions."""
    q, k, v = (torch.randn(batch, heads, tokens, dim).to(dtype) for heads in (4, 2, 2))
    stats = vk_sdpa.default_device().stats
    before = stats["submits"]
    out, _ = vulkan_attention(torch.nn.Module(), q, *cache.update(k, v, layer), scaling=scaling)
    expected = reference.attention(q, k, v, causal=True, scale=scaling)
    assert out.stride() == torch.empty(out.shape).stride()
    assert out.dtype == dtype
    assert_close(out.transpose(1, 2), expected, str(dtype).removeprefix("torch."))
    return stats["submits"] - before


def after_a_known_prompt(**sizes):
    """A cache whose first layer has run a step that was filed before."""
    for _ in range(2):
        prompt(cache := new_cache(), 0, **sizes)
    return cache


def test_a_layers_first_step_is_guessed_from_the_layer_before():
    assert prompt(after_a_known_prompt(), 1) == 1
    prompt(new_cache(), 0, scaling=0.7)
    assert prompt(after_a_known_prompt(), 1, scaling=0.7) == 2


def test_the_step_of_a_new_length_is_guessed_from_the_second_layer_on(device):
    device.plans.clear()
    prompt(cache := new_cache(), 0)
    assert prompt(cache, 1, scaling=0.7) == 2


@pytest.mark.parametrize(
    "change", [{"batch": 1}, {"tokens": 300}, {"dim": 8}, {"dtype": torch.float16}], ids=str
)
def test_a_layer_unlike_the_one_before_gets_a_store_of_its_own(change):
    cache = after_a_known_prompt()
    prompt(cache, 1, **change)
    dtype = str(change.get("dtype", torch.float32)).removeprefix("torch.")
    assert cache.layers[1].store.keys.dtype.name == dtype


@pytest.mark.parametrize("dim", [16, 18])
def test_a_guessed_result_has_the_usual_strides(dim):
    sizes = {"batch": 1, "tokens": 1, "dim": dim}
    assert prompt(after_a_known_prompt(**sizes), 1, **sizes) == 1


@torch.no_grad()
def test_only_a_layer_that_is_yet_to_come_gets_a_store_ahead(monkeypatch):
    cache = after_a_known_prompt()
    monkeypatch.setattr(LayerStore, "empty_twin", lambda _: pytest.fail("made a store"))
    for _ in range(3):  # as cross-attention reads a layer
        held = cache.layers[0].keys, cache.layers[0].values
        vulkan_attention(torch.nn.Module(), torch.randn(2, 4, 1, 16), *held, is_causal=False)
    assert prompt(cache, 1) == 1


def test_no_room_for_the_next_layers_store_does_not_fail_this_one(monkeypatch):
    def refuse(_):
        raise vk_sdpa.OutOfMemory("no room")

    monkeypatch.setattr(LayerStore, "empty_twin", refuse)
    assert prompt(after_a_known_prompt(), 1) == 1


@pytest.mark.usefixtures("_no_collector")
def test_a_cache_keeps_no_graph():
    cache, k = new_cache(), torch.randn(2, 2, 5, 16, requires_grad=True) * 2
    cache.update(k, k, 0)
    k = weakref.ref(k)
    assert k() is None


def test_a_long_prompt_is_not_guessed(monkeypatch):
    monkeypatch.setattr("vk_sdpa.planning.plan.MAX_LIGHT_FLOPS", 1e8)
    cache = after_a_known_prompt(tokens=600)
    cache.update(*torch.randn(2, 2, 2, 600, 16), 1)
    assert cache.layers[1].store.last_step is None


@pytest.mark.parametrize("kept", [0, 1], ids=["keys", "values"])
def test_a_stand_in_that_was_kept_stays_its_own_layers(kept):
    cache, tensors = new_cache(), torch.randn(2, 2, 2, 2, 5, 16)
    stand_in = cache.update(*tensors[0], 0)[kept]
    assert torch.equal(cache.update(*tensors[1], 1)[kept], tensors[1][kept])
    assert torch.equal(stand_in, tensors[0][kept])


def test_a_stand_in_that_was_read_and_dropped_shows_the_next_layer():
    cache, identities = new_cache(), []
    for layer, (k, v) in enumerate(torch.randn(2, 2, 2, 2, 5, 16)):
        keys, values = cache.update(k, v, layer)
        assert torch.equal(keys, k)
        assert torch.equal(values, v)
        identities.append(weakref.ref(keys))
        del keys, values
    assert identities[0]() is identities[1]() is not None


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("make", [lambda cache: cache, copy.deepcopy], ids=["made", "copied"])
@pytest.mark.parametrize("reset", [False, True], ids=["dropped", "reset"])
def test_a_cache_frees_its_memory_at_once(make, reset):
    cache = make(after_a_known_prompt())
    prompt(cache, 1)
    stores = [weakref.ref(layer.store) for layer in cache.layers]
    if reset:
        cache.reset()
    else:
        del cache
    assert [store() for store in stores] == [None, None]


@pytest.mark.usefixtures("_no_collector")
@torch.no_grad()
def test_a_sliding_layer_frees_a_long_prompt_at_once():
    cache, q = new_cache("qwen2"), torch.randn(2, 4, 5 * WINDOW, 16)
    entries = cache.update(q[:, :2], q[:, 2:], 0)
    whole = weakref.ref(cache.layers[0].store)
    vulkan_attention(torch.nn.Module(), q, *entries, sliding_window=WINDOW)
    del entries
    assert whole() is None


def test_a_layer_outlives_its_cache():
    layer, k = new_cache().layers[0], torch.randn(2, 2, 5, 16)
    assert torch.equal(layer.update(k, k)[0], k)
