"""The buffers that Commands borrow for a call: where each lies, and how the host fills them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from math import prod
from typing import Any, NamedTuple

from vk_sdpa.device.memory import Buffer, Memory, Place, size_class
from vk_sdpa.device.staging import Staging
from vk_sdpa.planning.job import BINDINGS, JOB_BYTES
from vk_sdpa.planning.plan import PARAMETERS_BUFFER, STATUS_BUFFER, Commands
from vk_sdpa.planning.space import BINDING_ALIGNMENT

# Up to these sizes an array crosses the bus sooner without a copy command. Rows that are not whole
# bursts cross it slowly. Inputs gain at any size, if there is room for them.
MAX_DIRECT_BYTES, MAX_DIRECT_RAGGED_BYTES, BURST_BYTES = 1 << 20, 256 << 10, 64
IDLE_BUFFER = "idle"  # for the bindings that a kernel declares and never touches
REFUSED, STARTED, FINISHED = range(3)  # the words of the status buffer


class Transfer(NamedTuple):
    source: Buffer
    target: Buffer
    size: int


class Script:
    """Stands for a value of `Workspace.recorded`, which is too slow to compare in every call."""


class Workspace:
    """It holds none of the caller's arrays, so all the layers of a model share one."""

    def __init__(self, commands: Commands, memory: Memory, avoids_fences: bool) -> None:
        self.commands = commands
        self.buffers = {STATUS_BUFFER: memory.borrow(STATUS_BUFFER, Place.HOST, 12)}
        self.buffers[IDLE_BUFFER] = memory.borrow(
            IDLE_BUFFER, Place.DEVICE, len(BINDINGS) * BINDING_ALIGNMENT
        )
        self.binding_bytes = memory.device.max_binding_bytes
        self.sends: list[Transfer] = []
        self.fetches: list[Transfer] = []

        written = {view.buffer for view in (*commands.uploads.values(), *commands.zeros)}
        written.add(PARAMETERS_BUFFER)
        read = {view.buffer for view in commands.downloads.values()}
        ragged = {
            view.buffer
            for view in (*commands.uploads.values(), *commands.downloads.values())
            if prod(view.shape[-1:]) * view.dtype.itemsize % BURST_BYTES
        }
        host_side = {}
        for name, size in commands.sizes.items():
            small = size <= (MAX_DIRECT_RAGGED_BYTES if name in ragged else MAX_DIRECT_BYTES)
            if name not in written | read:
                self.buffers[name] = memory.borrow(name, Place.DEVICE, size)
            elif memory.unified or (small and name in read):
                host_side[name] = self.buffers[name] = memory.borrow(name, Place.HOST, size)
            elif name in written and (memory.inbox_is_ample or (small and memory.has_inbox)):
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
        self._parameters_buffer = host_side[PARAMETERS_BUFFER]
        self._parameters = self._parameters_buffer.memory[: len(self._jobs)]
        words = self._parameters.cast("i")
        self._job_words = [words[first:] for first in range(0, len(words), JOB_BYTES // 4)]
        self._zeros = []
        for view in commands.zeros:
            span = host_side[view.buffer].memory[view.offset * view.dtype.itemsize : view.end]
            self._zeros.append((span, bytes(len(span))))
        self.status = self.buffers[STATUS_BUFFER].memory[:12].cast("I")
        self.uploads = Staging(commands.uploads, host_side)
        self.downloads = Staging(commands.downloads, host_side)
        is_brief = commands.is_light and self.uploads.is_small and self.downloads.is_small
        # What shows that a submission ran: an event, or else this word of the status.
        self.ends_with_event = is_brief and avoids_fences
        self.mark = STARTED if is_brief else FINISHED
        self.script: Script | None = None  # once the pacer has let it go in one submission

    def recorded(self) -> Hashable:
        """All that a recording of a whole call depends on, but for the caller's device arrays."""
        return (
            self.commands.recorded_stages,
            self.commands.resident,
            self.mark,
            *self.buffers.items(),
            *self.sends,
            *self.fetches,
        )

    def recording_key(self, arrays: Mapping[str, Any]) -> Hashable:
        key: tuple[object, ...] = (self.script,)
        for name in self.commands.resident:
            key += (arrays[name].buffer,)
        return key

    def begin(self, kv_len: int) -> None:
        """Writes a call's parameters. Other workspaces share these buffers."""
        buffer, wanted = self._parameters_buffer, (self._jobs, kv_len)
        if buffer.contents != wanted:  # a model's layers all want the same
            buffer.contents = None
            self._parameters[:] = self._jobs
            for job in self._job_words:
                job[0] = kv_len
            buffer.contents = wanted
        for span, zeros in self._zeros:
            span[:] = zeros
        self.status[REFUSED] = 0
