"""Attention in float64 numpy, written for clarity: what every kernel is checked against."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vk_sdpa import host
from vk_sdpa.planning.view import BF16, F32, DType
from vk_sdpa.quantized import Quantized

Doubles = NDArray[np.float64]


def attention(
    q: Any,
    k: Any,
    v: Any,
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
    rows: Any = slice(None),
) -> Any:
    """As `vk_sdpa.attention`, for arrays with a head axis. `rows` picks the queries to compute."""
    q, k, v = map(doubles, (q, k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    lengths = np.asarray(keys if kv_lengths is None else kv_lengths)[..., None, None, None]
    valid = np.arange(keys) < lengths
    if kv_lengths is not None:
        k, v = (np.where(valid.swapaxes(-1, -2), x, 0) for x in (k, v))

    scores = _by_group(q[..., rows, :], k.swapaxes(-1, -2))
    scores *= max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)

    positions = np.arange(queries)[rows, None] + (0 if causal == "top_left" else lengths - queries)
    behind = positions - np.arange(keys)
    if alibi_slopes is not None:
        scores = scores - doubles(alibi_slopes)[:, None, None] * np.abs(behind)
    left, right = (window - 1, 0) if isinstance(window, int) else window or (None, None)
    visible = valid & (behind <= (np.inf if left is None else left))
    visible &= -behind <= (0 if causal else np.inf if right is None else right)
    if mask is not None:
        mask = host.numbers(mask, "mask", "bfV")
        mask = np.broadcast_to(mask, np.broadcast_shapes(mask.shape, (queries, 1)))[..., rows, :]
        visible = visible & (mask if mask.dtype == bool else doubles(mask) != -np.inf)
        if mask.dtype != bool:
            scores = scores + np.where(visible, doubles(mask), 0)
    scores = np.where(visible, scores, -np.inf)

    sink = -np.inf if sinks is None else doubles(sinks)[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    peak = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + np.exp(sink - peak)
    out = _by_group(weights, v) / np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        return (out, (peak + np.log(total))[..., 0]) if return_lse else out


def _by_group(left: Doubles, right: Doubles) -> Doubles:
    """Multiplies each head of `left` by its KV head of `right`."""
    heads, kv_heads = left.shape[-3], right.shape[-3]
    if heads == 0:
        return left @ right[..., :1, :, :]
    if heads in (1, kv_heads):
        return left @ right
    rows = heads // kv_heads * left.shape[-2]
    product = left.reshape(*left.shape[:-3], kv_heads, rows, left.shape[-1]) @ right
    return product.reshape(*product.shape[:-3], heads, left.shape[-2], right.shape[-1])


def doubles(array: Any) -> Doubles:
    if isinstance(array, Quantized):
        return array.numpy()
    return host.numbers(array, "the array").astype(np.float64)


def relative_error(result: Any, expected: Any) -> float:
    """‖result - expected‖ / ‖expected‖, or the error itself where zeros are expected."""
    expected = doubles(expected)
    return float(np.linalg.norm(doubles(result) - expected) / (np.linalg.norm(expected) or 1))


def error_bound(*dtypes: DType) -> float:
    """The relative error that vk_sdpa stays below. The narrowest input sets it."""
    if BF16 in dtypes:
        return 1e-2
    return 1e-5 if all(dtype == F32 for dtype in dtypes) else 2e-3
