"""Element types, and where an array lies in a buffer."""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from vk_sdpa.planning.numbers import round_up

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

F32: DType = np.dtype(np.float32)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)
FLOATS = (F32, F16, BF16)
DTYPES = (*FLOATS, I8, U8, BOOL)  # numbered as in types.glsl

VECTOR_BYTES, WORD_BYTES = 16, 4


def broadcasts(shape: Shape, to: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own in (1, size) for own, size in sizes)


class Access(IntEnum):
    """The widest loads and stores that a view allows; numbered as in types.glsl."""

    VECTORS = 0
    WORDS = 1
    ELEMENTS = 2
    TRANSPOSED = 3
    TRANSPOSED_VECTORS = 4  # and every column starts on a vector


class View(NamedTuple):
    """An array in a named buffer. Strides and the offset count elements."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    buffer: str = ""

    @classmethod
    def dense(cls, dtype: DType, shape: Shape, buffer: str = "") -> View:
        """Row-major, with rows that start on a vector."""
        # These only rank the axes, for `compacted`. The sum keeps axes of one entry from tying.
        strides = tuple(prod(shape[axis + 1 :]) + len(shape) - axis for axis in range(len(shape)))
        return cls(dtype, shape, strides).compacted(buffer)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def end(self) -> int:
        """The byte after the last element."""
        last = self.offset
        for axis, step in enumerate(self.strides):
            if step > 0:
                last += step * (self.shape[axis] - 1)
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    @property
    def moving_axes(self) -> Shape:
        """The axes that step through memory, from the smallest step to the largest."""
        return _moving_axes(self.shape, self.strides)

    @property
    def is_packed(self) -> bool:
        """Row-major, without gaps or repeats."""
        steps = (prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        axes = zip(self.shape, self.strides, steps, strict=True)
        return all(size == 1 or stride == step for size, stride, step in axes)

    @property
    def transposed(self) -> bool:
        """Whether consecutive elements run down the columns."""
        axes = self.moving_axes
        last = len(self.shape) - 1
        return last in axes and axes[0] == last - 1 and self.strides[axes[0]] == 1

    @property
    def access(self) -> Access:
        last, vector = len(self.shape) - 1, min(VECTOR_BYTES, 8 * self.dtype.itemsize)
        if self.transposed and self.strides[last] != 1:
            aligned = self._lines_start_on(vector, last - 1)
            return Access.TRANSPOSED_VECTORS if aligned else Access.TRANSPOSED
        if self.shape and self.shape[last] > 1 and self.strides[last] != 1:
            return Access.ELEMENTS
        if self._lines_start_on(vector, last):
            return Access.VECTORS
        return Access.WORDS if self._lines_start_on(WORD_BYTES, last) else Access.ELEMENTS

    def _lines_start_on(self, size: int, along: int) -> bool:
        steps = (self.strides[axis] for axis in self.moving_axes if axis != along)
        return all(step * self.dtype.itemsize % size == 0 for step in (self.offset, *steps))

    def compacted(self, buffer: str, row_bytes: int = VECTOR_BYTES) -> View:
        """The same array without gaps, and with its rows padded to a multiple of `row_bytes`.

        Axes keep their order in memory, so that filling it is a straight copy, and broadcast axes
        stay broadcast.
        """
        axes, last = self.moving_axes, len(self.shape) - 1
        if not self.transposed and self.shape and (last in axes or self.shape[last] == 1):
            axes = (last, *(axis for axis in axes if axis != last))
        strides, step = [0] * len(self.shape), 1
        for axis in axes:
            strides[axis] = step
            step *= self.shape[axis]
            if axis == axes[0]:
                step = round_up(step, max(row_bytes // self.dtype.itemsize, 1))
        return View(self.dtype, self.shape, tuple(strides), 0, buffer)

    def unbroadcast(self) -> View:
        """With every broadcast axis cut to one entry."""
        sizes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(n if step else min(n, 1) for n, step in sizes))

    def broadcast_to(self, shape: Shape) -> View:
        own = tuple(step if n != 1 else 0 for n, step in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(own)) + own)

    def with_axis(self, position: int) -> View:
        """With a new axis of one entry before `position`."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(position, 1)
        strides.insert(position, 0)
        return self._replace(shape=tuple(shape), strides=tuple(strides))


@lru_cache  # a plan asks dozens of times about a few views
def _moving_axes(shape: Shape, strides: Shape) -> Shape:
    axes = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    return tuple(sorted(axes, key=lambda axis: (abs(strides[axis]), -axis)))
