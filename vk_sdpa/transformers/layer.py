"""One layer's keys and values on the device, behind the interface of transformers' cache layers."""

from __future__ import annotations

import copy
import weakref
from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin

from vk_sdpa import tensors
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError
from vk_sdpa.graph_break import outside_the_graph
from vk_sdpa.planning.problem import UNBOUNDED
from vk_sdpa.store import Dtypes
from vk_sdpa.transformers.entries import Entries
from vk_sdpa.transformers.handover import Handover
from vk_sdpa.transformers.layer_store import Form, LayerStore
from vk_sdpa.transformers.snapshot import Pair, Snapshot, check_tokens


class VulkanLayer(CacheLayerMixin):
    """New tokens that the host cannot write are `pending`: they travel with the query."""

    is_croppable = True
    supports_early_init = False  # it would guess V's head size from K's

    def __init__(
        self, device: Device, dtypes: Dtypes | None, handover: Handover, sliding_window: int | None
    ) -> None:
        self._device, self._dtypes = device, dtypes
        self._weak_handover = weakref.ref(handover)  # a cycle would hold on to device memory
        self.sliding_window, self.is_sliding = sliding_window, sliding_window is not None
        self._reach = UNBOUNDED if sliding_window is None else sliding_window - 1
        self.record_past = False
        self.revision = 0  # counts changes, to catch tensors that have outlived one
        self.reset()

    def reset(self) -> None:
        self.store: LayerStore | None = None
        self.is_initialized = False
        self.revision += 1
        self.downloads: dict[tuple[bool, int], torch.Tensor] = {}  # of this revision
        self._dropped = 0
        self.pending: Snapshot | None = None
        self._handover().await_layer(id(self))

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        check_tokens(key_states, value_states)
        batch, heads, _, head_dim = key_states.shape
        form = Form(heads, head_dim, value_states.shape[3], key_states.dtype, value_states.dtype)
        self.store = self._handover().take_store(id(self), batch, form)
        if self.store is None:
            self.store = LayerStore(batch, form, self._dtypes, self._device)
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Pair:
        return outside_the_graph(self._add, key_states, value_states)

    def _add(self, k: torch.Tensor, v: torch.Tensor) -> Pair:
        if self.store is None:
            self.lazy_initialization(k, v)
        elif self.pending or self.downloads:
            self.flush()
        self.trim()
        store = self.store
        assert store is not None
        earlier = len(store)
        if not store.write(k, v):
            self.pending = Snapshot(k, v, store.last_step is not None and store.last_step.is_packed)
        # Only now, since k and v may stand for this layer's own entries.
        self.revision, self.downloads = self.revision + 1, {}
        return self._tensors(earlier, k.shape[2], tensors.needing_gradients((k, v), None))

    def get_seq_length(self) -> int:
        held = 0 if self.store is None else len(self.store)
        return self._dropped + held + (self.pending.count if self.pending else 0)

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
        twin._weak_handover = weakref.ref(copy.deepcopy(self._handover(), memo))
        return twin

    def leave_store(self) -> None:
        """Call during or after the first step."""
        assert self.store is not None
        self._handover().leave_store(self.store)

    def take_pending(self) -> Snapshot | None:
        """The tokens that the store still lacks. If it refuses them, they were never added."""
        if self.downloads and any(download._version for download in self.downloads.values()):
            self.downloads = {}
            _refuse_edit()
        pending, self.pending = self.pending, None
        return pending

    def flush(self) -> None:
        if (pending := self.take_pending()) and self.store is not None:
            self.store.append(*pending.tensors())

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
            self._handover().drop_stand_ins()  # they would keep the old store

    def _before_change(self) -> None:
        if self.pending or self.downloads:
            self.flush()
            self.downloads = {}
        self.revision += 1

    def _handover(self) -> Handover:
        return self._weak_handover() or Handover()  # a layer may outlive its cache

    def _held(self, index: int) -> torch.Tensor | None:
        if self.store is None:
            return None
        return self._tensors(self.get_seq_length() - self._dropped, 0, [])[index]

    def _tensors(self, earlier: int, new: int, needy: list[torch.Tensor]) -> Pair:
        """Stand-ins for the `new` tokens, and for as many `earlier` ones as are in the window."""
        store = self.store
        assert store is not None
        surplus = earlier - self._reach if earlier > self._reach else 0
        length = earlier - surplus + new
        entries = Entries(self, store, surplus, length, new, needy)
        handover = Handover() if needy else self._handover()  # which would keep their graph
        return handover.stand_ins(entries, store.batch, length, store.form)


def _refuse_edit() -> NoReturn:
    raise ArgumentError(
        "a VulkanCache's keys and values cannot be assigned or edited in place: the device would "
        "not see it. Use update() and crop(), or a DynamicCache."
    )
