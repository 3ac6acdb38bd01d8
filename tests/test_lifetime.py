"""A device that is lost, closed, shared between threads, forked, or still open at exit."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention, filled, run_python
from tests.injection import DEVICE_LOST, UNKNOWN_ERROR

Q, K, V = Case(queries=8, keys=8).inputs()
OPENING = """
    import numpy as np
    import vk_sdpa

    x = np.ones((1, 2, 8, 16), np.float32)
"""


def assert_all_raise(error, words, device, array, cache):
    for use in (
        lambda: vk_sdpa.attention(Q, K, V, device=device),
        lambda: vk_sdpa.attention(array, K, V),
        lambda: vk_sdpa.attention(Q, array, array, device=vk_sdpa.default_device()),
        lambda: device.array(Q),
        lambda: array[0].numpy(),
        lambda: cache.attend(Q),
        lambda: cache.append(K, V),
    ):
        with pytest.raises(error, match=words):
            use()


@pytest.mark.parametrize("call", ["submit", "wait", "tensor", "algorithm"])
def test_a_lost_device_raises_its_arrays_say_so_and_the_next_call_gets_a_new_one(driver, call):
    lost = vk_sdpa.default_device()
    array, cache = lost.array(K), filled(K, V)
    driver.inject(call, DEVICE_LOST)

    with pytest.raises(vk_sdpa.DeviceLost):
        vk_sdpa.attention(Q, K, V)

    assert_all_raise(vk_sdpa.DeviceLost, "was lost.*Make those again", lost, array, cache)
    assert_attention(vk_sdpa.attention(Q, K, V), Q, K, V)
    assert vk_sdpa.default_device() is not lost


def test_a_failed_submit_raises_and_the_device_goes_on(driver):
    vk_sdpa.attention(Q, K, V)
    driver.inject("submit", UNKNOWN_ERROR)
    with pytest.raises(vk_sdpa.DeviceError, match="injected"):
        vk_sdpa.attention(Q, V, K)
    assert_attention(vk_sdpa.attention(Q, V, K), Q, V, K)


def test_use_after_close_raises():
    with vk_sdpa.Device() as device:
        array, cache = device.array(K), filled(K, V, device=device)
        cache.attend(Q)
    device.close()
    assert_all_raise(vk_sdpa.DeviceError, "was closed", device, array, cache)


def test_closing_the_default_device_lets_the_next_call_open_another(driver):
    closed = vk_sdpa.default_device()
    closed.close()
    assert vk_sdpa.default_device() is not closed


def test_calls_from_many_threads_are_right(device):
    def work(seed):
        inputs = Case(queries=8, keys=8 + seed % 3).inputs(seed)
        arrays = [device.array(x) for x in inputs] if seed % 2 else inputs
        out = filled(*arrays[1:]).attend(arrays[0], causal=False)
        assert_attention(out, *inputs)
        assert_attention(vk_sdpa.attention(*arrays), *inputs)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(200)))


def test_appends_from_many_threads_each_land_once():
    cache = vk_sdpa.KVCache(1, 1, 16)
    tokens = np.arange(300, dtype=np.float32).repeat(16).reshape(300, 1, 1, 1, 16)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(cache.append, tokens, -tokens))

    keys = cache.keys.numpy()
    np.testing.assert_array_equal(np.sort(keys, 2).ravel(), tokens.ravel())
    np.testing.assert_array_equal(cache.values.numpy(), -keys)


def test_threads_that_race_for_the_default_device_share_one(driver):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(vk_sdpa.default_device, [None] * 8))) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_use_after_fork_raises_and_the_parent_goes_on():
    script = """
    import gc, os

    array = vk_sdpa.default_device().array(x)
    vk_sdpa.attention(x, x, x)
    if os.fork() == 0:
        for use in (array.numpy, lambda: vk_sdpa.attention(x, x, x)):
            try:
                use()
            except vk_sdpa.DeviceError as error:
                print(error, flush=True)
        del array, use
        gc.collect()
        os._exit(0)  # as multiprocessing does: the validation layer hangs in a child's exit()
    assert os.wait()[1] == 0
    assert np.allclose(vk_sdpa.attention(array, x, x), 1)
    """
    assert run_python(OPENING + script).stdout.count("'spawn'") == 2


@pytest.mark.parametrize("ending", ["device.close()", "del device"])
def test_an_ended_device_leaves_nothing_for_a_forked_child_to_collect(ending):
    script = f"""
    import gc, weakref

    gc.disable()
    device = vk_sdpa.Device(0)
    vk_sdpa.attention(x, x, x, device=device)
    owners = device.queue, device.queue.pipelines.get, *device.queue.memory.buffers
    owners = list(map(weakref.ref, owners))
    {ending}
    print(len(owners) > 2, [owner() for owner in owners if owner()])
    """
    assert run_python(OPENING + script).stdout.endswith("True []\n")


def test_objects_may_die_in_any_order_or_outlive_the_interpreter():
    script = """
    import gc, itertools

    def make():
        device = vk_sdpa.Device(0)
        cache = vk_sdpa.KVCache(1, 2, 16, capacity=8, device=device)
        return {"device": device, "cache": cache, "view": device.array(x)[0], "close": device.close}

    for order in itertools.permutations(["device", "view", "close"]):
        alive = make()
        for name in order:
            alive.pop(name)() if name == "close" else alive.pop(name)
            gc.collect()
    alive = make()
    alive["cycle"] = alive
    alive["result"] = alive["cache"].attend(alive["view"], x, x)
    """
    assert run_python(OPENING + script).stderr == ""


def test_exit_is_clean_while_a_daemon_thread_is_in_a_call():
    script = """
    import threading

    device, started = vk_sdpa.Device(0), threading.Event()

    def work():
        while True:
            vk_sdpa.attention(x, x, x, device=device)
            started.set()

    threading.Thread(target=work, daemon=True).start()
    started.wait()
    """
    assert run_python(OPENING + script).stderr == ""
