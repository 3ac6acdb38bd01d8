"""A transformers backend and a cache that do nothing. No real pair can make a model quicker."""

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer

NAME = "none"


class CountingLayer(DynamicLayer):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args, **kwargs):
        self.length += keys.shape[2]
        return keys, values

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        self.length += tokens_to_remove  # which is negative


def cache_of(config, length: int) -> DynamicCache:
    """As after a prompt of `length` tokens."""
    cache = DynamicCache(config=config)
    cache.layers = [CountingLayer(length) for _ in cache.layers]
    return cache


def register() -> None:
    AttentionInterface.register(NAME, lambda module, q, *_, **__: (q.transpose(1, 2), None))
    AttentionMaskInterface.register(NAME, lambda **_: None)
