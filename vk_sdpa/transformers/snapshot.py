"""Copies of a model's tensors. Small ones are bytes, since torch is slow to start a copy."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from vk_sdpa.errors import ArgumentError, ArgumentTypeError

Pair = tuple[torch.Tensor, torch.Tensor]
MAX_BYTES = 32 << 10
WIDEST_FLOAT_BYTES = 8
# What lies at an address. A slice of it is a copy, and assigning to `raw` overwrites its start.
memory_at: Any = (ctypes.c_char * (1 << 30)).from_address


class Snapshot:
    """The k and v that a layer was given, as they were then: the caller may reuse its own."""

    __slots__ = ("clones", "count", "k_bytes", "kind", "v_bytes")

    def __init__(self, k: torch.Tensor, v: torch.Tensor, wants_bytes: bool) -> None:
        """Bytes pay only in a guess: turning them back into tensors costs more than a clone."""
        check_tokens(k, v)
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


def address_of(x: torch.Tensor) -> int:
    """That of a tensor of floats, or 0 unless its values lie in order in the host's memory."""
    try:
        if type(x) is torch.Tensor and x.is_cpu and x.is_contiguous() and not x.is_neg():
            address = x.data_ptr()
            # A tensor may have no memory, and its views then give their offset for an address.
            if address > x.storage_offset() * WIDEST_FLOAT_BYTES:
                return address
    except RuntimeError:  # it has no strides, or no storage
        pass
    return 0


def bytes_of(x: torch.Tensor) -> bytes:
    """Its values, if they are a few floats in order in the host's memory. Otherwise empty."""
    if (address := address_of(x)) and x.is_floating_point() and (size := x.nbytes) <= MAX_BYTES:
        copy: bytes = memory_at(address)[:size]
        return copy
    return b""


def check_tokens(k: torch.Tensor, v: torch.Tensor) -> None:
    if not (k.layout is v.layout is torch.strided and k.is_cpu and v.is_cpu):
        raise ArgumentTypeError(
            f"k is {k.layout} on {k.device} and v is {v.layout} on {v.device}, and both must be "
            'dense torch tensors on the CPU. Move the model with model.to("cpu").'
        )
    if not k.ndim == v.ndim == 4:
        raise ArgumentError(
            f"k is {tuple(k.shape)} and v is {tuple(v.shape)}, and both must have four axes. "
            "Pass them as [batch, heads, tokens, head_dim]."
        )


def _cloned(k: torch.Tensor, v: torch.Tensor) -> Pair:
    if torch.is_grad_enabled():
        k, v = k.detach(), v.detach()
    return k.clone(), v.clone()
