"""Running out of memory is survivable, and memory in use does not creep."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention, assert_holds, filled, run_python
from tests.injection import OUT_OF_DEVICE_MEMORY
from vk_sdpa.device.memory import MAX_POOLED_BUFFERS, MAX_POOLED_BYTES
from vk_sdpa.planning.view import F32

TINY = Case(queries=8, keys=8)
FOR_GOOD = 1 << 30


def test_out_of_memory_frees_the_pools_and_tries_again(driver):
    device = vk_sdpa.default_device()
    device.empty((1 << 20,), F32)
    assert device.queue.memory.spare_bytes >= 4 << 20
    driver.inject("tensor", OUT_OF_DEVICE_MEMORY)

    array = device.empty((1000,), F32)

    assert device.queue.memory.spare_bytes == 0
    assert set(device.queue.memory.buffers) == {array.buffer}


@pytest.mark.parametrize("call", ["tensor", "sequence", "algorithm", "submit"])
def test_a_call_succeeds_though_any_one_step_runs_out_of_memory(driver, call):
    inputs = TINY.inputs()
    device = vk_sdpa.default_device()
    driver.inject(call, OUT_OF_DEVICE_MEMORY, after=call == "tensor")
    assert_attention(vk_sdpa.attention(*inputs, device=device), *inputs)


def test_lasting_shortage_raises_with_the_size(driver):
    device = vk_sdpa.default_device()
    driver.inject("tensor", OUT_OF_DEVICE_MEMORY, times=FOR_GOOD)
    with pytest.raises(MemoryError, match="no room for 4,194,304 bytes") as raised:
        device.empty((1 << 20,), F32)
    assert isinstance(raised.value, vk_sdpa.OutOfMemory)


def test_a_cache_survives_whichever_allocation_fails_as_it_grows(driver):
    q, k, v = TINY.inputs(queries=1, keys=257)
    old, new = ([x[:, :, part] for x in (k, v)] for part in (np.s_[:256], np.s_[256:]))
    cache = filled(*old)

    for allowed in range(50):
        cache.device.queue.memory.release_spares()
        driver.inject("tensor", OUT_OF_DEVICE_MEMORY, after=allowed, times=FOR_GOOD)
        try:
            out = cache.attend(q, *new)
            break
        except vk_sdpa.OutOfMemory:
            driver.heal()
            assert_holds(cache, *old)

    assert allowed > 2
    assert_attention(out, q, k, v)


@pytest.mark.parametrize("size", [4 << 10, 32 << 20])
def test_the_pool_of_dead_arrays_is_bounded(size):
    with vk_sdpa.Device() as device:
        probes = len(device.queue.memory.buffers)  # none, once the disk cache has their answers
        count = 2 * min(MAX_POOLED_BUFFERS, MAX_POOLED_BYTES // size)
        arrays = [device.empty((size // 4,), F32) for _ in range(count)]
        arrays.clear()
        allocations = device.stats["allocations"]

        device.empty((size // 4,), F32)

        assert device.stats["allocations"] == allocations
        assert len(device.queue.memory.buffers) <= count // 2 + probes


def test_ten_thousand_calls_of_changing_shapes_leave_memory_flat():
    script = """
        import gc, resource, sys
        import numpy as np
        import vk_sdpa

        device, random = vk_sdpa.Device(), np.random.default_rng(0)
        config = "small,workgroup=16,block_q=16,block_kv=32"  # one pipeline for all
        for call in range(1, 10_001):
            batch, queries, keys = random.integers(1, [5, 33, 33])
            q, k = (np.ones((batch, 2, length, 16), np.float32) for length in (queries, keys))
            q = device.empty(q.shape, q.dtype) if call % 4 == 0 else q
            vk_sdpa.attention(q, k, k, scale=1 / call, config=config, device=device)
            if call % 5_000 == 0:
                gc.collect()
                on_device = sum(buffer.size for buffer in device.queue.memory.buffers)
                peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                print(on_device, peak_kib << 10, len(gc.get_objects()), file=sys.stderr)
    """
    halfway, end = np.loadtxt(run_python(script).stderr.splitlines()[-2:])

    device_bytes, host_bytes, objects = end - halfway
    assert device_bytes < 1 << 20
    assert host_bytes < 4 << 20
    assert objects < 2000
