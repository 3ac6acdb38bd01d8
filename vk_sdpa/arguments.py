"""Checks a call's shapes, types and options, and describes it to the planner."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from vk_sdpa.errors import ArgumentError, ArgumentTypeError, LimitError
from vk_sdpa.host import dtype_named
from vk_sdpa.planning.builder import Array
from vk_sdpa.planning.placement import Call
from vk_sdpa.planning.problem import MAX_HEAD_DIM, MAX_LENGTH, UNBOUNDED, Problem, Varies
from vk_sdpa.planning.view import BOOL, FLOATS, Shape, View, broadcasts

LARGEST_F32 = float(np.finfo(np.float32).max)


class Options(NamedTuple):
    """Everything about a call that is not an array. With the arrays' signatures, it keys a plan."""

    causal: Any = False
    scale: float | None = None
    window: tuple[int, int] | None = None  # from `window_sides`
    softcap: float | None = None
    return_lse: bool = False
    config: str | None = None
    out_overlaps_input: bool = False
    scales_share_a_buffer: bool = False
    shift: int = 0  # of the queries' positions, in a piece of a larger call


def describe(arrays: Mapping[str, Array], options: Options) -> Call:
    views = {name: array.view for name, array in arrays.items()}
    q, k, v = (_operand(views, name) for name in "qkv")
    batch_shape, q_heads, kv_heads = _leading_axes(q.shape, k.shape, v.shape)
    (q_len, head_dim), (kv_len, value_dim) = q.shape[-2:], v.shape[-2:]
    if k.shape[-1] != head_dim:
        raise ArgumentError(
            f"q {q.shape} and k {k.shape} must agree in their last axis, the head size."
        )
    group = max(q_heads // max(kv_heads, 1), 1)
    _check_limits(head_dim=max(head_dim, value_dim), length=max(q_len * group, kv_len))

    rank = max(len(q.shape), len(k.shape), len(v.shape))
    rows_shape = (*batch_shape, q_heads, q_len)[1 - rank :]
    _check_extras(views, (*rows_shape, kv_len), batch_shape, q_heads)
    left, right, from_end = _visibility(options.causal, options.window)
    problem = Problem(
        batch_shape=batch_shape or (1,),
        q_heads=q_heads,
        kv_heads=kv_heads or 1,
        q_len=q_len,
        kv_len=kv_len if kv_heads else 0,
        head_dim=head_dim,
        value_dim=value_dim,
        q_dtype=q.dtype,
        k_dtype=k.dtype,
        v_dtype=v.dtype,
        mask_dtype=views["mask"].dtype if "mask" in views else None,
        scale=_scale(options.scale, head_dim),
        softcap=_softcap(options.softcap),
        left=left,
        right=right,
        from_end=from_end,
        has_sinks="sinks" in views,
        has_slopes="slopes" in views,
        has_lengths="lengths" in views,
        has_lse=options.return_lse,
        # A constant is cheapest on K's scores, and on V's result.
        k_scale=_varies(views.get("k_scale"), constant=Varies.PER_TOKEN),
        v_scale=_varies(views.get("v_scale"), constant=Varies.PER_CHANNEL),
        k_zero=_varies(views.get("k_zero"), constant=Varies.PER_TOKEN),
        v_zero=_varies(views.get("v_zero"), constant=Varies.PER_TOKEN),
    )
    result = View.dense(q.dtype, (*rows_shape, value_dim))
    return Call(
        problem=problem,
        arrays=dict(arrays),
        out=_out(arrays["out"], result) if "out" in arrays else arrays["q"]._replace(view=result),
        out_is_given="out" in arrays,
        out_overlaps_input=options.out_overlaps_input,
        scales_share_a_buffer=options.scales_share_a_buffer,
        shift=options.shift,
    )


def window_sides(window: Any) -> tuple[int, int]:
    """The keys visible to the left and right. Checked before it keys a plan, where 4.0 equals 4."""
    if isinstance(window, (tuple, list)):
        if len(window) == 2:
            return _side(window[0], window), _side(window[1], window)
    elif _is_integer(window):
        return _side(int(window) - 1, window), 0
    raise _wrong_window(window)


def _side(side: Any, window: Any) -> int:
    if side is None:
        return UNBOUNDED
    if not _is_integer(side) or side < 0:
        raise _wrong_window(window)
    return int(side) if side < UNBOUNDED else UNBOUNDED


def _is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _wrong_window(window: Any) -> ArgumentError:
    return ArgumentError(
        f"window is {window!r}. Give a whole number of keys from 1 up, or (left, right), where "
        "each is a count from 0 up, or None for no bound."
    )


def _operand(views: Mapping[str, View], name: str) -> View:
    view = views[name]
    if len(view.shape) < 2:
        raise ArgumentError(
            f"{name} has the shape {view.shape}, and must be [..., length, head_dim]."
        )
    if f"{name}_scale" not in views:
        if name != "q" and view.dtype.kind in "iu" and view.dtype.itemsize == 1:
            raise ArgumentTypeError(f"{name} is {view.dtype}. Pass it as Quantized({name}, scale).")
        dtype_named(view.dtype, name, FLOATS)
    return view


def _leading_axes(q: Shape, k: Shape, v: Shape) -> tuple[Shape, int, int]:
    """The batch shape, and the numbers of query heads and KV heads."""
    q_heads, kv_heads, v_heads = (shape[-3] if len(shape) > 2 else 1 for shape in (q, k, v))
    if (kv_heads, k[-2]) != (v_heads, v[-2]):
        raise ArgumentError(
            f"k {k} and v {v} must agree in heads and length: [batch, heads, length, head_dim]."
        )
    if q_heads == 1:
        q_heads = kv_heads
    if kv_heads and q_heads % kv_heads:
        raise ArgumentError(
            f"q has {q_heads} heads, which is not a multiple of the {kv_heads} of k and v. "
            "Arrays are [batch, heads, length, head_dim]; swap axes 1 and 2 if yours are not."
        )
    try:
        return np.broadcast_shapes(q[:-3], k[:-3], v[:-3]), q_heads, kv_heads
    except ValueError:
        raise ArgumentError(
            f"the batch axes of q {q}, k {k} and v {v} must be equal, or 1."
        ) from None


def _check_limits(head_dim: int, length: int) -> None:
    if head_dim > MAX_HEAD_DIM:
        raise LimitError(
            f"the head size is {head_dim}, and the most is {MAX_HEAD_DIM}. Check that the arrays "
            "are [batch, heads, length, head_dim]."
        )
    if length > MAX_LENGTH:
        raise LimitError(
            f"a head has {length:,} queries or keys, and the most is {MAX_LENGTH:,}. Attend in "
            "parts and merge them."
        )


def _check_extras(
    views: Mapping[str, View], scores_shape: Shape, batch_shape: Shape, heads: int
) -> None:
    if mask := views.get("mask"):
        if mask.dtype.kind in "iu":  # as floats, a tokenizer's ones and zeros would hide nothing
            raise ArgumentTypeError(
                f"the mask is {mask.dtype.name}, and must be bool or a float to add to the scores. "
                "If 1 marks the keys to see, pass mask != 0."
            )
        dtype_named(mask.dtype, "the mask", (BOOL, *FLOATS))
        if not broadcasts(mask.shape, scores_shape):
            raise ArgumentError(
                f"the mask has the shape {mask.shape}, which does not broadcast to the scores' "
                f"{scores_shape}. Pass a padding mask [B, S] as mask[:, None, None, :], and one of "
                "[B, L, S] as mask[:, None]."
            )
    for name, public, shape, unit in (
        ("sinks", "sinks", (heads,), "query head"),
        ("slopes", "alibi_slopes", (heads,), "query head"),
        ("lengths", "kv_lengths", batch_shape or (1,), "batch entry"),
    ):
        if name in views and views[name].shape != shape:
            raise ArgumentError(
                f"{public} has the shape {views[name].shape}, and must be {shape}: one for each "
                f"{unit}."
            )


def _visibility(causal: Any, window: tuple[int, int] | None) -> tuple[int, int, bool]:
    """A Problem's `left`, `right` and `from_end`."""
    if not isinstance(causal, Hashable) or causal not in (False, True, "bottom_right", "top_left"):
        raise ArgumentError(
            f"causal is {causal!r}, and must be False, True, 'bottom_right' or 'top_left'."
        )
    left, right = window or (UNBOUNDED, UNBOUNDED)
    return left, 0 if causal else right, bool(causal != "top_left")


def _scale(scale: float | None, head_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim or 1)
    if not abs(scale) <= LARGEST_F32 / 2:
        raise ArgumentError(
            f"scale is {scale}, and must be finite in float32. Omit it for 1/sqrt(head_dim)."
        )
    return scale


def _softcap(softcap: float | None) -> float | None:
    if softcap is not None and not 1e-30 <= softcap <= 1e30:
        raise ArgumentError(
            f"softcap is {softcap}, and must be positive and finite. Pass None for no cap."
        )
    return softcap


def _varies(view: View | None, constant: Varies) -> Varies:
    if view is None:
        return Varies.ABSENT
    by_token, by_channel = (len(view.shape) - back in view.moving_axes for back in (2, 1))
    if by_token:
        return Varies.PER_ELEMENT if by_channel else Varies.PER_TOKEN
    return Varies.PER_CHANNEL if by_channel else constant


def _out(out: Array, result: View) -> Array:
    view = out.view
    if view.dtype != result.dtype:
        raise ArgumentTypeError(
            f"out is {view.dtype.name}, and must be {result.dtype.name}, like q."
        )
    if view.shape != result.shape:
        raise ArgumentError(f"out has the shape {view.shape}, and the result has {result.shape}.")
    if view.size and view.unbroadcast() != view:
        raise ArgumentError(
            "out is broadcast, so its elements share memory. Pass an array of its own."
        )
    return out
