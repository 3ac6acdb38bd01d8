"""The caller's host arrays: numpy arrays and torch CPU tensors, never copied."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vk_sdpa.errors import ArgumentTypeError
from vk_sdpa.planning.view import DType, Shape


def is_tensor(value: object) -> bool:
    """Without importing torch: if nobody has, nothing is a tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@cache
def tensors() -> Any:
    """`vk_sdpa.tensors`, which imports torch. An import statement would slow every call."""
    return import_module("vk_sdpa.tensors")


def to_numpy(value: Any, name: str) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        array: NDArray[Any] = tensors().to_numpy(value, name)
        return array
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        return np.asarray(value)
    raise ArgumentTypeError(
        f"{name} is a {type(value).__name__}, and must be a numpy array, a torch CPU tensor or a "
        "DeviceArray. Convert it with numpy.asarray."
    )


def empty(shape: Shape, dtype: DType, like: object) -> Any:
    """A tensor if `like` is one, and else a numpy array."""
    array = np.empty(shape, dtype)
    return array if type(like) is np.ndarray or not is_tensor(like) else tensors().from_numpy(array)


def numbers(value: Any, name: str, kinds: str = "fiuV") -> NDArray[Any]:
    """A small array from anything that holds numbers, lists and DeviceArrays included."""
    try:
        array = to_numpy(value, name) if is_tensor(value) else np.asarray(value)
    except ValueError as error:
        raise ArgumentTypeError(f"{name} is not an array of numbers: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        wanted = "real numbers" if "f" in kinds else "integers"
        raise ArgumentTypeError(f"{name} holds {array.dtype} values, and must hold {wanted}.")
    return array


def dtype_named(value: Any, name: str, allowed: Sequence[DType]) -> DType:
    """Takes numpy's and torch's dtypes, and their names."""
    try:
        dtype = np.dtype(
            str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
        )
    except TypeError:
        dtype = None
    if dtype is None or dtype not in allowed:
        *others, last = (each.name for each in allowed)
        raise ArgumentTypeError(
            f"{name} is {value if dtype is None else dtype.name}, and must be "
            f"{', '.join(others)} or {last}. Convert it to one of those."
        )
    return dtype
