"""Collects dispatches, their jobs and their buffers into Commands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from vk_sdpa.errors import LimitError
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.job import BINDINGS, JOB, JOB_BYTES, Kernel, pack_job
from vk_sdpa.planning.numbers import ceil_div, round_up
from vk_sdpa.planning.plan import PARAMETERS_BUFFER, Binding, Commands, Dispatch
from vk_sdpa.planning.space import MAX_JOBS, TooLarge
from vk_sdpa.planning.view import VECTOR_BYTES, WORD_BYTES, View

SHARDED = "sharded"  # the buffer of an array in shards, which no kernel can bind
SHORT_ROW_BYTES = 64  # padding shorter rows would cost the host more than vectors gain


class Array(NamedTuple):
    """One of the caller's arrays."""

    view: View
    on_host: bool


class Builder:
    def __init__(self, device: DeviceInfo, shift: int = 0) -> None:
        """`shift` moves every query's position, in a piece of a larger call."""
        self.device, self._shift = device, shift
        self.may_skip_work = False
        self._stages: list[list[Dispatch]] = [[]]
        self._jobs: list[bytes] = []
        self._flops: list[float] = []
        self._uploads: dict[str, View] = {}
        self._zeros: list[View] = []
        self._downloads: dict[str, View] = {}
        self._results: dict[str, View] = {}
        self._resident: list[str] = []
        self._sizes: dict[str, int] = {}

    def read(self, name: str, array: Array, row_bytes: int | None = None) -> View:
        """Where kernels find an input."""
        if not array.on_host:
            return self._in_place(name, array.view)
        return self.upload(name, array.view.compacted(name, row_bytes or _row_bytes(array.view)))

    def write(self, name: str, array: Array, *, is_new: bool = False) -> View:
        """Where kernels put a result. A new one is made for each call."""
        if is_new:
            self._results[name] = array.view
        if not array.on_host:
            return self._in_place(name, array.view)
        self._downloads[name] = self.reserve(array.view.compacted(name, _row_bytes(array.view)))
        return self._downloads[name]

    def upload(self, name: str, view: View) -> View:
        self._uploads[name] = self.reserve(view)
        return self._uploads[name]

    def zeros(self, view: View) -> View:
        self._zeros.append(self.reserve(view))
        return self._zeros[-1]

    def reserve(self, view: View) -> View:
        """Places `view` after whatever its buffer holds already."""
        start = round_up(self._sizes.get(view.buffer, 0), VECTOR_BYTES)
        view = view._replace(offset=start // view.dtype.itemsize)
        self.grow(view.buffer, max(view.end, start))
        return view

    def grow(self, buffer: str, size: int) -> None:
        check_allocation(size, self.device)
        self._sizes[buffer] = max(size, self._sizes.get(buffer, 0))

    def _in_place(self, name: str, view: View) -> View:
        if view.buffer == SHARDED:
            raise TooLarge(f"{name} lies in several allocations. Pass its .numpy() instead.")
        if name not in self._resident:
            self._resident.append(name)
        return view._replace(buffer=name)

    def dispatch(
        self,
        kernel: Kernel,
        bindings: Mapping[int, Binding],
        job: Mapping[str, Any],
        workgroups: int,
        flops: float,
    ) -> None:
        if len(self._jobs) == MAX_JOBS:
            raise LimitError(
                f"the call would take more than {MAX_JOBS:,} dispatches on {self.device.name}. "
                "Pass contiguous arrays, or fewer of them at once."
            )
        bindings = {**bindings, JOB: Binding(PARAMETERS_BUFFER, JOB_BYTES * len(self._jobs))}
        slots = tuple(bindings.get(slot) for slot in BINDINGS)
        self._stages[-1].append(Dispatch(kernel, slots, workgroups, len(self._jobs)))
        first_position = job.get("first_position", 0) + self._shift
        self._jobs.append(pack_job({**job, "first_position": first_position}))
        self._flops.append(flops)

    def dispatch_items(
        self,
        kernel: Kernel,
        bindings: Mapping[int, Binding],
        job: Mapping[str, Any],
        lines: int,
        chunks: int,
        elements: int,
        team: int = 1,
    ) -> None:
        """For a kernel that gives a team each chunk of `elements` in each KV head's lines."""
        items = job["pairs"] * lines * chunks
        job = {**job, "items": items, "row_blocks": lines, "chunks": chunks}
        workgroups = ceil_div(items * team, kernel.workgroup)
        self.dispatch(kernel, bindings, job, workgroups, flops=4.0 * items * elements)

    def barrier(self) -> None:
        if self._stages[-1]:
            self._stages.append([])

    def commands(self, *, pads_grids: bool = False) -> Commands:
        return Commands(
            stages=tuple(tuple(stage) for stage in self._stages if stage),
            flops=tuple(self._flops),
            may_skip_work=self.may_skip_work,
            parameters=b"".join(self._jobs),
            uploads=self._uploads,
            zeros=tuple(self._zeros),
            downloads=self._downloads,
            resident=tuple(self._resident),
            sizes={**self._sizes, PARAMETERS_BUFFER: JOB_BYTES * len(self._jobs)},
            results=self._results,
            pads_grids=pads_grids,
        )


def check_allocation(size: int, device: DeviceInfo) -> None:
    if size > device.max_allocation_bytes:
        raise TooLarge(
            f"an array of {size:,} bytes is more than the {device.max_allocation_bytes:,} that "
            f"{device.name} allocates at once. Keep it on the host, where calls take it piece by "
            "piece, or split it by batch or heads."
        )


def _row_bytes(view: View) -> int:
    inner = view.shape[-2 if view.transposed else -1] if view.shape else 1
    return VECTOR_BYTES if inner * view.dtype.itemsize >= SHORT_ROW_BYTES else WORD_BYTES
