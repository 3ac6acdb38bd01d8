"""Describes the attention ops of any program, from its graph alone."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from vk_sdpa.arguments import Options
from vk_sdpa.calls import config_from_environment, explain_whole
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentTypeError
from vk_sdpa.graph.files import Source, read_methods
from vk_sdpa.graph.model import HostArray, Op, Tensor
from vk_sdpa.graph.reading import damaged
from vk_sdpa.graph.recipe import Attention, make_recipe
from vk_sdpa.pieces import Arrays, Piece
from vk_sdpa.planning.info import DeviceInfo

# Planning takes time in proportion to the problem, and a damaged file can declare any size.
_MAX_KINDS = 200
_MAX_PLANNED_BYTES = 8 << 30
_MAX_PLANNED_SCORES = 1 << 41  # 128 heads at 131,072 tokens


@dataclass(frozen=True)
class _Operand:
    shape: tuple[int, ...]  # heads first
    dtype: np.dtype[Any]

    def zeros(self, rows: slice = slice(None)) -> HostArray:
        whole = Tensor(shape=self.shape, dtype=self.dtype).zeros()
        return whole[(None,) * (4 - whole.ndim)][:, :, rows]


@dataclass(frozen=True)
class _Kind:
    """What the layers of a model have in common."""

    method: str
    op: Op
    q: _Operand
    k: _Operand
    v: _Operand
    mask: _Operand | None
    causal: bool | str
    decodes: bool  # it may run with a single query


def survey(source: Source, device: Device | DeviceInfo | None) -> list[dict[str, Any]]:
    """One row for each kind of op, with the configs that the device, if any, would choose."""
    counts: Counter[_Kind] = Counter()
    cache_bytes: Counter[_Kind] = Counter()
    for method, graph in read_methods(source).items():
        counted: set[Tensor] = set()  # layers may share a cache
        for step in make_recipe(graph).attentions:
            kind = _kind(method, step)
            counts[kind] += 1
            caches = {step.k, step.v} - counted if step.cached else set()
            cache_bytes[kind] += sum(cache.nbytes for cache in caches)
            counted |= caches
    if len(counts) > _MAX_KINDS:
        raise damaged(f"it has {len(counts):,} kinds of attention op; the limit is {_MAX_KINDS:,}")
    return [
        {
            "method": kind.method,
            "op": kind.op.torch_name,
            "count": count,
            "q": list(kind.q.shape),
            "k": list(kind.k.shape),
            "v": list(kind.v.shape),
            "types": "/".join(dict.fromkeys(x.dtype.name for x in (kind.q, kind.k, kind.v))),
            "mask": kind.mask and kind.mask.dtype.name,
            "causal": bool(kind.causal),
            "cache_bytes": cache_bytes[kind],
            "prefill": _config(kind, slice(None), device),
            "decode": _config(kind, slice(1), device) if kind.decodes else None,
        }
        for kind, count in counts.items()
    ]


def _kind(method: str, step: Attention) -> _Kind:
    def operand(tensor: Tensor) -> _Operand:
        order = range(len(tensor.shape)) if step.heads_first else (0, 2, 1, 3)
        return _Operand(tuple(tensor.shape[axis] for axis in order), tensor.dtype)

    return _Kind(
        method,
        step.op,
        operand(step.q),
        operand(step.k),
        operand(step.v),
        mask=_Operand(step.mask.shape, step.mask.dtype) if step.mask else None,
        causal=step.causal and ("top_left" if step.position is None else "bottom_right"),
        decodes=step.q.dynamic or operand(step.q).shape[-2] == 1,
    )


def _config(kind: _Kind, queries: slice, device: Device | DeviceInfo | None) -> str:
    if kind.op is Op.QUANTIZED_SDPA:
        return "cannot run: quantized"
    if device is None:
        return "no device"
    try:
        q, k, v = kind.q.zeros(queries), kind.k.zeros(), kind.v.zeros()
        scores = math.prod(q.shape[:3]) * k.shape[2]
        if scores > _MAX_PLANNED_SCORES or max(q.nbytes, k.nbytes, v.nbytes) > _MAX_PLANNED_BYTES:
            return "too large to plan"
        arrays: Arrays = {"q": q, "k": k, "v": v}
        if kind.mask:
            arrays["mask"] = kind.mask.zeros(queries)
        options = Options(causal=kind.causal, config=config_from_environment())
        return str(explain_whole(device, Piece(arrays, options, k.shape[2])).config)
    except (ValueError, ArgumentTypeError) as error:  # numpy's too, for a shape past its range
        return f"cannot run: {error}"
