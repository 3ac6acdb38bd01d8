"""Where the host can write a layer's memory, new tokens go there without a kernel."""

import numpy as np
import pytest
import torch

import vk_sdpa
from tests.helpers import assert_close
from tests.transformers.models import tiny
from vk_sdpa import reference
from vk_sdpa.device.shards import ShardedArray
from vk_sdpa.store import FIRST_CAPACITY
from vk_sdpa.transformers import VulkanCache
from vk_sdpa.transformers.attention import vulkan_attention
from vk_sdpa.transformers.host_append import MAX_ROWS, Slot

pytestmark = pytest.mark.filterwarnings("ignore::vk_sdpa.PerformanceWarning")


@pytest.fixture(autouse=True)
def _needs_memory_that_the_host_can_write(device):
    if not device.queue.memory.inbox_is_ample:
        pytest.skip("the host can reach too little of this device's memory")


class Layer:
    """A cache, beside the k and v that it should hold."""

    def __init__(self, length=9, batch=2, heads=2, dims=(16, 16), given=torch.float32, **settings):
        self.cache = VulkanCache(tiny("llama").config, **settings)
        self.k, self.v = (torch.randn(batch, heads, length, dim).to(given) for dim in dims)
        self.cache.update(self.k, self.v, 0)

    @torch.no_grad()
    def step(self, count, change=lambda x: x, tokens=1, **options):
        """Returns the number of append kernels in each."""
        appends = []
        for _ in range(count):
            k, v = (
                torch.randn(*x.shape[:2], tokens, x.shape[3]).to(x.dtype) for x in (self.k, self.v)
            )
            q, k, v = torch.randn_like(k.repeat(1, 2, 1, 1)), change(k), change(v)
            entries = self.cache.update(k, v, 0)
            out, _ = vulkan_attention(None, q, *entries, is_causal=False, **options)
            kernels = self.cache.layers[0].store.device.last_plan.dispatches
            appends.append(sum(each.kernel.shader == "copy" for each in kernels))
            self.k, self.v = torch.cat([self.k, k], 2), torch.cat([self.v, v], 2)
        store = self.cache.layers[0].store
        expected = reference.attention(q, store.keys.numpy(), store.values.numpy())
        assert_close(out.transpose(1, 2), expected, str(q.dtype).removeprefix("torch."))
        return appends

    def assert_holds_its_tokens(self):
        assert torch.equal(self.cache.layers[0].keys, self.k)
        assert torch.equal(self.cache.layers[0].values, self.v)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"given": torch.bfloat16, "dims": (24, 8)},
        {"given": torch.float16, "batch": 1, "heads": 1},
        {"given": torch.float16, "dims": (37, 3)},
        {"dims": (6, 1), "batch": 3, "heads": 1},
        {"batch": MAX_ROWS},
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 2, 100])
def test_tokens_land_in_their_rows(form, tokens):
    layer = Layer(**form)
    assert layer.step(3, tokens=tokens) == [0, 0, 0]
    layer.assert_holds_its_tokens()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x[:, :1].expand_as(x),
    ],
    ids=["gaps", "heads first", "heads last", "tokens first", "broadcast"],
)
@pytest.mark.parametrize("tokens", [1, 20])
def test_tokens_may_lie_in_any_order(change, tokens):
    layer = Layer()
    assert layer.step(3, change, tokens) == [0, 0, 0]
    layer.assert_holds_its_tokens()


def test_a_step_that_is_not_guessed_needs_no_kernel_either():
    layer = Layer()
    assert layer.step(2, sinks=torch.full((4,), -torch.inf)) == [0, 0]
    layer.assert_holds_its_tokens()


def test_torch_copies_no_packed_token(monkeypatch):
    layer = Layer()
    monkeypatch.setattr(torch, "frombuffer", lambda *_, **__: pytest.fail("torch copied"))
    assert layer.step(2) == [0, 0]


def test_a_prompt_is_written_once_and_with_no_submission(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "clone", lambda _: pytest.fail("cloned"))
    before = device.stats.copy()
    layer = Layer(length=50)
    spent = device.stats - before
    assert (spent["bytes_uploaded"], spent["submits"]) == (layer.k.nbytes + layer.v.nbytes, 0)


@pytest.mark.usefixtures("unpaced")
@torch.no_grad()
def test_prompts_of_like_lengths_share_their_recordings(device):
    made = []
    for tokens in (250, 250, 250, 220, 190, 160):
        before = device.stats["recordings"]
        q, cache = torch.randn(2, 4, tokens, 16), VulkanCache(tiny("llama").config)
        vulkan_attention(None, q, *cache.update(q[:, :2], q[:, 2:], 0))
        del cache
        made.append(device.stats["recordings"] - before)
    assert made[3:] == [0, 0, 0]


def test_a_layer_may_be_given_its_own_keys():
    layer = Layer()
    layer.cache.update(layer.cache.layers[0].keys, layer.cache.layers[0].values, 0)
    layer.k, layer.v = layer.k.repeat(1, 1, 2, 1), layer.v.repeat(1, 1, 2, 1)
    layer.assert_holds_its_tokens()


@torch.no_grad()
def test_a_token_is_kept_where_no_query_comes_with_it():
    layer, k = Layer(), torch.randn(2, 2, 1, 16)
    vulkan_attention(None, torch.randn(2, 4, 0, 16), *layer.cache.update(k, k, 0))
    assert torch.equal(layer.cache.layers[0].keys, torch.cat([layer.k, k], 2))


def test_what_pads_a_row_never_matters():
    layer = Layer(dims=(6, 10))
    layer.step(1)
    for entries in layer.cache.layers[0].store.keys, layer.cache.layers[0].store.values:
        rows = np.frombuffer(entries.buffer.memory, np.float32)[: 4 * entries.view.strides[1]]
        rows.reshape(-1, entries.view.strides[2])[:, entries.shape[3] :] = np.nan
    assert layer.step(2) == [0, 0]


def test_the_last_row_of_a_store_and_the_first_of_the_next():
    layer = Layer(length=FIRST_CAPACITY - 3)
    assert layer.step(7) == [0] * 7
    layer.assert_holds_its_tokens()


def test_a_token_follows_a_crop_and_a_new_order_of_beams():
    layer = Layer()
    layer.step(4)
    layer.cache.crop(-2)
    layer.k, layer.v = layer.k[:, :, :-2], layer.v[:, :, :-2]
    assert layer.step(1) == [0]
    layer.cache.reorder_cache(torch.tensor([1, 0]))
    layer.k, layer.v = layer.k.flip(0), layer.v.flip(0)
    assert layer.step(2) == [0, 0]
    layer.assert_holds_its_tokens()


@pytest.mark.parametrize(
    "dtype", ["bfloat16", ("float16", "float32"), ("float16", "int8")], ids=str
)
def test_a_kernel_appends_what_needs_converting(dtype):
    assert Layer(given=torch.float16, dtype=dtype).step(2) == [2, 2]


def test_naming_the_models_own_dtype_needs_no_kernel():
    assert Layer(given=torch.float16, dtype="float16").step(2) == [0, 0]


def test_a_token_of_another_dtype_is_converted():
    layer = Layer(given=torch.float16)
    k = torch.randn(2, 2, 1, 16).bfloat16()
    keys, _ = layer.cache.update(k, k, 0)
    assert torch.equal(keys, torch.cat([layer.k, k.half()], 2))


def test_a_store_may_grow_into_shards():
    one_store = 2 * 2 * FIRST_CAPACITY * 16 * 4
    with vk_sdpa.Device(limits={"max_allocation_bytes": one_store}) as device:
        layer = Layer(length=FIRST_CAPACITY - 2, device=device)
        layer.step(5)
        assert isinstance(layer.cache.layers[0].store.keys, ShardedArray)
        layer.assert_holds_its_tokens()


def test_a_kernel_appends_where_the_host_sees_only_a_window(device, monkeypatch):
    monkeypatch.setattr(device.queue.memory, "inbox_is_ample", False)
    assert Layer().step(2) == [2, 2]


@pytest.mark.parametrize("shape", [(1, 2, 1, 16), (3, 2, 1, 16), (2, 4, 1, 8)])
@torch.no_grad()
def test_a_token_of_another_shape_is_refused_and_harms_no_other(shape):
    layer, k = Layer(), torch.randn(shape)
    layer.step(2)
    with pytest.raises(vk_sdpa.ArgumentError, match="This cache takes"):
        vulkan_attention(None, torch.randn(2, 4, 1, 16), *layer.cache.update(k, k, 0))
    layer.step(2)
    layer.assert_holds_its_tokens()


def test_nothing_is_written_to_a_device_that_has_ended(monkeypatch):
    """After a fork, its memory would be the parent's."""
    with vk_sdpa.Device() as device:
        layer = Layer(device=device)
        layer.step(2)
    monkeypatch.setattr(Slot, "write", lambda *_: pytest.fail("wrote a token"))
    with pytest.raises(vk_sdpa.DeviceError, match="was closed"):
        layer.step(1)
