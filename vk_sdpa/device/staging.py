"""How host arrays get into and out of mapped memory."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vk_sdpa import host
from vk_sdpa.device.memory import Buffer
from vk_sdpa.planning.plan import STEP_INPUTS
from vk_sdpa.planning.view import View

# Waking a thread takes as long as copying a megabyte, so more threads or smaller shares lose.
MIN_SHARED_BYTES, COPY_THREADS = 2 << 20, 4


class Window:
    """A staged array, as the host sees it."""

    def __init__(self, view: View, buffers: Mapping[str, Buffer]) -> None:
        distinct, itemsize = view.unbroadcast(), view.dtype.itemsize
        # The index that drops the caller's broadcast entries.
        self.distinct = tuple(map(slice, distinct.shape)) if distinct != view else None
        self.array: NDArray[Any] = (
            np.empty(distinct.shape, view.dtype)
            if not view.size
            else np.ndarray(
                distinct.shape,
                view.dtype,
                buffers[view.buffer].memory,
                view.offset * itemsize,
                [step * itemsize for step in view.strides],
            )
        )

    @cached_property
    def memory(self) -> memoryview:
        """The bytes of a packed window."""
        return self.array.view(np.uint8).data.cast("B")

    @cached_property
    def tensor(self) -> Any:
        return host.tensors().writable(self.array)

    @cached_property
    def tokens_first(self) -> Any:
        """`tensor`, with heads and tokens in the order that models want."""
        tensor = host.tensors().writable(self.array.swapaxes(1, 2))
        return tensor.view(tensor.shape)  # gives axes of one entry their usual strides


class Staging:
    """The windows of one direction. torch copies its own tensors: amid a model, its code and its
    threads are warm, and numpy's are not.
    """

    def __init__(self, views: Mapping[str, View], buffers: Mapping[str, Buffer]) -> None:
        self.windows = {name: Window(view, buffers) for name, view in views.items()}
        self.bytes = sum(window.array.nbytes for window in self.windows.values())
        self.is_small = self.bytes < MIN_SHARED_BYTES

    def write(self, arrays: Mapping[str, Any]) -> None:
        large = []
        for name, window in self.windows.items():
            source = arrays[name][window.distinct] if window.distinct else arrays[name]
            if type(source) is not np.ndarray:
                window.tensor.copy_(source)
            elif self.is_small:
                window.array[...] = source
            else:
                large.append((window.array, source))
        if large:
            copy_together(large)

    @cached_property
    def step_tensors(self) -> list[Any]:
        return [self.windows[name].tensor for name in STEP_INPUTS if name in self.windows]

    @cached_property
    def step_memories(self) -> list[memoryview]:
        return [self.windows[name].memory for name in STEP_INPUTS if name in self.windows]

    def read(self, arrays: Mapping[str, Any]) -> None:
        for name, window in self.windows.items():
            target = arrays[name]
            if type(target) is not np.ndarray:
                target.copy_(window.tensor)
            elif self.is_small:
                target[...] = window.array
            else:
                copy_together([(target, window.array)])


def copy_together(pairs: list[tuple[NDArray[Any], NDArray[Any]]]) -> None:
    """Copies each (target, source). One thread cannot keep up with the bus, so a few share them."""
    shares: list[list[tuple[NDArray[Any], NDArray[Any]]]] = [[] for _ in range(COPY_THREADS)]
    for target, source in pairs:
        if target.nbytes < MIN_SHARED_BYTES:
            shares[0].append((target, source))
            continue
        outermost_first = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
        axis = max(outermost_first, key=lambda axis: min(target.shape[axis], COPY_THREADS))
        edges = [target.shape[axis] * i // COPY_THREADS for i in range(COPY_THREADS + 1)]
        for share, ends in zip(shares, pairwise(edges), strict=True):
            part = (slice(None),) * axis + (slice(*ends),)
            share.append((target[part], source[part]))
    if not threading.main_thread().is_alive():  # Python has shut the pool down
        return _copy_each(pairs)
    others = [copiers().submit(_copy_each, share) for share in shares[1:] if share]
    try:
        _copy_each(shares[0])
    finally:
        for other in others:
            other.result()


def _copy_each(pairs: list[tuple[NDArray[Any], NDArray[Any]]]) -> None:
    for target, source in pairs:
        target[...] = source


@cache
def copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(COPY_THREADS - 1, "vk_sdpa")
