"""Spares a step its append kernel, and the barrier after that, where the host can do the work."""

from __future__ import annotations

from dataclasses import replace

from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.view import View
from vk_sdpa.store import Layout, Store


class HostAppend:
    """For a packed step. `commands` are all of its plan's but the append."""

    __slots__ = ("_position", "_rows", "_views", "commands")

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.commands = replace(plan.commands, stages=plan.commands.stages[1:])
        self._views, self._position = layout.views, -1

    @staticmethod
    def suits(plan: Plan, layout: Layout) -> bool:
        """It takes one token, and converts nothing."""
        given = (plan.commands.uploads[name] for name in ("new_k", "new_v"))
        pairs = zip(given, layout.views, strict=True)
        fits = all(new.shape[2] == 1 and new.dtype == held.dtype for new, held in pairs)
        return layout.is_mapped and fits

    def write(self, store: Store, position: int, k: bytes, v: bytes) -> bool:
        """False if the bytes are too few. Whatever they are, no other position changes."""
        if position != self._position:  # a model's layers all want the same
            self._position = -1
            self._rows = list(zip(*(_rows(view, position) for view in self._views), strict=True))
            self._position = position
        k_memory, v_memory = store.memories
        try:
            for (k_place, k_row), (v_place, v_row) in self._rows:
                k_memory[k_place], v_memory[v_place] = k[k_row], v[v_row]
        except ValueError:
            return False
        return True


def _rows(view: View, position: int) -> list[tuple[slice, slice]]:
    """Each head's bytes at this position of a dense array, and in a packed token."""
    batch, heads, room, dim = view.shape
    width, pitch = dim * view.dtype.itemsize, view.strides[2] * view.dtype.itemsize
    starts = (((row * room + position) * pitch, row * width) for row in range(batch * heads))
    return [(slice(held, held + width), slice(new, new + width)) for held, new in starts]
