"""A KVCache with the short cuts that pay amid a model, where Python runs from cold CPU caches."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Self

import torch

from vk_sdpa import tensors
from vk_sdpa.cache import KVCache
from vk_sdpa.device.queue import Chore, Queue


class LayerStore(KVCache):
    _IS_MAPPED = True

    def put(self, k: torch.Tensor, v: torch.Tensor) -> bool:
        """Writes one more token straight into the device's memory, which spares an append.

        False if it cannot: for several tokens, another dtype, or a store that is full or unmapped.
        """
        length, device = self._length, self.device
        if not (length and (seat := self._store.seat) and type(k) is type(v) is torch.Tensor):
            return False
        if (k.shape, k.dtype, v.shape, v.dtype) != seat.form or not (rows := seat.rows_at(length)):
            return False
        with device.lock:
            device.queue  # noqa: B018  # raises in a forked child, where this is the parent's memory
            if not tensors.try_copy(rows, (k, v)):
                return False
            device.stats["bytes_uploaded"] += seat.bytes
            self._length = length + 1
        return True

    def repeat_step(
        self, inputs: tuple[torch.Tensor, ...], length: int, check: Chore
    ) -> torch.Tensor | None:
        """Runs `last_step` at once on q and any new k and v, and `check` while the device works.

        They bring the cache to `length`. Nothing else about them is known until `check` calls
        `confirm`. Returns a tensor of [batch, queries, heads, value_dim], or None if the guess was
        wrong or refused. Then, as after an error, the entries are as they were.
        """
        device = self.device
        with device.lock:
            step, store = self.last_step, self._store
            if not (step and step.can_be_guessed and store and store.layout is step.layout):
                return None
            if length != self._length + step.new_tokens or length not in step.lengths:
                return None
            commands = step.plan.commands
            result = device.guarded(Queue.rerun, commands, store, inputs, length, check)
            if result is None or self.last_step is None:
                return None
            out: torch.Tensor = result.tokens_first.clone()
            self._length = length
        return out

    def confirm(self, kind: Hashable) -> bool:
        """Forgets `last_step` unless it is of this kind, and no tuning has dropped it since."""
        step = self.last_step
        if step and step.key[0] == kind and step.key in self.device.plans:
            self.device.count_call(step.plan)
            if not step.new_tokens and (seat := self._store.seat):
                seat.rows_at(self._length)  # ready for the next `put`
            return True
        self.last_step = None
        return False

    def empty_twin(self) -> Self:
        """An empty cache like this one, ready to repeat its last step.

        Without a capacity there are no zeros to write, so this can be a `check` of `repeat_step`.
        """
        twin = object.__new__(type(self))
        twin._begin(self.device, self.batch, self._allocator, self._dtypes)
        if step := self.last_step:
            twin.last_step, twin._store = step, step.layout.allocate(self.device)
        return twin
