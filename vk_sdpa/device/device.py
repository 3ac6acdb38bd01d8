"""An open Vulkan device, from its choice to its end."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from vk_sdpa import host
from vk_sdpa.bounded import Bounded
from vk_sdpa.device import driver, staging
from vk_sdpa.device.array import DeviceArray
from vk_sdpa.device.disk import DiskCache
from vk_sdpa.device.memory import Place
from vk_sdpa.device.probe import with_layouts
from vk_sdpa.device.queue import Queue
from vk_sdpa.device.shards import ShardedArray
from vk_sdpa.errors import ArgumentError, DeviceError, DeviceLost, OutOfMemory, PerformanceWarning
from vk_sdpa.planning.builder import Array
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.moves import plan_copy
from vk_sdpa.planning.plan import Commands, Plan
from vk_sdpa.planning.view import DTYPES, Shape, View
from vk_sdpa.tracing import untraced

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Manager

MAX_PLANS = 1024
Result = TypeVar("Result")
AnyArray = NDArray[Any] | DeviceArray
Planner = Callable[[DeviceInfo, Mapping[str, Array]], Commands]


class Tally(Counter[str]):
    """Counts at a dict's speed. Counter's own `__delitem__` slows every assignment."""

    __delitem__ = dict.__delitem__  # type: ignore[assignment]


def devices() -> list[DeviceInfo]:
    """Describes every Vulkan device, without opening any."""
    return [physical.info for physical in driver.start()[1]]


class Device:
    """`selector` is an index or part of a name. VK_SDPA_DEVICE gives the default.

    `limits` replaces fields of the device's description, to try a smaller device on this one.
    """

    def __init__(
        self, selector: int | str | None = None, *, limits: Mapping[str, Any] | None = None
    ) -> None:
        if selector is None:
            selector = os.environ.get("VK_SDPA_DEVICE") or None
        manager, found = driver.start()
        physical = found[driver.select([each.info for each in found], selector).index]
        self.identity = physical.identity
        self.disk = DiskCache(self.identity)
        physical.open(manager, self.disk.read("pipelines"))

        self.stats: Counter[str] = Tally()
        self.last_plan: Plan | None = None
        self.plans: Bounded[Hashable, Any] = Bounded(MAX_PLANS)
        self.lock = threading.RLock()
        info = replace(physical.info, **limits or {})
        bindable = min(info.max_binding_bytes, info.max_allocation_bytes)
        info = replace(info, max_binding_bytes=bindable)
        self._queue: Queue | None = Queue(manager, physical, info, self.stats)
        self._ending: tuple[type[DeviceError], str] | None = None
        self.info = with_layouts(info, self._queue, self.disk)
        self._save = weakref.finalize(self, _save_pipelines, manager, self.disk, self.stats)
        _opened.add(self)
        if info.kind == "software" and selector is None:
            _warn_of_software(info.name)

    def __repr__(self) -> str:
        return f"Device({self.info.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees what the device holds. Its arrays free their memory as they die."""
        with self.lock:
            self._save()
            self._end(DeviceError, "was closed. Open another Device.")

    @property
    def queue(self) -> Queue:
        if self._ending:
            kind, what_happened = self._ending
            raise kind(f"{self.info.name} {what_happened}")
        assert self._queue
        return self._queue

    @untraced
    def empty(self, shape: Shape, dtype: Any) -> DeviceArray:
        shape = tuple(int(n) for n in shape)
        if min(shape, default=0) < 0:
            raise ArgumentError(f"the shape {shape} has a negative size.")
        return self.allocate(View.dense(host.dtype_named(dtype, "dtype", DTYPES), shape))

    @untraced
    def array(self, values: Any) -> DeviceArray:
        """A copy of a numpy array or a torch tensor, with its axes in the same order in memory."""
        source = self.own(values, "the array")
        view = described(source).view
        host.dtype_named(view.dtype, "the array", DTYPES)
        result = self.allocate(view.compacted(""))
        self.copy(source, result)
        return result

    def own(self, values: Any, name: str) -> AnyArray:
        """`values` as a host array, or as a DeviceArray that is checked to live here."""
        if not isinstance(values, DeviceArray):
            return host.to_numpy(values, name)
        if values.device is not self:
            values.device.queue  # noqa: B018  # if that device is gone, say so instead
            raise ArgumentError(
                f"{name} lives on another Device ({values.device.info.name}) than the call's "
                f"({self.info.name}). Move it with device.array(x.numpy())."
            )
        return values

    def allocate(self, view: View, place: Place = Place.DEVICE) -> DeviceArray:
        with self.lock:
            return DeviceArray(self, self.guarded(Queue.lease, view.end, place), view)

    def copy(self, source: AnyArray, target: AnyArray) -> None:
        sharded = source if isinstance(source, ShardedArray) else target
        if isinstance(sharded, ShardedArray):
            for shard in sharded.shards:
                self.copy(source[shard.place], target[shard.place])
        else:
            self.run_planned(plan_copy, {"source": source, "target": target})

    def run_planned(self, planner: Planner, arrays: dict[str, AnyArray], kv_len: int = 0) -> bool:
        with self.lock:
            key = plan_key(planner, arrays)
            commands = self.plans.get(key)
            if commands is None:
                commands = self.plans[key] = planner(self.info, all_described(arrays))
            return self.run(commands, arrays, kv_len)

    def run_attention(self, plan: Plan, arrays: dict[str, AnyArray], kv_len: int) -> bool:
        accepted = self.run(plan.commands, arrays, kv_len)
        self.count_call(plan)
        return accepted

    def count_call(self, plan: Plan) -> None:
        self.last_plan = plan
        self.stats[plan.route] += 1

    def run(self, commands: Commands, arrays: dict[str, AnyArray], kv_len: int) -> bool:
        """Adds the results that `commands` makes to `arrays`. False if an append was refused.

        The caller holds the lock.
        """
        for name, view in commands.results.items():
            if name in commands.downloads:
                arrays[name] = host.empty(view.shape, view.dtype, like=arrays.get("q"))
            else:
                arrays[name] = self.allocate(view)
        return self.guarded(Queue.run, commands, arrays, kv_len)

    def guarded(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `work(queue, *arguments)`, and deals with a shortage of memory or a lost device."""
        queue = self.queue
        try:
            try:
                return work(queue, *arguments)
            except OutOfMemory:
                pass
            queue.memory.release_spares()
            return work(queue, *arguments)
        except DeviceLost as error:
            self._save.detach()
            self._end(
                DeviceLost,
                f"was lost ({error}), with every array and cache on it. Make those again; the "
                "next call opens the device anew.",
            )
        return work(self.queue, *arguments)  # raises the loss

    def _end(self, kind: type[DeviceError], what_happened: str) -> None:
        if not self._ending:
            self.queue.memory.close()
            self._ending, self._queue = (kind, what_happened), None
            self.plans.clear()
        for selector in [selector for selector, device in _shared.items() if device is self]:
            del _shared[selector]

    def _abandon(self) -> None:
        """In a forked child, whose copies of the Vulkan objects are still the parent's."""
        self._save.detach()
        if self._queue:
            never_freed = (self._queue, list(self._queue.memory.buffers))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(never_freed))
        self.lock = threading.RLock()
        self._ending = (
            DeviceError,
            "was opened before this process forked, and Vulkan does not survive a fork. Start "
            "workers with the 'spawn' method.",
        )


def plan_key(settings: Hashable, arrays: Mapping[str, Any]) -> tuple[Any, ...]:
    """All that a plan depends on. It is flat, because that is quickest to make and to look up."""
    key: list[Any] = [settings]
    for name, array in arrays.items():
        if type(array) is np.ndarray:
            key += name, array.dtype, array.shape, array.strides
        elif isinstance(array, DeviceArray):
            key += name, array.view, id(array.device)
        else:
            key += name, type(array)
    return tuple(key)


def all_described(arrays: Mapping[str, AnyArray]) -> dict[str, Array]:
    return {name: described(array) for name, array in arrays.items()}


def described(array: AnyArray) -> Array:
    if isinstance(array, DeviceArray):
        return Array(array.view, on_host=False)
    dtype, shape, strides = array.dtype, array.shape, array.strides
    # Staging only needs the order of the axes, so a stride that splits an element may be rounded.
    steps = tuple(-(-step // dtype.itemsize) for step in strides)
    return Array(
        View(dtype.newbyteorder("=") if not dtype.isnative else dtype, shape, steps), on_host=True
    )


_opened: weakref.WeakSet[Device] = weakref.WeakSet()
_shared: dict[int | str | None, Device] = {}
_sharing = threading.Lock()
_warned_of_software: set[str] = set()


def default_device(selector: int | str | None = None) -> Device:
    """The device that calls share when they are given no Device of their own."""
    if device := _shared.get(selector):
        return device
    with _sharing:
        if selector not in _shared:
            opened = Device(selector)
            # Two spellings of one GPU must share its arrays.
            same = (each for each in _shared.values() if each.info.index == opened.info.index)
            _shared[selector] = next(same, opened)
        return _shared[selector]


def _warn_of_software(name: str) -> None:
    if name not in _warned_of_software:
        _warned_of_software.add(name)
        warnings.warn(
            f"no GPU was found, so vk_sdpa runs on a software Vulkan driver, {name}. It is exact "
            "but slow. If there is a GPU, install its Vulkan driver.",
            PerformanceWarning,
            stacklevel=_callers_level(),
        )


def _callers_level() -> int:
    """The stacklevel of the innermost frame that is not ours."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    return next((n for n, name in enumerate(modules) if name.partition(".")[0] != "vk_sdpa"), 1)


def _save_pipelines(manager: Manager, disk: DiskCache, stats: Counter[str]) -> None:
    if stats["pipelines"]:
        disk.write("pipelines", manager.pipeline_cache())


def _before_exit() -> None:
    """Stops other threads at the door, since Python would kill them inside the driver."""
    for device in list(_opened):
        device.lock.acquire()


def _after_fork() -> None:
    staging.copiers.cache_clear()
    for device in _opened:
        device._abandon()


atexit.register(_before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
