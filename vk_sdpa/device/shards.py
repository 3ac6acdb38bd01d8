"""An array that is too large for one allocation, kept in shards. Calls take it in pieces."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

from vk_sdpa.device.array import DeviceArray
from vk_sdpa.errors import LimitError
from vk_sdpa.planning.builder import SHARDED
from vk_sdpa.planning.view import View


class Shard(NamedTuple):
    """Some batch entries and heads of an array, in an allocation of their own."""

    entry: int  # the first of its batch entries
    head: int  # and of its heads
    array: DeviceArray

    @property
    def place(self) -> tuple[slice, slice]:
        entries, heads = self.array.shape[:2]
        return slice(self.entry, self.entry + entries), slice(self.head, self.head + heads)


def joined(shards: list[Shard]) -> DeviceArray:
    """`shards` tile [batch, heads], in order."""
    return ShardedArray(shards) if len(shards) > 1 else shards[0].array


class ShardedArray(DeviceArray):
    """It can be sliced, copied and attended to. A slice within one shard is a plain DeviceArray."""

    __slots__ = ("shards",)

    def __init__(self, shards: list[Shard]) -> None:
        last = shards[-1].array
        shape = (*(span.stop for span in shards[-1].place), *last.shape[2:])
        super().__init__(last.device, last._lease, View.dense(last.dtype, shape, SHARDED))
        self.shards = shards

    def __getitem__(self, index: Any) -> DeviceArray:
        given = index if isinstance(index, tuple) else (index,)
        spans = (*given, slice(None))[: self.ndim]  # so that there is one for the heads
        if not all(isinstance(span, slice) and span.step in (None, 1) for span in spans):
            self._refuse()
        entries, heads = (range(self.shape[axis])[spans[axis]] for axis in (0, 1))
        kept = []
        for entry, head, array in self.shards:
            part = array[_within(entries, entry), _within(heads, head), *spans[2:]]
            if all(part.shape[:2]):
                kept.append(Shard(max(entry - entries.start, 0), max(head - heads.start, 0), part))
        return joined(kept) if kept else self._refuse()

    def first_rows(self, count: int) -> DeviceArray:
        return self[:, :, :count]

    def _with(self, view: View) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise LimitError(
            f"{self!r} lies in {len(self.shards)} allocations, so its only views are slices with a "
            "step of 1 that keep some heads. Rearrange its .numpy() instead."
        )


def _within(wanted: range, first: int) -> slice:
    """`wanted`, as an index of a shard that starts at `first`."""
    return slice(max(wanted.start - first, 0), max(wanted.stop - first, 0))
