"""vk-sdpa devices, explain, bench and check, and the mistakes that any command meets."""

import io
import json
import os
import shlex
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest
from rich.console import Console
from typer.testing import CliRunner

import vk_sdpa
from tests.graph.cases import PROGRAMS, generation, step_inputs
from tests.helpers import assert_close
from tests.pages import run_line
from vk_sdpa.bench.candidates import ROUTES
from vk_sdpa.bench.suites import EXECUTORCH, MODELS, SUITES
from vk_sdpa.bench.targets import SOFTWARE_FLOPS, cases_of, shrunk
from vk_sdpa.bench.trials import trials_of
from vk_sdpa.bench.workload import Workload, interleaved
from vk_sdpa.cases import Case
from vk_sdpa.cli import app
from vk_sdpa.cli.output import print_rows
from vk_sdpa.planning.described import DESCRIBED
from vk_sdpa.planning.records import row as table_row
from vk_sdpa.planning.vendors import architecture_of

DECODE, TINY = "1,4/2,1x100,16", "1,1,1x8,8"
RUN = "run", PROGRAMS / "format_v1.pte", "--inputs", "in.npz", "--output"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def output_of(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, repr(result.exception)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture
def complaint(monkeypatch, tmp_path):
    """Runs vk-sdpa in a folder of its own, and returns its error message, if any."""
    monkeypatch.chdir(tmp_path)

    def complaint(*arguments):
        try:
            run_line(shlex.join(["vk-sdpa", *map(str, arguments)]))
        except SystemExit as stopped:
            return stopped.code
        return None

    return complaint


def without_a_driver(*arguments):
    nowhere = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), os.devnull)
    command = [sys.executable, "-m", "vk_sdpa.cli", *arguments]
    return subprocess.run(command, env=os.environ | nowhere, capture_output=True, text=True)


@pytest.fixture
def narrow_terminal(monkeypatch):
    terminal = partial(Console, force_terminal=True, color_system=None, width=80, height=24)
    monkeypatch.setattr("vk_sdpa.cli.output.Console", terminal)


@pytest.mark.usefixtures("narrow_terminal")
def test_a_narrow_terminal_gets_a_table_in_parts_and_every_cell_whole(capsys):
    rows = [
        {"#": 1, "name": "n" * 60, "us": 2.5, "config": "c" * 90, "note": None},
        {"#": 2, "name": "m", "us": 1234.0, "config": None, "note": None},
    ]

    print_rows(rows, as_json=False)

    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["#", "name", "us"],
        ["─" * 72],
        ["1", "n" * 60, "2.5"],
        ["2", "m", "1,234"],
        [],
        ["#", "config"],
        ["─" * 80],
        ["1", "c" * 90],
    ]


@pytest.mark.usefixtures("narrow_terminal")
def test_a_narrow_terminal_shows_the_names_of_a_device_whole(device):
    table = output_of("devices")

    assert device.info.name in table
    assert device.info.driver in table


def test_a_file_gets_one_line_for_each_row_in_its_own_encoding(monkeypatch):
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", file)

    print_rows([{"a": "x" * 200, "b": 1, "c": None}], as_json=False)

    file.seek(0)
    assert file.read().splitlines()[1:] == ["-" * 208, "x" * 200 + "   1"]


def test_the_version_needs_no_driver():
    assert without_a_driver("--version").stdout.startswith(f"vk-sdpa {version('vk-sdpa')}, shaders")


def test_help_has_its_short_option():
    assert output_of("bench", "-h") == output_of("bench", "--help")


@pytest.mark.parametrize("command", ["inspect", "bench", "tune"])
def test_a_missing_file_is_named_plainly(complaint, command):
    assert complaint(command, "gone.pte") == "vk-sdpa: gone.pte: No such file or directory"


def test_run_takes_named_arrays_after_the_unnamed_ones(complaint):
    (q, k, v, position), expected = next(generation())
    np.savez("in.npz", q, k, v=v, position=position)

    assert complaint(*RUN, "out.npz") is None
    assert_close(np.load("out.npz")["out0"], expected, np.float32)


def test_run_says_in_which_order_it_took_inputs_that_do_not_fit(complaint):
    q, k, v, position = step_inputs(1, 0)
    np.savez("in.npz", k=k, position=position, q=q, v=v)

    assert complaint(*RUN, "out.npz").endswith("in order: k, position, q, v.")


@pytest.mark.parametrize(("path", "named"), [(".", "is a folder"), ("new/out.npz", "folder new")])
def test_run_checks_its_output_path_before_it_runs(complaint, device, path, named):
    np.savez("in.npz", *step_inputs(1, 0))
    submits = device.stats["submits"]

    assert named in complaint(*RUN, path)
    assert device.stats["submits"] == submits


def test_devices_marks_the_one_that_calls_use(device):
    rows = output_of("devices", "--json")

    assert [row["name"] for row in rows if row["default"]] == [device.info.name]
    assert device.info.name in output_of("devices")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1, 32/8, 1 \N{MULTIPLICATION SIGN} 4096, 128", "1,32/8,1x4096,128"),
        ("2,4,8X8,192/128,BF16,causal", "2,4/4,8x8,192/128,causal,bf16"),
        ("1,4/1,1x9,8,int8,f32", "1,4/1,1x9,8,f32,int8"),
    ],
)
def test_shapes_are_read_as_people_type_them(typed, meant):
    assert str(Case.parse(typed)) == meant


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["explain", "1,4,8,8"], "is not a shape"),
        (["explain", "1,8,64x64,64,fp16"], "unknown word 'fp16'"),
        (["explain", "1,4,8x8,8,f32,f16"], "two types"),
        (["explain", "999999999,64,1x4096,128"], "GiB"),
        (["explain", "1,4/3,8x8,8"], "not a multiple"),
        (["explain", "Llama-3.2-1B"], "1,32/8,1x512,64,causal"),
        (["explain", "model.pte"], "vk-sdpa inspect model.pte"),
        (["explain", DECODE, "--config", "fast"], "names no kernel"),
        (["explain", DECODE, "--device", "voodoo"], "adreno-740"),
        (["explain", DECODE, "--device", "floor", "--config", "matrix"], "no cooperative"),
        (["bench", "llama-3.2"], "llama-3.2-1b"),
        (["bench", DECODE, "1,1,8x8,600"], "head size is 600"),
        (["bench", "999999,64,4096x4096,128"], "GiB"),
        (["bench", "prefill", "--decode-only"], "leaves nothing"),
        (["bench", DECODE, "1,1,99x99,8", "--config", "decode"], "up to 16 queries"),
        (["tune", DECODE, "--budget", "nan"], "--budget"),
        (["check", "--config", "tiled,workgroup=65536"], "nothing was checked"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(device, arguments, named):
    submits = device.stats["submits"]

    error = invoke(*arguments).exception

    assert isinstance(error, vk_sdpa.ArgumentError)
    assert named in str(error)
    assert device.stats["submits"] == submits


@pytest.mark.parametrize("shape", [DECODE, "1,4/2,1x5000,16,int8", "3,4/2,70x90,24,causal,bf16"])
def test_explain_gives_the_plan_of_a_real_call(device, shape):
    plan = Workload(Case.parse(shape), device).request(None).explain()

    shown = output_of("explain", shape, "--json")

    assert (shown["config"], shown["scratch_bytes"]) == (str(plan.config), plan.scratch_bytes)
    assert [(each["kernel"], each["workgroups"]) for each in shown["dispatches"]] == [
        (each.kernel.shader, each.workgroups) for each in plan.dispatches
    ]
    assert output_of("explain", shape) == f"{plan}\n"


def test_explain_says_why_a_candidate_was_dropped():
    shown = output_of("explain", "1,8,512x512,64,f32", "--device", "H100", "--json")

    dropped = [each for each in shown["candidates"] if each["config"].startswith("matrix")]
    assert dropped
    assert all("f32" in each["dropped"] for each in dropped)


@pytest.mark.parametrize("name", DESCRIBED)
def test_explain_plans_for_every_described_device(name):
    shown = output_of("explain", "1,32/8,512x512,128,causal", "--device", name, "--json")

    assert shown["device"] == f"{DESCRIBED[name].name} (described)"
    assert max(each["workgroup"] for each in shown["dispatches"]) <= DESCRIBED[name].max_invocations


def test_explain_needs_no_driver_for_a_described_device():
    described = without_a_driver("explain", DECODE, "--device", "adreno-740")
    present = without_a_driver("explain", DECODE)

    assert described.returncode == 0
    assert "config    decode:tile2" in described.stdout
    assert present.returncode == 1
    assert "adreno-740" in present.stderr
    assert "Traceback" not in present.stderr


def test_inspect_needs_no_driver():
    arguments = "inspect", PROGRAMS / "format_v1.pte", "--json"
    described = without_a_driver(*arguments, "--device", "adreno-740")
    unnamed = without_a_driver(*arguments)
    explained = output_of("explain", "1,8/2,1x16,64,causal,f32", "--device", "adreno-740", "--json")

    assert described.returncode == unnamed.returncode == 0
    (row,) = json.loads(described.stdout)
    assert row["decode"] == explained["config"]
    assert json.loads(unnamed.stdout) == [row | {"prefill": "no device", "decode": "no device"}]
    assert "no configs, because no Vulkan" in unnamed.stderr
    assert "adreno-740" in unnamed.stderr


@pytest.mark.parametrize(
    ("device_id", "architecture"),
    [(0x56A0, ""), (0xE20B, "xe2"), (0xB640, ""), (0xD740, "xe2/xe3"), (0xD750, "xe2/xe3/xe3p")],
)
def test_intel_devices_are_told_apart_by_id(device_id, architecture):
    assert architecture_of("intel", "Intel(R) Graphics", device_id) == architecture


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
    result = invoke("bench", *arguments, "--config", "decode")  # refused, so nothing is timed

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


def test_check_covers_every_route_and_type():
    trials = [trial for config in ROUTES for trial in trials_of(config)]
    decode = "decode:base", "decode:tile2", "decode:non_gqa", "decode:matrix"

    assert {(str(trial.config), trial.case.kv_dtype.name) for trial in trials} == {
        (route, dtype)
        for route in (*decode, "tiled", "matrix", "small", "split")
        for dtype in ("float32", "float16", "bfloat16", "int8")
    }


@pytest.mark.parametrize("stored", [True, False])
def test_check_runs_kernels_whatever_verdict_is_stored(driver, monkeypatch, stored):
    driver.miscompiled = ("small",) if stored else ()
    monkeypatch.setattr("vk_sdpa.verify.verdict", lambda *arguments: stored)

    result = invoke("check", "--config", "small", "--json")

    rows = json.loads(result.stdout)["results"]
    assert [row["verdict"] for row in rows] == ["FAILED" if stored else "ok"] * 5
    assert all(row["config"].startswith("small,") for row in rows)
    assert result.exit_code == stored


def test_check_reports_a_refused_shader_with_the_system(driver, device):
    driver.refused = ("small",)

    result = invoke("check", "--config", "small")

    assert result.exit_code == 1
    for expected in device.info.name, device.info.driver, "could not compile small", "5 FAILED":
        assert expected in result.stdout
