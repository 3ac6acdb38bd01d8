"""A case's random arrays on a device, to time and to check."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from math import prod
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from vk_sdpa import reference
from vk_sdpa.calls import Request
from vk_sdpa.cases import Case
from vk_sdpa.device.device import Device
from vk_sdpa.device.pacing import SUBMISSION_SECONDS
from vk_sdpa.errors import LimitError, UnsupportedConfig
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.view import F32, I8, DType, Shape
from vk_sdpa.quantized import Quantized

POOL = 1_000_003  # a prime, so that repeating it gives no two rows alike
CHECKED_WHOLE_FLOPS = 2e7
CHECKED_ROWS = 12
COMPILERS = min(os.cpu_count() or 1, 8)
SAMPLE_SECONDS = 0.002  # of repeats in one submission
MAX_REPEATS = 200

Key = TypeVar("Key", bound=Hashable)
Timer = Callable[[], float]


@cache
def _pool(dtype: DType) -> NDArray[Any]:
    values = np.random.default_rng(0).standard_normal(POOL, F32)
    return ((values * 32).clip(-127, 127) if dtype == I8 else values).astype(dtype)


def random_array(shape: Shape, dtype: DType, seed: int) -> NDArray[Any]:
    return np.resize(np.roll(_pool(dtype), 7919 * seed), prod(shape)).reshape(shape)


class Workload:
    def __init__(self, case: Case, device: Device, **options: Any) -> None:
        self.case, self.device, self.options = case, device, {"causal": case.causal, **options}
        seeds = range(3)
        self.host = list(map(random_array, case.shapes, case.dtypes, seeds))
        self.inputs: dict[str, Any] = dict(zip("qkv", map(device.array, self.host), strict=True))
        self.out = device.empty((*case.shapes[0][:3], case.value_dim), case.dtype)
        if case.kv_dtype == I8:  # as a KVCache stores it
            shape = case.batch, case.kv_heads, case.kv_len, 2
            values = (2 + random_array(shape, F32, seed=3) / 8) / 64
            # Uploaded flat, so that each pair is not padded to a whole vector.
            scales = device.array(values.reshape(*shape[:2], -1)).reshape(shape)
            for i, name in enumerate("kv"):
                self.inputs[name] = Quantized(self.inputs[name], scales[..., i : i + 1])

    def request(self, config: Config | str | None) -> Request:
        return Request(self.device, self.inputs, out=self.out, config=config, **self.options)

    def plan(self, config: Config | str | None = None) -> Plan:
        return self.request(config).plan()

    def compile(self, configs: Iterable[Config | str | None]) -> None:
        """Makes these configs' pipelines side by side. A fault shows when its config first runs."""
        plans = []
        for config in configs:
            with suppress(UnsupportedConfig, LimitError):
                plans.append(self.request(config).explain())
        kernels = {dispatch.kernel for plan in plans for dispatch in plan.dispatches}
        with ThreadPoolExecutor(COMPILERS) as pool:
            for kernel in kernels:
                pool.submit(self.device.queue.pipelines.get, kernel)

    def error(self, config: Config | str | None = None) -> float:
        return self.error_of(self.request(config).run)

    def error_of(self, run: Callable[[], object]) -> float:
        """Of what `run` leaves in `out`, against float64."""
        blank = np.broadcast_to(np.array(np.nan, self.case.dtype), self.out.shape)
        self.device.copy(blank, self.out)
        run()
        errors = [
            reference.relative_error(self.out[heads].numpy()[..., rows, :], expected)
            for heads, rows, expected in self._answers
        ]
        return float(np.max(errors))

    @cached_property
    def _answers(self) -> list[tuple[Any, Any, NDArray[np.float64]]]:
        """A small case whole; of a large one, a spread of rows of the first and last KV head."""
        case, group = self.case, self.case.q_heads // self.case.kv_heads
        rows: Any = slice(None)
        parts: list[tuple[Any, Any]] = [(np.s_[:, :], np.s_[:, :])]
        if replace(case, causal=False).flops > CHECKED_WHOLE_FLOPS:
            rows = np.unique(np.linspace(0, case.q_len - 1, CHECKED_ROWS).astype(int))
            parts = [
                (np.s_[entry, head * group : (head + 1) * group], np.s_[entry, head : head + 1])
                for entry, head in {(0, 0), (case.batch - 1, case.kv_heads - 1)}
            ]
        answers = []
        for heads, kv_heads in parts:
            k, v = (_picked(self.inputs[name], kv_heads) for name in "kv")
            options = self._options_of(*heads)
            expected = reference.attention(self.host[0][heads], k, v, rows=rows, **options)
            answers.append((heads, rows, expected))
        return answers

    def _options_of(self, entries: Any, heads: slice) -> dict[str, Any]:
        """The options that give the output of just these batch entries and query heads."""
        case, options = self.case, {**self.options, "return_lse": False}
        for name, index in (("sinks", heads), ("alibi_slopes", heads), ("kv_lengths", entries)):
            if options.get(name) is not None:
                options[name] = np.atleast_1d(options[name])[index]
        if options.get("mask") is not None:
            scores = case.batch, case.q_heads, case.q_len, case.kv_len
            options["mask"] = np.broadcast_to(options["mask"], scores)[entries, heads]
        return options

    @property
    def bound(self) -> float:
        return reference.error_bound(self.case.dtype, self.case.kv_dtype)

    def wall_timer(self, config: Config | str | None = None) -> Timer:
        """Seconds for a whole call on device arrays, Python included."""

        def measure() -> float:
            start = perf_counter()
            self.request(config).run()
            return perf_counter() - start

        return measure

    def timer(self, config: Config | str | None = None) -> Timer:
        """Seconds on the device for one call among repeats."""
        stages = self.stage_timer(config, by_stage=False)
        return lambda: sum(stages())

    def stage_timer(
        self, config: Config | str | None = None, by_stage: bool = True
    ) -> Callable[[], list[float]]:
        wall = self.wall_timer(config)
        wall()
        if wall() > 5 * SUBMISSION_SECONDS:  # too long for one submission, and the host is noise
            return lambda: [wall()]
        request, queue = self.request(config), self.device.queue
        request.run()  # makes any result that is not `out`
        call = request.plan().commands, request.arrays, request.kv_len
        once = sum(queue.timer(*call, 1, by_stage=False)())
        repeats = min(max(int(SAMPLE_SECONDS / once), 1), MAX_REPEATS)
        return queue.timer(*call, repeats, by_stage)


def _picked(array: Any, index: Any) -> Any:
    if isinstance(array, Quantized):
        return Quantized(array.values[index], array.scale[index])
    return array[index]


class Timing(NamedTuple):
    median: float
    spread: float  # the interquartile range over the median


def interleaved(timers: Mapping[Key, Timer], rounds: int) -> dict[Key, Timing]:
    """Takes turns, so that a drifting clock or a warming chip favours none of them."""
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    for _ in range(rounds):
        for key, timer in timers.items():
            samples[key].append(timer())
    return {key: _summary(seconds) for key, seconds in samples.items()}


def _summary(seconds: list[float]) -> Timing:
    low, high = np.percentile(seconds, [25, 75])
    median = statistics.median(seconds)
    return Timing(median, float(high - low) / median)
