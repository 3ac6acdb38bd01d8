"""vk-sdpa run"""

import re
import time
import zipfile
import zlib
from pathlib import Path
from typing import Annotated

import ml_dtypes
import numpy as np
import typer

from vk_sdpa.calls import find_device
from vk_sdpa.cli.output import DeviceOption, JsonOption, print_rows
from vk_sdpa.errors import ArgumentError, Error
from vk_sdpa.graph import load
from vk_sdpa.graph.model import HostArray

_STEP_INPUT = re.compile(r"s(\d{1,9})_in(\d{1,9})")
_UNNAMED = re.compile(r"arr_\d+")


def run(
    program: Annotated[Path, typer.Argument(help="A .pte file or a Vulkan delegate blob.")],
    inputs: Annotated[Path, typer.Option(help="An .npz file of the method's inputs.")],
    output: Annotated[Path, typer.Option(help="The .npz file to write.")],
    method: Annotated[str, typer.Option(help="The method to run.")] = "forward",
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run an attention-only ExecuTorch program.

    For one run, save the inputs in the method's order: np.savez("in.npz", q, k, v, [0]).
    The outputs are named out0, out1, ...

    For several steps on the same KV caches, name the inputs s0_in0, s0_in1, ..., s1_in0, ...
    The outputs are named s0_out0, s1_out0, ...
    """
    _require_writable(output, program, inputs)
    steps = _read_steps(inputs)
    chosen = find_device(device)
    loaded = load(program, method=method, device=chosen)

    results: dict[str, HostArray] = {}
    rows = []
    for number, (prefix, arrays) in enumerate(steps.items()):
        start = time.perf_counter()
        try:
            outputs = loaded.run(*arrays.values())
        except Error as error:
            order = f"The inputs from {inputs}, in order: {', '.join(arrays) or 'none'}."
            raise type(error)(f"step {number}: {error}\n{order}") from error
        milliseconds = round(1e3 * (time.perf_counter() - start), 3)
        for index, array in enumerate(outputs):
            name = f"{prefix}out{index}"
            results[name] = array
            config = str(chosen.last_plan.config) if chosen.last_plan else None
            rows.append(
                {"output": name, "shape": list(array.shape), "config": config, "ms": milliseconds}
            )

    with output.open("wb") as file:  # given a path, numpy would add ".npz" to it
        np.savez(file, allow_pickle=False, **results)
    print_rows(rows, as_json, title=str(output))


def _require_writable(output: Path, *sources: Path) -> None:
    """Names a wrong path before the steps are run, and their results lost."""
    if output.is_dir():
        raise ArgumentError(f"--output {output} is a folder. Name a file, such as out.npz.")
    if not output.parent.is_dir():
        raise ArgumentError(f"--output {output} needs the folder {output.parent}. Make it first.")
    if output.exists() and any(map(output.samefile, sources)):
        raise ArgumentError(f"--output {output} would overwrite an input. Choose another path.")


def _read_steps(path: Path) -> dict[str, dict[str, HostArray]]:
    """Each step's inputs in order, under the prefix that its outputs get."""
    arrays = _read_npz(path)
    numbered = {
        (int(match[1]), int(match[2])): name
        for name in arrays
        if (match := _STEP_INPUT.fullmatch(name))
    }
    if not numbered:
        # savez(file, q, k=k, v=v) stores q last, and q, k and v often have one shape.
        names = sorted(arrays, key=lambda name: not _UNNAMED.fullmatch(name))
        return {"": {name: arrays[name] for name in names}}

    steps: list[list[str]] = []
    for step, index in sorted(numbered):
        if step >= len(steps):
            steps.append([])
        expected = len(steps) - 1, len(steps[-1])
        if (step, index) != expected:
            raise ArgumentError(
                f"{path} has s{step}_in{index} but no s{expected[0]}_in{expected[1]}. "
                "Number steps and inputs from 0, without gaps."
            )
        steps[-1].append(numbered[step, index])
    return {
        f"s{number}_": {name: arrays[name] for name in step} for number, step in enumerate(steps)
    }


def _read_npz(path: Path) -> dict[str, HostArray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.asarray(array) for name, array in archive.items()}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise ArgumentError(
            f"{path} is not an .npz file of arrays ({error}). Write it with numpy.savez."
        ) from error
    # numpy saves bfloat16 as untyped pairs of bytes.
    return {
        name: array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array
        for name, array in arrays.items()
    }
