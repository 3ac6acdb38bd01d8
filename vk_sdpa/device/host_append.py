"""Appends a token without a kernel, where the host can write the cache's memory."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any

from vk_sdpa.device.memory import Buffer
from vk_sdpa.planning.plan import HostAppend
from vk_sdpa.planning.view import View


class HostAppends:
    """Copies a call's staged rows to its last position."""

    def __init__(self, appends: tuple[HostAppend, ...], staged: Mapping[str, Buffer]) -> None:
        self._sources = [
            (cache, [staged[new.buffer].memory[row] for row in _rows(new, 0)])
            for new, cache in appends
        ]
        self._kv_len = 0

    def write(self, arrays: Mapping[str, Any], kv_len: int) -> None:
        if kv_len != self._kv_len:  # a model's layers all want the same
            self._kv_len = 0
            self._copies = [
                (cache.buffer, list(zip(_rows(cache, kv_len - 1), sources, strict=True)))
                for cache, sources in self._sources
            ]
            self._kv_len = kv_len
        for name, copies in self._copies:
            memory = arrays[name].buffer.memory
            for row, source in copies:
                memory[row] = source


def _rows(view: View, token: int) -> list[slice]:
    """The bytes of one token, in each head."""
    batch, heads, _, dim = view.shape
    itemsize, (entry_step, head_step, token_step, _) = view.dtype.itemsize, view.strides
    first = view.offset + token * token_step
    places = product(range(batch), range(heads))
    starts = (first + entry * entry_step + head * head_step for entry, head in places)
    return [slice(start * itemsize, (start + dim) * itemsize) for start in starts]
