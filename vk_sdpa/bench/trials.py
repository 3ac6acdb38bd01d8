"""Runs each route on each type against the reference, for `vk-sdpa check`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vk_sdpa.bench.workload import Workload, random_array
from vk_sdpa.cases import Case
from vk_sdpa.device.device import Device
from vk_sdpa.errors import DeviceError, UnsupportedConfig
from vk_sdpa.planning import routes
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.view import F32

# Lengths that fill several blocks, and end within one.
SHAPES = {"decode": "2,8/2,1x701,64", "small": "37,4/2,13x13,8,causal"}
USUAL_SHAPE = "1,4/2,71x151,64,causal"
TYPES = "f32", "f16", "bf16", "int8"


class Trial(NamedTuple):
    config: Config
    case: Case
    with_options: bool = False


class Finding(NamedTuple):
    verdict: str  # "ok", "FAILED" or "skipped"
    config: Config
    error: float | None = None
    note: str = ""


def trials_of(config: Config) -> list[Trial]:
    shape = SHAPES.get(config.route, USUAL_SHAPE)
    by_type = [Trial(config, Case.parse(f"{shape},{name}")) for name in TYPES]
    return [*by_type, Trial(config, Case.parse(shape), with_options=True)]


def run(trial: Trial, device: Device) -> Finding:
    """Plans from the device's description alone, so that no stored verdict spares a kernel."""
    config, case = trial.config, trial.case
    try:
        routes.tile(case.call().problem, device.info, config)
        workload = Workload(case, device, **(_options(case) if trial.with_options else {}))
        request = workload.request(config)
        plan = request.explain(device.info)
        config = plan.config
        error = workload.error_of(lambda: device.run(plan.commands, request.arrays, case.kv_len))
    except UnsupportedConfig as objection:
        return Finding("skipped", config, note=str(objection))
    except DeviceError as failure:
        return Finding("FAILED", config, note=str(failure))
    if error < workload.bound:
        return Finding("ok", config, error)
    return Finding("FAILED", config, error, f"the bound is {workload.bound:.0e}")


def _options(case: Case) -> dict[str, Any]:
    by_head = np.linspace(0.01, 0.1, case.q_heads)
    return {
        "mask": random_array((case.q_len, case.kv_len), F32, 4) > -1,
        "window": (case.kv_len // 2, 0),
        "softcap": 5.0,
        "sinks": 10 * by_head,
        "alibi_slopes": by_head,
        "kv_lengths": [case.kv_len - 2] * case.batch,
    }
