"""Things that share a buffer, a binding, a plan or a device must not disturb each other."""

import copy

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import assert_attention, assert_same_bits, normal, quantize, run_python
from vk_sdpa import KVCache, Quantized
from vk_sdpa.device import driver
from vk_sdpa.planning.view import I8


def test_scales_of_different_shapes_may_pass_the_binding_limit():
    q, v = normal((1, 8, 1, 16)), quantize(normal((1, 8, 4000, 16), seed=1), I8, -1)
    k = Quantized(v.values, 0.01)
    with vk_sdpa.Device(limits={"max_binding_bytes": 1 << 16}) as device:
        assert_attention(vk_sdpa.attention(q, k, v, device=device), q, k, v)


def test_a_cache_never_takes_over_the_plan_of_another_call():
    k = normal((1, 8, 4, 16))
    with vk_sdpa.Device(limits={"max_allocation_bytes": 1 << 15}) as device:
        cache = KVCache(1, 8, 16, device=device)
        cache.append(k, k)
        vk_sdpa.attention(k[:, :1, :1], k[:, :1], k[:, :1], device=device)
        assert {cache.attend(k[:, :, :0]).shape for _ in range(3)} == {(1, 8, 0, 16)}


def test_a_cache_may_be_given_a_view_of_itself():
    k, cache = normal((1, 1, 200, 8)), KVCache(1, 1, 8)
    cache.append(k, k)
    keys, values = cache.keys, cache.values
    cache.crop(10)
    cache.append(keys[:, :, :100], values[:, :, :100])
    assert_same_bits(cache.values[:, :, 10:], k[:, :, :100])


def test_a_copy_of_a_cache_has_entries_of_its_own_up_to_its_capacity():
    k, cache = normal((1, 1, 100, 8)), KVCache(1, 1, 8, capacity=100)
    cache.append(k, k)
    cache.seek(3)
    twin = copy.copy(cache)
    cache.append(-k[:, :, :5], -k[:, :, :5])
    twin.seek(100)
    assert_same_bits(twin.keys, k)


def test_a_refused_value_never_lands_in_the_cache():
    cache, huge = KVCache(1, 1, 8, dtype="float16", capacity=4), np.full((1, 1, 1, 8), 1e9, "f4")
    with pytest.raises(vk_sdpa.ArgumentError, match="65504"):
        cache.append(huge, huge)
    cache.seek(4)
    assert not cache.keys.numpy().any()


def test_two_spellings_of_a_device_are_one_device(device):
    assert vk_sdpa.default_device(device.info.index) is device


def test_closing_a_device_frees_its_memory_while_an_array_lives():
    device = vk_sdpa.Device()
    kept, dropped = device.array(normal(4)), device.array(normal(1 << 20))
    buffers = device.queue.memory.buffers
    device.close()
    del dropped
    assert list(buffers) == [kept.buffer]


def test_a_thread_may_make_large_calls_after_the_main_thread_ends():
    done = run_python("""
        import threading, time, numpy as np, vk_sdpa

        def serve():
            while threading.main_thread().is_alive():  # join would vie with Python for its lock
                time.sleep(0.05)
            x = np.arange(1 << 20, dtype=np.float32)
            print((vk_sdpa.default_device().array(x).numpy() == x).all())

        vk_sdpa.default_device()
        threading.Thread(target=serve).start()
    """)
    assert done.stdout.split()[-1] == "True", done.stderr


def test_each_feature_flag_is_read_from_the_driver():
    manager, _ = driver.start()
    flags = manager.features(0, driver.PINNED_SUBGROUPS.structure)
    assert len(flags) == 16
    assert not any(flags[len(driver.PINNED_SUBGROUPS.members) :])


def test_an_unknown_option_is_named():
    with pytest.raises(vk_sdpa.ArgumentTypeError, match="no option is_causal"):
        KVCache(1, 1, 8).attend(normal((1, 1, 1, 8)), is_causal=True)
