"""The arrays behind a KVCache: how they are laid out, and made anew."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from vk_sdpa.device.array import DeviceArray
from vk_sdpa.device.device import Device
from vk_sdpa.device.memory import Place
from vk_sdpa.device.queue import Residents
from vk_sdpa.device.shards import Shard, joined
from vk_sdpa.errors import LimitError
from vk_sdpa.planning.numbers import even_share, round_up
from vk_sdpa.planning.problem import key_bucket
from vk_sdpa.planning.view import F32, I8, VECTOR_BYTES, DType, View

FIRST_CAPACITY = 256
MAX_LAYOUTS = 256
Dtypes = tuple[DType, DType]
Views = tuple[View, View]


class Store(Residents):
    """k and v, and k_scale and v_scale where they are int8. Empty until a cache's first append."""

    layout: Layout

    def first(self, count: int) -> dict[str, DeviceArray]:
        return {name: array.first_rows(count) for name, array in self.items()}


def copy_entries(source: Store, target: Store, tokens: range, rows: Sequence[int] | None) -> None:
    """Row i of `target` gets `tokens` of row `rows[i]`, or of row i if there are no `rows`."""
    moves = [(slice(None), slice(None))]
    if rows is not None:
        moves = [(slice(old, old + 1), slice(new, new + 1)) for new, old in enumerate(rows)]
    end = tokens.start + key_bucket(len(tokens))  # a whole bucket, so that the copies' plans repeat
    for name, array in source.items():
        for old, new in moves:
            entries = array[old, :, tokens.start : end]
            array.device.copy(entries, target[name][new, :, : entries.shape[2]])


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """The shapes of a store. Stores that are alike share this object, so it is quick to compare."""

    shards: list[tuple[int, int, Views]]  # each one's first batch entry and head, and its K and V
    starts_as_zeros: bool
    place: Place

    def allocate(self, device: Device) -> Store:
        if len(self.shards) == 1:
            store = _arrays(device, self.shards[0][2], self.place)
        else:
            made = [(entry, head, _arrays(device, views)) for entry, head, views in self.shards]
            store = Store(
                (name, joined([Shard(entry, head, arrays[name]) for entry, head, arrays in made]))
                for name in made[0][2]
            )
        if self.starts_as_zeros:
            for array in store.values():
                device.copy(np.broadcast_to(np.zeros((), array.dtype), array.shape), array)
        store.layout = self
        return store


class Allocator(NamedTuple):
    """Makes the stores of one cache. Those that pass the allocation limit come in shards."""

    heads: int
    dims: tuple[int, int]
    capacity: int | None
    place: Place = Place.DEVICE  # of a store that needs no shards

    def allocate(self, device: Device, batch: int, length: int, dtypes: Dtypes) -> Store:
        """With room for `length` tokens at least. With a fixed capacity, it holds zeros."""
        room, heads_per_shard = self._room(device, batch, length, dtypes)
        return _layout(self, batch, room, heads_per_shard, dtypes).allocate(device)

    def _room(self, device: Device, batch: int, length: int, dtypes: Dtypes) -> tuple[int, int]:
        """The tokens to make room for, and how many heads of those fit one allocation."""
        info, heap_bytes = device.info, device.queue.memory.heap_bytes
        token_bytes = [
            round_up(dim * dtype.itemsize, VECTOR_BYTES)
            for dim, dtype in zip(self.dims, dtypes, strict=True)
        ]
        most = info.max_allocation_bytes // max(token_bytes)
        needed = length if self.capacity is None else self.capacity
        if needed > most:
            raise LimitError(
                f"one head of {needed:,} tokens is more than the {info.max_allocation_bytes:,} "
                f"bytes that {info.name} allocates at once, which hold {most:,}. Use a "
                "narrower dtype, or keep several caches and merge their results."
            )
        room = min(max(key_bucket(length), FIRST_CAPACITY), most)
        room = room if self.capacity is None else self.capacity
        # Some drivers grant more than there is, and the process dies when it is touched.
        total = batch * self.heads * room * sum(token_bytes)
        if total > max(heap_bytes, 2 * info.max_allocation_bytes):
            raise LimitError(
                f"a cache with room for {room:,} tokens takes {total:,} bytes, and "
                f"{info.name} has {heap_bytes:,}. Use a smaller batch or "
                "capacity, or a narrower dtype."
            )
        return room, most // max(room, 1)


@lru_cache(MAX_LAYOUTS)
def _layout(of: Allocator, batch: int, room: int, heads_per_shard: int, dtypes: Dtypes) -> Layout:
    heads = even_share(of.heads, heads_per_shard)
    entries = even_share(batch, max(heads_per_shard // of.heads, 1))
    shards = []
    for entry, head in product(range(0, batch, entries), range(0, of.heads, heads)):
        leading = min(entries, batch - entry), min(heads, of.heads - head), room
        k, v = (View.dense(dtypes[i], (*leading, of.dims[i])) for i in (0, 1))
        shards.append((entry, head, (k, v)))
    return Layout(shards, starts_as_zeros=of.capacity is not None, place=of.place)


def _arrays(device: Device, views: Views, place: Place = Place.DEVICE) -> Store:
    k, v = views
    arrays = Store(k=device.allocate(k, place), v=device.allocate(v, place))
    if I8 in (k.dtype, v.dtype):  # interleaved, so that any range of tokens lies in one binding
        batch, heads, room, _ = k.shape
        scales = device.empty((batch, heads, 2 * room), F32).reshape(batch, heads, room, 2)
        for i, name in enumerate("kv"):
            if views[i].dtype == I8:
                arrays[f"{name}_scale"] = scales[..., i : i + 1]
    return arrays
