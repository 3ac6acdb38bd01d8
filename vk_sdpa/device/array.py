"""Arrays that stay on the device, and numpy-style views of them."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.exceptions import AxisError
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from vk_sdpa.device.memory import Lease
from vk_sdpa.errors import ArgumentError, ArgumentTypeError, Error
from vk_sdpa.planning.view import DType, Shape, View
from vk_sdpa.tracing import untraced

if TYPE_CHECKING:
    from vk_sdpa.device.device import Device


class DeviceArray:
    """Made by `Device.array` and `Device.empty`. Slices and transposes share its memory."""

    __slots__ = ("_lease", "buffer", "device", "dtype", "ndim", "shape", "view")

    def __init__(self, device: Device, lease: Lease, view: View) -> None:
        self.device, self._lease, self.buffer, self.view = device, lease, lease.buffer, view
        self.shape: Shape = view.shape
        self.dtype: DType = view.dtype
        self.ndim = len(view.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError(f"{self!r} has no axes, and so no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        where = self.device.info.name
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype.name}, on {where})"

    @untraced
    def numpy(self) -> NDArray[Any]:
        result = np.empty(self.shape, self.dtype)
        self.device.copy(self, result)
        return result

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("a DeviceArray cannot become a numpy array without a copy.")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __getitem__(self, index: Any) -> DeviceArray:
        items = list(index) if isinstance(index, tuple) else [index]
        named = sum(item is not None and item is not ... for item in items)
        dots = [at for at, item in enumerate(items) if item is ...]
        if named > self.ndim or len(dots) > 1:
            raise IndexError(f"{index!r} has too many indices for the shape {self.shape}.")
        at = dots[0] if dots else len(items)
        items[at : at + 1] = [slice(None)] * (self.ndim - named)

        axes, offset = iter(zip(self.shape, self.view.strides, strict=True)), self.view.offset
        shape, strides = [], []
        for item in items:
            size, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                taken = range(size)[item or slice(None)]
                shape.append(len(taken))
                strides.append(stride * taken.step)
                offset += stride * taken.start if taken else 0
            elif isinstance(item, int | np.integer) and not isinstance(item, bool):
                offset += stride * range(size)[operator.index(item)]
            else:
                raise ArgumentTypeError(
                    f"a DeviceArray takes integers, slices, None and ... as indices, not {item!r}. "
                    "Index its .numpy() instead."
                )
        return self._with(View(self.dtype, tuple(shape), tuple(strides), offset))

    def first_rows(self, count: int) -> DeviceArray:
        """`self[..., :count, :]`, without the cost of parsing an index."""
        dtype, shape, strides, offset, _ = self.view
        if count >= shape[-2]:
            return self
        return self._with(View(dtype, (*shape[:-2], count, shape[-1]), strides, offset))

    def transpose(self, *axes: Any) -> DeviceArray:
        """As numpy's: takes the new order of all axes."""
        return self._like(operator.methodcaller("transpose", *axes))

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        return self._like(operator.methodcaller("swapaxes", first, second))

    def reshape(self, *shape: Any) -> DeviceArray:
        """Never copies: a shape that the strides do not allow is an error."""
        return self._like(operator.methodcaller("reshape", *shape, copy=False))

    def broadcast_to(self, shape: Shape) -> DeviceArray:
        return self._like(lambda array: np.broadcast_to(array, shape))

    def _like(self, rearrange: Any) -> DeviceArray:
        """Lets numpy work out the strides, on an array of bytes that is never read."""
        kind: type[Error]
        try:
            result = rearrange(as_strided(np.empty(0, np.uint8), self.shape, self.view.strides))
        except TypeError as error:
            kind, reason = ArgumentTypeError, f"{error}. Give integers."
        except (AxisError, OverflowError) as error:
            kind, reason = ArgumentError, f"{error}."
        except ValueError as error:
            kind, reason = ArgumentError, f"{error} Rearrange it in numpy, then upload it."
        else:
            return self._with(self.view._replace(shape=result.shape, strides=result.strides))
        # Out here it holds none of numpy's frames, where a debugger would print that array.
        raise kind(f"no such view of {self!r}: {reason}")

    def _with(self, view: View) -> DeviceArray:
        return DeviceArray(self.device, self._lease, view)
