"""`vk-sdpa tune`"""

import warnings
from time import monotonic
from typing import Annotated, Any

import typer

from vk_sdpa import tuning
from vk_sdpa.bench import tuner
from vk_sdpa.bench.targets import cases_of
from vk_sdpa.bench.workload import Workload
from vk_sdpa.calls import find_device
from vk_sdpa.cases import Case
from vk_sdpa.cli.output import TARGETS_HELP, DeviceOption, JsonOption, print_rows, progress
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError, PerformanceWarning


def tune(
    targets: Annotated[list[str], typer.Argument(help=TARGETS_HELP)],
    budget: Annotated[float, typer.Option(help="Seconds to spend, over all shapes.")] = 120,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find this device's fastest configs for some shapes, and save them for later calls."""
    if not budget > 0:
        raise ArgumentError(f"--budget is {budget:g}, and must be a number of seconds above 0.")
    chosen = find_device(device)
    cases = {tuning.bucket(case): case for each in targets for case in cases_of(each, chosen)}
    tuning.require_usable()

    rows: list[dict[str, Any]] = []
    end = monotonic() + budget
    with progress(len(cases)) as bar:
        for case in cases.values():
            bar.show(str(case))
            now = monotonic()
            if rows and now > end:
                rows.append({"shape": str(case), "result": "out of time"})
            else:
                rows.append(_tune(case, chosen, now + (end - now) / (len(cases) - len(rows))))
            bar.advance()
    print_rows(rows, as_json, title=f"{chosen.identity}, in {tuning.location()}")


def _tune(case: Case, device: Device, deadline: float) -> dict[str, Any]:
    """Saves at once, so that an interrupted run keeps what it found."""
    outcome = tuner.tune(Workload(case, device), deadline)
    for config, fault in outcome.rejected.items():
        warnings.warn(f"{config} is left out at {case}: {fault}", PerformanceWarning, stacklevel=1)
    config = outcome.fastest if outcome.beats_default else outcome.default
    microseconds = {each: round(1e6 * t.median, 2) for each, t in outcome.timings.items()}
    entry = {
        "config": str(config),
        "us": microseconds[config],
        "default_us": microseconds.get(outcome.default),
    }
    tuning.save(device, case, entry if outcome.beats_default else None)
    return {
        "shape": str(case),
        "result": "saved" if outcome.beats_default else "default kept",
        **entry,
        "timed": outcome.timed,
        "rejected": len(outcome.rejected),
        "candidates": outcome.offered,
    }
