"""A kernel is tried on a known answer before its first use, and the verdict is kept on disk."""

import os
from pathlib import Path

import pytest

import vk_sdpa
from tests.helpers import ROUTES, Case, assert_attention, has_matrices
from tests.injection import OUT_OF_DEVICE_MEMORY
from vk_sdpa.planning.view import F16

INPUTS = Case(queries=8, keys=8).inputs()

# A second warning about a kernel would mean that its verdict was lost.
pytestmark = pytest.mark.filterwarnings("error:.*fails with the kernel")


def submits_on_a_new_device(driver):
    with vk_sdpa.Device() as device:
        before = driver.calls["submit"]
        assert_attention(vk_sdpa.attention(*INPUTS, device=device), *INPUTS)
        return driver.calls["submit"] - before


@pytest.mark.parametrize(
    ("fault", "words"), [("miscompiled", "on a known answer"), ("refused", "could not compile")]
)
def test_a_broken_kernel_warns_once_and_the_next_candidate_runs(driver, fault, words):
    favourite = vk_sdpa.explain(*INPUTS).route
    setattr(driver, fault, [favourite])

    with pytest.warns(vk_sdpa.PerformanceWarning, match=f"kernel {favourite}.*{words}"):
        out = vk_sdpa.attention(*INPUTS)

    assert_attention(out, *INPUTS)
    assert vk_sdpa.default_device().last_plan.route != favourite
    with vk_sdpa.Device() as next_time:
        plan = vk_sdpa.explain(*INPUTS, device=next_time)
    assert plan.route != favourite
    assert "this driver computes it wrongly" in str(plan)


def test_forcing_a_miscompiled_kernel_is_an_error(driver):
    driver.miscompiled = ["small"]
    with (
        pytest.warns(vk_sdpa.PerformanceWarning),
        pytest.raises(vk_sdpa.UnsupportedConfig, match="computes it wrongly"),
    ):
        vk_sdpa.attention(*INPUTS, config="small")


def test_a_driver_that_compiles_nothing_gives_an_error_and_no_answer(driver):
    driver.refused = ROUTES
    with pytest.warns(vk_sdpa.PerformanceWarning), pytest.raises(vk_sdpa.Error):
        vk_sdpa.attention(*INPUTS)


def test_a_probe_that_does_not_compile_costs_only_the_matrix_route(device, driver):
    if not has_matrices(device, F16):
        pytest.skip("the device has no matrices to probe")
    driver.refused = ["probe"]
    assert vk_sdpa.explain(*Case(dtype=F16).inputs()).route != "matrix"


def test_running_out_of_memory_is_no_verdict_on_a_kernel(driver):
    favourite = vk_sdpa.explain(*INPUTS).config
    driver.inject("algorithm", OUT_OF_DEVICE_MEMORY, times=2)
    with pytest.raises(vk_sdpa.OutOfMemory):
        vk_sdpa.attention(*INPUTS)

    assert_attention(vk_sdpa.attention(*INPUTS), *INPUTS)
    assert vk_sdpa.default_device().last_plan.config == favourite


def test_a_kernel_that_passed_is_not_tried_again(driver):
    assert [submits_on_a_new_device(driver) for _ in range(2)] == [2, 1]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["truncated", "a flipped bit"],
)
def test_damaged_cache_files_are_remade(driver, damage):
    submits_on_a_new_device(driver)
    files = [path for path in Path(os.environ["VK_SDPA_CACHE"]).rglob("*") if path.is_file()]
    assert {"pipelines", "verdicts"} <= {part for path in files for part in path.parts}
    for path in files:
        path.write_bytes(damage(path.read_bytes()))

    assert [submits_on_a_new_device(driver) for _ in range(2)] == [2, 1]


def test_a_cache_folder_that_cannot_be_written_costs_only_a_trial_per_process(driver):
    Path(os.environ["VK_SDPA_CACHE"]).touch()  # unlike a mode, a file in the way stops root too
    assert submits_on_a_new_device(driver) == 2

    vk_sdpa.attention(*INPUTS)
    before = driver.calls["submit"]
    vk_sdpa.attention(*INPUTS, causal=True)
    assert driver.calls["submit"] - before == 1
