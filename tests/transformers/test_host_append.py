"""Where the host can write a layer's memory, a step's token goes there without a kernel."""

import numpy as np
import pytest
import torch

import vk_sdpa
from tests.helpers import assert_close
from tests.transformers.models import tiny
from vk_sdpa import reference
from vk_sdpa.device.host_append import HostAppends
from vk_sdpa.store import FIRST_CAPACITY, MAX_HOST_ROWS
from vk_sdpa.transformers import VulkanCache
from vk_sdpa.transformers.attention import vulkan_attention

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
    def step(self, count, change=lambda x: x, **options):
        """Returns the number of append kernels in each."""
        appends = []
        for _ in range(count):
            k, v = (torch.randn_like(x[:, :, :1].contiguous()) for x in (self.k, self.v))
            q, k, v = torch.randn_like(k.repeat(1, 2, 1, 1)), change(k), change(v)
            out, _ = vulkan_attention(None, q, *self.cache.update(k, v, 0), **options)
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
    ],
    ids=str,
)
def test_tokens_land_in_their_rows(form):
    layer = Layer(**form)
    assert layer.step(3) == [0, 0, 0]
    layer.assert_holds_its_tokens()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch.stack([x, x], -1)[..., 0],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    ],
    ids=["gaps", "heads first", "heads last"],
)
def test_a_token_may_lie_in_any_order(change):
    layer = Layer()
    assert layer.step(3, change) == [0, 0, 0]
    layer.assert_holds_its_tokens()


def test_a_step_that_is_not_guessed_needs_no_kernel_either():
    layer = Layer()
    assert layer.step(2, sinks=torch.full((4,), -torch.inf)) == [0, 0]
    layer.assert_holds_its_tokens()


def test_one_of_the_two_may_need_converting():
    assert Layer(dtype=("float32", "float16")).step(3) == [1, 1, 1]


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
    "form",
    [{"dtype": "bfloat16"}, {"dtype": ("float32", "int8")}, {"batch": MAX_HOST_ROWS}],
    ids=str,
)
def test_a_kernel_appends_what_needs_converting_or_has_many_rows(form):
    given = torch.float16 if "dtype" in form else torch.float32
    assert Layer(given=given, **form).step(2) == [2, 2]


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
    monkeypatch.setattr(HostAppends, "write", lambda *_: pytest.fail("wrote a token"))
    with pytest.raises(vk_sdpa.DeviceError, match="was closed"):
        layer.step(1)
