"""Prints the registers and spills of the default configs, as the driver's compiler reports them.

Nothing is run, so this also works on a Mesa driver over its no-op DRM shim, without the GPU.

    python -m benchmarks.registers [--json] [SHAPE[@CONFIG] ...]
"""

from dataclasses import replace
from typing import Annotated

import typer

import vk_sdpa
from vk_sdpa.cases import Case
from vk_sdpa.cli.output import JsonOption, print_rows

SHAPES = [
    f"1,32/8,{lengths},{head_dim},causal"
    for lengths in ("1x4096", "8x4096", "2048x2048")
    for head_dim in (64, 128, 256)
] + ["1,1/1,4096x4096,512", "25088,4/4,16x16,6", "25088,4/4,16x16,16"]

# Each driver has its own names. Where several are present, they add up.
FIGURES = {
    "registers": ("Register Count", "VGPRs", "GPRs", "Registers used"),
    "spills": ("Spilled VGPRs", "Spills", "STP Count", "Local Memory Size"),
}


def main(shapes: Annotated[list[str] | None, typer.Argument()] = None, as_json: JsonOption = False):
    # Probing the matrices' layout would run a kernel, so only split can use them here.
    device, rows = vk_sdpa.Device(limits={"matrices": ()}), []
    device.info = replace(device.info, matrices=vk_sdpa.devices()[device.info.index].matrices)
    for text in shapes or SHAPES:
        shape, _, config = text.partition("@")
        case = Case.parse(shape)
        plan = vk_sdpa.explain(
            *case.placeholders(), causal=case.causal, config=config or None, device=device
        )
        reports = [
            device.queue.pipelines.statistics(k) for k in {d.kernel for d in plan.dispatches}
        ]
        figures = {
            figure: max(sum(report.get(name, 0) % 2**32 for name in names) for report in reports)
            for figure, names in FIGURES.items()
        }
        rows.append({"shape": shape, "config": str(plan.config), **figures})
    print_rows(rows, as_json, device.identity)


if __name__ == "__main__":
    typer.run(main)
