"""Ways that a [batch, heads, length, head_dim] array can lie in a larger one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    storage: Callable  # the array's shape -> that of the array which holds it
    view: Callable  # the holder and the array's shape -> the array

    def lay(self, values, device=None):
        """The holder, whose gaps are NaN or all ones, and the view of `values` in it."""
        holder = np.empty(self.storage(*values.shape), values.dtype)
        holder.view(np.uint8)[...] = 0xFF
        self.view(holder, *values.shape)[...] = values
        holder = device.array(holder) if device else holder
        return holder, self.view(holder, *values.shape)


LAYOUTS = {
    "dense": Layout(lambda *shape: shape, lambda x, *shape: x),
    "length first": Layout(lambda b, h, s, d: (b, s, h, d), lambda x, *shape: x.swapaxes(1, 2)),
    "batch last": Layout(
        lambda b, h, s, d: (s, h, b, d), lambda x, *shape: x.transpose(2, 1, 0, 3)
    ),
    "fused": Layout(
        lambda b, h, s, d: (b, s, 3, h, d), lambda x, *shape: x[:, :, 1].swapaxes(1, 2)
    ),
    "cache slice": Layout(
        lambda b, h, s, d: (b + 1, h, s + 70, d), lambda x, b, h, s, d: x[1:, :, 5 : 5 + s]
    ),
    "every third row": Layout(lambda b, h, s, d: (b, h, 3 * s, d), lambda x, *shape: x[:, :, ::3]),
    "on a word": Layout(lambda b, h, s, d: (b, h, s, d + 6), lambda x, *shape: x[..., 2:-4]),
    "off a word": Layout(lambda b, h, s, d: (b, h, s, d + 3), lambda x, *shape: x[..., 1:-2]),
    "transposed": Layout(lambda b, h, s, d: (b, h, d, s), lambda x, *shape: x.swapaxes(2, 3)),
    "transposed off a vector": Layout(
        lambda b, h, s, d: (b, h, d, s + 1), lambda x, *shape: x[..., 1:].swapaxes(2, 3)
    ),
    "inner stride 2": Layout(lambda b, h, s, d: (b, h, s, 2 * d), lambda x, *shape: x[..., ::2]),
    "reversed channels": Layout(lambda *shape: shape, lambda x, *shape: x[..., ::-1]),
    "reversed rows": Layout(lambda *shape: shape, lambda x, *shape: x[::-1, :, ::-1]),
}
STRIDED_ROWS = ("length first", "batch last", "fused", "cache slice", "every third row")
UNREADABLE = ("inner stride 2", "reversed channels", "reversed rows")
