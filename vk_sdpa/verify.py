"""Checks each kernel on a small known answer before its first use, because drivers miscompile."""

from __future__ import annotations

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from vk_sdpa import reference
from vk_sdpa.device.device import Device
from vk_sdpa.device.disk import MAX_KNOWN_FILES
from vk_sdpa.errors import CompileError, PerformanceWarning
from vk_sdpa.planning.numbers import ceil_div
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.problem import Problem, Varies
from vk_sdpa.planning.routes import small
from vk_sdpa.planning.routes.tiling import Tiling
from vk_sdpa.planning.schedule import option_constants
from vk_sdpa.planning.view import BOOL, FLOATS, DType, Shape
from vk_sdpa.quantized import Quantized

PASSED, FAILED = b"passed", b"failed"


def verdict(device: Device, problem: Problem, tiling: Tiling) -> bool | None:
    """None until the kernel has been tried on this device and driver."""
    stored = device.disk.read(_name(problem, tiling))
    return stored == PASSED if stored else None


def passes(device: Device, plan: Plan, attend: Callable[..., Any]) -> bool:
    """`attend` is attention without this check."""
    problem, tiling = plan.problem, plan.choice.tiling
    known = verdict(device, problem, tiling)
    if known is not None or not plan.dispatches:
        return known is not False

    (q, k, v), options = _known_problem(problem, tiling)
    before = device.stats.copy()
    try:
        out = attend(device, q, k, v, config=tiling.config, **options)
        error = reference.relative_error(out, reference.attention(q, k, v, **options))
        passed = error < reference.error_bound(problem.q_dtype, problem.k_dtype, problem.v_dtype)
        fault = f"an error of {error:.1e} on a known answer"
    except CompileError as refusal:
        passed, fault = False, str(refusal)
    finally:
        # The trial is none of the caller's traffic.
        device.stats -= Counter(
            {name: n for name, n in (device.stats - before).items() if name != "pipelines"}
        )
    device.disk.write(_name(problem, tiling), PASSED if passed else FAILED)
    if not passed:
        warnings.warn(
            f"{device.identity} fails with the kernel {tiling.config} ({fault}), so that is no "
            "longer used. Please report this with the output of `vk-sdpa check`.",
            PerformanceWarning,
            stacklevel=2,
        )
    return passed


def _name(problem: Problem, tiling: Tiling) -> str:
    dtypes = (problem.q_dtype, problem.k_dtype, problem.v_dtype, problem.mask_dtype)
    constants = tiling.constants | option_constants(problem)
    return _name_of_variant(tiling.shader, tuple(constants.items()), *dtypes)


@lru_cache(MAX_KNOWN_FILES)  # every new shape asks about each of its candidates
def _name_of_variant(*variant: Hashable) -> str:
    return f"verdicts/{hashlib.sha256(repr(variant).encode()).hexdigest()[:20]}"


def _known_problem(problem: Problem, tiling: Tiling) -> tuple[list[Any], dict[str, Any]]:
    """Random inputs for the same kernel, that fill more than a block on each axis."""
    random = np.random.default_rng(0)
    group, block_q, block_kv = 2, tiling.block_q, tiling.constants["BLOCK_KV"]
    queries, keys = ceil_div(block_q + 1, group), max(2 * block_kv, 128) + 3
    if tiling.config.route == "small":
        queries, keys = min(queries, small.MAX_LENGTH), max(min(block_kv, small.MAX_LENGTH) - 1, 1)

    def operand(
        dtype: DType, shape: Shape, scale: Varies = Varies.ABSENT, zero: Varies = Varies.ABSENT
    ) -> Any:
        if dtype in FLOATS:
            return random.uniform(-1, 2, shape).astype(dtype)
        shapes = {
            Varies.PER_TOKEN: (keys, 1),
            Varies.PER_CHANNEL: shape[-1:],
            Varies.PER_ELEMENT: shape[-2:],
        }
        zero_point = random.integers(1, 9, shapes[zero]) if zero else 0
        return Quantized(
            random.integers(0, 127, shape).astype(dtype),
            random.uniform(0.01, 0.02, shapes[scale]),
            zero_point,
        )

    arrays = [
        operand(problem.q_dtype, (1, group, queries, problem.head_dim)),
        operand(problem.k_dtype, (1, 1, keys, problem.head_dim), problem.k_scale, problem.k_zero),
        operand(problem.v_dtype, (1, 1, keys, problem.value_dim), problem.v_scale, problem.v_zero),
    ]
    options: dict[str, Any] = {
        "causal": True,
        "softcap": problem.softcap and max(problem.softcap, 1.0),
    }
    if problem.mask_dtype is not None:
        entries = random.uniform(-1, 2, (queries, keys))
        options["mask"] = (
            entries > 0 if problem.mask_dtype == BOOL else entries.astype(problem.mask_dtype)
        )
    if problem.has_slopes:
        options["alibi_slopes"] = [0.01, 0.02]
    if problem.has_lengths:
        options["kv_lengths"] = [keys - 1]
    return arrays, options
