"""Time to first token and tokens per second in transformers, beside torch's sdpa.

Usage: python -m benchmarks.generation [--contexts 128 2048 8192]

The model has SmolLM2-135M's shape and random weights, and all but its attention runs on the CPU.
Each figure is a median over `generate` calls. The backends take short turns, and a gain compares
neighbouring ones, so that drift in the machine's speed cancels. First tokens start from a new
cache. Later tokens go on from the prompt's cache, which is cropped back after each turn. The
shortest context's first token is also timed at nearby lengths that were not seen before. For later
tokens a third backend does no attention at all, and its gain bounds ours.
"""

import argparse
import random
import time
import warnings
from itertools import count, pairwise
from operator import truediv
from statistics import median

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.generation import BaseStreamer

import vk_sdpa
from benchmarks import no_attention, results
from vk_sdpa.transformers import VulkanCache, register

BACKENDS = "sdpa", "vulkan"
NEW_LENGTH_TURNS = 31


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


def new_cache(model, backend: str, dtype):
    if backend == "vulkan":
        return VulkanCache(model.config, dtype=dtype)
    return transformers.DynamicCache(config=model.config)


def generate(model, backend: str, prompt: torch.Tensor, tokens: int, cache) -> list[float]:
    """The seconds that each token took, the first included."""
    model.set_attn_implementation(backend)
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


def in_turns(timed, seconds: float, backends=BACKENDS) -> dict[str, list[float]]:
    """What `timed(backend)` gives, for as many rounds as fit, and at least one."""
    times, start = {backend: [] for backend in backends}, time.perf_counter()
    for rounds in count(1):
        for backend in backends:
            times[backend].append(timed(backend))
        if (time.perf_counter() - start) * (rounds + 1) / rounds > seconds:
            return times


def measure(
    model, warm_up_model, context: int, seconds: float, options: argparse.Namespace
) -> dict:
    tokens = torch.randint(1, model.config.vocab_size, (1, context + 1))
    caches = {no_attention.NAME: no_attention.cache_of(model.config, context)}
    prompt, dtype = tokens[:, :context], options.cache_dtype
    generate(warm_up_model, "vulkan", prompt, 3, new_cache(warm_up_model, "vulkan", dtype))

    def first_token(backend: str) -> float:
        caches[backend] = new_cache(model, backend, dtype)
        return generate(model, backend, prompt, 1, caches[backend])[0]

    def later_token(backend: str) -> float:
        steps = generate(model, backend, tokens, options.tokens + 1, caches[backend])[1:]
        caches[backend].crop(context - caches[backend].get_seq_length())
        return median(steps)

    firsts = in_turns(first_token, seconds)
    steps = in_turns(later_token, options.decode_seconds, (*BACKENDS, no_attention.NAME))
    row = {"dtype": dtype_name(model), "context": context}
    for backend in BACKENDS:
        row[f"{backend}_first_ms"] = 1e3 * median(firsts[backend])
        row[f"{backend}_per_second"] = 1 / median(steps[backend])
    for name, times in ("first", firsts), ("decode", steps):
        row[f"{name}_gain"] = gain(times)
        row[f"{name}_rounds"] = len(times["sdpa"])
    return row | {"decode_bound": gain(steps, no_attention.NAME)}


def measure_new_lengths(model, context: int, dtype) -> dict:
    """First tokens of prompts within a quarter of `context`, each of a length not seen before.

    The backends get neighbouring lengths, since the rest of the model remembers shapes too.
    """
    shorter = [n for n in range(context * 3 // 4, context * 5 // 4, 2) if context - n not in (0, 1)]
    random.Random(0).shuffle(shorter)
    times = {backend: [] for backend in BACKENDS}
    for turn, least in enumerate(shorter[:NEW_LENGTH_TURNS]):
        for number, backend in enumerate(BACKENDS):
            prompt = torch.randint(1, model.config.vocab_size, (1, least + (turn + number) % 2))
            times[backend] += generate(model, backend, prompt, 1, new_cache(model, backend, dtype))
    row = {"dtype": dtype_name(model), "context": context}
    row |= {f"{backend}_first_ms": 1e3 * median(times[backend]) for backend in BACKENDS}
    return row | {"first_gain": gain(times)}


def gain(times: dict[str, list[float]], backend: str = "vulkan") -> float:
    return median(map(truediv, times["sdpa"], times[backend]))


def dtype_name(model) -> str:
    return str(model.dtype).removeprefix("torch.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048, 8192])
    parser.add_argument("--tokens", type=int, default=8, help="decode steps in a turn")
    parser.add_argument("--seconds", type=float, default=36, help="for a dtype's first tokens")
    parser.add_argument("--decode-seconds", type=float, default=9, help="for each row")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--cache-dtype", help="VulkanCache's; by default the model's")
    options = parser.parse_args()

    register()
    no_attention.register()
    # Both the oldest and the newest transformers that we support take this keyword.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    # One layer makes every pipeline that the whole model needs, in a fraction of the time.
    models = smollm2(options.layers), smollm2(1)
    rows, new_lengths = [], []
    for dtype in options.dtypes:
        for model in models:
            model.to(getattr(torch, dtype))
        generate(models[0], "sdpa", torch.ones(1, 16, dtype=torch.long), 3, None)
        seconds = options.seconds / len(options.contexts)
        rows += [measure(*models, context, seconds, options) for context in options.contexts]
        results.save("generation", vk_sdpa.default_device().identity, rows)
        new_lengths.append(
            measure_new_lengths(models[0], min(options.contexts), options.cache_dtype)
        )
        results.save("new_lengths", vk_sdpa.default_device().identity, new_lengths)


if __name__ == "__main__":
    main()
