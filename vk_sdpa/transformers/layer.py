"""One layer's keys and values on the device, behind the interface of transformers' cache layers."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin

from vk_sdpa import tensors
from vk_sdpa.cache import KVCache
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError, ArgumentTypeError
from vk_sdpa.planning.problem import UNBOUNDED
from vk_sdpa.transformers.deferred import Deferred
from vk_sdpa.transformers.notices import warn_once

Pair = tuple[torch.Tensor, torch.Tensor]


class VulkanLayer(CacheLayerMixin):
    """`update` only notes the new tokens: they travel with the query, in the same submission."""

    is_croppable = True
    supports_early_init = False  # it would guess V's head size from K's

    def __init__(self, device: Device, dtype: Any, sliding_window: int | None = None) -> None:
        self._device, self._dtype = device, dtype
        self.sliding_window, self.is_sliding = sliding_window, sliding_window is not None
        self._reach = UNBOUNDED if sliding_window is None else sliding_window - 1
        self.record_past = False
        self.revision = 0  # counts changes, to catch tensors that have outlived one
        self.reset()

    def reset(self) -> None:
        self.store: KVCache | None = None
        self.is_initialized = False
        self.revision += 1
        self.downloads: dict[tuple[bool, int], torch.Tensor] = {}  # of this revision
        self._dropped = 0
        self._pending: Pair | None = None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        batch, heads, _, head_dim = key_states.shape
        self.store = KVCache(
            batch,
            heads,
            head_dim,
            value_dim=value_states.shape[-1],
            dtype=self._dtype,
            device=self._device,
        )
        self.dtypes = key_states.dtype, value_states.dtype
        self.is_initialized = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Pair:
        if not (key_states.is_cpu and value_states.is_cpu):
            raise ArgumentTypeError(
                f"k and v are on {key_states.device} and {value_states.device}, and must be dense "
                'torch tensors on the CPU. Move the model with model.to("cpu").'
            )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._before_change()
        self.trim()
        visible = min(self.get_seq_length(), self._reach) + key_states.shape[2]
        if needy := tensors.needing_gradients((key_states, value_states), None):
            key_states, value_states = key_states.detach(), value_states.detach()
        self._pending = key_states.clone(), value_states.clone()  # the caller may reuse its own
        return Entries(self, visible, needy).tensors()

    def get_seq_length(self) -> int:
        pending = self._pending[0].shape[2] if self._pending else 0
        return self._dropped + len(self.store or ()) + pending

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = self.get_seq_length()
        visible = min(seen, self._reach)
        return visible + query_length, seen - visible

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keeps tokens that leave the window until the next `crop`, which may bring them back."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        count, seen = -int(tokens_to_remove), self.get_seq_length()
        if count < 0:
            raise ArgumentError(
                f"crop got {-count}, and takes minus the number of tokens to remove. To keep "
                f"{-count} tokens, pass {min(-count - seen, 0)}."
            )
        kept = max(seen - count, 0)
        if self._dropped > max(kept - self._reach, 0):
            raise ArgumentError(
                f"removing {count} tokens needs others that have left this layer's window of "
                f"{self.sliding_window}. Call activate_past_recording() before adding them."
            )
        if self.store is not None:
            self._before_change()
            self.store.crop(kept - self._dropped)
            self._drop_surplus()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.store is not None:
            self._before_change()
            self.store.select(torch.arange(self.store.batch)[indices].tolist())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.store is not None:
            self.batch_select_indices(torch.arange(self.store.batch).repeat_interleave(repeats))

    @property
    def keys(self) -> torch.Tensor | None:
        return self._held(0)

    @keys.setter
    def keys(self, _: torch.Tensor | None) -> None:
        _refuse_edit()

    @property
    def values(self) -> torch.Tensor | None:
        return self._held(1)

    @values.setter
    def values(self, _: torch.Tensor | None) -> None:
        _refuse_edit()

    def __deepcopy__(self, memo: dict[int, Any]) -> VulkanLayer:
        self.flush()
        twin = copy.copy(self)
        twin.store, twin.downloads = None if self.store is None else self.store.copy(), {}
        return twin

    def take_pending(self) -> Pair | tuple[()]:
        """The tokens that the store still lacks. If it refuses them, they were never added."""
        if self.downloads and any(download._version for download in self.downloads.values()):
            self.downloads = {}
            _refuse_edit()
        pending, self._pending = self._pending, None
        return pending or ()

    def flush(self) -> None:
        if (pending := self.take_pending()) and self.store is not None:
            self.store.append(*pending)

    def trim(self) -> None:
        if self.is_sliding and not self.record_past:
            self._drop_surplus()

    def _drop_surplus(self) -> None:
        """Moving the window up costs a copy of it, so that waits until it has slid its own length.

        The old store is left whole for later layers that share this one's keys.
        """
        if self.store is not None and len(self.store) > 2 * self._reach:
            surplus = len(self.store) - self._reach
            self.store = self.store.copy(surplus)
            self._dropped += surplus

    def _before_change(self) -> None:
        if self._pending or self.downloads:
            self.flush()
            self.downloads = {}
        self.revision += 1

    def _held(self, index: int) -> torch.Tensor | None:
        if self.store is None:
            return None
        return Entries(self, min(self.get_seq_length(), self._reach), []).tensors()[index]


class Entries:
    """The last `length` tokens of a layer, until the layer next changes."""

    __slots__ = ("_layer", "_length", "_revision", "needy", "store")

    def __init__(self, layer: VulkanLayer, length: int, needy: list[torch.Tensor]) -> None:
        assert layer.store is not None
        self._layer, self._revision, self._length = layer, layer.revision, length
        self.store, self.needy = layer.store, needy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entries) and self._identity() == other._identity()

    def tensors(self) -> Pair:
        store, (k_dtype, v_dtype) = self.store, self._layer.dtypes
        keys = Cached.shaped((store.batch, store.kv_heads, self._length, store.head_dim), k_dtype)
        values = Cached.shaped(
            (store.batch, store.kv_heads, self._length, store.value_dim), v_dtype
        )
        keys.entries = values.entries = self
        keys.is_keys, values.is_keys = True, False
        return keys, values

    def attend(self, q: torch.Tensor, out: torch.Tensor, options: dict[str, Any]) -> None:
        self._check_current()
        store, pending, mask = self.store, self._layer.take_pending(), options["mask"]
        surplus = len(store) + (pending[0].shape[2] if pending else 0) - self._length
        if surplus and not self._window_hides_surplus(q.shape[2], options):
            if pending:
                store.append(*pending)
            store, pending = store.copy(surplus), ()
        elif surplus and mask is not None and mask.shape[-1] > 1:
            options = options | {"mask": torch.nn.functional.pad(mask, (surplus, 0))}
        k, v = pending or (None, None)
        store.attend_untraced(q, k, v, out, options)
        self._layer.trim()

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
        held = (self.store.keys if keys else self.store.values).numpy()
        array = np.ascontiguousarray(held[:, :, held.shape[2] - self._length :])
        return tensors.result(array, self.needy).to(self._layer.dtypes[0 if keys else 1])

    def _window_hides_surplus(self, queries: int, options: dict[str, Any]) -> bool:
        window = options["window"]
        return options["causal"] is True and bool(window) and window[0] + queries <= self._length

    def _identity(self) -> tuple[object, ...]:
        return self._layer, self._revision, self._length

    def _check_current(self) -> None:
        if self._revision != self._layer.revision:
            raise ArgumentError(
                "these keys or values came from a VulkanCache that has changed since. Take them "
                "from the cache again, or clone() them before it changes."
            )


class Cached(Deferred):
    """Keys or values that are on the device."""

    entries: Entries
    is_keys: bool

    def make(self) -> torch.Tensor:
        return self.entries.download(self.is_keys)

    def goes_with(self, values: torch.Tensor) -> bool:
        if not isinstance(values, Cached):
            return False
        same = self.entries is values.entries or self.entries == values.entries
        return same and self.is_keys and not values.is_keys


def _refuse_edit() -> NoReturn:
    raise ArgumentError(
        "a VulkanCache's keys and values cannot be assigned or edited in place: the device would "
        "not see it. Use update() and crop(), or a DynamicCache."
    )
