"""Copies of a model's tensors. Small ones are bytes, since torch is slow to start a copy."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from vk_sdpa.errors import ArgumentTypeError

Pair = tuple[torch.Tensor, torch.Tensor]
MAX_BYTES = 32 << 10
# What lies at an address. A slice of it is a copy, and assigning to `raw` overwrites its start.
memory_at: Any = (ctypes.c_char * (1 << 30)).from_address


class Snapshot:
    """The k and v that a layer was given, as they were then: the caller may reuse its own."""

    __slots__ = ("clones", "count", "k_bytes", "kind", "v_bytes")

    def __init__(self, k: torch.Tensor, v: torch.Tensor, wants_bytes: bool) -> None:
        """Bytes pay only in a guess: turning them back into tensors costs more than a clone."""
        self.k_bytes = bytes_of(k) if wants_bytes else b""
        self.v_bytes = self.k_bytes and bytes_of(v)
        self.clones = None if self.v_bytes else _cloned(k, v)
        shape = k.shape
        self.count, self.kind = shape[2], (shape, k.dtype, v.shape, v.dtype)

    def tensors(self) -> Pair:
        k_shape, k_dtype, v_shape, v_dtype = self.kind
        return self.clones or (
            torch.frombuffer(bytearray(self.k_bytes), dtype=k_dtype).view(k_shape),
            torch.frombuffer(bytearray(self.v_bytes), dtype=v_dtype).view(v_shape),
        )


def bytes_of(x: torch.Tensor) -> bytes:
    """Its values, if they are a few floats in order in the host's memory. Otherwise empty."""
    try:
        is_plain = type(x) is torch.Tensor and x.is_cpu and x.is_floating_point() and not x.is_neg()
        # A tensor may have no memory, and its views then give their offset for an address.
        is_there = is_plain and x.is_contiguous() and x.untyped_storage().data_ptr()
        if is_there and (size := x.nbytes) <= MAX_BYTES:
            copy: bytes = memory_at(x.data_ptr())[:size]
            return copy
    except RuntimeError:  # it has no strides, or no storage
        pass
    return b""


def _cloned(k: torch.Tensor, v: torch.Tensor) -> Pair:
    if not (k.layout is v.layout is torch.strided and k.is_cpu and v.is_cpu):
        raise ArgumentTypeError(
            f"k is {k.layout} on {k.device} and v is {v.layout} on {v.device}, and both must be "
            'dense torch tensors on the CPU. Move the model with model.to("cpu").'
        )
    if torch.is_grad_enabled():
        k, v = k.detach(), v.detach()
    return k.clone(), v.clone()
