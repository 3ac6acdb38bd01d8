"""The way of every attention call: arrays -> Problem -> Config -> Plan -> device."""

from __future__ import annotations

import os
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from vk_sdpa import host, tuning, verify
from vk_sdpa.arguments import Options, describe, window_sides
from vk_sdpa.device.array import DeviceArray
from vk_sdpa.device.device import AnyArray, Device, all_described, default_device, plan_key
from vk_sdpa.device.staging import MIN_SHARED_BYTES
from vk_sdpa.errors import ArgumentError, ArgumentTypeError
from vk_sdpa.pieces import Arrays, Piece, Pieces
from vk_sdpa.planning.attention import plan_attention
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.placement import SCALES, Call
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.selection import choose
from vk_sdpa.planning.space import TooLarge
from vk_sdpa.planning.view import F32
from vk_sdpa.quantized import Quantized

DeviceLike = Device | int | str | None

_NOT_NUMBERS = str, bytes, bool, np.bool_  # although float() takes them


def find_device(device: DeviceLike, *arrays: object) -> Device:
    """The device that was asked for, or else that of the first DeviceArray, or else the default."""
    if isinstance(device, Device):
        return device
    if device is None:
        for array in arrays:
            values = array.values if isinstance(array, Quantized) else array
            if isinstance(values, DeviceArray):
                return values.device
    elif not isinstance(device, int | str):
        raise ArgumentTypeError(
            f"device is {device!r}, and must be a vk_sdpa.Device, an index or part of a name."
        )
    return default_device(device)


class Request:
    """A call's arguments, sorted into arrays by the names that plans use, and options."""

    __slots__ = (
        "_inputs",
        "_needy",
        "_out",
        "_returns_tensors",
        "arrays",
        "device",
        "kv_len",
        "options",
        "whole_plan",
    )

    def __init__(
        self,
        device: Device,
        inputs: dict[str, Any],
        kv_len: int | None = None,
        /,
        *,
        mask: Any = None,
        causal: bool | str = False,
        scale: float | None = None,
        window: Any = None,
        softcap: float | None = None,
        sinks: Any = None,
        alibi_slopes: Any = None,
        kv_lengths: Any = None,
        return_lse: bool = False,
        out: Any = None,
        config: str | Config | None = None,
        **unknown: Any,
    ) -> None:
        """`kv_len` is given where k and v are a cache, of which only that many keys are valid."""
        if unknown:
            raise ArgumentTypeError(
                f"there is no option {', '.join(unknown)}. The options are vk_sdpa.attention's."
            )
        self.device, self._inputs, self._out = device, inputs, out
        self.whole_plan: Plan | None = None  # once it has run, unless that was in pieces
        self._returns_tensors = type(inputs["q"]) is not np.ndarray and host.is_tensor(inputs["q"])
        if self._returns_tensors:
            self._needy = host.tensors().needing_gradients(
                (*inputs.values(), mask, sinks, alibi_slopes), out
            )

        arrays: dict[str, AnyArray] = {}
        for name, array in inputs.items():
            if type(array) is np.ndarray:
                arrays[name] = array
            elif isinstance(array, Quantized) and name in ("k", "v"):
                arrays |= {part: device.own(x, part) for part, x in array.arrays(name).items()}
            else:
                arrays[name] = device.own(array, name)
        if mask is not None:
            arrays["mask"] = device.own(mask, "mask")
        if out is not None:
            arrays["out"] = device.own(out, "out")
        self.arrays = arrays
        self.kv_len = (0, 0, *arrays["k"].shape)[-2] if kv_len is None else kv_len
        if sinks is not None:
            arrays["sinks"] = host.numbers(sinks, "sinks").astype(F32)
        if alibi_slopes is not None:
            arrays["slopes"] = host.numbers(alibi_slopes, "alibi_slopes").astype(F32)
        if kv_lengths is not None:
            arrays["lengths"] = _lengths(kv_lengths, self.kv_len)

        self.options = Options(
            causal,
            scale if scale is None else _number(scale, "scale"),
            window if window is None else window_sides(window),
            softcap if softcap is None else _number(softcap, "softcap"),
            bool(return_lse),
            str(config) if config is not None else config_from_environment(),
            out is not None and _out_overlaps_input(arrays),
            ("k_scale" in arrays or "v_scale" in arrays) and _scales_share_a_buffer(arrays),
        )

    def explain(self, absent: DeviceInfo | None = None) -> Plan:
        """The plan, on the call's device or on one that is only described."""
        return explain_whole(absent or self.device, Piece(self.arrays, self.options, self.kv_len))

    def plan(self) -> Plan:
        """The cached plan of a call that runs in one piece."""
        return _plan(self.device, self.arrays, self.options)

    def run(self) -> bool:
        """False if the call appends to a cache, and met a value that the cache cannot hold."""
        device = self.device
        with device.lock:
            try:
                self.whole_plan = self.plan()
            except TooLarge:
                pieces = Pieces(Piece(self.arrays, self.options, self.kv_len), device.info)
            else:
                if self._returns_tensors:
                    self.arrays |= self._large_tensors()
                return device.run_attention(self.whole_plan, self.arrays, self.kv_len)
            return pieces.run(device, lambda piece: _run(device, *piece))

    def results(self) -> Any:
        out = self._like_q(self.arrays["out"]) if self._out is None else self._out
        return (out, self._like_q(self.arrays["lse"])) if self.options.return_lse else out

    def _large_tensors(self) -> dict[str, Any]:
        """Those for torch to copy. Its threads are awake, and take half the time of ours."""
        size = sum(array.nbytes for array in self.arrays.values() if type(array) is np.ndarray)
        if size < MIN_SHARED_BYTES or self._needy:
            return {}
        given = self._inputs | {"out": self._out}
        tensors = {name: x for name, x in given.items() if host.is_tensor(x)}
        can_copy = host.tensors().plan_key(None, tensors) is not None
        return tensors if can_copy else {}

    def _like_q(self, result: AnyArray) -> Any:
        if not self._returns_tensors or not isinstance(result, np.ndarray):
            return result
        return host.tensors().result(result, self._needy)


def _run(device: Device, arrays: Arrays, options: Options, kv_len: int) -> bool:
    return device.run_attention(_plan(device, arrays, options), arrays, kv_len)


def _plan(device: Device, arrays: Arrays, options: Options) -> Plan:
    """A plan whose kernel has given a known answer on this device."""
    key = plan_key(options, arrays)
    plan: Plan | None = filed_under(device, key)
    if plan is None:
        plan = _explain(device, arrays, options)
        while not verify.passes(device, plan, _trial):
            plan = _explain(device, arrays, options)
        device.plans[key] = plan
    return plan


def explain_whole(device: Device | DeviceInfo, whole: Piece) -> Plan:
    """The plan of a call, which may have to run in pieces."""
    try:
        return _explain(device, whole.arrays, whole.options)
    except TooLarge:
        pieces = Pieces(whole, device.info if isinstance(device, Device) else device)
    return pieces.explain(lambda piece: _explain(device, piece.arrays, piece.options))


def _explain(device: Device | DeviceInfo, arrays: Arrays, options: Options) -> Plan:
    return plan_call(device, describe(all_described(arrays), options), options.config)


def plan_call(device: Device | DeviceInfo, call: Call, config: str | None) -> Plan:
    """A device that is only described has no tuned entries, and no verdicts."""
    problem, forced = call.problem, None if config is None else Config.parse(config)
    if isinstance(device, DeviceInfo):
        return plan_attention(call, device, choose(problem, device, forced))
    choice = choose(
        problem,
        device.info,
        forced,
        tuning.lookup(device, problem),
        lambda tiling: verify.verdict(device, problem, tiling) is False,
    )
    return plan_attention(call, device.info, choice)


def filed_under(device: Device, key: Hashable) -> Any:
    """The plan or the cache step, or None."""
    try:
        return device.plans.get(key)
    except TypeError:  # an option holds an array or a list
        return None


def config_from_environment() -> str | None:
    return os.environ.get("VK_SDPA_CONFIG") or None


def _trial(device: Device, q: Any, k: Any, v: Any, **options: Any) -> Any:
    request = Request(device, {"q": q, "k": k, "v": v}, **options)
    with device.lock:
        plan = _explain(device, request.arrays, request.options)
        device.run(plan.commands, request.arrays, request.kv_len)
    return request.results()


def _number(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, _NOT_NUMBERS):
        with suppress(TypeError, ValueError, RuntimeError):
            return float(value)
    raise ArgumentTypeError(f"{name} is {value!r}, and must be one number.")


def _lengths(kv_lengths: Any, keys: int) -> AnyArray:
    lengths = np.atleast_1d(host.numbers(kv_lengths, "kv_lengths", "iu"))
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= keys:
        raise ArgumentError(
            f"kv_lengths runs from {lengths.min()} to {lengths.max()}, and must lie from 0 to the "
            f"{keys} keys."
        )
    return lengths.astype(np.int32)


def _out_overlaps_input(arrays: dict[str, AnyArray]) -> bool:
    out = arrays["out"]
    if isinstance(out, DeviceArray):
        return [a.buffer for a in arrays.values() if isinstance(a, DeviceArray)].count(
            out.buffer
        ) > 1
    if not out.flags.writeable:
        raise ArgumentError("out is read-only. Pass a writeable array, or omit out=.")
    return False  # host arrays are staged before any is written


def _scales_share_a_buffer(arrays: dict[str, AnyArray]) -> bool:
    scales = [arrays[name] for name in SCALES if name in arrays]
    buffers = {a.buffer if isinstance(a, DeviceArray) and a.dtype == F32 else None for a in scales}
    return len(buffers) == 1 and None not in buffers
