"""What the device can do at best, measured with ceiling.comp."""

from __future__ import annotations

from time import perf_counter
from typing import NamedTuple

from vk_sdpa.bench.workload import Timer
from vk_sdpa.cases import Case
from vk_sdpa.device.device import Device
from vk_sdpa.planning.builder import Builder
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.fragments import MatrixShape
from vk_sdpa.planning.job import SCRATCH, Kernel, Q
from vk_sdpa.planning.numbers import ceil_div
from vk_sdpa.planning.plan import SCRATCH_BUFFER, Binding
from vk_sdpa.planning.routes.matrix import binary_of
from vk_sdpa.planning.routes.tiling import VEC4_BYTES
from vk_sdpa.planning.view import F16

WORKGROUP, SUBGROUPS = 128, 4
CHAINS, STEPS = 8, 256
SAMPLE_SECONDS = 0.005  # a dispatch's own cost is nothing beside this
SAMPLES = 5
WARM_UP_SECONDS = 0.5
COPY_BYTES = {"discrete": 512 << 20, "software": 16 << 20}  # far past a GPU's caches
USUAL_COPY_BYTES = 128 << 20
PLAIN = Kernel.of("ceiling", {"WORKGROUP": WORKGROUP})


class Ceilings(NamedTuple):
    copy: float  # bytes read and written per second
    f32: float  # FLOP/s
    matrix: float | None  # on the fastest of the device's f16 matrices

    def floor(self, case: Case, config: Config) -> tuple[float, str]:
        """The seconds that `config` would take at the ceiling that binds it, and which that is."""
        arithmetic = case.flops / self.f32, "f32"
        if self.matrix and config.matrix_n:
            arithmetic = case.flops / self.matrix, "matrix"
        return max((case.bytes / self.copy, "copy"), arithmetic)


def measure_ceilings(device: Device) -> Ceilings:
    shapes = [shape for shape in device.info.matrices if shape.dtype == F16]
    for kernel in (PLAIN, *(_matrix_kernel(device, shape) for shape in shapes)):
        device.queue.pipelines.get(kernel)
    warm_up(device)
    return Ceilings(
        copy=_copy_rate(device),
        f32=_arithmetic_rate(device, PLAIN, 2 * 16 * WORKGROUP),
        matrix=max((_matrix_rate(device, shape) for shape in shapes), default=None),
    )


def warm_up(device: Device) -> None:
    """Call this after compiling, and just before timing.

    A GPU lowers its clocks after a second of idling, and light work does not raise them again: an
    H100 then runs 2.4 times slower until it has done some 0.4 s of heavy work.
    """
    if device.info.kind == "software":
        return
    busy, _ = _saturating(device, PLAIN)
    end = perf_counter() + WARM_UP_SECONDS
    while perf_counter() < end:
        busy()


def _matrix_kernel(device: Device, shape: MatrixShape) -> Kernel:
    lanes = device.info.subgroup_size
    constants = {"WORKGROUP": SUBGROUPS * lanes, "SUBGROUP": lanes, **shape.constants}
    return Kernel.of(binary_of("ceiling", shape), constants)


def _matrix_rate(device: Device, shape: MatrixShape) -> float:
    flops_per_link = 2 * shape.m * shape.n * shape.depth * SUBGROUPS
    return _arithmetic_rate(device, _matrix_kernel(device, shape), flops_per_link)


def _copy_rate(device: Device) -> float:
    info = device.info
    size = min(COPY_BYTES.get(info.kind, USUAL_COPY_BYTES), info.max_binding_bytes)
    items = size // VEC4_BYTES
    timer = _timer(device, PLAIN, ceil_div(items, 4 * WORKGROUP), size, items=items)
    return 2 * size / _best(timer)


def _arithmetic_rate(device: Device, kernel: Kernel, flops_per_link: int) -> float:
    """`flops_per_link` is what a workgroup computes in one step of one chain."""
    timer, workgroups = _saturating(device, kernel)
    return workgroups * STEPS * CHAINS * flops_per_link / _best(timer)


def _saturating(device: Device, kernel: Kernel) -> tuple[Timer, int]:
    """Grows the grid until it keeps the device busy for a while, and no longer."""
    workgroups = device.info.cores
    while True:
        size = 4 * workgroups * kernel.workgroup
        timer = _timer(device, kernel, workgroups, size, width=STEPS, scale=0.5)
        if min(timer(), timer()) >= SAMPLE_SECONDS or 2 * size > device.info.max_binding_bytes:
            return timer, workgroups
        workgroups *= 2


def _timer(device: Device, kernel: Kernel, workgroups: int, size: int, **job: float) -> Timer:
    builder = Builder(device.info)
    bindings = {Q: Binding("source", 0), SCRATCH: Binding(SCRATCH_BUFFER, 0)}
    for binding in bindings.values():
        builder.grow(binding.buffer, size)
    builder.dispatch(kernel, bindings, job, workgroups, 1.0)
    stages = device.queue.timer(builder.commands(), {}, 0, 1, by_stage=False)
    return lambda: sum(stages())


def _best(timer: Timer) -> float:
    return min(timer() for _ in range(SAMPLES))
