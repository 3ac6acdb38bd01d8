"""A cache for transformers whose keys and values stay on the device."""

from __future__ import annotations

from typing import Any

from transformers import DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from vk_sdpa.cache import cache_dtypes
from vk_sdpa.calls import DeviceLike, find_device
from vk_sdpa.errors import ArgumentError, ArgumentTypeError
from vk_sdpa.transformers.handover import Handover
from vk_sdpa.transformers.layer import VulkanLayer


class VulkanCache(DynamicCache):
    """Use it where a DynamicCache would go. A decode step then uploads only its new token.

    `dtype` is as KVCache's: the model's own by default, a float type, "int8", or a (K, V) pair.
    Layers that hold other state, such as linear attention's, stay as transformers makes them.
    """

    def __init__(
        self, config: PreTrainedConfig, *, dtype: Any = None, device: DeviceLike = None
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise ArgumentTypeError(
                f"config is a {type(config).__name__}, and must be the model's: model.config."
            )
        if config.is_encoder_decoder:
            raise ArgumentError(
                f"{config.model_type} is an encoder-decoder, and needs a second cache for its "
                "cross-attention. Use VulkanCache.encoder_decoder(model.config)."
            )
        self._fill(config, dtype, device, sliding=True)

    @classmethod
    def encoder_decoder(
        cls, config: PreTrainedConfig, *, dtype: Any = None, device: DeviceLike = None
    ) -> EncoderDecoderCache:
        """The pair of caches, for self- and cross-attention, that Whisper or T5 takes."""
        own, cross = cls.__new__(cls), cls.__new__(cls)
        own._fill(config, dtype, device, sliding=True)
        cross._fill(config, dtype, device, sliding=False)
        return EncoderDecoderCache(own, cross)

    def _fill(
        self, config: PreTrainedConfig, dtype: Any, device: DeviceLike, *, sliding: bool
    ) -> None:
        super().__init__(config=config)
        dtypes, device = cache_dtypes(dtype), find_device(device)
        self._handovers: dict[int | None, Handover] = {}  # by window. Layers hold them weakly
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                window = getattr(layer, "sliding_window", None) if sliding else None
                handover = self._handovers.setdefault(window, Handover())
                self.layers[index] = VulkanLayer(device, dtypes, handover, window)
