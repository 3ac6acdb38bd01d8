"""Runs delegate blobs for ExecuTorch's runtime; plugin.cpp is the other half."""

import functools
import logging
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from executorch.runtime import Method, Program, Runtime

from vk_sdpa.errors import ArgumentError, DeviceError
from vk_sdpa.executorch.build import import_plugin
from vk_sdpa.graph import blob_format
from vk_sdpa.graph.blob_reader import read_blob
from vk_sdpa.graph.interpreter import Interpreter
from vk_sdpa.graph.model import HostArray, Tensor
from vk_sdpa.graph.pte_reader import DTYPES
from vk_sdpa.graph.reading import damaged

logger = logging.getLogger("vk_sdpa.executorch")

_registering = threading.Lock()


def register() -> None:
    """Lets ExecuTorch's runtime in this process load programs made with VkSdpaPartitioner.

    Where the runtime has no VulkanBackend, we also serve under that name, which is enough for
    stock Vulkan programs that hold attention alone. Calling it again does nothing.
    """
    with _registering:
        taken = Runtime.get().backend_registry.registered_backend_names
        if blob_format.OUR_BACKEND in taken:
            return
        plugin = import_plugin()
        for name in (blob_format.OUR_BACKEND, blob_format.STOCK_BACKEND):
            if name in taken:
                continue
            if code := plugin.add_backend(name, functools.partial(Delegate, plugin), _report):
                raise DeviceError(f"ExecuTorch refused the backend {name} with error {code:#x}")
        Program.load_method = _raising_our_failures(Program.load_method)
        Method.execute = _raising_our_failures(Method.execute)


class Delegate:
    """One blob of one loaded method. The runtime drops it, and so its caches, with the method."""

    def __init__(self, plugin: ModuleType, blob: bytes, named_data_map: int) -> None:
        def named_data(key: str) -> memoryview | None:
            data = plugin.read_named_data(named_data_map, key)
            return None if data is None else memoryview(data)

        graph = read_blob(memoryview(blob), named_data)
        self._interpreter = Interpreter(graph)
        self._resize = plugin.resize
        self._input_count = len(graph.inputs)
        self._output_indices = {
            output: index for index, output in enumerate(graph.outputs, self._input_count)
        }

    def __call__(self, described: tuple[Any, ...], arguments: int) -> None:
        """`described` are the inputs, then the outputs, which `arguments` lets us resize."""
        if len(described) != self._input_count + len(self._output_indices):
            raise damaged(
                f"a delegate with {self._input_count} inputs gets {len(described)} values"
            )

        def allocate(result: Tensor, shape: tuple[int, ...]) -> HostArray:
            index = self._output_indices.get(result)
            if index is None:
                return np.empty(shape, result.dtype)
            output = self._resize(arguments, index, shape)
            if output is None:
                raise ArgumentError(
                    f"an output of shape {list(shape)} does not fit the {result} that the program "
                    "was exported for. Export it with larger bounds."
                )
            return _view(*output)

        inputs = [
            _view(*value) if type(value) is tuple else value
            for value in described[: self._input_count]
        ]
        self._interpreter.run(inputs, allocate)


def _view(
    scalar_type: int, shape: tuple[int, ...], strides: tuple[int, ...], memory: memoryview
) -> HostArray:
    return np.ndarray(shape, DTYPES[scalar_type], memory, 0, strides)


class _Failure(threading.local):
    error: BaseException | None = None
    awaited = False


_failure = _Failure()


def _report(error: BaseException) -> None:
    if _failure.awaited:
        _failure.error = error
    else:  # the caller used the bindings below executorch.runtime, and gets only a number
        logger.error("%s", error, exc_info=error)


def _raising_our_failures(call: Callable[..., Any]) -> Callable[..., Any]:
    """The runtime reduces a backend's failure to "error 0x1". This raises the real one instead."""

    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _failure.awaited = True
        try:
            return call(*args, **kwargs)
        except RuntimeError:
            if _failure.error is None:
                raise
            raise _failure.error from _failure.error.__cause__
        finally:
            _failure.awaited, _failure.error = False, None

    return wrapper
