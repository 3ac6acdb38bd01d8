"""Turns a model's mask into `attention`'s options, with no queries x keys array where one can."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils

from vk_sdpa.calls import config_from_environment
from vk_sdpa.transformers.deferred import Deferred

Window = tuple[int, int]
Options = dict[str, Any]  # `attention`'s: causal, and the mask and window where there are any


class Mask(Deferred):
    """To a model it is `eager`'s additive mask, which is what models without a backend expect."""

    arguments: dict[str, Any]
    options: Options
    filled: int | None  # set where a static cache ends in empty slots
    is_simple: bool  # causality, a window and padding say it all

    def make(self) -> torch.Tensor:
        return masking_utils.eager_mask(**self.arguments).clone()


def vulkan_mask(**arguments: Any) -> torch.Tensor:
    """Takes the arguments of transformers' `sdpa_mask`."""
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if torch.compiler.is_compiling():  # a graph holds plain tensors only
        return masking_utils.eager_mask(**arguments)
    # A static cache counts in a tensor, which it goes on to change.
    arguments |= {name: int(arguments.get(name, 0)) for name in ("q_offset", "kv_offset")}
    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    mask = Mask.shaped(shape, arguments.get("dtype", torch.float32))
    simple = _simple_visibility(**arguments)
    mask.arguments, mask.is_simple = arguments, simple is not None
    mask.options, mask.filled = simple or (_options(masking_utils.sdpa_mask(**arguments)), None)
    mask.options["config"] = config_from_environment()  # too slow to look up in every layer
    return mask


def options_of(
    mask: torch.Tensor | None, queries: int, causal: bool, sliding_window: int | None
) -> Options:
    """A mask's values say everything. Without one, the module's own settings hold."""
    if mask is not None:
        return _options(mask.plain() if isinstance(mask, Mask) else mask)
    reach = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    return _options(None, causal and ("top_left" if queries > 1 else True), reach)


def _options(
    mask: torch.Tensor | None, causal: bool | str = False, window: Window | None = None
) -> Options:
    optional = {"mask": mask, "window": window}
    return {"causal": causal} | {name: x for name, x in optional.items() if x is not None}


def _simple_visibility(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> tuple[Options, int | None] | None:
    rule = _recognize(mask_function, local_size)
    if rule is None or (attention_mask is not None and attention_mask.ndim != 2):
        return None
    causal, window = rule
    # `attention` lines the last query up with the last key, so the keys must end there.
    keys = q_offset + q_length - kv_offset if causal or window else kv_length
    if not (0 < keys <= kv_length if causal else keys == kv_length):
        return None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, None, None, kv_offset : kv_offset + keys].bool()
    options = _options(None if padding is None or padding.all() else padding, causal, window)
    return options, keys if keys < kv_length else None


def _recognize(function: Callable[..., Any], size: int | None) -> tuple[bool, Window | None] | None:
    """Whether a mask function is causal, and its window. None for any other kind of rule."""
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    if size and _alike(function, masking_utils.sliding_window_causal_mask_function(size)):
        return True, (size - 1, 0)
    if size and _alike(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return False, (size, size)
    return None


def _alike(found: object, known: object) -> bool:
    """Window rules are closures made anew for each call: equal if their code and contents are."""
    if isinstance(found, FunctionType) and isinstance(known, FunctionType):
        return found.__code__ is known.__code__ and _alike(_contents(found), _contents(known))
    if isinstance(found, tuple) and isinstance(known, tuple):
        return len(found) == len(known) and all(map(_alike, found, known))
    return type(found) is type(known) and found == known


def _contents(function: FunctionType) -> tuple[object, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
