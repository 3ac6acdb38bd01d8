"""The arrays behind a KVCache: how they are laid out, shown to calls, and made anew."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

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

# Every layer of a model asks for the same, and working them out takes as long as a whole step.
_dense, _spelled = lru_cache(View.dense), lru_cache(repr)


@dataclass(frozen=True, slots=True)
class Shown:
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
    layout = _spelled(tuple(array.view for array in entries.values()))
    return Shown(entries, range(least, entries["k"].shape[2] + 1), layout)


def first(store: Store, count: int) -> Store:
    return {name: array[:, :, :count] for name, array in store.items()}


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


@dataclass(frozen=True, slots=True)
class Allocator:
    """Makes the stores of one cache. Those that pass the allocation limit come in shards."""

    device: Device
    heads: int
    dims: tuple[int, int]
    capacity: int | None

    def allocate(self, batch: int, length: int, dtypes: Dtypes) -> Store:
        """With room for `length` tokens at least. With a fixed capacity, it holds zeros."""
        room, heads_per_shard = self._room(batch, length, dtypes)
        heads = even_share(self.heads, heads_per_shard)
        entries = even_share(batch, max(heads_per_shard // self.heads, 1))
        shards: dict[str, list[Shard]] = {}
        for entry, head in product(range(0, batch, entries), range(0, self.heads, heads)):
            leading = min(entries, batch - entry), min(heads, self.heads - head), room
            for name, array in self._shard(leading, dtypes).items():
                shards.setdefault(name, []).append(Shard(entry, head, array))
        store = {name: joined(parts) for name, parts in shards.items()}
        if self.capacity is not None:
            for array in store.values():
                self.device.copy(np.broadcast_to(np.zeros((), array.dtype), array.shape), array)
        return store

    def _room(self, batch: int, length: int, dtypes: Dtypes) -> tuple[int, int]:
        """The tokens to make room for, and how many heads of those fit one allocation."""
        info = self.device.info
        token_bytes = [
            round_up(dim * dtype.itemsize, VECTOR_BYTES)
            for dim, dtype in zip(self.dims, dtypes, strict=True)
        ]
        most = info.max_allocation_bytes // max(token_bytes)
        needed = length if self.capacity is None else self.capacity
        if needed > most:
            raise LimitError(
                f"one head of {needed:,} tokens is more than the {info.max_allocation_bytes:,} "
                f"bytes that {info.name} allocates at once, which hold {most:,}. Use a narrower "
                "dtype, or keep several caches and merge their results."
            )
        room = min(max(key_bucket(length), FIRST_CAPACITY), most)
        room = room if self.capacity is None else self.capacity
        # Some drivers grant more than there is, and the process dies when it is touched.
        total, heap = (
            batch * self.heads * room * sum(token_bytes),
            self.device.queue.memory.heap_bytes,
        )
        if total > max(heap, 2 * info.max_allocation_bytes):
            raise LimitError(
                f"a cache with room for {room:,} tokens takes {total:,} bytes, and {info.name} has "
                f"{heap:,}. Use a smaller batch or capacity, or a narrower dtype."
            )
        return room, most // max(room, 1)

    def _shard(self, leading: tuple[int, int, int], dtypes: Dtypes) -> Store:
        arrays = {
            name: self.device.allocate(_dense(dtype, (*leading, dim)))
            for name, dim, dtype in zip("kv", self.dims, dtypes, strict=True)
        }
        if I8 in dtypes:  # interleaved, so that any range of tokens lies in one binding
            scales = self.device.empty((*leading[:2], 2 * leading[2]), F32).reshape(*leading, 2)
            for i, name in enumerate("kv"):
                if dtypes[i] == I8:
                    arrays[f"{name}_scale"] = scales[..., i : i + 1]
        return arrays
