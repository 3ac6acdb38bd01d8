"""Between torch tensors and numpy arrays. Imported only once a tensor has been seen."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vk_sdpa.errors import ArgumentError, ArgumentTypeError, NoGradient
from vk_sdpa.planning.view import BF16


def to_numpy(tensor: torch.Tensor, name: str) -> NDArray[Any]:
    if _may_be_recording():
        check_not_recording(name)
    if torch._is_functional_tensor(tensor):
        raise ArgumentTypeError(
            f"{name} comes from torch.func.functionalize, which hides its values from vk_sdpa. "
            "Use torch.export or torch.compile."
        )
    if tensor.requires_grad:
        tensor = tensor.detach()
    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(BF16)
        return tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"{name} must be a dense torch tensor on the CPU: {error}"
        ) from None


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@torch.inference_mode(False)
def writable(array: NDArray[Any]) -> torch.Tensor:
    """In any mode, whichever it was made in."""
    return from_numpy(array)


def needing_gradients(inputs: Iterable[Any], out: Any) -> list[torch.Tensor]:
    if not torch.is_grad_enabled():
        return []
    needy = [x for x in (*inputs, out) if getattr(x, "requires_grad", False)]
    if needy and out is not None:
        raise ArgumentError(
            "out= cannot be used with tensors that require gradients. Call under torch.no_grad()."
        )
    return needy


def are_traced() -> bool:
    """If so, a tracer would take our copies for its own."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or (_may_be_recording() and _is_recording())
    )


def check_not_recording(name: str) -> None:
    if _is_recording():
        raise ArgumentTypeError(
            f"{name} is being recorded by torch.jit.trace or make_fx, which cannot see into "
            "vk_sdpa and would replay a wrong result. Use torch.export or torch.compile."
        )


def _is_recording() -> bool:
    """Under torch.jit.trace or make_fx."""
    return bool(get_proxy_mode() or torch._C._get_tracing_state())


def _may_be_recording() -> bool:
    """Quicker. make_fx sets a function mode, which is off only within a `__torch_function__`."""
    return bool(torch._C._is_torch_function_mode_enabled() or torch._C._get_tracing_state())


def can_copy(*tensors: torch.Tensor) -> bool:
    for x in tensors:
        if not (type(x) is torch.Tensor and x.is_cpu and x.layout is torch.strided):
            return False
    return not are_traced()


def plan_key(settings: Hashable, arrays: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """As the device's, for tensors that torch can copy as they are. None if there are others."""
    if are_traced():
        return None
    out = arrays.get("out")
    if type(out) is torch.Tensor and out.is_inference() and not torch.is_inference_mode_enabled():
        return None
    key = [settings]
    try:
        for name, x in arrays.items():
            if x is None:
                continue
            if type(x) is not torch.Tensor or x.requires_grad or not x.is_cpu:
                return None
            key += name, x.dtype, x.shape, x.stride()
    except RuntimeError:  # sparse or nested
        return None
    return tuple(key)


def result(array: NDArray[Any], needy: list[torch.Tensor]) -> torch.Tensor:
    if not needy:
        return from_numpy(array)
    tensor: torch.Tensor = ForwardOnly.apply(array, *needy)  # type: ignore[no-untyped-call]
    return tensor


class ForwardOnly(torch.autograd.Function):
    """Ties a result to its inputs, so that a backward pass fails instead of skipping them."""

    @staticmethod
    def forward(context: Any, array: NDArray[Any], *inputs: torch.Tensor) -> torch.Tensor:
        return from_numpy(array)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        refuse_backward()


def refuse_backward() -> NoReturn:
    raise NoGradient("vk_sdpa computes attention forward only. Train with torch's own attention.")
