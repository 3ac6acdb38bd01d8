"""Chat with a Hugging Face model whose attention and cache are on a Vulkan device.

Usage: python examples/transformers_chat.py [--model NAME] [MESSAGE ...]

Without messages it asks for them. One cache serves the whole conversation, so each turn computes
only the tokens that are new.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from inspect import signature

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import vk_sdpa
from vk_sdpa.transformers import VulkanCache, register


def typed_messages() -> Iterator[str]:
    print("Type a message, or press Ctrl-D to leave.")
    with suppress(EOFError):
        while True:
            if message := input("> ").strip():
                yield message
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("messages", nargs="*", metavar="MESSAGE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    options = parser.parse_args()
    if options.max_new_tokens < 1:
        parser.error("--max-new-tokens must be positive")

    register()
    device = vk_sdpa.default_device()  # a missing driver shows before any download
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if not tokenizer.chat_template:
        parser.error(f"{options.model} has no chat template; give --model a chat model")
    model = AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation="vulkan", dtype=torch.float32
    )
    cache, cached_tokens = VulkanCache(model.config), []
    # Older versions of transformers have another name for it.
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    chat = []
    for message in options.messages or typed_messages():
        chat.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0]
        # A template may spell an earlier reply in other tokens than the model chose.
        if prompt[: len(cached_tokens)].tolist() != cached_tokens:
            cache.reset()
        (tokens,) = model.generate(
            **inputs,
            **{keyword: cache},
            max_new_tokens=options.max_new_tokens,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
        cached_tokens = tokens[: cache.get_seq_length()].tolist()
        reply = tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": reply})

    print(f"[{device.info.name}: {device.stats['submits']:,} submits]", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (vk_sdpa.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
