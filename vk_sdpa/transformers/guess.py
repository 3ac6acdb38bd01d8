"""How the tensors of a step that starts before its checks get to the device and back."""

from __future__ import annotations

from collections.abc import Callable

import torch

from vk_sdpa.device.staging import Staging, Window
from vk_sdpa.transformers.snapshot import Snapshot, memory_at


class TensorGuess:
    """torch copies, with its threads. It takes any layout, but no tracer may be watching."""

    __slots__ = ("_result", "_sources", "check")

    def __init__(self, q: torch.Tensor, new: Snapshot | None, check: Callable[[], bool]) -> None:
        self._sources, self.check = (q, *new.tensors()) if new else (q,), check

    def write(self, uploads: Staging, result: Window) -> bool:
        self._result = result
        try:
            torch._foreach_copy_(uploads.step_tensors, self._sources)
        except RuntimeError:
            return False
        return True

    def read(self) -> torch.Tensor:
        out: torch.Tensor = self._result.tokens_first.clone()
        return out


class ByteGuess:
    """For a packed step. torch only makes the result, and does so while the device works."""

    __slots__ = ("_check", "_memory", "_new", "_out", "_q", "_result")

    def __init__(self, q: bytes, new: Snapshot | None, check: Callable[[], bool]) -> None:
        self._q, self._new, self._check = q, new, check

    def write(self, uploads: Staging, result: Window) -> bool:
        self._result, memories = result, uploads.step_memories
        try:
            memories[0][:] = self._q
            if new := self._new:
                _, k, v = memories
                k[:], v[:] = new.k_bytes, new.v_bytes
        except ValueError:
            return False
        return True

    def check(self) -> None:
        if self._check():  # which no tracer passes, so the result has memory of its own
            self._out = torch.empty_like(self._result.tokens_first)
            self._memory = memory_at(self._out.data_ptr())

    def read(self) -> torch.Tensor:
        self._memory.raw = self._result.memory
        return self._out
