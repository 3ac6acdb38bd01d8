"""Where the host can write a layer's memory, a single token goes there without a kernel."""

import weakref

import pytest
import torch

import vk_sdpa
from tests.helpers import assert_close
from tests.transformers.models import tiny
from vk_sdpa import reference
from vk_sdpa.store import FIRST_CAPACITY
from vk_sdpa.transformers import VulkanCache
from vk_sdpa.transformers.attention import vulkan_attention

pytestmark = pytest.mark.filterwarnings("ignore::vk_sdpa.PerformanceWarning")


@pytest.fixture(autouse=True)
def _needs_memory_that_the_host_can_write(device):
    if not device.queue.memory.inbox_is_ample:
        pytest.skip("the host can reach too little of this device's memory")


def tokens(count, dtype=torch.float32, batch=2):
    """With rows that need padding, and with heads and tokens in a model's order."""
    return [torch.randn(batch, count, 2, dim).to(dtype).transpose(1, 2) for dim in (18, 6)]


def prompted(prompt, **settings):
    cache = VulkanCache(tiny("llama").config, **settings)
    cache.update(*prompt, 0)
    cache.layers[0].flush()
    return cache


def assert_holds(cache, *parts):
    held = cache.layers[0].keys, cache.layers[0].values
    for array, given in zip(held, zip(*parts, strict=True), strict=True):
        assert torch.equal(array, torch.cat(given, 2))


@torch.no_grad()
def kernels_of_a_step(cache, parts):
    """Adds a token to the cache and to `parts`, and checks the result."""
    dtype, device = parts[0][0].dtype, vk_sdpa.default_device()
    parts.append(tokens(1, dtype))
    q = torch.randn(2, 4, 1, 18).to(dtype)
    out, _ = vulkan_attention(None, q, *cache.update(*parts[-1], 0))
    k, v = (torch.cat(given, 2) for given in zip(*parts, strict=True))
    narrowest = cache.layers[0].store.keys.dtype
    assert_close(out.transpose(1, 2), reference.attention(q, k, v), narrowest)
    return [dispatch.kernel.shader.split("_")[0] for dispatch in device.last_plan.dispatches]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_a_store_that_is_full_takes_an_append(dtype):
    parts = [tokens(FIRST_CAPACITY - 4, dtype)]
    cache = prompted(parts[0])
    copies = [kernels_of_a_step(cache, parts).count("copy") for _ in range(8)]
    assert copies == [0, 0, 0, 0, 2, 0, 0, 0]
    assert_holds(cache, *parts)


@pytest.mark.parametrize("reason", ["another dtype", "a small window on the device's memory"])
def test_other_tokens_are_appended_by_a_kernel(device, monkeypatch, reason):
    dtype = "float16" if reason == "another dtype" else None
    monkeypatch.setattr(device.queue.memory, "inbox_is_ample", bool(dtype))
    parts = [tokens(9)]
    assert kernels_of_a_step(prompted(parts[0], dtype=dtype), parts).count("copy") == 2


def test_a_token_follows_a_crop_and_a_new_order_of_beams():
    parts = [tokens(9)]
    cache = prompted(parts[0])
    for _ in range(4):
        kernels_of_a_step(cache, parts)
    cache.crop(-2)
    del parts[-2:]
    kernels_of_a_step(cache, parts)
    cache.reorder_cache(torch.tensor([1, 0]))
    parts = [[x.flip(0) for x in part] for part in parts]
    assert "copy" not in kernels_of_a_step(cache, parts)
    assert_holds(cache, *parts)


def test_the_caller_may_reuse_a_token_at_once():
    prompt, token = tokens(9), tokens(1)
    cache, given = prompted(prompt), [x.clone() for x in token]
    cache.update(*given, 0)
    for x in given:
        x.zero_()
    assert_holds(cache, prompt, token)


def test_a_token_that_torch_would_broadcast_is_refused():
    prompt = tokens(9)
    cache = prompted(prompt)
    entries = cache.update(*tokens(1, batch=1), 0)
    with pytest.raises(vk_sdpa.ArgumentError, match="This cache takes"):
        vulkan_attention(None, torch.randn(2, 4, 1, 18), *entries)
    assert_holds(cache, prompt)


def test_a_store_that_was_outgrown_is_let_go():
    parts = [tokens(FIRST_CAPACITY - 3)]
    cache = prompted(parts[0])
    kernels_of_a_step(cache, parts)
    lease = weakref.ref(cache.layers[0].store.keys._lease)
    for _ in range(3):
        kernels_of_a_step(cache, parts)
    assert lease() is None


def test_a_device_that_has_ended_takes_no_token():
    """After a fork, its memory would be the parent's."""
    with vk_sdpa.Device() as device:
        cache = prompted(tokens(9), device=device)
    with pytest.raises(vk_sdpa.DeviceError, match="was closed"):
        cache.update(*tokens(1), 0)
    assert cache.get_seq_length() == 9
