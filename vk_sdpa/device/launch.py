"""Commands bound to real buffers: where each lies, and what gets recorded."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from vk_sdpa.device.memory import Buffer, Memory, Place, size_class
from vk_sdpa.device.pacing import Run
from vk_sdpa.device.pipelines import Pipelines
from vk_sdpa.device.staging import Staging
from vk_sdpa.planning.job import BINDINGS, JOB_BYTES
from vk_sdpa.planning.plan import PARAMETERS_BUFFER, STATUS_BUFFER, Binding, Commands
from vk_sdpa.planning.space import BINDING_ALIGNMENT

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Sequence, Span

MAX_DIRECT_BYTES = 256 << 10  # less than this crosses the bus faster than a copy command starts
MAX_BRIEF_FLOPS = 1e8  # milliseconds on the slowest GPU
MAX_WORKGROUPS = 65535  # per dispatch, on any device
# Barriers' stages and accesses. The wider a barrier, the more it costs.
KERNELS = 0x800, 0x20 | 0x40
KERNELS_AND_COPIES = 0x800 | 0x1000, 0x8 | 0x20 | 0x40 | 0x800 | 0x1000
EVERYTHING = KERNELS_AND_COPIES[0] | 0x4000, KERNELS_AND_COPIES[1] | 0x2000
IDLE_BUFFER = "idle"  # for the bindings that a kernel declares and never touches
REFUSED, STARTED, FINISHED = range(3)  # the words of the status buffer
BOUND_BYTES = {PARAMETERS_BUFFER: JOB_BYTES, STATUS_BUFFER: 8}  # kernels never write FINISHED


class Transfer(NamedTuple):
    source: Buffer
    target: Buffer
    size: int


class Launch:
    def __init__(self, commands: Commands, resident: Mapping[str, Buffer], memory: Memory) -> None:
        self.buffers = {**resident, STATUS_BUFFER: memory.borrow(STATUS_BUFFER, Place.HOST, 12)}
        self.buffers[IDLE_BUFFER] = memory.borrow(
            IDLE_BUFFER, Place.DEVICE, len(BINDINGS) * BINDING_ALIGNMENT
        )
        self._binding_bytes = memory.device.max_binding_bytes
        self.sends: list[Transfer] = []
        self.fetches: list[Transfer] = []
        self.sequence: Sequence | None = None  # once the whole of it is known to be short

        written = {view.buffer for view in (*commands.uploads.values(), *commands.zeros)}
        written.add(PARAMETERS_BUFFER)
        read = {view.buffer for view in commands.downloads.values()}
        host_side = {}
        for name, size in commands.sizes.items():
            small = size <= MAX_DIRECT_BYTES
            if name not in written | read:
                self.buffers[name] = memory.borrow(name, Place.DEVICE, size)
            elif memory.unified or (small and name in read):
                host_side[name] = self.buffers[name] = memory.borrow(name, Place.HOST, size)
            elif small and memory.has_inbox:
                host_side[name] = self.buffers[name] = memory.borrow(name, Place.INBOX, size)
            else:
                host = host_side[name] = memory.borrow(name, Place.HOST, size)
                device = self.buffers[name] = memory.borrow(name, Place.DEVICE, size)
                moved = min(size_class(size), host.size, device.size)
                if name in written:
                    self.sends.append(Transfer(host, device, moved))
                else:
                    self.fetches.append(Transfer(device, host, moved))

        self.uses = {*self.buffers.values(), *host_side.values()}
        # Memoryviews, since numpy's code is cold amid a model.
        self._jobs = commands.parameters
        self._parameters = host_side[PARAMETERS_BUFFER].mapped.data[: len(self._jobs)]
        self._kv_lens = self._parameters.cast("i")[:: JOB_BYTES // 4]
        self._zeros = [
            host_side[view.buffer].mapped.data[view.offset * view.dtype.itemsize : view.end]
            for view in commands.zeros
        ]
        self.status = self.buffers[STATUS_BUFFER].mapped.data[:12].cast("I")
        self.uploads = Staging(commands.uploads, host_side)
        self.downloads = Staging(commands.downloads, host_side)
        is_small = self.uploads.is_small and self.downloads.is_small
        self._is_brief = is_small and sum(commands.flops) < MAX_BRIEF_FLOPS
        self.mark = STARTED if self._is_brief else FINISHED
        # Launches that agree on this record the same commands.
        self.recording_key = (
            commands.stages,
            self.mark,
            *self.buffers.items(),
            *self.sends,
            *self.fetches,
        )

    def load(self, arrays: Mapping[str, Any], kv_len: int) -> None:
        """Writes a call's parameters and host arrays. Other launches share their buffers."""
        self._parameters[:] = self._jobs
        for job in range(len(self._kv_lens)):
            self._kv_lens[job] = kv_len
        for counters in self._zeros:
            counters[:] = bytes(len(counters))
        self.status[REFUSED] = 0
        self.uploads.write(arrays)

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
            return self.buffers[IDLE_BUFFER].tensor, slot * BINDING_ALIGNMENT, BINDING_ALIGNMENT
        name, start = binding
        buffer = self.buffers[name]
        most = BOUND_BYTES.get(name, self._binding_bytes)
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
        """
        mark = self.buffers[STATUS_BUFFER].tensor, 4 * self.mark, 4
        bound = {binding.buffer for run in runs for binding in run.dispatch.bindings if binding}
        if self._is_brief and STATUS_BUFFER not in bound:
            sequence.fill(mark, 1)
        self.record_transfers(sequence, self.sends if sends else [])
        self.record_runs(sequence, runs, pipelines)
        self.record_transfers(sequence, self.fetches if fetches else [])
        if not self._is_brief:
            sequence.barrier(KERNELS_AND_COPIES, KERNELS_AND_COPIES)
            sequence.fill(mark, 1)
        sequence.barrier(KERNELS_AND_COPIES, EVERYTHING)
