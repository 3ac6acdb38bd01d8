"""What a cache layer hands to a model in place of tensors, and attention over it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vk_sdpa import tensors
from vk_sdpa.cache import KVCache
from vk_sdpa.calls import config_from_environment
from vk_sdpa.errors import ArgumentError
from vk_sdpa.steps import options_key
from vk_sdpa.transformers.deferred import Deferred
from vk_sdpa.transformers.masks import Options
from vk_sdpa.transformers.notices import warn_once

if TYPE_CHECKING:
    from vk_sdpa.transformers.layer import VulkanLayer

Pair = tuple[torch.Tensor, torch.Tensor]
Translate = Callable[[], Options]  # checks a model's arguments, and turns them into ours
CPU = torch.device("cpu")


class Entries:
    """`length` tokens of a layer, after the first `surplus` of its store, until it next changes."""

    __slots__ = ("_layer", "_length", "_revision", "_store", "_surplus", "needy")

    def __init__(
        self,
        layer: VulkanLayer,
        store: KVCache,
        surplus: int,
        length: int,
        needy: list[torch.Tensor],
    ) -> None:
        self._layer, self._revision, self._store = layer, layer.revision, store
        self._surplus, self._length, self.needy = surplus, length, needy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entries) and self._identity() == other._identity()

    def attend(self, q: torch.Tensor, options: Options) -> torch.Tensor:
        layer, store = self._layer, self._store
        self._check_current()
        k, v = layer.take_pending() or (None, None)
        if self._shows_surplus(q, options):
            if k is not None:
                store.append(k, v)
            store, k, v = store.copy(self._surplus), None, None
        elif self._surplus and (mask := options.get("mask")) is not None and mask.shape[-1] > 1:
            options = options | {"mask": torch.nn.functional.pad(mask, (self._surplus, 0))}
        out, heads_first = new_result(q.shape, store.batch, store.value_dim, q.dtype)
        arrays = {"q": q, "new_k": k, "new_v": v, "out": heads_first}
        kind = _kind_of_step(q, k, v, options) if _can_copy(q) else None
        is_first = not len(store)
        store.step(kind, arrays, options)
        if is_first:
            layer.leave_store()
        layer.trim()
        return out

    def attend_as_before(self, q: torch.Tensor, translate: Translate) -> torch.Tensor | None:
        """Repeats the store's last step while the call's checks run, which are slow amid a model.

        Returns None if `attend` would have taken another.
        """
        layer, store, out = self._layer, self._store, None
        is_current = self._revision == layer.revision
        if not (store.last_step and layer.pending and is_current and _can_copy(q)):
            return None
        (k, v), layer.pending = layer.pending, None

        def check() -> None:
            options = translate()
            kind = None if self._shows_surplus(q, options) else _kind_of_step(q, k, v, options)
            if store.confirm(kind) and not len(store):
                layer.leave_store()

        try:
            out = store.repeat_step(q, k, v, self._surplus + self._length, check)
        finally:  # Ctrl-C may come after the store has taken them
            if out is None and self._store_lacks_tokens():
                layer.pending = k, v
        if out is not None:
            layer.trim()
        return out

    def download(self, keys: bool) -> torch.Tensor:
        self._check_current()
        downloads, which = self._layer.downloads, (keys, self._length)
        if which not in downloads:
            downloads[which] = self._fetch(keys)
        return downloads[which]

    def _fetch(self, keys: bool) -> torch.Tensor:
        warn_once(
            "something other than the vulkan backend reads a VulkanCache, which downloads the "
            'layer each time. Load the model with attn_implementation="vulkan". If it has that '
            "and still reads the cache itself, its default cache is faster."
        )
        self._layer.flush()
        held = (self._store.keys if keys else self._store.values).numpy()
        array = np.ascontiguousarray(held[:, :, held.shape[2] - self._length :])
        form = self._layer.form
        return tensors.result(array, self.needy).to(form.k_dtype if keys else form.v_dtype)

    def _shows_surplus(self, q: torch.Tensor, options: Options) -> bool:
        """Whether attention over the whole store would see keys that are not among these."""
        if not self._surplus:
            return False
        window = options.get("window")
        return not window or options["causal"] is not True or window[0] + q.shape[2] > self._length

    def _identity(self) -> tuple[object, ...]:
        return self._layer, self._revision, self._length

    def _store_lacks_tokens(self) -> bool:
        return len(self._store) < self._surplus + self._length

    def _check_current(self) -> None:
        layer = self._layer
        was_refused = not layer.pending and self._store_lacks_tokens()
        if was_refused or self._revision != layer.revision:
            raise ArgumentError(
                "these keys or values came from a VulkanCache that has changed since. Take them "
                "from the cache again, or clone() them before it changes."
            )


class Keys(Deferred):
    entries: Entries

    def make(self) -> torch.Tensor:
        return self.entries.download(keys=True)


class Values(Deferred):
    entries: Entries

    def make(self) -> torch.Tensor:
        return self.entries.download(keys=False)


def _can_copy(q: torch.Tensor) -> bool:
    is_plain = type(q) is torch.Tensor and q.is_cpu and q.layout is torch.strided
    return is_plain and not tensors.are_traced()


def _kind_of_step(q: torch.Tensor, k: Any, v: Any, options: Options) -> Hashable:
    """Quicker than KVCache's own, since k, v and the result are tensors that we made."""
    config = options["config"] if "config" in options else config_from_environment()
    new = k is None or (k.shape, k.dtype, v.shape, v.dtype)
    return config, q.shape, q.dtype, q.stride(), new, options_key(options)


def new_result(q_shape: torch.Size, batch: int, value_dim: int, dtype: torch.dtype) -> Pair:
    """In the layout that models want, and the view of it that `attention` fills."""
    out = torch.empty(batch, q_shape[2], q_shape[1], value_dim, dtype=dtype, device=CPU)
    return out, out.transpose(1, 2)
