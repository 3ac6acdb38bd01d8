"""Scaled-dot-product attention for any Vulkan GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vk_sdpa.cache import KVCache
from vk_sdpa.device.array import DeviceArray
from vk_sdpa.device.device import Device, default_device, devices
from vk_sdpa.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeviceError,
    DeviceLost,
    Error,
    LimitError,
    NoGradient,
    OutOfMemory,
    PerformanceWarning,
    ProgramError,
    UnsupportedConfig,
)
from vk_sdpa.operators import attention, explain, merge, scaled_dot_product_attention
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.plan import Plan
from vk_sdpa.quantized import Quantized

if TYPE_CHECKING:
    from vk_sdpa.graph import Program, load

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CompileError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "DeviceLost",
    "Error",
    "KVCache",
    "LimitError",
    "NoGradient",
    "OutOfMemory",
    "PerformanceWarning",
    "Plan",
    "Program",
    "ProgramError",
    "Quantized",
    "UnsupportedConfig",
    "attention",
    "default_device",
    "devices",
    "explain",
    "load",
    "merge",
    "scaled_dot_product_attention",
]


def __getattr__(name: str) -> Any:
    """The graph reader and the integrations load on first use."""
    if name in ("Program", "load"):
        return getattr(import_module("vk_sdpa.graph"), name)
    if name in ("executorch", "transformers"):
        return import_module(f"vk_sdpa.{name}")
    raise AttributeError(f"module 'vk_sdpa' has no attribute {name!r}")
