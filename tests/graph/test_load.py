"""vk_sdpa.load on files from our exporter and from the stock ones."""

import gc
import mmap
import subprocess
import sys
import weakref

import numpy as np
import pytest

from tests.graph import cases
from tests.graph.cases import PROGRAMS
from tests.helpers import assert_close
from vk_sdpa.errors import ArgumentError, ArgumentTypeError, ProgramError
from vk_sdpa.graph import load

FORMAT_V1 = PROGRAMS / "format_v1.pte"


def check_step(program, step, dtype=np.float32):
    inputs, expected = step
    (out,) = program.run(*inputs)
    assert out.dtype == inputs[0].dtype
    assert_close(out, expected, dtype)


def blob_in(name):
    data = (PROGRAMS / f"{name}.pte").read_bytes()
    return data[data.index(b"VH00") - 4 :]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("format_v1", np.float32),
        ("gqa_cached", np.float32),
        ("stock_cpu_fused", np.float32),
        ("stock_vulkan", np.float32),
        ("stock_vulkan_force_fp16", np.float16),
    ],
)
@pytest.mark.usefixtures("unpaced")
def test_cached_programs_run_prefill_and_decode_in_one_submit_each(device, name, dtype):
    program = load(PROGRAMS / f"{name}.pte")
    first, *others = cases.generation()
    check_step(program, first, dtype)  # which also clears the caches
    for step in others:
        before = device.stats.copy()
        check_step(program, step, dtype)
        spent = device.stats - before
        assert spent["submits"] == spent[device.last_plan.route] == 1
    assert device.last_plan.route == "decode"


def test_the_llama_layer_attends_up_to_its_last_position(device):
    program = load(PROGRAMS / "llama_3_2_1b_layer.pte")
    keys, values = np.zeros((2, 1, 4096, 8, 64), np.float16)
    for position in (0, 2000, 4095):
        q, k, v, _ = inputs = cases.step_inputs(1, position, heads=(32, 8), dtype=np.float16)
        k *= 4  # so that these few keys outweigh the thousands of zeros
        keys[:, position], values[:, position] = k[:, 0], v[:, 0]
        end = position + 1
        expected = cases.attend_length_first(q, keys[:, :end], values[:, :end])
        check_step(program, (inputs, expected), np.float16)
        assert device.last_plan.route == "decode"


def test_a_bare_stock_blob_takes_its_inputs_in_its_own_order():
    program = load(blob_in("stock_vulkan"))
    for (q, k, v, position), expected in cases.generation():
        assert_close(program.run(k, v, position, q)[0], expected, np.float32)


def test_a_bare_blob_without_its_constant_says_so():
    with pytest.raises(ProgramError, match=r"Load the whole \.pte"):
        load(blob_in("stock_vulkan_constant_mask"))


def test_a_constant_mask_is_honoured():
    check_step(load(PROGRAMS / "stock_vulkan_constant_mask.pte"), cases.constant_mask_step())


@pytest.mark.parametrize("name", ["primed", "stock_cpu_primed"])
def test_caches_start_from_their_stored_contents_and_reset_returns_there(name):
    program = load(PROGRAMS / f"{name}.pte")
    check_step(program, cases.primed_step(position=5))
    program.reset()
    check_step(program, cases.primed_step(position=9))


def test_a_position_may_be_a_scalar():
    program = load(FORMAT_V1)
    for (q, k, v, (position,)), expected in cases.generation([7, 1]):
        check_step(program, ((q, k, v, int(position)), expected))


def test_going_back_to_a_position_overwrites_it():
    program = load(FORMAT_V1)
    for inputs, expected in cases.generation():
        q, k, v, position = inputs
        program.run(q, -k, -v, position)
        check_step(program, (inputs, expected))


def test_the_file_may_change_after_loading(tmp_path):
    path = tmp_path / "primed.pte"
    path.write_bytes((PROGRAMS / "stock_cpu_primed.pte").read_bytes())
    program = load(str(path))
    path.write_bytes(b"")
    program.reset()
    check_step(program, cases.primed_step(position=5))


@pytest.mark.parametrize(
    "name", ["primed", "stock_cpu_primed", "stock_vulkan", "stock_vulkan_constant_mask"]
)
def test_a_program_holds_neither_its_file_nor_its_bytes(monkeypatch, request, name):
    mappings = weakref.WeakSet()

    class Watched(mmap.mmap):
        def __init__(self, *arguments, **options):
            mappings.add(self)

    monkeypatch.setattr(mmap, "mmap", Watched)
    request.addfinalizer(gc.enable)
    gc.disable()  # the release must not wait for a collection
    path = PROGRAMS / f"{name}.pte"
    data = bytearray(path.read_bytes())

    programs = load(path), load(data)

    assert not mappings
    data.clear()
    for program in programs:
        program.reset()


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda q, k, v, p: (q, k, v), ArgumentTypeError, r"got 3.* up to float32.*\], int64\[1]"),
        (
            lambda q, k, v, p: (q.astype(float), k, v, p),
            ArgumentTypeError,
            "up to .* it to float32",
        ),
        (lambda q, k, v, p: (k, q, v, p), ArgumentError, r"input 1 .* up to float32\[1, 8, 2, 64]"),
        (lambda q, k, v, p: (q, k, v, [16]), ArgumentError, "position 16 do not fit"),
        (lambda q, k, v, p: (q, k, v, [-1]), ArgumentError, "position -1 do not fit"),
        (lambda q, k, v, p: (q, k, v[:, :, :1], [0]), ArgumentError, None),
        (lambda q, k, v, p: (q[..., :32], -k, v, [0]), ArgumentError, None),
    ],
)
def test_wrong_inputs_are_refused_and_leave_the_caches_alone(spoil, error, message):
    program = load(FORMAT_V1)
    prefill, decode = cases.generation([7, 1])
    check_step(program, prefill)
    with pytest.raises(error, match=message):
        program.run(*spoil(*decode[0]))
    check_step(program, decode)


@pytest.mark.parametrize(
    ("name", "op"), [("stock_cpu_gated", "aten::sigmoid"), ("stock_vulkan_gated", "aten.sigmoid")]
)
def test_other_ops_are_named_with_the_way_to_export_again(name, op):
    with pytest.raises(ProgramError, match=f"{op}.*VkSdpaPartitioner"):
        load(PROGRAMS / f"{name}.pte")


def test_a_missing_method_lists_the_others():
    with pytest.raises(ArgumentError, match=r"no method 'decode'. It has \['forward']"):
        load(FORMAT_V1, method="decode")


def test_loading_imports_neither_torch_nor_executorch():
    script = "import sys, vk_sdpa; vk_sdpa.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, FORMAT_V1], text=True).split()
    assert "flatbuffers" in modules
    assert not {"torch", "executorch"} & set(modules)
