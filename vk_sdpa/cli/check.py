"""`vk-sdpa check`"""

import os
import platform
from collections import Counter
from dataclasses import fields
from importlib.metadata import version
from typing import Annotated, Any

import typer

from vk_sdpa.bench import trials
from vk_sdpa.bench.candidates import ROUTES
from vk_sdpa.calls import find_device
from vk_sdpa.cli.output import DeviceOption, JsonOption, print_json, print_rows, progress
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError, DeviceError
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.job import shader_digest

SETTINGS = "VK_SDPA_DEVICE", "VK_SDPA_CONFIG"


def check(
    config: Annotated[
        list[str] | None, typer.Option(help="Check only this config. It can be repeated.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run every route and type against a float64 reference, and print a report for a bug."""
    configs = [Config.parse(text) for text in config] if config else ROUTES
    chosen = find_device(device)
    planned = [trial for each in configs for trial in trials.trials_of(each)]
    rows = []
    with progress(len(planned)) as bar:
        for trial in planned:
            shape = f"{trial.case}{' with options' * trial.with_options}"
            bar.show(f"{trial.config} {shape}")
            finding = trials.run(trial, chosen)
            rows.append({"shape": shape, **finding._asdict(), "config": str(finding.config)})
            bar.advance()

    counts = Counter(row["verdict"] for row in rows)
    if as_json:
        print_json({"system": _system(chosen), "results": rows})
    else:
        for name, value in _system(chosen).items():
            print(f"{name:26} {value}")
        print()
        print_rows([_line(*each) for each in enumerate(rows, 1)], as_json=False)
        print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    if counts["FAILED"]:
        raise DeviceError(f"{counts['FAILED']} of {len(rows)} checks failed. Please report this.")
    if not counts["ok"]:
        raise ArgumentError(f"nothing was checked: {chosen.info.name} can run no such config.")


def build() -> str:
    return f"{version('vk-sdpa')}, shaders {shader_digest()[:12]}"


def _line(number: int, row: dict[str, Any]) -> dict[str, Any]:
    """The short columns come first, to stay together on a narrow terminal."""
    names = "shape", "verdict", "error", "config", "note"
    route = row["config"].partition(",")[0]
    return {"#": number, "route": route, **{name: row[name] for name in names}}


def _system(device: Device) -> dict[str, Any]:
    info = device.info
    return {
        "vk_sdpa": build(),
        "python": f"{platform.python_version()}, numpy {version('numpy')}",
        "platform": platform.platform(),
        **{name: os.environ[name] for name in SETTINGS if name in os.environ},
        **{field.name: getattr(info, field.name) for field in fields(info)},
        "matrices": "; ".join(
            f"{shape}, layout {' '.join(f'{table:x}' for _, table in shape.layout) or 'unknown'}"
            for shape in info.matrices
        )
        or "none",
    }
