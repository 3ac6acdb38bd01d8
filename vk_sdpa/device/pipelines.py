"""Compiled kernels."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from vk_sdpa.errors import CompileError, DeviceError, DeviceLost, OutOfMemory
from vk_sdpa.planning.job import BINDINGS, SPIRV, Kernel

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Algorithm, Manager

MAX_PIPELINES = 256
CAPTURE_STATISTICS = 0x40


class Pipelines:
    def __init__(self, manager: Manager, stats: Counter[str], pins_subgroups: bool) -> None:
        self._compile = partial(_compile, manager, stats, pins_subgroups)
        self.get = lru_cache(MAX_PIPELINES)(self._compile)

    def statistics(self, kernel: Kernel) -> dict[str, int]:
        """The driver's own figures, such as registers and spills."""
        return self._compile(kernel, CAPTURE_STATISTICS).statistics()


def _compile(
    manager: Manager, stats: Counter[str], pins_subgroups: bool, kernel: Kernel, flags: int = 0
) -> Algorithm:
    spirv = (SPIRV / f"{kernel.shader}.spv").read_bytes()
    stats["pipelines"] += 1
    subgroup_size = kernel.subgroup_size if pins_subgroups else 0
    try:
        return manager.algorithm(spirv, list(kernel.constants), len(BINDINGS), subgroup_size, flags)
    except (OutOfMemory, DeviceLost):
        raise
    except DeviceError as error:
        raise CompileError(f"the driver could not compile {kernel.shader}: {error}") from None
