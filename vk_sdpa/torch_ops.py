"""Our calls as torch operators, which torch.compile and torch.export keep whole in their graphs.

Imported only once a call is traced. Each operator makes the ordinary call when its graph runs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vk_sdpa import operators, tensors
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError
from vk_sdpa.graph_break import outside_the_graph

_PER_HEAD_OR_BATCH = "sinks", "alibi_slopes", "kv_lengths"


def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """Breaks the graph for arguments that an operator cannot take, such as a DeviceArray."""
    causal, window, device, out = (options[name] for name in ("causal", "window", "device", "out"))
    if (
        isinstance(device, Device)
        or isinstance(window, (bool, float))  # for the ordinary call to refuse
        or not _all_tensors(q, k, v, options["mask"], out)
    ):
        return outside_the_graph(operators.attention, q, k, v, **options)
    left, right = (window - 1, 0) if isinstance(window, int) else window or (None, None)
    sinks, slopes, lengths = (
        None if options[name] is None else torch.as_tensor(options[name])
        for name in _PER_HEAD_OR_BATCH
    )
    result, lse = _attention(
        q,
        k,
        v,
        options["mask"],
        sinks,
        slopes,
        lengths,
        causal if isinstance(causal, str) else "bottom_right" if causal else None,
        options["scale"],
        left,
        right,
        options["softcap"],
        options["return_lse"],
        options["config"],
        None if isinstance(device, str) else device,
        device if isinstance(device, str) else None,
    )
    if out is not None:
        if out.shape != result.shape or out.dtype != result.dtype:
            raise ArgumentError("out must have the result's shape, and q's dtype.")
        result = out.copy_(result)
    return (result, lse) if options["return_lse"] else result


def scaled_dot_product_attention(*arrays: Any, **options: Any) -> Any:
    if not _all_tensors(*arrays):
        return outside_the_graph(operators.scaled_dot_product_attention, *arrays, **options)
    return sdpa(*arrays, **options)


def _all_tensors(*arrays: object) -> bool:
    return all(array is None or isinstance(array, Tensor) for array in arrays)


@torch.library.custom_op("vk_sdpa::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    kv_lengths: Tensor | None,
    causal: str | None,
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    return_lse: bool,
    config: str | None,
    device_index: int | None,
    device_name: str | None,
) -> tuple[Tensor, Tensor]:
    results = operators.attention(
        q,
        k,
        v,
        mask=mask,
        causal=causal or False,
        scale=scale,
        window=(left, right),
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        kv_lengths=kv_lengths,
        return_lse=return_lse,
        config=config,
        device=device_name if device_index is None else device_index,
    )
    # An operator's results are fixed, so an unwanted LSE is there but unset.
    out, lse = results if return_lse else (results, _lse_like(results))
    return out, lse


@torch.library.custom_op("vk_sdpa::sdpa", mutates_args=())
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    out: Tensor = operators.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out


@torch.library.custom_op("vk_sdpa::no_gradient", mutates_args=())
def _no_gradient(upstream: Tensor, like: Tensor) -> Tensor:
    """An operator, because compilers trace the backward pass even if it never runs."""
    tensors.refuse_backward()


def _out_like(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    # KV heads divide q's instead of broadcasting, unless q has only one.
    one_head = q.ndim < 3 or q.shape[-3] == 1
    kv = (x.shape[:-2] if one_head else (*x.shape[:-3], 1) for x in (k, v))
    return q.new_empty(*torch.broadcast_shapes(q.shape[:-2], *kv), q.shape[-2], v.shape[-1])


def _lse_like(out: Tensor) -> Tensor:
    return out.new_empty(out.shape[:-1], dtype=torch.float32)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [
        (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs
    ]


def _backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(
        None if like is None else _no_gradient(upstream, torch.empty(like[0], dtype=like[1]))
        for like in ctx.inputs
    )


sdpa.register_fake(_out_like)
_attention.register_fake(lambda *inputs: (out := _out_like(*inputs), _lse_like(out)))
_no_gradient.register_fake(lambda upstream, like: torch.empty_like(like))
for _operator in (sdpa, _attention):
    _operator.register_autograd(_backward, setup_context=_save_inputs)
