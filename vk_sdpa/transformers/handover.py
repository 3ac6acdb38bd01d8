"""What a cache layer leaves to the next, since making things anew is slow amid a model."""

from __future__ import annotations

from contextlib import suppress
from sys import getrefcount
from typing import Any

from vk_sdpa.errors import OutOfMemory
from vk_sdpa.transformers.entries import Entries, Keys, Values
from vk_sdpa.transformers.layer_store import Form, LayerStore
from vk_sdpa.transformers.snapshot import Pair

UNSHARED = 2  # references to an attribute that is kept nowhere else: its own, and getrefcount's


class Handover:
    """One serves all of a cache's layers that have the same window."""

    def __init__(self) -> None:
        self._waiting: set[int] = set()  # ids of the layers that have no store yet
        self._spare: LayerStore | None = None
        self.drop_stand_ins()

    def __deepcopy__(self, memo: dict[int, Any]) -> Handover:
        return Handover()

    def await_layer(self, layer: int) -> None:
        """For one that is new or was reset."""
        self._waiting.add(layer)
        self._spare = None
        self.drop_stand_ins()

    def leave_store(self, like: LayerStore) -> None:
        """Readies the next layer to repeat this one's first step, if a miss would cost little."""
        if self._waiting and like.last_step and like.last_step.plan.commands.is_light:
            with suppress(OutOfMemory):  # a layer that needs the memory will ask for it itself
                self._spare = like.empty_twin()

    def take_store(self, layer: int, batch: int, form: Form) -> LayerStore | None:
        self._waiting.discard(layer)
        spare, self._spare = self._spare, None
        return spare if spare is not None and (spare.batch, spare.form) == (batch, form) else None

    def drop_stand_ins(self) -> None:
        self._sizes: tuple[int, int, Form] | None = None
        self._keys: Any = None
        self._values: Any = None

    def stand_ins(self, entries: Entries, batch: int, length: int, form: Form) -> Pair:
        """The last layer's again, if they fit and nobody has kept them."""
        fit = self._sizes == (batch, length, form)
        if not (fit and getrefcount(self._keys) == getrefcount(self._values) == UNSHARED):
            self._sizes = self._spare = None  # no layer came for that
            self._keys = Keys.shaped((batch, form.heads, length, form.k_dim), form.k_dtype)
            self._values = Values.shaped((batch, form.heads, length, form.v_dim), form.v_dtype)
            self._sizes = batch, length, form
        keys, values = self._keys, self._values
        keys.entries = values.entries = entries
        keys.made = values.made = None
        return keys, values
