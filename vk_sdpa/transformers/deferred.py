"""Tensors whose values are made only if someone other than our attention function looks.

A model hands its mask and its cached keys to the backend as tensors. Ours stand for a rule, or for
memory on the device. Some models compute with them on the way, and get the real values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "requires_grad"
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.numel,
    torch.Tensor.__len__,
    torch.Tensor.is_floating_point,
}


class Deferred(torch.Tensor):
    made: torch.Tensor | None = None

    @classmethod
    def shaped(cls, shape: Sequence[int], dtype: torch.dtype) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)

    def make(self) -> torch.Tensor:
        raise NotImplementedError

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def plain(self) -> torch.Tensor:
        if self.made is None:
            with torch.inference_mode(False):  # inference tensors do not count their edits
                self.made = self.make()
        return self.made

    @property
    def edited(self) -> bool:
        return self.made is not None and self.made._version > 0

    def contiguous(self, *arguments: Any, **options: Any) -> Self:
        return self

    def to(self, *arguments: Any, **options: Any) -> torch.Tensor:
        probe = torch.empty(0, dtype=self.dtype)
        changes_nothing = probe.to(*arguments, **options) is probe
        return self if changes_nothing else self.plain().to(*arguments, **options)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Deferred, Deferred.plain, (args, kwargs or {}))
        return function(*args, **kwargs)
