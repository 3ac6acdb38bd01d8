"""Keys and values that stay on the device while a model generates."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from vk_sdpa import host, pieces
from vk_sdpa.calls import DeviceLike, Request, config_from_environment, filed_under, find_device
from vk_sdpa.device.array import DeviceArray
from vk_sdpa.device.device import AnyArray, Device, plan_key
from vk_sdpa.errors import ArgumentError, ArgumentTypeError, LimitError
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.problem import (
    MAX_HEAD_DIM,
    MAX_LENGTH,
    THIN_QUERIES,
    key_bucket,
)
from vk_sdpa.planning.view import F32, FLOATS, I8
from vk_sdpa.quantized import Quantized
from vk_sdpa.steps import Key, Step, options_key, repeatable_plan
from vk_sdpa.store import Allocator, Dtypes, Store, copy_entries
from vk_sdpa.tracing import untraced


class KVCache:
    """K and V as [batch, kv_heads, length, head_dim], on the device.

    `dtype` is a float type, "int8" (one scale per token and head), or a pair of those for K and V.
    None takes the first append's. With no `capacity` the cache grows as it needs to.
    A call that raises leaves the cache as it was. One head must fit an allocation of the device.
    """

    @untraced
    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: Any = None,
        capacity: int | None = None,
        device: DeviceLike = None,
    ) -> None:
        batch, kv_heads = _count(batch, "batch", 1), _count(kv_heads, "kv_heads", 1)
        dims = (
            _count(head_dim, "head_dim", 1, MAX_HEAD_DIM),
            _count(head_dim if value_dim is None else value_dim, "value_dim", 1, MAX_HEAD_DIM),
        )
        capacity = None if capacity is None else _count(capacity, "capacity", 0)
        allocator = Allocator(kv_heads, dims, capacity)
        self._begin(find_device(device), batch, allocator, cache_dtypes(dtype))

    def _begin(
        self, device: Device, batch: int, allocator: Allocator, dtypes: Dtypes | None
    ) -> None:
        self.device, self.batch, self._allocator, self._dtypes = device, batch, allocator, dtypes
        self.kv_heads, (self.head_dim, self.value_dim), self.capacity, _ = allocator
        self._length = 0
        self._store = Store()
        self.last_step: Step | None = None

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"KVCache({self.batch}, {self.kv_heads}, {self.head_dim}, {self._length} tokens)"

    @property
    def keys(self) -> DeviceArray | Quantized:
        """A view of the valid entries, which later changes to the cache may leave behind."""
        return self._valid("k")

    @property
    def values(self) -> DeviceArray | Quantized:
        return self._valid("v")

    @untraced
    def append(self, k: Any, v: Any) -> None:
        with self.device.lock:
            new, length = self._checked(k, v)
            store = self._room_for(length, new)
            accepted = pieces.append(self.device, new | store.first(key_bucket(length)), length)
            self._commit(store, length, accepted)

    @untraced
    def attend(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        causal: bool | str = True,
        out: Any = None,
        **options: Any,
    ) -> Any:
        """Appends k and v, if given, and attends over all entries. Options are `attention`'s."""
        options["causal"] = causal
        arrays = {"q": q, "new_k": k, "new_v": v}
        if out is not None:
            arrays["out"] = out
        given = config_from_environment(), options_key(options)
        if type(out) is np.ndarray and not out.flags.writeable:
            kind = None
        elif type(q) is not np.ndarray and host.is_tensor(q):
            kind = host.tensors().plan_key(given, arrays)
        else:
            kind = plan_key(given, arrays)
        return self.step(kind, arrays, options)

    def step(self, kind: Hashable, arrays: dict[str, Any], options: dict[str, Any]) -> Any:
        """`attend`, for our own integrations where they have already left torch.compile's graph.

        Only the first call of a `kind` is checked, and every call whose kind is None.
        """
        device = self.device
        with device.lock:
            store, length = self._store, self._length
            held = store.layout if store else (self._allocator, self.batch, self._dtypes)
            newest = length - 1 if arrays["new_k"] is None else length  # a decode step's position
            key = (kind, held, newest.bit_length()) if kind else None  # one for each size of bucket
            step = self.last_step = filed_under(device, key)
            if not (step and step.shortest <= (length := length + step.new_tokens) <= step.longest):
                return self._new_step(key, arrays, options)
            store = store or step.layout.allocate(device)
            arrays |= store
            self._commit(store, length, device.run_attention(step.plan, arrays, length))
        return arrays["out"]

    @untraced
    def explain(
        self, q: Any, k: Any = None, v: Any = None, *, causal: bool | str = True, **options: Any
    ) -> Plan:
        """How `attend` would run."""
        with self.device.lock:
            return self._request(q, k, v, {"causal": causal, **options})[0].explain()

    def crop(self, length: int) -> None:
        """Keeps the first `length` entries. The others never matter again."""
        self._length = _count(length, "the length to crop to", 0, self._length)

    def seek(self, position: int) -> None:
        """Sets the length. With a fixed capacity, entries start as zeros and persist.

        A refused append may have written over those past the length.
        """
        self._length = _count(
            position, "the position", 0, self._length if self.capacity is None else self.capacity
        )

    @untraced
    def copy(self, start: int = 0) -> Self:
        """A cache of its own, with the entries from `start` on."""
        with self.device.lock:
            twin = object.__new__(type(self))
            vars(twin).update(vars(self))
            twin._length -= _count(start, "start", 0, self._length)
            twin._store = self._store and self._rebuilt(self.batch, twin._length, start=start)
        return twin

    def __copy__(self) -> KVCache:
        return self.copy()

    def __deepcopy__(self, memo: object) -> KVCache:
        return self.copy()

    @untraced
    def drop_oldest(self, count: int) -> None:
        """Forgets the first `count` entries, and moves the others up."""
        with self.device.lock:
            if _count(count, "the count to drop", 0, self._length):
                vars(self).update(vars(self.copy(count)))

    @untraced
    def select(self, batch_indices: Sequence[int]) -> None:
        """Reorders, repeats or drops batch entries: entry i becomes the old `batch_indices[i]`."""
        listed = host.numbers(batch_indices, "batch_indices", "iu").ravel()
        indices = [_count(index, "a batch index", 0, self.batch - 1) for index in listed]
        with self.device.lock:
            batch = _count(len(indices), "the number of batch indices", 1)
            if self._store and indices != list(range(self.batch)):
                self._store = self._rebuilt(batch, self._length, rows=indices)
            self.batch = batch

    def _new_step(self, key: Key | None, arrays: dict[str, Any], options: dict[str, Any]) -> Any:
        """Checks and runs a step, and files it under `key` if the next may be like it."""
        old_store, old_length = self._store, self._length
        q, k, v, out = map(arrays.get, ("q", "new_k", "new_v", "out"))
        request, store = self._request(q, k, v, {**options, "out": out})
        length = request.kv_len
        self._commit(store, length, request.run())
        kept_or_made_store = store and (store is old_store or not old_store)
        if key and kept_or_made_store and (plan := repeatable_plan(request, arrays, options)):
            step = Step(key, plan, length - old_length, length, store.layout)
            self.last_step = self.device.plans[key] = step
        return request.results()

    def _request(self, q: Any, k: Any, v: Any, options: dict[str, Any]) -> tuple[Request, Store]:
        appends = k is not None or v is not None
        new, length = self._checked(k, v) if appends else ({}, self._length)
        store = self._room_for(length, new)
        # Showing a whole bucket of keys lets the following steps reuse this one's plan.
        keys = min(key_bucket(length), store["k"].shape[2])
        if options.get("mask") is not None:
            options["mask"], keys = self._widened(options["mask"], length, keys)
        inputs = {"q": q, **store.first(keys), **new}
        # Tensors go on as they came, so that the result is tied to those that need gradients.
        inputs |= {name: x for name, x in (("new_k", k), ("new_v", v)) if host.is_tensor(x)}
        request = Request(self.device, inputs, length, **options)
        return request, store if appends else self._store

    def _widened(self, mask: Any, length: int, shown: int) -> tuple[AnyArray, int]:
        """A mask and how many keys to show with it: a bucket, if padding to that is cheap."""
        mask = self.device.own(mask, "mask")
        rows, width = (1, 1, *mask.shape)[-2:]
        if width != length or rows > THIN_QUERIES or isinstance(mask, DeviceArray) or not mask.ndim:
            return mask, length
        padded = np.zeros((*mask.shape[:-1], shown), mask.dtype)
        padded[..., :length] = mask
        return padded, shown

    def _checked(self, k: Any, v: Any) -> tuple[dict[str, AnyArray], int]:
        """The arrays to append, and the length that they bring the cache to."""
        k, v = self.device.own(k, "k"), self.device.own(v, "v")
        count = k.shape[2] if k.ndim == 4 else 0
        leading = self.batch, self.kv_heads, count
        if k.shape != (*leading, self.head_dim) or v.shape != (*leading, self.value_dim):
            raise ArgumentError(
                f"k is {k.shape} and v is {v.shape}. This cache takes [{self.batch}, "
                f"{self.kv_heads}, tokens, {self.head_dim}] and [{self.batch}, {self.kv_heads}, "
                f"tokens, {self.value_dim}]."
            )
        if k.dtype not in FLOATS or v.dtype not in FLOATS:
            k, v = _checked_floats(k, "k"), _checked_floats(v, "v")
        most = MAX_LENGTH if self.capacity is None else self.capacity
        if self._length + count > most:
            raise LimitError(
                f"the cache holds {self._length} tokens and has room for {most}, so {count} more "
                "do not fit. Crop it, or make one with a larger capacity."
            )
        return {"new_k": self._apart(k), "new_v": self._apart(v)}, self._length + count

    def _apart(self, array: AnyArray) -> AnyArray:
        """A copy, if it is a view of the entries that it is about to overwrite."""
        if isinstance(array, DeviceArray) and any(
            array.buffer is own.buffer for own in self._store.values()
        ):
            return array.numpy()
        return array

    def _room_for(self, length: int, new: dict[str, AnyArray]) -> Store:
        """The store, or a larger one that becomes the cache's only if the call succeeds."""
        if self._store:
            if length <= self._store["k"].shape[2]:
                return self._store
            return self._rebuilt(self.batch, length)
        given = (new["new_k"].dtype, new["new_v"].dtype) if new else (F32, F32)
        return self._allocator.allocate(self.device, self.batch, length, self._dtypes or given)

    def _rebuilt(
        self, batch: int, length: int, *, start: int = 0, rows: Sequence[int] | None = None
    ) -> Store:
        """A new store, with room for `length` and the entries from `start` on."""
        dtypes = self._store["k"].dtype, self._store["v"].dtype
        store = self._allocator.allocate(self.device, batch, length, dtypes)
        copy_entries(self._store, store, range(start, self.capacity or self._length), rows)
        return store

    def _commit(self, store: Store, length: int, accepted: bool) -> None:
        if not accepted:
            dtypes = " and ".join(dict.fromkeys(store[name].dtype.name for name in "kv"))
            raise ArgumentError(
                f"k or v holds a value that a cache of {dtypes} cannot: float16 ends at 65504, "
                "and int8 has no NaN or infinity. Nothing was appended. Use a cache of float32 "
                "or bfloat16."
            )
        self._store, self._length = store, length

    @untraced
    def _valid(self, name: str) -> DeviceArray | Quantized:
        with self.device.lock:
            entries = self._room_for(self._length, {}).first(self._length)
        scale = entries.get(f"{name}_scale")
        return entries[name] if scale is None else Quantized(entries[name], scale)


def cache_dtypes(dtype: Any) -> Dtypes | None:
    """Those of K and V, from a cache's `dtype` argument."""
    if dtype is None:
        return None
    pair = dtype if isinstance(dtype, tuple) and len(dtype) == 2 else (dtype, dtype)
    k, v = (host.dtype_named(each, "the cache's dtype", (*FLOATS, I8)) for each in pair)
    return k, v


def _checked_floats(array: AnyArray, name: str) -> AnyArray:
    """In this machine's byte order."""
    dtype = host.dtype_named(array.dtype.name, name, FLOATS)
    return array if array.dtype == dtype else np.asarray(array, dtype)


def _count(value: Any, name: str, least: int, most: int = MAX_LENGTH) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} is {value!r}, and must be an integer.") from None
    if not least <= count <= most:
        raise ArgumentError(f"{name} is {count}, and must lie from {least} to {most}.")
    return count
