"""What a cache layer hands to a model in place of tensors, and attention over it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np
import torch

from vk_sdpa import tensors
from vk_sdpa.calls import config_from_environment
from vk_sdpa.errors import ArgumentError
from vk_sdpa.steps import options_key
from vk_sdpa.transformers.deferred import Deferred
from vk_sdpa.transformers.layer_store import LayerStore
from vk_sdpa.transformers.masks import Options
from vk_sdpa.transformers.notices import warn_once
from vk_sdpa.transformers.snapshot import Pair, Snapshot

if TYPE_CHECKING:
    from vk_sdpa.transformers.layer import VulkanLayer

Translate = Callable[[], Options]  # checks a model's arguments, and turns them into ours
CPU = torch.device("cpu")


class Entries:
    """`length` tokens of a layer, after the first `surplus` of its store, until it next changes."""

    __slots__ = ("_layer", "_length", "_revision", "_store", "_surplus", "_unread", "needy")

    def __init__(
        self,
        layer: VulkanLayer,
        store: LayerStore,
        surplus: int,
        length: int,
        new: int,
        needy: list[torch.Tensor],
    ) -> None:
        self._layer, self._revision, self._store = layer, layer.revision, store
        self._surplus, self._length, self.needy = surplus, length, needy
        self._unread = new  # until the layer's own attention has run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entries) and self._identity() == other._identity()

    def attend(self, q: torch.Tensor, options: Options) -> torch.Tensor:
        layer, store = self._layer, self._store
        self._check_current()
        new = layer.take_pending()
        if self._shows_surplus(q, options):
            if new:
                store.append(*new.tensors())
            store, new = store.copy(self._surplus), None
        elif self._surplus and (mask := options.get("mask")) is not None and mask.shape[-1] > 1:
            options = options | {"mask": torch.nn.functional.pad(mask, (self._surplus, 0))}
        out, heads_first = new_result(q.shape, store.batch, store.value_dim, q.dtype)
        k, v = new.tensors() if new else (None, None)
        arrays = {"q": q, "new_k": k, "new_v": v, "out": heads_first}
        own_step = store.last_step
        store.step(_kind_of_step(q, new, options), arrays, options)
        if self._unread:
            self._leave_store_if_first()
        else:  # other layers that share these keys may differ, and must not spoil a guess
            store.last_step = own_step
        self._unread = 0
        layer.trim()
        return out

    def attend_as_before(self, q: torch.Tensor, translate: Translate) -> torch.Tensor | None:
        """Repeats the store's last step while the call's checks run, which are slow amid a model.

        Returns None if `attend` would have taken another.
        """
        layer, store, out = self._layer, self._store, None
        new = layer.pending
        is_untouched = self._revision == layer.revision and not layer.downloads
        if not (self._unread and is_untouched and store.last_step):
            return None

        def check() -> bool:
            options = translate()
            hides_surplus = not self._shows_surplus(q, options)
            is_right = store.confirm(_kind_of_step(q, new, options) if hides_surplus else None)
            if is_right:
                self._leave_store_if_first()
            return is_right

        layer.pending = None
        try:
            out = store.repeat_step(q, new, self._surplus + self._length, check)
        finally:  # Ctrl-C may come after the store has taken them
            if out is None and self._store_lacks_tokens():
                layer.pending = new
        if out is not None:
            self._unread = 0
            layer.trim()
        return out

    def download(self, keys: bool) -> torch.Tensor:
        tensors.check_not_recording("a VulkanCache")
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
        form = self._store.form
        return tensors.result(array, self.needy).to(form.k_dtype if keys else form.v_dtype)

    def _shows_surplus(self, q: torch.Tensor, options: Options) -> bool:
        """Whether attention over the whole store would see keys that are not among these."""
        if not self._surplus:
            return False
        window = options.get("window")
        return not window or options["causal"] is not True or window[0] + q.shape[2] > self._length

    def _leave_store_if_first(self) -> None:
        if self._unread == self._surplus + self._length:
            self._layer.leave_store()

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


def _kind_of_step(q: torch.Tensor, new: Snapshot | None, options: Options) -> Hashable:
    """Quicker than KVCache's own, since k, v and the result are tensors that we made."""
    if not tensors.can_copy(q):
        return None
    config = options["config"] if "config" in options else config_from_environment()
    return config, q.shape, q.dtype, q.stride(), new and new.kind, options_key(options)


def new_result(q_shape: torch.Size, batch: int, value_dim: int, dtype: torch.dtype) -> Pair:
    """In the layout that models want, and the view of it that `attention` fills."""
    out = torch.empty(batch, q_shape[2], q_shape[1], value_dim, dtype=dtype, device=CPU)
    return out, out.transpose(1, 2)
