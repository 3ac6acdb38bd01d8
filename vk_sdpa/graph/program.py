"""vk_sdpa.load: an attention-only program, ready to run."""

from typing import Any

import numpy as np

from vk_sdpa import host
from vk_sdpa.calls import DeviceLike
from vk_sdpa.errors import ArgumentError, ArgumentTypeError
from vk_sdpa.graph.files import Source, read_methods
from vk_sdpa.graph.interpreter import DEFAULT_MAX_BYTES, Interpreter
from vk_sdpa.graph.model import Graph, HostArray, Tensor, Value
from vk_sdpa.graph.recipe import is_integer


def load(
    source: Source,
    *,
    method: str = "forward",
    device: DeviceLike = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> "Program":
    """Loads a .pte file or a bare Vulkan delegate blob, from a path or from bytes.

    A program whose caches and constants take more than `max_bytes` is refused.
    """
    methods = read_methods(source)
    if method not in methods:
        raise ArgumentError(f"the program has no method {method!r}. It has {list(methods)[:20]}.")
    return Program(methods[method], device, max_bytes)


class Program:
    """One method of a program, with its KV caches on the device. Made by `load`."""

    def __init__(self, graph: Graph, device: DeviceLike, max_bytes: int) -> None:
        self._graph = graph
        self._interpreter = Interpreter(graph, device, max_bytes)

    def __repr__(self) -> str:
        return f"<Program ({_listed(self._graph.inputs)}) -> ({_listed(self._graph.outputs)})>"

    def run(self, *inputs: Any) -> list[HostArray]:
        """Takes the method's inputs in order, and returns its outputs. Caches carry over."""
        declared = self._graph.inputs
        if len(inputs) != len(declared):
            raise ArgumentTypeError(
                f"the program takes {len(declared)} inputs, and got {len(inputs)}. "
                f"Pass these, in order: {', '.join(map(_accepted, declared))}."
            )
        arrays = [_checked(index, inputs[index], value) for index, value in enumerate(declared)]
        values = self._interpreter.run(arrays, lambda result, shape: np.empty(shape, result.dtype))
        return [values[output] for output in self._graph.outputs]

    def reset(self) -> None:
        """Returns the caches to the state that they were loaded in."""
        self._interpreter.reset()


def _checked(index: int, given: Any, declared: Value) -> HostArray:
    array = host.numbers(given, f"input {index}", kinds="bfiuV")
    if not isinstance(declared, Tensor):
        if array.size != 1 or array.dtype.kind not in "iu":
            raise ArgumentTypeError(f"input {index} must be one integer, not {_described(array)}")
        return array

    # A blob narrows its int64 inputs to int32, so any width will do.
    both_integers = array.dtype.kind in "iu" and declared.dtype.kind == "i"
    if array.dtype != declared.dtype and not both_integers:
        raise ArgumentTypeError(
            f"input {index} is {_described(array)}, and the program takes {_accepted(declared)}. "
            f"Convert it to {declared.dtype.name}."
        )
    if not array.ndim and is_integer(declared):
        return array.reshape(declared.shape)
    fits = array.ndim == len(declared.shape) and all(
        0 < size <= bound if declared.dynamic else size == bound
        for size, bound in zip(array.shape, declared.shape, strict=True)
    )
    if not fits:
        raise ArgumentError(
            f"input {index} is {_described(array)}, and the program takes "
            f"{_accepted(declared)}. Check the order of the inputs, or export with other shapes."
        )
    return array


def _accepted(declared: Value) -> str:
    is_bound = isinstance(declared, Tensor) and declared.dynamic and not is_integer(declared)
    return f"up to {declared}" if is_bound else str(declared)


def _described(array: HostArray) -> str:
    return str(Tensor(shape=array.shape, dtype=array.dtype))


def _listed(values: list[Value]) -> str:
    return ", ".join(map(str, values))
