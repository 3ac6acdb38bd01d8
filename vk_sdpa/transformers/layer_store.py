"""A KVCache with short cuts for a model, amid which Python and its checks are slow."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from vk_sdpa import tensors
from vk_sdpa.cache import KVCache
from vk_sdpa.device.device import Device
from vk_sdpa.device.memory import Place
from vk_sdpa.device.queue import Queue
from vk_sdpa.store import Dtypes
from vk_sdpa.transformers.guess import ByteGuess, TensorGuess
from vk_sdpa.transformers.host_append import TORCH_DTYPES, slot_at, write_tokens
from vk_sdpa.transformers.snapshot import Snapshot, bytes_of

OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


class Form(NamedTuple):
    """What a model gives a layer for each token."""

    heads: int
    k_dim: int
    v_dim: int
    k_dtype: torch.dtype
    v_dtype: torch.dtype


class LayerStore(KVCache):
    def __init__(self, batch: int, form: Form, dtypes: Dtypes | None, device: Device) -> None:
        super().__init__(
            batch, form.heads, form.k_dim, value_dim=form.v_dim, dtype=dtypes, device=device
        )
        self.form, self._is_mapped = form, False
        if {form.k_dtype, form.v_dtype} <= OUR_DTYPES.keys():
            given = OUR_DTYPES[form.k_dtype], OUR_DTYPES[form.v_dtype]
            if (dtypes or given) == given and device.queue.memory.inbox_is_ample:
                self._allocator = self._allocator._replace(place=Place.INBOX)
                self._dtypes, self._is_mapped = given, True

    def write(self, k: torch.Tensor, v: torch.Tensor) -> bool:
        """Appends from the host, with no kernel. False, with the entries as they were, if not."""
        if not self._is_mapped:
            return False
        device, store = self.device, self._store
        device.queue  # noqa: B018  # raises in a forked child, which maps its parent's memory
        slot = store and slot_at(store.layout, self._length)
        if not (slot and slot.write(store, k, v)):
            return self._write_with_torch(k, v)
        device.stats["bytes_uploaded"] += slot.nbytes
        self._length += 1
        return True

    def _write_with_torch(self, k: torch.Tensor, v: torch.Tensor) -> bool:
        if not (tensors.can_copy(k, v) and k.ndim == 4):
            return False
        count, form = k.shape[2], self.form
        leading = self.batch, form.heads, count
        wanted = (*leading, form.k_dim), form.k_dtype, (*leading, form.v_dim), form.v_dtype
        if (k.shape, k.dtype, v.shape, v.dtype) != wanted:
            return False
        store = self._store = self._room_for(self._length + count, {})
        if len(store.layout.shards) > 1:  # a kernel will use the room
            return False
        write_tokens(store["k"], self._length, k)
        write_tokens(store["v"], self._length, v)
        self.device.stats["bytes_uploaded"] += k.nbytes + v.nbytes
        self._length += count
        return True

    def repeat_step(
        self, q: torch.Tensor, new: Snapshot | None, length: int, check: Callable[[], bool]
    ) -> torch.Tensor | None:
        """Runs `last_step` at once on q and any tokens that bring the cache to `length`.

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
            if step.is_packed and not (new and new.clones) and (q_bytes := bytes_of(q)):
                guess = ByteGuess(q_bytes, new, check)
            elif tensors.can_copy(q) and q.shape[2:3] == (step.plan.problem.q_len,):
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
        twin.form, twin._is_mapped = self.form, self._is_mapped
        if step := self.last_step:
            twin.last_step, twin._store = step, step.layout.allocate(self.device)
        return twin
