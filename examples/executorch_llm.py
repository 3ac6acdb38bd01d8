"""Generates text on ExecuTorch's stock runtime, with attention on the GPU and the rest on XNNPACK.

Usage: python examples/executorch_llm.py [--model NAME] [--prompt TEXT] [--tokens N] [--pte PATH]

The weights of a Llama-architecture chat model go into ExecuTorch's example Llama, which is then
exported by the usual recipe. Exits with status 1 unless the greedy tokens equal transformers'.
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Method, Runtime
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import vk_sdpa
import vk_sdpa.executorch

CONTEXT = 512

# From transformers' names for the weights to ExecuTorch's.
RENAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


class Decoder(torch.nn.Module):
    """(tokens, position of the first) -> the logits after the last."""

    def __init__(self, pretrained: LlamaForCausalLM) -> None:
        super().__init__()
        config = pretrained.config
        args = ModelArgs(
            dim=config.hidden_size,
            hidden_dim=config.intermediate_size,
            n_layers=config.num_hidden_layers,
            n_heads=config.num_attention_heads,
            n_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            vocab_size=config.vocab_size,
            norm_eps=config.rms_norm_eps,
            rope_theta=config.rope_parameters["rope_theta"],
            use_hf_rope=True,
            max_seq_len=CONTEXT,
            max_context_len=CONTEXT,
            use_kv_cache=True,
            enable_dynamic_shape=True,
        )
        llama = construct_transformer(args)
        weights = {rename(key): weight for key, weight in pretrained.state_dict().items()}
        caches = {key: zeros for key, zeros in llama.state_dict().items() if "kv_cache" in key}
        llama.load_state_dict(weights | caches)
        llama = custom_kv_cache.replace_kv_cache_with_custom_kv_cache(llama)
        self.llama = sdpa.replace_sdpa_with_custom_op(llama)

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self.llama(tokens, {"input_pos": position})


def rename(key: str) -> str:
    for old, new in RENAMES.items():
        key = key.replace(old, new)
    return key


@torch.no_grad()
def export(pretrained: LlamaForCausalLM, path: Path) -> None:
    exported = torch.export.export(
        Decoder(pretrained).eval(),
        (torch.tensor([[1, 2, 3]]), torch.tensor([0])),
        dynamic_shapes=({1: torch.export.Dim("length", min=1, max=CONTEXT - 1)}, None),
        strict=True,
    )
    partitioners = [vk_sdpa.executorch.VkSdpaPartitioner(), XnnpackPartitioner()]
    edge = to_edge_transform_and_lower(exported, partitioner=partitioners)
    # A later run reuses the file, so an interrupted one must not leave half of it.
    unfinished = path.with_name(f"{path.name}.part")
    with unfinished.open("wb") as file:
        edge.to_executorch().write_to_file(file)
    unfinished.replace(path)


def generate(method: Method, prompt: list[int], count: int) -> list[int]:
    tokens, position = list(prompt), 0
    for _ in range(count):
        (logits,) = method.execute([torch.tensor([tokens[position:]]), torch.tensor([position])])
        position = len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate")
    parser.add_argument("--pte", type=Path, help="reused if it exists; default: build/MODEL.pte")
    options = parser.parse_args()
    path = options.pte or Path("build", f"{Path(options.model).name}.pte")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    pretrained = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation="eager"
    )
    config = pretrained.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        parser.error("--model must have Llama's architecture, with unscaled RoPE")
    if not tokenizer.chat_template:
        parser.error(f"{options.model} has no chat template; give --model a chat model")
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    if not 0 < options.tokens < CONTEXT - len(prompt):
        parser.error(
            f"the prompt's {len(prompt)} tokens and --tokens {options.tokens} must add up to under "
            f"{CONTEXT}, and --tokens must be positive"
        )

    # A missing driver or compiler shows now, and not after the export.
    device = vk_sdpa.default_device()
    vk_sdpa.executorch.register()
    if path.exists():
        print(f"Reusing {path}. If it is damaged or of another model, delete it.", flush=True)
    else:
        print(f"Exporting to {path}, which takes a few minutes.", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # the exporter's own
            export(pretrained, path)

    eager = pretrained.generate(
        torch.tensor([prompt]), max_new_tokens=options.tokens, do_sample=False
    )
    expected = eager[0, len(prompt) :].tolist()

    method = Runtime.get().load_program(path).load_method("forward")
    tokens = generate(method, prompt, len(expected))

    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"Device counters: {dict(device.stats)}")
    if tokens != expected:
        sys.exit(f"These tokens differ from eager's: {tokenizer.decode(expected)!r}")
    print(f"All {len(tokens)} tokens equal eager's.")


if __name__ == "__main__":
    try:
        main()
    except (vk_sdpa.Error, OSError) as error:
        sys.exit(f"error: {error}")
