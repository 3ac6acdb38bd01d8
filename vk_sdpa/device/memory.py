"""Buffers, and the two ways they are reused: a pool for arrays and a workspace for calls."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from vk_sdpa.errors import OutOfMemory
from vk_sdpa.planning.builder import check_allocation
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.numbers import power_of_two, round_up

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Manager, Tensor

DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
MAPPED = HOST_VISIBLE | HOST_COHERENT

SMALLEST_BUFFER = 4 << 10
MAX_POOLED_BYTES, MAX_POOLED_BUFFERS = 256 << 20, 256
MAX_WORKSPACE_BYTES = 1 << 30  # kept between calls


_serials = count()


class Place(Enum):
    DEVICE = "device"  # fastest for kernels
    INBOX = "inbox"  # device memory that the host can write, slowly
    HOST = "host"  # fastest for the host


class Buffer:
    __slots__ = ("__weakref__", "mapped", "place", "serial", "size", "tensor")

    def __init__(self, tensor: Tensor, size: int, place: Place, is_mapped: bool) -> None:
        self.tensor, self.size, self.place = tensor, size, place
        self.serial = next(_serials)
        self.mapped: NDArray[np.uint8] = tensor.mapped() if is_mapped else np.empty(0, np.uint8)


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
        self.returned: deque[Buffer] = deque()  # by finalizers, which may run on any thread
        self.buffers: WeakSet[Buffer] = WeakSet()
        self.needs_trim = self._closed = False
        self._pool: list[Buffer] = []  # oldest first
        self._workspace: dict[tuple[str, Place], Buffer] = {}

        def offered(*choices: int) -> int:
            """The first of these sets of flags that some memory type has, or 0."""
            found = (want for want in choices for has, _ in memory_types if has & want == want)
            return next(found, 0)

        self._flags = {
            Place.DEVICE: DEVICE_LOCAL,
            Place.INBOX: offered(DEVICE_LOCAL | MAPPED),
            Place.HOST: offered(MAPPED | HOST_CACHED, MAPPED),
        }
        self.heap_bytes = max(size for has, size in memory_types if has & DEVICE_LOCAL)
        self.has_inbox = bool(self._flags[Place.INBOX])
        # Kernels then read and write host memory at full speed, so nothing is staged.
        self.unified = device.kind != "discrete" and all(
            has & DEVICE_LOCAL for has, _ in memory_types if has & HOST_VISIBLE
        )

    @property
    def spare_bytes(self) -> int:
        """Held for reuse, and not by any array."""
        return _total_bytes((*self._pool, *self.returned, *self._workspace.values()))

    def take(self, size: int) -> Buffer:
        """A buffer for an array, which gives it back when it dies."""
        self._collect()
        wanted = self._rounded(size)
        fitting = [buffer for buffer in self._pool if buffer.size == wanted]
        if not fitting:
            return self._allocate(wanted, Place.DEVICE)
        # In the order they were made, so that a repeated workload finds its recordings again.
        buffer = min(fitting, key=lambda buffer: buffer.serial)
        self._pool.remove(buffer)
        return buffer

    def borrow(self, name: str, place: Place, size: int) -> Buffer:
        """A buffer for the length of one call. Calls take turns, so they all share these."""
        buffer = self._workspace.get((name, place))
        if buffer is None or buffer.size < size:
            if buffer:
                self._on_release(self._workspace.pop((name, place)))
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

    def give_back(self, buffer: Buffer) -> None:
        if not self._closed:
            self.returned.append(buffer)

    def close(self) -> None:
        """From now on, arrays free their memory as they die."""
        self._closed = True
        self.release_spares()

    def release_spares(self) -> None:
        self._collect()
        spares, self._pool, self._workspace = [*self._pool, *self._workspace.values()], [], {}
        for buffer in spares:
            self._on_release(buffer)

    def _collect(self) -> None:
        if not self.returned:
            return
        while self.returned:
            self._pool.append(self.returned.popleft())
        while len(self._pool) > MAX_POOLED_BUFFERS or _total_bytes(self._pool) > MAX_POOLED_BYTES:
            self._on_release(self._pool.pop(0))

    def _rounded(self, size: int) -> int:
        check_allocation(size, self.device)
        return min(size_class(size), round_up(self.device.max_allocation_bytes, 16))

    def _allocate(self, size: int, place: Place) -> Buffer:
        flags = self._flags[place]
        try:
            tensor = self._manager.tensor(size, flags)
        except OutOfMemory as error:
            raise OutOfMemory(
                f"{self.device.name} has no room for {size:,} bytes of {place.value} memory "
                f"({error}). Free some arrays or caches, or pass smaller ones."
            ) from None
        self._stats["allocations"] += 1
        buffer = Buffer(tensor, size, place, bool(flags & HOST_VISIBLE))
        self.buffers.add(buffer)
        return buffer
