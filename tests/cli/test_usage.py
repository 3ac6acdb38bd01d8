"""What any command offers, and the mistakes that it names."""

import shlex
from importlib.metadata import version

import numpy as np
import pytest

import vk_sdpa
from tests.cli.commands import DECODE, invoke, output_of, without_a_driver
from tests.graph.cases import PROGRAMS, generation, step_inputs
from tests.helpers import assert_close
from tests.pages import run_line

RUN = "run", PROGRAMS / "format_v1.pte", "--inputs", "in.npz", "--output"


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
        (["bench", DECODE, "1,1,300x300,8", "--config", "decode"], "up to 256 queries"),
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
