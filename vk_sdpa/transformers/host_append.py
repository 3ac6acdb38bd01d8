"""Writes a model's tokens straight into a store whose memory the host can reach."""

from __future__ import annotations

from functools import lru_cache

import torch

from vk_sdpa.device.array import DeviceArray
from vk_sdpa.planning.view import BF16, F16, F32, View
from vk_sdpa.store import Layout, Store
from vk_sdpa.transformers.snapshot import address_of, memory_at

MAX_ROWS = 16  # of a token's K, since Python copies them one by one
TORCH_DTYPES = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}


def write_tokens(entries: DeviceArray, position: int, tokens: torch.Tensor) -> None:
    memory, strides = entries.buffer.memory, entries.view.strides
    whole = torch.frombuffer(memory, dtype=tokens.dtype)
    whole.as_strided(tokens.shape, strides, position * strides[2]).copy_(tokens)


class Slot:
    """The place of one token. Its rows are copied as bytes, before torch would have started."""

    __slots__ = ("_k_rows", "_kind", "_v_rows", "nbytes")

    def __init__(self, k: View, v: View, position: int) -> None:
        self._kind = (*_token_kind(k), *_token_kind(v))
        self._k_rows, self._v_rows = _rows(k, position), _rows(v, position)
        self.nbytes = self._k_rows[-1][1].stop + self._v_rows[-1][1].stop

    def write(self, store: Store, k: torch.Tensor, v: torch.Tensor) -> bool:
        """False unless these are one token, packed, of the store's types."""
        k_address, v_address = address_of(k), address_of(v)
        if not (k_address and v_address and (k.shape, k.dtype, v.shape, v.dtype) == self._kind):
            return False
        entries, token = store["k"].buffer.memory, memory_at(k_address)
        for target, source in self._k_rows:
            entries[target] = token[source]
        entries, token = store["v"].buffer.memory, memory_at(v_address)
        for target, source in self._v_rows:
            entries[target] = token[source]
        return True


@lru_cache(16)  # a model's layers all want the same
def slot_at(layout: Layout, position: int) -> Slot | None:
    (_, _, (k, v)), *other_shards = layout.shards
    batch, heads, room, _ = k.shape
    fits = position < room and batch * heads <= MAX_ROWS and not other_shards
    return Slot(k, v, position) if fits else None


def _token_kind(entries: View) -> tuple[object, ...]:
    batch, heads, _, dim = entries.shape
    return (batch, heads, 1, dim), TORCH_DTYPES[entries.dtype]


def _rows(entries: View, position: int) -> list[tuple[slice, slice]]:
    """Each head's bytes of a token: in the store, and in a packed tensor."""
    batch, heads, room, dim = entries.shape
    size, step = dim * entries.dtype.itemsize, entries.strides[2] * entries.dtype.itemsize
    starts = (((row * room + position) * step, row * size) for row in range(batch * heads))
    return [(slice(to, to + size), slice(at, at + size)) for to, at in starts]
