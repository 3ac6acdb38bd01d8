"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vk_sdpa import host, pieces
from vk_sdpa.calls import DeviceLike, Request, find_device
from vk_sdpa.errors import ArgumentError, ArgumentTypeError
from vk_sdpa.planning.plan import Plan
from vk_sdpa.planning.view import FLOATS
from vk_sdpa.quantized import Quantized
from vk_sdpa.tracing import is_traced, untraced

Window = int | tuple[int | None, int | None] | None


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool | str = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    kv_lengths: Any = None,
    return_lse: bool = False,
    out: Any = None,
    config: str | None = None,
    device: DeviceLike = None,
) -> Any:
    """softmax(q kᵀ · scale) v, for arrays of the shape [batch, heads, length, head_dim].

    Arrays are numpy arrays, torch CPU tensors or DeviceArrays; k and v may be Quantized, and may
    have fewer heads than q. The result has q's kind and dtype. A row that sees no key is zero.

    Args:
        mask: Bool or additive; broadcasts to [B, Hq, L, S]. Only False and -inf hide a key.
        causal: True or "bottom_right" lines the last query up with the last key, and "top_left"
            the first with the first.
        scale: 1 / sqrt(head_dim) by default.
        window: (left, right) keys around a query's position, inclusive; None is unbounded.
            A number W means (W - 1, 0).
        softcap: Scores become softcap * tanh(score / softcap), before any mask or bias.
        sinks: [Hq] logits that join the softmax's denominator.
        alibi_slopes: [Hq]; adds -slope * |query position - key position|.
        kv_lengths: [B] valid keys for each batch entry. Later keys never matter.
        return_lse: Also return the natural log of the denominator: [B, Hq, L], in float32.
        out: Where to put the result. It may be any strided view.
        config: Forces a kernel, such as "decode:tile2" or "tiled,block_q=64".
        device: A Device, an index or part of a name. By default that of the DeviceArrays, or
            the best GPU.
    """
    options: dict[str, Any] = {
        "mask": mask,
        "causal": causal,
        "scale": scale,
        "window": window,
        "softcap": softcap,
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "kv_lengths": kv_lengths,
        "return_lse": return_lse,
        "out": out,
        "config": config,
    }
    if is_traced(q):
        from vk_sdpa import torch_ops

        return torch_ops.attention(q, k, v, device=device, **options)
    return _attention(q, k, v, device, options)


@untraced  # dynamo passes over a call that has no tensors, and then enters what it calls
def _attention(q: Any, k: Any, v: Any, device: DeviceLike, options: dict[str, Any]) -> Any:
    device = find_device(device, q, k, v, options["mask"], options["out"])
    request = Request(device, {"q": q, "k": k, "v": v}, **options)
    request.run()
    return request.results()


@untraced
def explain(q: Any, k: Any, v: Any, *, device: DeviceLike = None, **options: Any) -> Plan:
    """How `attention` would run with these arguments. It runs nothing. Print it to see why."""
    device = find_device(device, q, k, v, options.get("mask"), options.get("out"))
    return Request(device, {"q": q, "k": k, "v": v}, **options).explain()


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch's function of this name, forward only. A mask and `is_causal` may be combined."""
    if dropout_p != 0:
        raise ArgumentError(
            f"dropout_p is {dropout_p}, and must be 0: vk_sdpa is for inference. Call model.eval()."
        )
    if is_traced(query):
        from vk_sdpa import torch_ops

        return torch_ops.scaled_dot_product_attention(
            query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return _sdpa(query, key, value, attn_mask, is_causal, scale, enable_gqa)


@untraced
def _sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    if isinstance(key, Quantized) or isinstance(value, Quantized):
        raise ArgumentTypeError("key or value is Quantized. Only vk_sdpa.attention takes that.")
    device = find_device(None, query, key, value, attn_mask)
    request = Request(
        device,
        {"q": query, "k": key, "v": value},
        mask=attn_mask,
        causal=bool(is_causal) and "top_left",
        scale=scale,
    )
    q, k, v = request.arrays["q"], request.arrays["k"], request.arrays["v"]
    if not q.dtype.type is k.dtype.type is v.dtype.type:
        raise ArgumentTypeError(
            f"query, key and value are {q.dtype}, {k.dtype} and {v.dtype}, and must share a dtype. "
            "vk_sdpa.attention takes mixed ones."
        )
    q_heads, kv_heads = (array.shape[-3] if array.ndim > 2 else 1 for array in (q, k))
    if not enable_gqa and q_heads != kv_heads and 1 not in (q_heads, kv_heads):
        raise ArgumentError(
            f"query has {q_heads} heads and key has {kv_heads}. "
            "Pass enable_gqa=True to share KV heads."
        )
    if enable_gqa and kv_heads and q_heads % kv_heads:
        raise ArgumentError(
            f"query has {q_heads} heads, which is not a multiple of key's {kv_heads}."
        )
    request.run()
    return request.results()


@untraced
def merge(
    outputs: Sequence[Any], lses: Sequence[Any], *, device: DeviceLike = None
) -> tuple[Any, Any]:
    """Joins the results of `attention(..., return_lse=True)` over disjoint sets of keys.

    Returns the output and the LSE over all of them. Give sinks to one part only.
    """
    outputs, lses = list(outputs), list(lses)
    if not outputs or len(outputs) != len(lses):
        raise ArgumentError(
            f"there are {len(outputs)} outputs and {len(lses)} LSEs. "
            "Give one of each for every part."
        )
    device = find_device(device, *outputs, *lses)
    arrays = {}
    for part, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        output = arrays[f"out{part}"] = device.own(output, f"outputs[{part}]")
        lse = arrays[f"lse{part}"] = device.own(lse, f"lses[{part}]")
        host.dtype_named(output.dtype, f"outputs[{part}]", FLOATS)
        host.dtype_named(lse.dtype, f"lses[{part}]", FLOATS)
        if (
            output.ndim < 2
            or output.shape != arrays["out0"].shape
            or lse.shape != output.shape[:-1]
        ):
            raise ArgumentError(
                f"part {part} has an output {output.shape} and an LSE {lse.shape}. Every output "
                f"must be {arrays['out0'].shape}, and every LSE that shape without its last axis."
            )
    pieces.merge(device, arrays)
    out, lse = arrays["out"], arrays["lse"]
    if isinstance(out, np.ndarray) and isinstance(lse, np.ndarray) and host.is_tensor(outputs[0]):
        tensors = host.tensors()
        needy = tensors.needing_gradients((*outputs, *lses), None)
        return tensors.result(out, needy), tensors.result(lse, needy)
    return out, lse
