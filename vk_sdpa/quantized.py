"""K or V in 8 bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vk_sdpa import host
from vk_sdpa.device.array import DeviceArray
from vk_sdpa.errors import ArgumentError
from vk_sdpa.planning.view import F32, FLOATS, I8, U8, broadcasts

MAX_ZERO_POINT = 1 << 15  # values minus it must fit f16


class Quantized:
    """Stands for `(values - zero_point) * scale`.

    `values` are int8 or uint8. The other two broadcast to them, so a scale of the shape
    [B, H, S, 1] is per token, and one of [H, 1, D] is per channel.
    """

    def __init__(self, values: Any, scale: Any, zero_point: Any = 0) -> None:
        self.values = values if isinstance(values, DeviceArray) else host.to_numpy(values, "values")
        host.dtype_named(self.values.dtype, "the dtype of quantized values", (I8, U8))
        self.scale = self._factor(scale, "scale")
        self.zero_point = self._factor(zero_point, "zero_point")
        if isinstance(self.zero_point, np.ndarray):
            largest = np.abs(self.zero_point).max(initial=0)
            if not largest <= MAX_ZERO_POINT:
                raise ArgumentError(
                    f"zero_point reaches {largest}, and must lie within ±{MAX_ZERO_POINT}. It "
                    "counts steps of scale."
                )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def arrays(self, name: str) -> dict[str, Any]:
        """By the names that plans use."""
        arrays = {name: self.values, f"{name}_scale": self.scale}
        if self.zero_point.shape or np.asarray(self.zero_point):  # a plain 0 needs no subtracting
            arrays[f"{name}_zero"] = self.zero_point
        return arrays

    def numpy(self) -> NDArray[np.float64]:
        """The values that it stands for."""
        values, zero, scale = (
            np.asarray(x, np.float64) for x in (self.values, self.zero_point, self.scale)
        )
        return (values - zero) * scale

    def _factor(self, factor: Any, name: str) -> NDArray[Any] | DeviceArray:
        if isinstance(factor, DeviceArray):
            host.dtype_named(factor.dtype, name, (*FLOATS, I8, U8))
        else:
            factor = host.numbers(factor, name).astype(F32, copy=False)
        if not broadcasts(factor.shape, self.shape):
            raise ArgumentError(
                f"{name} has the shape {factor.shape}, which does not broadcast to the values' "
                f"{self.shape}. Keep axes of size 1: [B, H, S, 1] is per token, [H, 1, 1] per head."
            )
        result: NDArray[Any] | DeviceArray = factor
        return result
