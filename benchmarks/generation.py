"""Time to first token and tokens per second in transformers, beside torch's sdpa.

Usage: python -m benchmarks.generation [--contexts 128 2048 8192]

The model has SmolLM2-135M's shape and random weights, and all but its attention runs on the CPU.
Each figure is a median over whole `generate` calls. The backends take turns, so that drift in the
machine's speed hits both, and they go on until a context's share of --seconds is spent.
"""

import argparse
import time
import warnings
from itertools import pairwise
from statistics import median

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.generation import BaseStreamer

import vk_sdpa
from benchmarks import results
from vk_sdpa.transformers import VulkanCache, register

BACKENDS = "sdpa", "vulkan"
MOST_ROUNDS = 7


class Clock(BaseStreamer):
    """Notes when the prompt goes in, and when each token comes out."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def smollm2(layers: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=1 << 16,
        tie_word_embeddings=True,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval()


def generate(model, backend: str, prompt: torch.Tensor, tokens: int, cache_dtype) -> list[float]:
    """The seconds that each token took, the first included."""
    model.set_attn_implementation(backend)
    cache = (
        VulkanCache(model.config, dtype=cache_dtype)
        if backend == "vulkan"
        else transformers.DynamicCache(config=model.config)
    )
    clock = Clock()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=cache,
        max_new_tokens=tokens,
        do_sample=False,
        streamer=clock,
    )
    return [end - start for start, end in pairwise(clock.times)]


def measure(
    model, warm_up_model, context: int, seconds: float, options: argparse.Namespace
) -> dict:
    prompt = torch.randint(1, model.config.vocab_size, (1, context))
    generate(warm_up_model, "vulkan", prompt, 3, options.cache_dtype)
    runs = {backend: [] for backend in BACKENDS}
    start = time.perf_counter()
    for rounds in range(1, MOST_ROUNDS + 1):
        for backend in BACKENDS:
            runs[backend].append(
                generate(model, backend, prompt, options.tokens + 1, options.cache_dtype)
            )
        if (time.perf_counter() - start) * (rounds + 1) / rounds > seconds:
            break
    row = {"dtype": str(model.dtype).removeprefix("torch."), "context": context, "rounds": rounds}
    for backend, times in runs.items():
        row[f"{backend}_first_ms"] = 1e3 * median(run[0] for run in times)
        row[f"{backend}_per_second"] = 1 / median(step for run in times for step in run[1:])
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048, 8192])
    parser.add_argument("--tokens", type=int, default=24, help="decode steps in each call")
    parser.add_argument("--seconds", type=float, default=36, help="for each dtype")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--cache-dtype", help="VulkanCache's; by default the model's")
    options = parser.parse_args()

    register()
    # Both the oldest and the newest transformers that we support take this keyword.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    # One layer makes every pipeline that the whole model needs, in a fraction of the time.
    models = smollm2(options.layers), smollm2(1)
    weights = [context**0.25 for context in options.contexts]
    rows = []
    for dtype in options.dtypes:
        for model in models:
            model.to(getattr(torch, dtype))
        generate(models[0], "sdpa", torch.ones(1, 16, dtype=torch.long), 3, None)
        for context, weight in zip(options.contexts, weights, strict=True):
            rows.append(measure(*models, context, options.seconds * weight / sum(weights), options))
        results.save("generation", vk_sdpa.default_device().identity, rows)


if __name__ == "__main__":
    main()
