"""The function that a model's attention layers call."""

from __future__ import annotations

from typing import Any

import torch

from vk_sdpa import tensors
from vk_sdpa.errors import ArgumentError
from vk_sdpa.operators import attention
from vk_sdpa.transformers.deferred import Deferred
from vk_sdpa.transformers.layer import Cached, Entries, Pair
from vk_sdpa.transformers.masks import Mask, visibility_of
from vk_sdpa.transformers.notices import warn_once

# Keywords that hide keys. Models either fold them into the mask, or leave them to a special kernel.
LEFT_TO_A_KERNEL = {
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
    "cu_seq_lens_q": "packed sequences",
}


def vulkan_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, length, head_dim], and returns [batch, length, heads, head_dim]."""
    _check_supported(dropout, attention_mask, others)
    queries = query.shape[2]
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask, causal, window, filled = visibility_of(attention_mask, queries, is_causal, sliding_window)
    if filled is not None:
        key, value = key[:, :, :filled], value[:, :, :filled]
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., :filled])
    sinks = s_aux if sinks is None else sinks
    options: dict[str, Any] = {
        "mask": mask,
        "causal": causal,
        "window": window,
        "scale": scaling,
        "softcap": softcap,
        "sinks": sinks,
    }
    if torch.compiler.is_compiling() and not isinstance(key, Cached):
        return attention(query, key, value, **options).transpose(1, 2).contiguous(), None
    return _attend(query, key, value, options), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
) -> torch.Tensor:
    entries = key.entries if isinstance(key, Cached) and key.goes_with(value) else None
    if entries is None:
        key, value = (x.plain() if isinstance(x, Deferred) else x for x in (key, value))
    if not torch.is_grad_enabled():
        return _result(query, entries or (key, value), options)

    # out= allows no gradients, so the inputs are tied to the result afterwards.
    held = entries.needy if entries else (key, value)
    needy = tensors.needing_gradients((query, options["mask"], options["sinks"], *held), None)
    with torch.no_grad():
        out = _result(query.detach(), entries or (key, value), options)
    return tensors.result(tensors.to_numpy(out, "out"), needy)


def _result(query: torch.Tensor, held: Entries | Pair, options: dict[str, Any]) -> torch.Tensor:
    """Written straight into the layout that the model wants."""
    batch, heads, queries, _ = query.shape
    if isinstance(held, Entries):
        out = query.new_empty((held.store.batch, queries, heads, held.store.value_dim))
        held.attend(query, out.transpose(1, 2), options)
        return out

    key, value = held
    if options["causal"] is True and key.shape[2] > queries:
        warn_once(
            "this model's cached keys and values are on the host, so every new token uploads "
            "all of them again, and a step's time grows with the context. Give the model "
            "a vk_sdpa.transformers.VulkanCache(model.config) as its cache to upload each once."
        )
    out = query.new_empty((max(batch, key.shape[0]), queries, heads, value.shape[3]))
    attention(query, key, value, out=out.transpose(1, 2), **options)
    return out


def _check_supported(dropout: float, mask: torch.Tensor | None, others: dict[str, Any]) -> None:
    if dropout:
        raise ArgumentError(
            f"attention dropout is {dropout}, and must be 0: vk_sdpa is for inference. "
            "Call model.eval()."
        )
    for keyword, feature in LEFT_TO_A_KERNEL.items():
        if others.get(keyword) is not None and (
            mask is None or (isinstance(mask, Mask) and mask.is_simple and not mask.edited)
        ):
            raise ArgumentError(
                f"the model passes {keyword} for {feature}, which the vulkan backend takes only as "
                'a mask. Load this model with attn_implementation="sdpa".'
            )
    if others.get("output_attentions"):
        warn_once(
            "the vulkan backend never forms the attention weights, so output_attentions=True "
            'returns none. Load the model with attn_implementation="eager" to get them.',
            UserWarning,
        )


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
