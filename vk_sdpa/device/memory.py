"""Buffers, and the two ways they are reused: a pool for arrays and a workspace for calls."""

from __future__ import annotations

from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import lru_cache
from itertools import chain, count
from typing import TYPE_CHECKING
from weakref import WeakSet, ref

from vk_sdpa.errors import OutOfMemory
from vk_sdpa.planning.builder import check_allocation
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.numbers import power_of_two, round_up

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Manager, Tensor

DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
MAPPED = HOST_VISIBLE | HOST_COHERENT
INBOX_FLAGS = DEVICE_LOCAL | MAPPED

SMALLEST_BUFFER, MAX_DOUBLED_BYTES = 4 << 10, 8 << 20
MAX_POOLED_BYTES, MAX_POOLED_BUFFERS = 256 << 20, 256
MAX_WORKSPACE_BYTES = 1 << 30  # kept between calls


_serials = count()


class Place(StrEnum):
    DEVICE = "device"  # fastest for kernels
    INBOX = "inbox"  # device memory that the host can write, slowly
    HOST = "host"  # fastest for the host


class Buffer:
    __slots__ = ("__weakref__", "contents", "memory", "place", "serial", "size", "tensor")

    def __init__(self, tensor: Tensor, size: int, place: Place, is_mapped: bool) -> None:
        self.tensor, self.size, self.place = tensor, size, place
        self.serial = next(_serials)
        self.contents: object = None  # what the host last wrote, for users that skip repeats
        self.memory = tensor.mapped().data if is_mapped else memoryview(b"")


class Lease:
    """Shared by an array and its views. When the last of them dies, the buffer is pooled."""

    __slots__ = ("__weakref__", "buffer")
    buffer: Buffer


@lru_cache(1024)
def size_class(size: int) -> int:
    """Rounds up by at most an eighth, so that sizes repeat."""
    return max(round_up(size, max(power_of_two(size) // 16, 1)), SMALLEST_BUFFER)


def _total_bytes(buffers: Iterable[Buffer]) -> int:
    return sum([buffer.size for buffer in buffers])


class Memory:
    """`on_release` hears of each buffer that is given up, so that nothing else keeps it alive."""

    def __init__(
        self,
        manager: Manager,
        device: DeviceInfo,
        memory_types: list[tuple[int, int]],
        stats: Counter[str],
        on_release: Callable[[Buffer], None],
    ) -> None:
        self.device = device
        self._manager, self._stats, self._on_release = manager, stats, on_release
        self._lent: dict[ref[Lease], Buffer] = {}
        self.ended: deque[ref[Lease]] = deque()  # leases may end on any thread
        self.buffers: WeakSet[Buffer] = WeakSet()
        self.needs_trim = False
        self._pool: dict[tuple[int, Place], list[Buffer]] = {}  # the longest unused first
        self._largest = round_up(device.max_allocation_bytes, 16)
        self._workspace: dict[tuple[str, Place], Buffer] = {}

        def offered(*choices: int) -> int:
            """The first of these sets of flags that some memory type has, or 0."""
            found = (want for want in choices for has, _ in memory_types if has & want == want)
            return next(found, 0)

        self._flags = {
            Place.DEVICE: DEVICE_LOCAL,
            Place.INBOX: offered(INBOX_FLAGS),
            Place.HOST: offered(MAPPED | HOST_CACHED, MAPPED),
        }
        self.heap_bytes = max(size for has, size in memory_types if has & DEVICE_LOCAL)
        self.has_inbox = bool(self._flags[Place.INBOX])
        # Without a resizable BAR, it is a window of 256 MB that other programs share.
        self.inbox_is_ample = any(
            has & INBOX_FLAGS == INBOX_FLAGS and size == self.heap_bytes
            for has, size in memory_types
        )
        # Kernels then read and write host memory at full speed, so nothing is staged.
        self.unified = device.kind != "discrete" and all(
            has & DEVICE_LOCAL for has, _ in memory_types if has & HOST_VISIBLE
        )

    @property
    def spare_bytes(self) -> int:
        """Held for reuse, and not by any array."""
        return _total_bytes((*self._spares(), *(self._lent[lease] for lease in self.ended)))

    def lease(self, size: int, place: Place) -> Lease:
        if self.ended:
            self._collect()
        size, lease = self._rounded(size), Lease()
        fitting = self._pool.get((size, place))
        lease.buffer = fitting.pop() if fitting else self._allocate(size, place)
        self._lent[ref(lease, self.ended.append)] = lease.buffer
        return lease

    def borrow(self, name: str, place: Place, size: int) -> Buffer:
        """A buffer for the length of one call. Calls take turns, so they all share these."""
        buffer = self._workspace.get((name, place))
        if buffer is None or buffer.size < size:
            if buffer:
                self._on_release(self._workspace.pop((name, place)))
            # A new buffer voids its recordings, so small ones grow in long strides.
            if size <= min(MAX_DOUBLED_BYTES, self._largest // 2):
                size = power_of_two(size)
            buffer = self._workspace[name, place] = self._allocate(self._rounded(size), place)
            self.needs_trim = True
        return buffer

    def trim(self) -> None:
        """Call between calls."""
        self._collect()
        if not self.needs_trim:
            return
        self.needs_trim = False
        while _total_bytes(self._workspace.values()) > MAX_WORKSPACE_BYTES:
            largest = max(self._workspace, key=lambda key: self._workspace[key].size)
            self._on_release(self._workspace.pop(largest))

    def close(self) -> None:
        """From now on, arrays free their memory as they die."""
        self.release_spares()
        self._lent.clear()

    def release_spares(self) -> None:
        self._collect()
        spares, self._pool, self._workspace = self._spares(), {}, {}
        for buffer in spares:
            self._on_release(buffer)

    def _spares(self) -> list[Buffer]:
        return [*chain(*self._pool.values()), *self._workspace.values()]

    def _collect(self) -> None:
        """Pools the buffers of dead arrays."""
        pool = {kind: fitting for kind, fitting in self._pool.items() if fitting}
        while self.ended:
            buffer = self._lent.pop(self.ended.popleft())
            kind = buffer.size, buffer.place
            fitting = pool[kind] = pool.pop(kind, [])
            # They leave in the order they were made, so repeated work finds its recordings again.
            insort(fitting, buffer, key=lambda each: -each.serial)
        self._pool = pool
        number = sum(map(len, pool.values()))
        total = sum(size * len(fitting) for (size, _), fitting in pool.items())
        for (size, _), fitting in pool.items():
            while fitting and (number > MAX_POOLED_BUFFERS or total > MAX_POOLED_BYTES):
                number, total = number - 1, total - size
                self._on_release(fitting.pop(0))

    def _rounded(self, size: int) -> int:
        check_allocation(size, self.device)
        return min(size_class(size), self._largest)

    def _allocate(self, size: int, place: Place) -> Buffer:
        flags = self._flags[place]
        try:
            tensor = self._manager.tensor(size, flags)
        except OutOfMemory as error:
            raise OutOfMemory(
                f"{self.device.name} has no room for {size:,} bytes of {place} memory "
                f"({error}). Free some arrays or caches, or pass smaller ones."
            ) from None
        self._stats["allocations"] += 1
        buffer = Buffer(tensor, size, place, bool(flags & HOST_VISIBLE))
        self.buffers.add(buffer)
        return buffer
