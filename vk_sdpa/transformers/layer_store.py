"""A KVCache that can start a step before its checks, which are slow amid a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch

from vk_sdpa import tensors
from vk_sdpa.cache import KVCache
from vk_sdpa.device.queue import Queue
from vk_sdpa.transformers.guess import ByteGuess, TensorGuess
from vk_sdpa.transformers.snapshot import Snapshot, bytes_of


class LayerStore(KVCache):
    _HOST_MAY_APPEND = True

    def repeat_step(
        self, q: torch.Tensor, new: Snapshot, length: int, check: Callable[[], bool]
    ) -> torch.Tensor | None:
        """Runs `last_step` at once on q and the tokens that bring the cache to `length`.

        Nothing else about them is known until `check` calls `confirm`, while the device works.
        Returns a tensor of [batch, queries, heads, value_dim], or None if the guess was wrong or
        refused. Then, as after an error, the entries are as they were.
        """
        device = self.device
        with device.lock:
            step, store = self.last_step, self._store
            if not (step and step.is_plain and store and store.layout is step.layout):
                return None
            if not step.shortest <= self._length + step.new_tokens == length <= step.longest:
                return None
            guess: ByteGuess | TensorGuess
            if step.is_packed and not new.clones and (q_bytes := bytes_of(q)):
                guess = ByteGuess(q_bytes, new, check)
            elif tensors.can_copy(q):
                guess = TensorGuess(q, new, check)
            else:
                return None
            accepted = device.guarded(Queue.rerun, step.commands, store, guess, length)
            if not accepted or self.last_step is None:
                return None
            out, self._length = guess.read(), length
        return out

    def confirm(self, kind: Hashable) -> bool:
        """Forgets `last_step` unless it is of this kind, and no tuning has dropped it since."""
        step = self.last_step
        if step and step.key[0] == kind and step.key in self.device.plans:
            self.device.count_call(step.plan)
            return True
        self.last_step = None
        return False

    def empty_twin(self) -> LayerStore:
        """An empty cache like this one, ready to repeat its last step.

        Without a capacity there are no zeros to write, so a guess's check may call this.
        """
        twin = object.__new__(LayerStore)
        twin._begin(self.device, self.batch, self._allocator, self._dtypes)
        if step := self.last_step:
            twin.last_step, twin._store = step, step.layout.allocate(self.device)
        return twin
