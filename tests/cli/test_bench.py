"""vk-sdpa bench, and how it times and checks a case."""

import json
import sys

import numpy as np
import pytest

import vk_sdpa
from tests.cli.commands import DECODE, invoke, output_of
from tests.graph.cases import PROGRAMS
from vk_sdpa.bench.suites import EXECUTORCH, MODELS, SUITES
from vk_sdpa.bench.targets import SOFTWARE_FLOPS, cases_of, shrunk
from vk_sdpa.bench.workload import Workload, interleaved
from vk_sdpa.cases import Case
from vk_sdpa.planning.records import row as table_row

TINY = "1,1,1x8,8"


def test_bench_times_and_checks_each_config(device):
    configs = "--config", "auto", "--config", "decode:non_gqa"

    report = output_of("bench", DECODE, "1,1,9x9,8", "--decode-only", *configs, "--json")

    assert report["device"] == device.identity
    assert (report["ceilings"]["matrix_GFLOP/s"] is not None) == bool(device.info.matrices)
    automatic, forced = report["results"]
    assert (automatic["auto"], forced["auto"]) == (True, False)
    assert forced["config"] == str(device.last_plan.config)
    assert forced["config"].startswith("decode:non_gqa")
    assert forced["kernels"][0]["name"].startswith("decode")
    for row in automatic, forced:
        assert row["verdict"] == "ok"
        assert 0 < row["error"] < 2e-3
        assert row["GFLOP/s"] == pytest.approx(4 * 4 * 100 * 16 / row["gpu_us"] / 1e3)
        share = row["GB/s"] / report["ceilings"]["copy_GB/s"]
        assert row["ceiling_%"] >= 100 * share * (1 - 1e-9)


def test_bench_by_default_compares_the_decode_variants(monkeypatch):
    monkeypatch.setattr(sys.modules["vk_sdpa.cli.bench"], "EXECUTORCH", [Case.parse(DECODE)])

    table = output_of("bench", "--rounds", 1)

    for variant in "base", "tile2", "non_gqa":
        assert f"decode:{variant}," in table
    assert table.count("* ") == 2  # the title, and the automatic choice


@pytest.mark.usefixtures("driver")  # for a device that holds no plans from the real table
def test_bench_gives_the_decode_variants_the_sizes_of_the_table(monkeypatch):
    tuned = table_row("tuned", "decode:base,fill=3", "a test", few_rows=True)
    monkeypatch.setattr("vk_sdpa.planning.selection.TABLE", [tuned])
    monkeypatch.setattr(sys.modules["vk_sdpa.cli.bench"], "EXECUTORCH", [Case.parse(DECODE)])

    results = output_of("bench", "--rounds", 1, "--json")["results"]

    configs = [each["config"] for each in results if "decode:matrix" not in each["config"]]
    assert [config.rpartition(",")[2] for config in configs] == ["fill=3"] * 3


@pytest.mark.parametrize(
    ("arguments", "shrinks"),
    [(["vit-b"], True), (["vit-b", "--full-size"], False), (["1,1,99x99,8"], False)],
)
def test_bench_says_when_it_shrinks_shapes(on_gpu, arguments, shrinks):
    result = invoke("bench", *arguments, "--config", "tiled,team=3")  # refused, so none is timed

    assert isinstance(result.exception, vk_sdpa.UnsupportedConfig)
    assert ("shrunk" in result.stderr) == (shrinks and not on_gpu)


def test_the_no_matrix_suite_switches_matrices_off(monkeypatch):
    monkeypatch.setitem(SUITES, "no-matrix", [Case.parse(DECODE)])

    error = invoke("bench", "no-matrix", "--config", "matrix").exception

    assert "no cooperative matrices" in str(error)


def test_bench_fails_on_a_kernel_that_fails_its_known_answer(driver):
    driver.miscompiled = ("decode",)

    with pytest.warns(vk_sdpa.PerformanceWarning, match="known answer"):
        result = invoke("bench", TINY, "--config", "decode", "--config", "small", "--json")

    assert result.exit_code == 1
    assert [row["verdict"] for row in json.loads(result.stdout)["results"]] == ["WRONG", "ok"]


def test_bench_fails_on_a_wrong_result_of_a_trusted_kernel(driver, monkeypatch):
    driver.miscompiled = ("decode",)
    monkeypatch.setattr("vk_sdpa.verify.passes", lambda *arguments: True)

    result = invoke("bench", DECODE, "--config", "decode", "--json")

    (row,) = json.loads(result.stdout)["results"]
    assert (result.exit_code, row["verdict"]) == (1, "WRONG")
    assert row["error"] > 2e-3


def test_a_workload_that_is_checked_in_part_picks_the_options_of_that_part(device, monkeypatch):
    monkeypatch.setattr("vk_sdpa.bench.workload.CHECKED_WHOLE_FLOPS", 0)
    workload = Workload(
        Case.parse("2,4/2,3x100,16"),
        device,
        mask=np.random.default_rng(0).random((2, 4, 1, 100)) < 0.7,
        sinks=[1, 2, 3, 4],
        alibi_slopes=[0.01, 0.02, 0.03, 0.04],
        kv_lengths=[30, 90],
        return_lse=True,
    )

    assert workload.error() < workload.bound


def test_samples_take_turns_and_give_a_median():
    clock = iter([1, 10, 3, 30, 2, 200]).__next__

    timings = interleaved({"a": clock, "b": clock}, rounds=3)

    assert (timings["a"], timings["b"].median) == ((2, 0.5), 30)


def test_a_program_gives_its_decode_and_prefill_shapes(device):
    decode, prefill = cases_of(str(PROGRAMS / "llama_3_2_1b_layer.pte"), device)

    assert (decode.q_heads, decode.kv_heads, decode.q_len, decode.head_dim) == (32, 8, 1, 64)
    assert prefill.causal
    assert 1 < prefill.q_len <= prefill.kv_len == decode.kv_len


def test_every_named_shape_shrinks_for_a_software_driver(device):
    for case in EXECUTORCH + [case for name in SUITES | MODELS for case in cases_of(name, device)]:
        small = shrunk(case)

        assert 0 < small.flops <= SOFTWARE_FLOPS
        assert small.head_dim == case.head_dim
        assert small.q_heads // small.kv_heads == case.q_heads // case.kv_heads
