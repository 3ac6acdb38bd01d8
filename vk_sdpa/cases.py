"""An attention call by its sizes and types, as the command line and the tuning file spell it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from vk_sdpa.arguments import Options, describe
from vk_sdpa.errors import ArgumentError, LimitError
from vk_sdpa.planning.builder import Array
from vk_sdpa.planning.placement import Call
from vk_sdpa.planning.view import BF16, F16, F32, I8, DType, Shape, View
from vk_sdpa.quantized import Quantized

SYNTAX = "B,Hq/Hkv,LxS,D[/Dv][,causal][,f32|f16|bf16][,int8|f32kv|f16kv|bf16kv]"
Q_DTYPES = {"f32": F32, "f16": F16, "bf16": BF16}
KV_DTYPES = {"int8": I8, "f32kv": F32, "f16kv": F16, "bf16kv": BF16}
_N = r"([1-9]\d{0,8})"
_PATTERN = re.compile(rf"{_N},{_N}(?:/{_N})?,{_N}x{_N},{_N}(?:/{_N})?((?:,\w+)*)")


@dataclass(frozen=True, slots=True)
class Case:
    batch: int
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    causal: bool = False
    dtype: DType = F16
    kv_dtype: DType = F16  # int8 has a scale per token

    @classmethod
    def parse(cls, text: str) -> Case:
        plain = "".join(text.lower().split()).replace("\N{MULTIPLICATION SIGN}", "x")
        match = _PATTERN.fullmatch(plain)
        if not match:
            raise ArgumentError(
                f"{text!r} is not a shape. Write {SYNTAX}, as in 1,32/8,1x4096,128."
            )
        words = match[8].split(",")[1:]
        for word in words:
            if word not in ("causal", *Q_DTYPES, *KV_DTYPES):
                raise ArgumentError(f"{text!r} has the unknown word {word!r}. Write {SYNTAX}.")
        if any(len(set(words) & set(choices)) > 1 for choices in (Q_DTYPES, KV_DTYPES)):
            raise ArgumentError(f"{text!r} names two types for one array. Write {SYNTAX}.")
        dtype = next((Q_DTYPES[word] for word in words if word in Q_DTYPES), F16)
        kv_dtype = next((KV_DTYPES[word] for word in words if word in KV_DTYPES), dtype)
        batch, heads, kv_heads, queries, keys, dim, value_dim = map(int, match.groups("0")[:7])
        sizes = batch, heads, kv_heads or heads, queries, keys, dim, value_dim or dim
        return cls(*sizes, "causal" in words, dtype, kv_dtype)

    def __str__(self) -> str:
        dims = "/".join(dict.fromkeys(map(str, (self.head_dim, self.value_dim))))
        words = ["causal"] * self.causal
        words += [word for word, dtype in Q_DTYPES.items() if dtype == self.dtype != F16]
        words += [word for word, dtype in KV_DTYPES.items() if dtype == self.kv_dtype != self.dtype]
        sizes = f"{self.batch},{self.q_heads}/{self.kv_heads},{self.q_len}x{self.kv_len},{dims}"
        return ",".join([sizes, *words])

    @property
    def dtypes(self) -> tuple[DType, DType, DType]:
        return self.dtype, self.kv_dtype, self.kv_dtype

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        kv = self.batch, self.kv_heads, self.kv_len
        return (
            (self.batch, self.q_heads, self.q_len, self.head_dim),
            (*kv, self.head_dim),
            (*kv, self.value_dim),
        )

    @property
    def flops(self) -> int:
        """Of the visible scores only."""
        scores, diagonal = self.q_len * self.kv_len, min(self.q_len, self.kv_len)
        if self.causal:
            scores = diagonal * self.kv_len - diagonal * (diagonal - 1) // 2
        return 2 * self.batch * self.q_heads * scores * (self.head_dim + self.value_dim)

    @property
    def bytes(self) -> int:
        """With each input read once and the result written once."""
        per_channel = (
            self.q_heads * self.q_len * self.dtype.itemsize
            + self.kv_heads * self.kv_len * self.kv_dtype.itemsize
        )
        return self.batch * per_channel * (self.head_dim + self.value_dim)

    def require_within(self, max_bytes: int) -> None:
        if self.bytes > max_bytes:
            raise LimitError(
                f"the arrays of {self} take {self.bytes >> 30:,} GiB, and this command takes up to "
                f"{max_bytes >> 30}. Give a shape with fewer heads or a smaller batch."
            )

    def call(self) -> Call:
        """The checked call on dense device arrays, for planning without a device."""
        views = dict(zip("qkv", map(View.dense, self.dtypes, self.shapes), strict=True))
        if quantized := self.kv_dtype == I8:  # K's and V's scales lie side by side
            pairs = View.dense(F32, (self.batch, self.kv_heads, self.kv_len, 2))
            for offset, name in enumerate(("k_scale", "v_scale")):
                views[name] = pairs._replace(shape=(*pairs.shape[:3], 1), offset=offset)
        options = Options(causal=self.causal, scales_share_a_buffer=quantized)
        return describe({name: Array(view, on_host=False) for name, view in views.items()}, options)

    def placeholders(self) -> list[Any]:
        """q, k and v that take no memory, for planning."""
        arrays = map(_unbacked, self.shapes, self.dtypes)
        return [
            Quantized(a, np.ones((self.kv_len, 1), F32)) if a.dtype == I8 else a for a in arrays
        ]


def _unbacked(shape: Shape, dtype: DType) -> Any:
    return np.broadcast_to(np.zeros(shape[-1], dtype), shape)
