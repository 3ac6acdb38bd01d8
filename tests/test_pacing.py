"""Long work goes out in short submissions, which can be interrupted and are checked to have run."""

import signal

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import (
    Case,
    assert_attention,
    assert_holds,
    assert_same_bits,
    filled,
    on_routes,
)
from vk_sdpa.device.pacing import SUBMISSION_SECONDS, Pacer

CAUTIOUS = 1e10  # FLOP/s
MANY_WORKGROUPS = Case(batch=60, queries=8, keys=8)


@pytest.fixture(scope="module")
def long_work():
    q = np.broadcast_to(np.zeros(64, np.float32), (64, 8192, 64))
    return vk_sdpa.explain(q, q, q, config="tiled").commands


def simulate(commands, speed, compile_seconds=0.0):
    """The submissions that a device of this speed gets, with the seconds of work in each."""
    pacer, submissions = Pacer(CAUTIOUS), []
    for runs in pacer.submissions(commands):
        seconds = sum(run.flops for run in runs) / speed
        pacer.observe(runs, seconds + (0 if submissions else compile_seconds))
        submissions.append((runs, seconds))
    return submissions


def distrust(device):
    """Makes even a tiny call take several submissions."""
    device.queue.pacer = Pacer(1.0)


@pytest.mark.parametrize("speed", [2e9, 1e11, 1e12])
def test_submissions_start_cautiously_and_settle_near_a_tenth_of_a_second(long_work, speed):
    seconds = [seconds for _, seconds in simulate(long_work, speed)]

    assert seconds[0] * speed <= SUBMISSION_SECONDS * CAUTIOUS
    assert max(seconds[2:]) <= 1.5 * SUBMISSION_SECONDS
    assert np.median(seconds[2:]) >= 0.5 * SUBMISSION_SECONDS


def test_the_time_of_a_pipelines_first_dispatch_teaches_nothing(long_work):
    assert simulate(long_work, 1e12, compile_seconds=30) == simulate(long_work, 1e12)


def test_submissions_cover_each_workgroup_once_and_in_order(long_work):
    done = {}
    for runs, _ in simulate(long_work, 1e11):
        for run in runs:
            assert run.first == done.get(run.dispatch, 0)
            done[run.dispatch] = run.first + run.workgroups
    dispatches = [dispatch for stage in long_work.stages for dispatch in stage]
    assert list(done.items()) == [(dispatch, dispatch.workgroups) for dispatch in dispatches]


@on_routes(Case(batch=7))
def test_pacing_changes_no_bit(route, monkeypatch):
    inputs, stats = route.case.inputs(), route.device.stats
    whole = route.attend(*inputs, causal=True, return_lse=True)
    monkeypatch.setattr(route.device.queue, "pacer", Pacer(1.0))
    route.device.plans.clear()
    before = stats["submits"]

    paced = route.attend(*inputs, causal=True, return_lse=True)

    assert stats["submits"] - before > 2
    for first, second in zip(whole, paced, strict=True):
        assert_same_bits(first, second)


def press_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("fault", "error"),
    [(press_ctrl_c, KeyboardInterrupt), (lambda: None, vk_sdpa.DeviceError)],
    ids=["Ctrl-C", "dropped work"],
)
def test_a_call_that_stops_between_submissions_leaves_no_trace(driver, fault, error):
    q, k, v = MANY_WORKGROUPS.inputs()
    cache, out = filled(k, v), np.full_like(q, 7)
    cache.attend(q)
    distrust(cache.device)
    driver.inject("submit", fault, after=2)
    before = driver.calls["submit"]

    with pytest.raises(error):
        cache.attend(q, v, k, out=out)

    assert driver.calls["submit"] - before == 3
    assert (out == 7).all()
    assert_holds(cache, k, v)
    assert_attention(cache.attend(q), q, k, v, causal=True)


def test_a_dropped_repeat_is_noticed_though_its_buffers_hold_an_earlier_answer(driver):
    q, k, v = MANY_WORKGROUPS.inputs()
    for _ in range(3):
        vk_sdpa.attention(q, k, v)
    driver.inject("submit", lambda: None)

    with pytest.raises(vk_sdpa.DeviceError, match="dropped the work"):
        vk_sdpa.attention(q, v, k)

    assert_attention(vk_sdpa.attention(q, v, k), q, v, k)


def test_a_dropped_cache_step_is_noticed_and_appends_nothing(driver):
    q, k, v = Case(queries=1, keys=1).inputs()
    cache = filled(k, v)
    for _ in range(3):
        cache.attend(q, k, v)
    driver.inject("submit", lambda: None)

    with pytest.raises(vk_sdpa.DeviceError, match="dropped the work"):
        cache.attend(q, k, v)

    assert len(cache) == 4


def test_skipped_work_does_not_teach_a_speed_that_whole_work_cannot_keep():
    q, k = np.ones((1, 2, 512, 16), "f4"), np.ones((1, 2, 1 << 15, 16), "f4")
    with vk_sdpa.Device(limits={"cores": 1, "kind": "software"}) as device:
        for _ in range(6):
            before = device.stats["submits"]
            vk_sdpa.attention(q, k, k, kv_lengths=[1], config="tiled", device=device)
        assert device.stats["submits"] - before > 1
