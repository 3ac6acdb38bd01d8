"""Where to cut a call, so that each array of a piece fits one allocation.

A piece is then planned like any call: its Space cuts it into regions that fit the bindings.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise, product

from vk_sdpa.planning.builder import SHARDED, Array
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.placement import PER_HEAD, SCALES
from vk_sdpa.planning.space import (
    BATCH,
    HEAD,
    KEY,
    MEMBER,
    QUERY,
    Region,
    bindable_bytes,
    check_count,
    halved,
)
from vk_sdpa.planning.view import F32, VECTOR_BYTES, Shape

PIECE_BYTES = 64 << 20  # of each host array, so that all of them fit the workspace that is kept

# The axes that follow an array's batch axes. MEMBER stands for query heads, and None for channels.
AXES: dict[str, tuple[int | None, ...]] = {
    **dict.fromkeys(("q", "out"), (MEMBER, QUERY, None)),
    **dict.fromkeys(("k", "v", *SCALES), (HEAD, KEY, None)),
    **dict.fromkeys(("new_k", "new_v"), (HEAD, QUERY, None)),
    **dict.fromkeys(PER_HEAD, (MEMBER,)),
    "mask": (MEMBER, QUERY, KEY),
    "lse": (MEMBER, QUERY),
    "lengths": (),
}


class Cuts:
    """Over (*batch, head, member, query, key). Keys are cut last, because that needs a merge.

    There is also a cut at each of `shard_starts`, which are (batch entry, head) pairs.
    """

    def __init__(
        self,
        sizes: Shape,
        arrays: Mapping[str, Array],
        device: DeviceInfo,
        shard_starts: Iterable[tuple[int, int]] = (),
    ) -> None:
        self.sizes, self._steps = sizes, [max(size, 1) for size in sizes]
        scales = len(arrays.keys() & SCALES)
        for name, array in arrays.items():
            if array.view.buffer != SHARDED:
                self._fit(name, array, _budget(name, array, device, scales))
        check_count(sizes, self._steps)
        starts = [set(range(0, size, step)) for size, step in zip(sizes, self._steps, strict=True)]
        for entry, head in shard_starts:
            starts[BATCH].add(entry)
            starts[HEAD].add(head)
        *self._rows, keys = map(_ranges, starts, sizes)
        self.key_ranges = keys or [range(0)]

    def row_regions(self) -> Iterator[Region]:
        """Ranges over every axis but the keys."""
        return product(*self._rows)

    def index(self, name: str, shape: Shape, region: Region) -> tuple[slice, ...]:
        """Picks a region out of an array. Axes that broadcast stay as they are."""
        spans: dict[int | None, slice] = {
            axis: slice(region[axis].start, region[axis].stop) for axis in range(-len(region), 0)
        }
        # Members are cut only once heads cannot be, so the query heads of a region are adjacent.
        heads, members, group = region[HEAD], region[MEMBER], self.sizes[MEMBER]
        first, end = heads.start * group + members.start, (heads.stop - 1) * group + members.stop
        spans[MEMBER] = slice(first, end)
        return tuple(
            slice(None) if axis is None or size == 1 else spans[axis]
            for axis, size in zip(self._axes(name, shape), shape, strict=True)
        )

    def _axes(self, name: str, shape: Shape) -> tuple[int | None, ...]:
        # A merge numbers its arrays: out0, lse0, out1, ...
        axes = (*range(-len(self.sizes), HEAD), *AXES[name.rstrip("0123456789")])
        return axes[len(axes) - len(shape) :]

    def _fit(self, name: str, array: Array, budget: int) -> None:
        view = array.view._replace(dtype=F32) if name in SCALES else array.view
        own = self._axes(name, view.shape)
        moving = {axis for at in view.moving_axes if (axis := own[at]) is not None}
        if MEMBER in moving:
            moving.add(HEAD)

        def staged_bytes() -> int:
            index = self.index(name, view.shape, tuple(map(range, self._steps)))
            shape = tuple(len(range(n)[span]) for n, span in zip(view.shape, index, strict=True))
            row_bytes = F32.itemsize if name in SCALES else VECTOR_BYTES
            return view._replace(shape=shape).compacted("", row_bytes).end

        for axis in sorted(moving):
            while staged_bytes() > budget and halved(self._steps[axis], axis) < self._steps[axis]:
                self._steps[axis] = halved(self._steps[axis], axis)


def _ranges(starts: set[int], size: int) -> list[range]:
    return [range(*ends) for ends in pairwise(sorted({*starts, size}))]


def _budget(name: str, array: Array, device: DeviceInfo, scales: int) -> int:
    bindable = min(bindable_bytes(device.max_binding_bytes), PIECE_BYTES)
    if name in SCALES:  # they share a buffer and a binding
        return bindable // scales - VECTOR_BYTES
    if not array.on_host:
        return device.max_allocation_bytes
    # Each row of a transposed array spreads over a whole head.
    return bindable if array.view.transposed else min(device.max_allocation_bytes, PIECE_BYTES)
