"""`vk-sdpa bench`"""

from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, NamedTuple

import typer

from vk_sdpa.bench.candidates import legal
from vk_sdpa.bench.ceilings import Ceilings, measure_ceilings
from vk_sdpa.bench.measure import measure
from vk_sdpa.bench.suites import EXECUTORCH, NO_MATRIX_SUITE
from vk_sdpa.bench.targets import cases_of, is_shape, shrunk
from vk_sdpa.bench.workload import Workload
from vk_sdpa.calls import config_from_environment, find_device
from vk_sdpa.cases import Case
from vk_sdpa.cli.output import (
    TARGETS_HELP,
    DeviceOption,
    JsonOption,
    print_json,
    print_rows,
    progress,
)
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError, DeviceError, UnsupportedConfig
from vk_sdpa.planning.config import VARIANTS, Config
from vk_sdpa.planning.selection import choose

ROUNDS, SOFTWARE_ROUNDS = 15, 3
DECODE_VARIANTS = tuple(Config("decode", variant) for variant in VARIANTS["decode"])
FIGURES = "gpu_us", "spread", "wall_us", "GFLOP/s", "GB/s", "ceiling", "verdict"


class Item(NamedTuple):
    case: Case
    device: Device
    configs: list[Config | None]  # None is the automatic choice


def bench(
    targets: Annotated[list[str] | None, typer.Argument(help=TARGETS_HELP)] = None,
    decode_only: Annotated[
        bool, typer.Option("--decode-only", help="Keep only the shapes with one query.")
    ] = False,
    config: Annotated[
        list[str] | None,
        typer.Option(help="Time this config, or 'auto'. Repeat it to compare several."),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Samples of each config.")
    ] = None,
    full_size: Annotated[
        bool, typer.Option("--full-size", help="Do not shrink shapes for a software driver.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time attention and check its results. With no target, runs ExecuTorch's SDPA benchmark."""
    forced = [None if text == "auto" else Config.parse(text) for text in config or []]
    chosen = find_device(device)
    software = chosen.info.kind == "software"
    shrink = software and not full_size
    items = [
        item
        for item in _items(targets or [], chosen, forced, shrink)
        if item.case.q_len == 1 or not decode_only
    ]
    if not items:
        raise ArgumentError("--decode-only leaves nothing: none of these shapes has one query.")
    if shrink and not (targets and all(map(is_shape, targets))):
        typer.echo("Shapes are shrunk for a software driver; --full-size keeps them.", err=True)
    _require_legal(items)

    rows: list[dict[str, Any]] = []
    with progress(len(items), "ceilings") as bar:
        ceilings = measure_ceilings(chosen)
        for item in items:
            bar.show(str(item.case))
            rows += _rows(item, ceilings, rounds or (SOFTWARE_ROUNDS if software else ROUNDS))
            bar.advance()
    _report(chosen, ceilings, rows, as_json)
    if wrong := [f"{row['config']} at {row['shape']}" for row in rows if row["verdict"] != "ok"]:
        raise DeviceError(
            f"wrong results from {'; '.join(wrong)}. Please report this with the output of "
            "`vk-sdpa check`."
        )


def _items(
    targets: list[str], device: Device, forced: list[Config | None], shrink: bool
) -> Iterator[Item]:
    @cache
    def without_matrices() -> Device:
        return Device(device.info.index, limits={"matrices": ()})

    def fitted(cases: list[Case]) -> list[Case]:
        return list(dict.fromkeys(map(shrunk, cases))) if shrink else cases

    for target in targets:
        cases = cases_of(target, device)
        on = without_matrices() if target.lower() == NO_MATRIX_SUITE else device
        for case in cases if is_shape(target) else fitted(cases):
            yield Item(case, on, forced or [None])
    if not targets:
        for case in fitted(EXECUTORCH):
            yield Item(case, device, forced or [None, *_decode_variants(case, device)])


def _decode_variants(case: Case, device: Device) -> list[Config]:
    """Those that can run. They stay incomplete, so that the table gives each its sizes."""
    if case.q_len > 1:
        return []
    problem = case.call().problem
    return [each for each in DECODE_VARIANTS if any(legal(problem, device.info, [each]))]


def _require_legal(items: list[Item]) -> None:
    """Names a config that cannot run, before anything is measured."""
    setting = config_from_environment()
    unforced = Config.parse(setting) if setting else None
    for item in items:
        for config in item.configs:
            choose(item.case.call().problem, item.device.info, config or unforced)


def _rows(item: Item, ceilings: Ceilings, rounds: int) -> Iterator[dict[str, Any]]:
    case, workload = item.case, Workload(item.case, item.device)
    workload.compile(item.configs)
    configs = []
    for config in item.configs:
        try:
            configs.append(workload.plan(config).config)
        except UnsupportedConfig:  # it is legal, so it has failed on its known answer
            yield {"shape": str(case), "config": str(config or "auto"), "verdict": "WRONG"}
    if not configs:
        return
    automatic = workload.request(None).explain().config
    for result in measure(workload, list(dict.fromkeys(configs)), rounds):
        seconds = result.gpu.median
        least, ceiling = ceilings.floor(case, result.config)
        yield {
            "shape": str(case),
            "config": str(result.config),
            "auto": result.config == automatic,
            "kernels": [{"name": name, "us": 1e6 * spent} for name, spent in result.kernels],
            "gpu_us": 1e6 * seconds,
            "spread_%": 100 * result.gpu.spread,
            "wall_us": 1e6 * result.wall.median,
            "GFLOP/s": case.flops / seconds / 1e9,
            "GB/s": case.bytes / seconds / 1e9,
            "ceiling_%": 100 * least / seconds,
            "ceiling": ceiling,
            "error": result.error,
            "verdict": "ok" if result.error < workload.bound else "WRONG",
        }


def _report(device: Device, ceilings: Ceilings, rows: list[dict[str, Any]], as_json: bool) -> None:
    names = "copy_GB/s", "f32_GFLOP/s", "matrix_GFLOP/s"
    rates = {name: rate and rate / 1e9 for name, rate in zip(names, ceilings, strict=True)}
    if as_json:
        print_json({"device": device.identity, "ceilings": rates, "results": rows})
        return
    # All the columns together would not fit a terminal, so rows are numbered across two tables.
    ran, speeds = [], []
    for number, row in enumerate(rows, 1):
        kernels = ", ".join(f"{each['name']} {each['us']:,.1f}" for each in row.get("kernels", ()))
        route = row["config"].partition(",")[0] + "*" * row.get("auto", False)
        ran.append(
            {"#": number, "config": row["config"], "kernel_us": kernels, "error": row.get("error")}
        )
        figures = {name: row.get(name) for name in FIGURES}
        if "gpu_us" in row:
            figures["spread"] = f"{row['spread_%']:3.0f}%"
            figures["ceiling"] = f"{row['ceiling_%']:5.1f}% {row['ceiling']}"
        speeds.append({"#": number, "shape": row["shape"], "route": route, **figures})
    print_rows([rates], as_json=False, title=f"Ceilings of {device.identity}")
    print_rows(ran, as_json=False, title="\nWhat ran")
    print_rows(speeds, as_json=False, title="\nMedians; * marks the automatic choice")
