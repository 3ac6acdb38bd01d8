"""On NVIDIA a brief call ends with an event, and no fence. Any device can stand in for one."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention

STEP = Case(queries=1, keys=40)


def open_as(vendor):
    return vk_sdpa.Device(limits={"vendor": vendor, "kind": "discrete"})


def check_calls(device, count):
    """Each has an answer of its own, so one that is read too soon is wrong."""
    q, k, v = STEP.inputs()
    for number in range(count):
        given = q, k, v + number
        assert_attention(vk_sdpa.attention(*given, device=device), *given)


@pytest.mark.parametrize(("vendor", "has_events"), [("nvidia", True), ("amd", False)])
def test_brief_calls_end_with_an_event_only_where_that_was_measured(driver, vendor, has_events):
    with open_as(vendor) as device:
        check_calls(device, 50)
    assert bool(driver.calls["event"]) == has_events


def test_long_work_keeps_its_fence(driver, monkeypatch):
    monkeypatch.setattr("vk_sdpa.planning.plan.MAX_LIGHT_FLOPS", 0)
    with open_as("nvidia") as device:
        check_calls(device, 3)
    assert not driver.calls["event"]


def test_work_that_outlasts_the_poll_is_awaited(driver, monkeypatch):
    monkeypatch.setattr("vk_sdpa.device.queue.POLL_MICROSECONDS", 1)
    with open_as("nvidia") as device:
        check_calls(device, 10)
    assert driver.calls["event"]


def test_a_recording_may_die_straight_after_its_event(driver):
    """The validation layer objects if the driver may still be using it."""
    with open_as("nvidia") as device:
        for _ in range(5):
            check_calls(device, 2)
            device.queue.memory.release_spares()
    assert driver.calls["event"] >= 5


def test_an_earlier_calls_event_does_not_hide_that_nothing_was_submitted(driver):
    with open_as("nvidia") as device:
        check_calls(device, 2)
        driver.inject("submit", lambda: None)
        with pytest.raises(vk_sdpa.DeviceError, match="dropped the work"):
            check_calls(device, 1)
        check_calls(device, 2)


@pytest.mark.gpu
def test_no_result_is_read_before_its_event(driver):
    """The one value that a query sees is its result, to the bit."""
    q, k, v = np.ones((3, 1, 8, 1, 128), "f4")
    with vk_sdpa.Device(limits={"vendor": "nvidia"}) as device:
        for number in range(20_000):
            v[:] = number
            assert (vk_sdpa.attention(q, k, v, device=device) == number).all()
    assert driver.calls["event"]
