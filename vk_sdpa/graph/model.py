"""The small graph that both file formats are read into."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]


@dataclass(eq=False, kw_only=True)
class Tensor:
    """A tensor in a graph. Tensors are equal only to themselves, so each has its own state."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dynamic: bool = False  # the shape is an upper bound
    read: Callable[[], HostArray] | None = None  # fetches the stored data, if there is any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self) -> HostArray:
        """Takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Symbol:
    """An integer that is known only at run time, such as a position or a length."""

    def __str__(self) -> str:
        return "int"


@dataclass(frozen=True)
class Opaque:
    """A value of a kind that no attention op takes, such as a string or a list."""

    description: str

    def __str__(self) -> str:
        return self.description


Value = Tensor | Symbol | Opaque | bool | int | float | None

_OPTIONS = "mask dropout causal scale"


class Op(Enum):
    """The ops that we know: torch's name for each, and its parameters in order."""

    SDPA = "aten::scaled_dot_product_attention", f"q k v {_OPTIONS} enable_gqa"
    VULKAN_SDPA = "et_vk::sdpa", "q k v mask scale"
    CUSTOM_SDPA = "llama::custom_sdpa", f"q k v position {_OPTIONS}"
    SDPA_WITH_KV_CACHE = (
        "llama::sdpa_with_kv_cache",
        f"q new_k new_v k v position length {_OPTIONS}",
    )
    QUANTIZED_SDPA = (
        "llama::custom_quantized_sdpa",
        f"q k v position {_OPTIONS} q_zero q_scale k_zero k_scale v_zero v_scale heads_first",
    )
    UPDATE_CACHE = "llama::update_cache", "new cache position"
    UPDATE_RING_CACHE = "llama::update_cache_with_indices", "new cache position indices"
    SIZE = "aten::sym_size", "tensor axis"
    SELECT = "aten::select_copy", "tensor axis index"
    ITEM = "aten::_local_scalar_dense", "tensor"
    ADD = "executorch_prim::add", "a b"
    SUB = "executorch_prim::sub", "a b"
    MUL = "executorch_prim::mul", "a b"
    FLOORDIV = "executorch_prim::floordiv", "a b"

    def __init__(self, torch_name: str, parameters: str) -> None:
        self.torch_name = torch_name
        self.parameters = tuple(parameters.split())


OPS_BY_TORCH_NAME = {op.torch_name: op for op in Op}


@dataclass(frozen=True)
class OpCall:
    op: Op
    args: dict[str, Value]
    result: Value


@dataclass
class Graph:
    """One method, with the graphs of its Vulkan delegates inlined."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    calls: list[OpCall] = field(default_factory=list)
    foreign_ops: set[str] = field(default_factory=set)  # named here, and left out of `calls`
    uses_our_backend: bool = False  # VkSdpaPartitioner exported it

    def release_source(self) -> None:
        """Drops every tensor's `read`, which holds the file open or the caller's bytes in place."""
        for call in self.calls:
            for value in call.args.values():
                if isinstance(value, Tensor):
                    value.read = None
