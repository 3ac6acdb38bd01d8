"""The function that a model's attention layers call."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from vk_sdpa import tensors
from vk_sdpa.errors import ArgumentError
from vk_sdpa.graph_break import outside_the_graph
from vk_sdpa.operators import attention
from vk_sdpa.transformers.deferred import Deferred
from vk_sdpa.transformers.entries import Entries, Keys, Translate, Values, new_result
from vk_sdpa.transformers.masks import Mask, Options, options_of
from vk_sdpa.transformers.notices import warn_once

# Keywords that hide keys. Models either fold them into the mask, or leave them to a special kernel.
LEFT_TO_A_KERNEL = {
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
    "cu_seq_lens_q": "packed sequences",
}
NEED_A_LOOK = frozenset((*LEFT_TO_A_KERNEL, "output_attentions"))


def vulkan_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, length, head_dim], and returns [batch, length, heads, head_dim]."""
    translate = partial(_translate, module, query, *args, **kwargs)
    if isinstance(key, (Keys, Values)) or not torch.compiler.is_compiling():
        return outside_the_graph(_attend_eagerly, query, key, value, translate), None
    key, value, options = _arguments(key, value, translate)
    return attention(query, key, value, **options).transpose(1, 2).contiguous(), None


def _translate(
    module: torch.nn.Module,
    query: torch.Tensor,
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
) -> Options:
    """`attention`'s options, and "filled" if only that many of the keys count.

    No step is ever filed with "filled", so a guess at such a call is found wrong.
    """
    if query.ndim != 4:
        raise ArgumentError(
            f"q is {tuple(query.shape)}, and must have four axes. Pass it as "
            "[batch, heads, tokens, head_dim]."
        )
    if dropout or not NEED_A_LOOK.isdisjoint(others):
        _check_supported(dropout, attention_mask, others)
    options: Options
    if isinstance(attention_mask, Mask) and not attention_mask.edited:
        options, filled = attention_mask.options | {"scale": scaling}, attention_mask.filled
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = options_of(attention_mask, query.shape[2], causal, sliding_window)
        options["scale"], filled = scaling, None
    if filled is not None:
        options["filled"] = filled
    if position_bias is not None:
        options["mask"] = _with_bias(options.get("mask"), position_bias[..., :filled])
    if softcap is not None:
        options["softcap"] = softcap
    if sinks is not None or s_aux is not None:
        options["sinks"] = s_aux if sinks is None else sinks
    return options


def _attend_eagerly(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, translate: Translate
) -> torch.Tensor:
    entries = None if torch.is_grad_enabled() else _entries_of(key, value)
    if entries and (out := entries.attend_as_before(query, translate)) is not None:
        return out
    return _attend(query, *_arguments(key, value, translate))


def _arguments(
    key: torch.Tensor, value: torch.Tensor, translate: Translate
) -> tuple[torch.Tensor, torch.Tensor, Options]:
    """The keys and values that count, and `attention`'s options."""
    options = translate()
    if (filled := options.pop("filled", None)) is not None:
        key, value = key[:, :, :filled], value[:, :, :filled]
    return key, value, options


def _entries_of(key: torch.Tensor, value: torch.Tensor) -> Entries | None:
    """None unless they are the keys and the values of the same tokens on the device."""
    if type(key) is not Keys or type(value) is not Values:
        return None
    return key.entries if key.entries is value.entries or key.entries == value.entries else None


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Options
) -> torch.Tensor:
    entries = _entries_of(key, value)
    if entries is None:
        key, value = (x.plain() if isinstance(x, Deferred) else x for x in (key, value))
    if torch.is_grad_enabled():
        # out= allows no gradients, so the inputs are tied to the result afterwards.
        held = (key, value) if entries is None else entries.needy
        needy = tensors.needing_gradients((query, *options.values(), *held), None)
        with torch.no_grad():
            out = _attend(query.detach(), key, value, options)
        return tensors.result(tensors.to_numpy(out, "out"), needy)
    if entries is None:
        return _attend_from_host(query, key, value, options)
    return entries.attend(query, options)


def _attend_from_host(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Options
) -> torch.Tensor:
    if options["causal"] is True and key.shape[2] > query.shape[2]:
        warn_once(
            "this model's cached keys and values are on the host, so every new token uploads "
            "all of them again, and a step's time grows with the context. Give the model "
            "a vk_sdpa.transformers.VulkanCache(model.config) as its cache to upload each once."
        )
    batch = max(query.shape[0], key.shape[0])
    out, heads_first = new_result(query.shape, batch, value.shape[3], query.dtype)
    attention(query, key, value, out=heads_first, **options)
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
