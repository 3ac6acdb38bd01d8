"""ExecuTorch's example Llama, through the documented example, with the other ops on XNNPACK."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from examples import executorch_llm
from tests.graph import cases
from tests.helpers import assert_close
from vk_sdpa.graph.files import read_methods
from vk_sdpa.graph.survey import survey

LAYERS = 2


def test_prefill_and_decode_match_eager_float64(device, load_method, tmp_path):
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=cases.Q_HEADS,
        num_key_value_heads=cases.KV_HEADS,
        head_dim=cases.HEAD_DIM,
        vocab_size=32,
        initializer_range=0.1,  # large enough that attention is far from uniform
    )
    model, path = LlamaForCausalLM(config).eval(), tmp_path / "llama.pte"
    executorch_llm.export(model, path)

    (row,) = survey(path, None)
    assert row["count"] == LAYERS
    assert row["cache_bytes"] > 0
    assert "a call of XnnpackBackend" in read_methods(path)["forward"].foreign_ops

    tokens = torch.randint(config.vocab_size, (1, sum(cases.LENGTHS)))
    with torch.no_grad():
        expected = model.double()(tokens).logits.numpy()
    method, position = load_method(path), 0
    for length in cases.LENGTHS:
        before = device.stats.copy()
        (logits,) = method.execute([tokens[:, position:][:, :length], torch.tensor([position])])
        position += length

        assert_close(logits.numpy(), expected[:, position - 1], np.float32)
        assert (device.stats - before)[device.last_plan.route] == LAYERS
    assert device.last_plan.route == "decode"
