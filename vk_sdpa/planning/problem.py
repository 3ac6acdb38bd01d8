"""What one attention call computes, apart from where its arrays lie."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from math import prod

from vk_sdpa.planning.numbers import power_of_two
from vk_sdpa.planning.view import F16, F32, FLOATS, DType, Shape

MAX_HEAD_DIM = 576
MAX_LENGTH = 1 << 29  # positions and window edges must add up within 32 bits
UNBOUNDED = 1 << 30
THIN_QUERIES = 16
SMALLEST_BUCKET = 16


def key_bucket(keys: int) -> int:
    """Lengths in one bucket get the same config and grid, so a growing cache rarely replans."""
    return max(power_of_two(keys), SMALLEST_BUCKET)


def shortest_in_bucket(keys: int) -> int:
    return key_bucket(keys) // 2 + 1 if keys > SMALLEST_BUCKET else 0


class Varies(IntEnum):
    """Along what a quantization scale or zero point changes; numbered as in operands.glsl."""

    ABSENT = 0
    PER_TOKEN = 1
    PER_CHANNEL = 2
    PER_ELEMENT = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    batch_shape: Shape = (1,)
    q_heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    q_dtype: DType = F16
    k_dtype: DType = F16
    v_dtype: DType = F16
    mask_dtype: DType | None = None
    scale: float = 1.0
    softcap: float | None = None
    left: int = UNBOUNDED  # keys visible before a query's position
    right: int = UNBOUNDED  # and after it; 0 is causal
    from_end: bool = True  # the last query lines up with the last key
    has_sinks: bool = False
    has_slopes: bool = False
    has_lengths: bool = False
    has_lse: bool = False
    k_scale: Varies = Varies.ABSENT
    v_scale: Varies = Varies.ABSENT
    k_zero: Varies = Varies.ABSENT
    v_zero: Varies = Varies.ABSENT

    @property
    def batch(self) -> int:
        return prod(self.batch_shape)

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return max(self.q_heads // self.kv_heads, 1)

    @property
    def rows(self) -> int:
        """Queries that share one KV head, over all its query heads."""
        return max(self.q_len, 1) * self.group

    @property
    def widest_head(self) -> int:
        return max(self.head_dim, self.value_dim, 1)

    @property
    def quantized(self) -> bool:
        return self.k_dtype not in FLOATS or self.v_dtype not in FLOATS

    @property
    def all_f32(self) -> bool:
        return self.q_dtype == self.k_dtype == self.v_dtype == F32

    def visible_keys(self, queries: int) -> int:
        """The most keys that this many consecutive queries can see."""
        return min(key_bucket(self.kv_len), self.left + self.right + queries)

    def __str__(self) -> str:
        dtypes = dict.fromkeys(dtype.name for dtype in (self.q_dtype, self.k_dtype, self.v_dtype))
        dims = dict.fromkeys(map(str, (self.head_dim, self.value_dim)))
        return (
            f"batch {self.batch}, heads {self.q_heads}/{self.kv_heads}, "
            f"{self.q_len} x {self.kv_len}, head_dim {'/'.join(dims)}, {'/'.join(dtypes)}"
            + (", causal" if self.right == 0 else "")
        )
