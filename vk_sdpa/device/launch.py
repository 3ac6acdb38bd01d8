"""A workspace joined with the caller's device arrays, and what gets recorded."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import starmap
from typing import TYPE_CHECKING, Any

from vk_sdpa.device.memory import Buffer
from vk_sdpa.device.pacing import Run
from vk_sdpa.device.pipelines import Pipelines
from vk_sdpa.device.workspace import FINISHED, IDLE_BUFFER, STARTED, Transfer, Workspace
from vk_sdpa.planning.job import JOB_BYTES
from vk_sdpa.planning.plan import PARAMETERS_BUFFER, STATUS_BUFFER, Binding
from vk_sdpa.planning.space import BINDING_ALIGNMENT

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Sequence, Span

MAX_WORKGROUPS = 65535  # per dispatch, on any device
# Barriers' stages and accesses. The wider a barrier, the more it costs.
KERNELS = 0x800, 0x20 | 0x40
KERNELS_AND_COPIES = 0x800 | 0x1000, 0x8 | 0x20 | 0x40 | 0x800 | 0x1000
EVERYTHING = KERNELS_AND_COPIES[0] | 0x4000, KERNELS_AND_COPIES[1] | 0x2000
BOUND_BYTES = {PARAMETERS_BUFFER: JOB_BYTES, STATUS_BUFFER: 8}  # kernels never write FINISHED


class Launch:
    def __init__(self, workspace: Workspace, arrays: Mapping[str, Any]) -> None:
        resident = {name: arrays[name].buffer for name in workspace.commands.resident}
        self.workspace = workspace
        self._buffers: dict[str, Buffer] = resident | workspace.buffers
        self.uses = {*resident.values(), *workspace.uses}

    def record_transfers(self, sequence: Sequence, transfers: list[Transfer]) -> None:
        if transfers:
            sequence.barrier(KERNELS_AND_COPIES, KERNELS_AND_COPIES)
            for source, target, size in transfers:
                sequence.copy((source.tensor, 0, size), (target.tensor, 0, size))
            sequence.barrier(KERNELS_AND_COPIES, KERNELS_AND_COPIES)

    def record_runs(self, sequence: Sequence, runs: list[Run], pipelines: Pipelines) -> None:
        """The caller adds the barrier after the last."""
        for number, run in enumerate(runs, 1):
            dispatch, end = run.dispatch, run.first + run.workgroups
            pipeline, spans = (
                pipelines.get(dispatch.kernel),
                list(starmap(self._span, enumerate(dispatch.bindings))),
            )
            for first in range(run.first, end, MAX_WORKGROUPS):
                if first > run.first:  # one run's dispatches may share counters
                    sequence.barrier(KERNELS, KERNELS)
                sequence.dispatch(pipeline, spans, min(end - first, MAX_WORKGROUPS), first)
            if run.ends_stage and number < len(runs):
                sequence.barrier(KERNELS, KERNELS)

    def _span(self, slot: int, binding: Binding | None) -> Span:
        if binding is None:  # a range of its own, or validation would see a hazard
            return self._buffers[IDLE_BUFFER].tensor, slot * BINDING_ALIGNMENT, BINDING_ALIGNMENT
        name, start = binding
        buffer = self._buffers[name]
        most = BOUND_BYTES.get(name, self.workspace.binding_bytes)
        return buffer.tensor, start, min(buffer.size - start, most)

    def record(
        self,
        sequence: Sequence,
        runs: list[Run],
        pipelines: Pipelines,
        *,
        sends: bool,
        fetches: bool,
    ) -> None:
        """Some drivers cancel work and report success, so a submission also sets the mark.

        Long work sets it last. Work too brief for any watchdog can only be dropped whole, and
        sets it first, which spares the wait for the kernels to drain. An append does that itself.
        An event needs no mark beside it.
        """
        workspace, status = self.workspace, self._buffers[STATUS_BUFFER].tensor
        bound = {binding.buffer for run in runs for binding in run.dispatch.bindings if binding}
        is_marked = workspace.ends_with_event or STATUS_BUFFER in bound
        if workspace.mark == STARTED and not is_marked:
            sequence.fill((status, 4 * STARTED, 4), 1)
        self.record_transfers(sequence, workspace.sends if sends else [])
        self.record_runs(sequence, runs, pipelines)
        self.record_transfers(sequence, workspace.fetches if fetches else [])
        if workspace.mark == FINISHED:
            sequence.barrier(KERNELS_AND_COPIES, KERNELS_AND_COPIES)
            sequence.fill((status, 4 * FINISHED, 4), 1)
        sequence.barrier(KERNELS_AND_COPIES, EVERYTHING)
        if workspace.ends_with_event:
            sequence.end_with_event()
