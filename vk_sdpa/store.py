"""The arrays behind a KVCache: how they are laid out, shown to calls, and made anew."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from vk_sdpa.device.array import DeviceArray
from vk_sdpa.device.device import Device
from vk_sdpa.device.shards import Shard, joined
from vk_sdpa.errors import LimitError
from vk_sdpa.planning.numbers import even_share, round_up
from vk_sdpa.planning.problem import SMALLEST_BUCKET, key_bucket
from vk_sdpa.planning.view import F32, I8, VECTOR_BYTES, DType, View

FIRST_CAPACITY = 256
Store = dict[str, DeviceArray]  # k and v, and k_scale and v_scale where they are int8
Dtypes = tuple[DType, DType]
Views = tuple[View, View]


class Shown(NamedTuple):
    """The views of a store that a call sees. They serve a whole bucket of lengths."""

    entries: Store
    lengths: range
    layout: str  # stands for the entries in a key, since a string remembers its hash


NOTHING_SHOWN = Shown({}, range(0), "")


def show(store: Store, length: int) -> Shown:
    """Showing a whole bucket of keys lets the following steps reuse this one's plan."""
    bucket = key_bucket(length)
    entries = first(store, bucket)
    least = bucket // 2 + 1 if bucket > SMALLEST_BUCKET else 0
    layout = _spelled(tuple([array.view for array in entries.values()]))
    return Shown(entries, range(least, entries["k"].shape[2] + 1), layout)


def first(store: Store, count: int) -> Store:
    return {name: array.first_rows(count) for name, array in store.items()}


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


class Limits(NamedTuple):
    device_name: str
    max_allocation_bytes: int
    heap_bytes: int


class Allocator(NamedTuple):
    """Makes the stores of one cache. Those that pass the allocation limit come in shards."""

    heads: int
    dims: tuple[int, int]
    capacity: int | None

    def allocate(self, device: Device, batch: int, length: int, dtypes: Dtypes) -> Store:
        """With room for `length` tokens at least. With a fixed capacity, it holds zeros."""
        info = device.info
        limits = Limits(info.name, info.max_allocation_bytes, device.queue.memory.heap_bytes)
        shards = _shards_of(self, limits, batch, length, dtypes)
        if len(shards) == 1:
            store = _arrays(device, shards[0][2])
        else:
            made = [(entry, head, _arrays(device, views)) for entry, head, views in shards]
            store = {
                name: joined([Shard(entry, head, arrays[name]) for entry, head, arrays in made])
                for name in made[0][2]
            }
        if self.capacity is not None:
            for array in store.values():
                device.copy(np.broadcast_to(np.zeros((), array.dtype), array.shape), array)
        return store

    def shards(
        self, limits: Limits, batch: int, length: int, dtypes: Dtypes
    ) -> list[tuple[int, int, Views]]:
        """Each one's first batch entry and head, and its K and V."""
        room, heads_per_shard = self._room(limits, batch, length, dtypes)
        heads = even_share(self.heads, heads_per_shard)
        entries = even_share(batch, max(heads_per_shard // self.heads, 1))
        shards = []
        for entry, head in product(range(0, batch, entries), range(0, self.heads, heads)):
            leading = min(entries, batch - entry), min(heads, self.heads - head), room
            k, v = (View.dense(dtypes[i], (*leading, self.dims[i])) for i in (0, 1))
            shards.append((entry, head, (k, v)))
        return shards

    def _room(self, limits: Limits, batch: int, length: int, dtypes: Dtypes) -> tuple[int, int]:
        """The tokens to make room for, and how many heads of those fit one allocation."""
        token_bytes = [
            round_up(dim * dtype.itemsize, VECTOR_BYTES)
            for dim, dtype in zip(self.dims, dtypes, strict=True)
        ]
        most = limits.max_allocation_bytes // max(token_bytes)
        needed = length if self.capacity is None else self.capacity
        if needed > most:
            raise LimitError(
                f"one head of {needed:,} tokens is more than the {limits.max_allocation_bytes:,} "
                f"bytes that {limits.device_name} allocates at once, which hold {most:,}. Use a "
                "narrower dtype, or keep several caches and merge their results."
            )
        room = min(max(key_bucket(length), FIRST_CAPACITY), most)
        room = room if self.capacity is None else self.capacity
        # Some drivers grant more than there is, and the process dies when it is touched.
        total = batch * self.heads * room * sum(token_bytes)
        if total > max(limits.heap_bytes, 2 * limits.max_allocation_bytes):
            raise LimitError(
                f"a cache with room for {room:,} tokens takes {total:,} bytes, and "
                f"{limits.device_name} has {limits.heap_bytes:,}. Use a smaller batch or "
                "capacity, or a narrower dtype."
            )
        return room, most // max(room, 1)


# Every layer of a model asks for the same, and working them out takes as long as a whole step.
_shards_of, _spelled = lru_cache(Allocator.shards), lru_cache(repr)


def _arrays(device: Device, views: Views) -> Store:
    k, v = views
    arrays = {"k": device.allocate(k), "v": device.allocate(v)}
    if I8 in (k.dtype, v.dtype):  # interleaved, so that any range of tokens lies in one binding
        batch, heads, room, _ = k.shape
        scales = device.empty((batch, heads, 2 * room), F32).reshape(batch, heads, room, 2)
        for i, name in enumerate("kv"):
            if views[i].dtype == I8:
                arrays[f"{name}_scale"] = scales[..., i : i + 1]
    return arrays
