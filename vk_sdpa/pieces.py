"""Calls whose arrays pass the allocation limit: they run piece by piece, from and to the host.

A piece is a part of a call, and lasts as long as the call does. A shard is a part of an array, and
lasts as long as the array. No piece straddles two shards, so a piece sees only plain arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vk_sdpa.arguments import Options, describe
from vk_sdpa.device.array import DeviceArray
from vk_sdpa.device.device import AnyArray, Device, all_described
from vk_sdpa.device.shards import ShardedArray
from vk_sdpa.planning.builder import Array
from vk_sdpa.planning.cuts import Cuts
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.moves import plan_append, row_sizes
from vk_sdpa.planning.partials import plan_merge
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.space import KEY, QUERY, Region, TooLarge
from vk_sdpa.planning.view import F32, DType, Shape, View

Arrays = dict[str, AnyArray]
NEW = ("new_k", "new_v")
CACHED = ("k", "v", "k_scale", "v_scale")


class Piece(NamedTuple):
    """An attention call of its own: the whole one, or a part that has been cut from it."""

    arrays: Arrays
    options: Options
    kv_len: int


@dataclass(frozen=True, eq=False, kw_only=True)
class PiecewisePlan(Plan):
    """The plan of one piece, for the problem as a whole."""

    pieces: int

    def __str__(self) -> str:
        return f"{super().__str__()}\npieces    {self.pieces:,}, each about like this one"


class Pieces:
    """An attention call, cut so that each piece's arrays fit the device."""

    def __init__(self, whole: Piece, device: DeviceInfo) -> None:
        call = describe(all_described(whole.arrays), whole.options)
        problem = call.problem
        self._whole, self._out, self._problem = whole, call.out, problem
        self._inputs = {n: x for n, x in whole.arrays.items() if n not in ("out", "lse", *NEW)}
        sizes = *problem.batch_shape, problem.kv_heads, problem.group, problem.q_len, problem.kv_len
        to_fit = all_described(self._inputs) | {"out": _largest_result(call.out.view.shape)}
        self._cuts = Cuts(sizes, to_fit, device, _shard_starts(self._inputs))
        self._rows = list(self._cuts.row_regions()) if problem.q_heads else []
        # A cache shows more keys than it holds.
        self._keys = [keys for keys in self._cuts.key_ranges if keys.start < max(whole.kv_len, 1)]

    def explain(self, explain: Callable[[Piece], Plan]) -> Plan:
        # With no rows at all, any piece will do.
        rows = self._rows or [tuple(range(min(size, 1)) for size in self._cuts.sizes[:KEY])]
        return self._for_all(explain(self._piece((*rows[0], self._keys[0]))))

    def run(self, device: Device, attend: Callable[[Piece], object]) -> bool:
        """Adds the results to the call's arrays. False if an append was refused."""
        arrays, options, kv_len = self._whole
        view, on_host = self._out
        given = arrays.get("out")
        if given is None or self._overlaps(given):
            results = {"out": _empty(device, on_host, view.shape, view.dtype)}
        else:
            results = {"out": given}
        if options.return_lse:
            results["lse"] = _empty(device, on_host, view.shape[:-1], F32)
        if "new_k" in arrays and not append(device, arrays, kv_len):
            return False

        for rows in self._rows:
            targets = _cut(self._cuts, results, (*rows, range(0)))
            _deliver(device, self._attend_rows(device, attend, rows, targets["out"]), targets)
        if given is not None:
            _deliver(device, results, {"out": given})
        arrays |= results if given is None else results | {"out": given}
        if self._rows and device.last_plan:
            device.last_plan = self._for_all(device.last_plan)
        return True

    def _attend_rows(
        self, device: Device, attend: Callable[[Piece], object], rows: Region, out: AnyArray
    ) -> Arrays:
        """Over every key. Merged results come in float32, so that they are rounded only once."""

        def attend_keys(keys: range, out: AnyArray) -> Arrays:
            piece = self._piece((*rows, keys))
            piece.arrays["out"] = out
            attend(piece)
            return piece.arrays

        first, *later = self._keys
        if not later:
            return attend_keys(first, out)
        staged = np.empty(out.shape, out.dtype)
        lse = attend_keys(first, staged)["lse"]
        merged: Arrays = {"out": staged.astype(F32), "lse": lse}
        for keys in later:
            lse = attend_keys(keys, staged)["lse"]
            merged = {"out0": merged["out"], "lse0": merged["lse"], "out1": staged, "lse1": lse}
            merge(device, merged)
        return merged

    def _piece(self, region: Region) -> Piece:
        queries, first_key, problem = region[QUERY], region[KEY].start, self._problem
        arrays = _cut(self._cuts, self._inputs, region)
        if first_key:
            arrays.pop("sinks", None)
            if "lengths" in arrays:
                arrays["lengths"] = np.asarray(arrays["lengths"]) - np.int32(first_key)
        # Lengths count from the piece's first key and may pass its last, so positions that
        # count back from them need no correction for the keys.
        shift = queries.stop - problem.q_len if problem.from_end else queries.start - first_key
        options = self._whole.options._replace(
            return_lse=problem.has_lse or len(self._keys) > 1,
            out_overlaps_input=False,
            scales_share_a_buffer=False,
            shift=shift,
        )
        return Piece(arrays, options, self._whole.kv_len - first_key)

    def _overlaps(self, out: AnyArray) -> bool:
        """Whether an early piece could overwrite what a later one reads."""
        if isinstance(out, DeviceArray):
            return self._whole.options.out_overlaps_input
        inputs = (x for x in self._inputs.values() if isinstance(x, np.ndarray))
        return any(np.may_share_memory(out, x) for x in inputs)

    def _for_all(self, plan: Plan) -> Plan:
        whole = replace(plan, problem=self._problem)
        return PiecewisePlan(**vars(whole), pieces=len(self._rows) * len(self._keys))


def append(device: Device, arrays: Mapping[str, AnyArray], length: int) -> bool:
    """Makes new_k and new_v the last of `length` entries. False if the cache refuses a value."""
    arrays = {name: arrays[name] for name in (*NEW, *CACHED) if name in arrays}
    try:
        return device.run_planned(plan_append, arrays, length)
    except TooLarge:
        pass
    sizes = row_sizes(arrays["new_k"].shape, keys=arrays["k"].shape[2])
    new = all_described({name: arrays[name] for name in NEW})
    cuts = Cuts(sizes, new, device.info, _shard_starts(arrays))
    for rows in cuts.row_regions():
        piece = _cut(cuts, arrays, (*rows, range(sizes[KEY])))
        later_tokens = sizes[QUERY] - rows[-1].stop
        if not device.run_planned(plan_append, piece, length - later_tokens):
            return False
    return True


def merge(device: Device, arrays: Arrays) -> None:
    """Joins out0, out1, ... by lse0, lse1, ..., and adds out and lse to `arrays`."""
    try:
        device.run_planned(plan_merge, arrays)
        return
    except TooLarge:
        pass
    shape, dtype = arrays["out0"].shape, arrays["out0"].dtype
    on_host = isinstance(arrays["out0"], np.ndarray)
    to_fit = all_described(arrays) | {"out": _largest_result(shape)}
    cuts = Cuts(row_sizes(shape), to_fit, device.info, _shard_starts(arrays))
    results = {
        "out": _empty(device, on_host, shape, dtype),
        "lse": _empty(device, on_host, shape[:-1], F32),
    }
    for rows in cuts.row_regions():
        region = (*rows, range(1))
        piece = _cut(cuts, arrays, region)
        device.run_planned(plan_merge, piece)
        _deliver(device, piece, _cut(cuts, results, region))
    arrays |= results


def _largest_result(shape: Shape) -> Array:
    """The room that a result may take: in float32, and no less than its LSE."""
    return Array(View.dense(F32, (*shape[:-1], max(shape[-1], 1))), on_host=True)


def _shard_starts(arrays: Mapping[str, AnyArray]) -> Iterator[tuple[int, int]]:
    for array in arrays.values():
        if isinstance(array, ShardedArray):
            yield from ((shard.entry, shard.head) for shard in array.shards)


def _cut(cuts: Cuts, arrays: Mapping[str, AnyArray], region: Region) -> Arrays:
    """The arrays of the piece that covers `region`, as views."""
    return {
        name: array[cuts.index(name, array.shape, region)] if array.shape else array
        for name, array in arrays.items()
    }


def _empty(device: Device, on_host: bool, shape: Shape, dtype: DType) -> AnyArray:
    return np.empty(shape, dtype) if on_host else device.empty(shape, dtype)


def _deliver(device: Device, results: Arrays, targets: Arrays) -> None:
    for name, target in targets.items():
        result = results[name]
        if result is target:
            continue
        if isinstance(target, np.ndarray):
            target[...] = result
        else:
            device.copy(result, target)
