"""Runs Commands on a device, one call at a time, reusing whatever was recorded before."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import cycle, pairwise
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary, ref

from vk_sdpa.bounded import Bounded
from vk_sdpa.device.driver import Physical
from vk_sdpa.device.launch import KERNELS, Launch
from vk_sdpa.device.memory import Buffer, Lease, Memory, Place
from vk_sdpa.device.pacing import SUBMISSION_SECONDS, Pacer, Run, whole_runs
from vk_sdpa.device.pipelines import Pipelines
from vk_sdpa.device.staging import Staging, Window
from vk_sdpa.device.workspace import REFUSED, Script, Workspace
from vk_sdpa.errors import DeviceError
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.plan import Commands

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Manager, Sequence
    from vk_sdpa.device.array import DeviceArray

MAX_KEPT = 512  # workspaces, and as many recordings
POLL_MICROSECONDS = 2000  # waking from a blocked wait costs as much as a short call does
POLLS_PER_BLOCKED_WAIT = 1024  # an event does not tell the driver that it may free what it queued
# The FLOP/s that a kernel is trusted with until it has been timed.
CAUTIOUS_SPEED, CAUTIOUS_SOFTWARE_SPEED = 2e10, 5e8
# And the most that one core is believed to reach, on work that may be partly skipped.
CORE_SPEED, SOFTWARE_CORE_SPEED = 2e11, 2e9

# Work for the host while it waits, where it can be, and always before results are read. A retried
# run repeats it. It may allocate arrays, but must run nothing: the workspace is busy.
Chore = Callable[[], object]


class Guess(Protocol):
    """A call that is taken for a cache's last step, and checked while that runs."""

    def write(self, uploads: Staging, result: Window) -> bool:
        """False if the inputs do not fit. The result lies in its window until the next call."""

    def check(self) -> object:
        """A Chore."""


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Recording:
    sequence: Sequence
    script: Script
    uses: set[Buffer]


class Residents(dict[str, "DeviceArray"]):
    """Device arrays that serve call after call."""

    last_recording: ref[Recording] | None = None  # since a search is slow amid a model


class Queue:
    def __init__(
        self, manager: Manager, physical: Physical, info: DeviceInfo, stats: Counter[str]
    ) -> None:
        self._manager, self._info, self._stats = manager, info, stats
        self._workspaces: Bounded[Hashable, Workspace] = Bounded(MAX_KEPT)
        self._scripts: WeakValueDictionary[Hashable, Script] = WeakValueDictionary()
        self._recordings: Bounded[Hashable, Recording] = Bounded(MAX_KEPT)
        # Not a method: the collector might free a cycle in a forked child, and hang in the driver.
        forget = partial(_forget, (self._workspaces, self._recordings))
        self.memory = Memory(manager, info, physical.report["memoryTypes"], stats, forget)
        self.pipelines = Pipelines(manager, stats, info.pins_subgroups)
        software = info.kind == "software"
        self.pacer = Pacer(CAUTIOUS_SOFTWARE_SPEED if software else CAUTIOUS_SPEED)
        self._plausible_speed = info.cores * (SOFTWARE_CORE_SPEED if software else CORE_SPEED)
        # NVIDIA's fences raise an interrupt, which stalls one of the model's threads.
        self._avoids_fences = info.vendor == "nvidia"
        poll = 0 if software else POLL_MICROSECONDS  # a software device needs the core
        polls = [poll] * POLLS_PER_BLOCKED_WAIT
        self._polls = cycle([*polls, 0] if self._avoids_fences else polls)
        self._tick = physical.report["timestampPeriod"] * 1e-9

    def lease(self, size: int, place: Place) -> Lease:
        return self.memory.lease(size, place)

    def run(self, commands: Commands, arrays: Mapping[str, Any], kv_len: int) -> bool:
        """False if an append met a value that the cache cannot hold."""
        if not commands.stages:
            return True
        workspace = self._workspaces.get(commands) or self._new_workspace(commands)
        workspace.uploads.write(arrays)
        recording = self._recordings.get(workspace.recording_key(arrays))
        accepted = self._execute(workspace, recording, arrays, kv_len, None)
        workspace.downloads.read(arrays)
        return accepted

    def rerun(self, commands: Commands, store: Residents, guess: Guess, kv_len: int) -> bool:
        """Runs a cache's step with the least work before the device starts.

        False if the guess does not fit the step, or the append was refused.
        """
        workspace = self._workspaces.get(commands) or self._new_workspace(commands)
        recording = store.last_recording() if store.last_recording else None
        if not (recording and recording.script is workspace.script):
            recording = self._recordings.get(workspace.recording_key(store))
            store.last_recording = ref(recording) if recording else None
        fits = guess.write(workspace.uploads, workspace.downloads.windows["out"])
        return fits and self._execute(workspace, recording, store, kv_len, guess.check)

    def timer(
        self,
        commands: Commands,
        arrays: Mapping[str, Any],
        kv_len: int,
        repeats: int,
        by_stage: bool,
    ) -> Callable[[], list[float]]:
        """Returns a function that repeats a call's dispatches, with a barrier between, and reads
        the device's clock. It gives the seconds of one repeat, whole or stage by stage.
        """
        stages = [whole_runs(replace(commands, stages=(stage,))) for stage in commands.stages]
        timed = stages if by_stage else [[run for runs in stages for run in runs]]

        @lru_cache(1)
        def recorded(workspace: Workspace) -> Sequence:
            launch, sequence = Launch(workspace, arrays), self._manager.sequence(1 + len(timed))
            launch.record_transfers(sequence, workspace.sends)
            sequence.stamp()
            for runs in timed:
                launch.record_runs(sequence, runs * repeats, self.pipelines)
                sequence.barrier(KERNELS, KERNELS)
                sequence.stamp()
            return sequence

        def measure() -> list[float]:
            workspace = self._workspaces.get(commands) or self._new_workspace(commands)
            workspace.uploads.write(arrays)
            workspace.begin(kv_len)
            sequence = recorded(workspace)
            poll = next(self._polls)
            try:
                sequence.submit()
            finally:  # even after Ctrl-C, since its buffers must outlive the work
                sequence.wait(poll)
            ticks = pairwise(sequence.timestamps()[1:])
            return [(end - start) * self._tick / repeats for start, end in ticks]

        return measure

    def _new_workspace(self, commands: Commands) -> Workspace:
        workspace = Workspace(commands, self.memory, self._avoids_fences)
        self._workspaces[commands] = workspace
        return workspace

    def _execute(
        self,
        workspace: Workspace,
        recording: Recording | None,
        arrays: Mapping[str, Any],
        kv_len: int,
        meanwhile: Chore | None,
    ) -> bool:
        workspace.begin(kv_len)
        if recording:
            self._submit(workspace, recording.sequence, meanwhile)
        else:
            self._run_paced(workspace, arrays)
            if meanwhile:  # not sooner, or the pacer would count its time as the device's
                meanwhile()
        if self.memory.needs_trim or self.memory.ended:
            self.memory.trim()
        self._stats["bytes_uploaded"] += workspace.uploads.bytes
        self._stats["bytes_downloaded"] += workspace.downloads.bytes
        return not workspace.status[REFUSED]

    def _run_paced(self, workspace: Workspace, arrays: Mapping[str, Any]) -> None:
        commands, launch = workspace.commands, Launch(workspace, arrays)
        whole = whole_runs(commands)
        if self.pacer.seconds(whole) <= SUBMISSION_SECONDS:
            workspace.script = self._scripts.setdefault(workspace.recorded(), Script())
            key = workspace.recording_key(arrays)
            if key not in self._recordings:
                padded = whole_runs(replace(commands, stages=commands.recorded_stages))
                sequence = self._record(launch, padded, sends=True, fetches=True)
                self._recordings[key] = Recording(sequence, workspace.script, launch.uses)
            self._submit_timed(workspace, self._recordings[key].sequence, whole)
            return
        for number, runs in enumerate(self.pacer.submissions(commands)):
            sequence = self._record(launch, runs, sends=number == 0, fetches=False)
            self._submit_timed(workspace, sequence, runs)
        if workspace.fetches:
            self._submit(workspace, self._record(launch, [], sends=False, fetches=True))

    def _record(self, launch: Launch, runs: list[Run], *, sends: bool, fetches: bool) -> Sequence:
        sequence = self._manager.sequence(0)
        launch.record(sequence, runs, self.pipelines, sends=sends, fetches=fetches)
        self._stats["recordings"] += 1
        return sequence

    def _submit_timed(self, workspace: Workspace, sequence: Sequence, runs: list[Run]) -> None:
        start = perf_counter()
        self._submit(workspace, sequence)
        ceiling = self._plausible_speed if workspace.commands.may_skip_work else math.inf
        self.pacer.observe(runs, perf_counter() - start, ceiling)

    def _submit(
        self, workspace: Workspace, sequence: Sequence, meanwhile: Chore | None = None
    ) -> None:
        workspace.status[workspace.mark] = 0
        poll = 0
        try:
            sequence.submit()
            poll = next(self._polls)
            self._stats["submits"] += 1
            if meanwhile:
                meanwhile()
        finally:
            has_ended = sequence.wait(poll)
        if not (has_ended and (workspace.ends_with_event or workspace.status[workspace.mark])):
            raise DeviceError(
                f"the driver of {self._info.name} dropped the work without an error, as some do "
                "when the GPU is overloaded. Nothing was returned; try the call again."
            )


def _forget(caches: Iterable[dict[Hashable, Any]], buffer: Buffer) -> None:
    for kept in caches:
        for key in [key for key, user in kept.items() if buffer in user.uses]:
            del kept[key]
