"""torch.compile, torch.export and torch.inference_mode."""

import subprocess
import sys

import pytest
import torch

import vk_sdpa
from tests.helpers import assert_close
from tests.transformers.models import (
    CACHE,
    assert_same_generation,
    assert_same_logits,
    generate,
    kernels_run,
    prompts,
    tiny,
)
from vk_sdpa import reference
from vk_sdpa.transformers import VulkanCache
from vk_sdpa.transformers.attention import vulkan_attention


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def compiled(function, **options):
    """aot_eager traces as the default backend does, and needs no C++ compiler."""
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def qkv(length=19):
    q, k, v = (torch.randn(2, length, heads, 16).transpose(1, 2) for heads in (4, 2, 2))
    return q, k, v


def causal_sdpa(q, k, v):
    return vk_sdpa.scaled_dot_product_attention(q * 2, k, v, is_causal=True, enable_gqa=True) + 1


def expected_of_causal_sdpa(q, k, v):
    return reference.attention(q * 2, k, v, causal="top_left") + 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [compiled, lambda function: function], ids=["compiled", "eager"])
def test_sdpa(device, wrap, mode):
    with mode(), kernels_run(device, 1):
        inputs = qkv()
        out = wrap(causal_sdpa)(*inputs)
    assert_close(out, expected_of_causal_sdpa(*inputs), "float32")


def test_a_compiled_call_refuses_a_bool_for_a_window():
    function = compiled(lambda *qkv: vk_sdpa.attention(*qkv, window=True), fullgraph=False)
    with pytest.raises(vk_sdpa.ArgumentError, match="window is True"):
        function(*qkv())


def test_one_dynamic_graph_serves_every_length(device):
    function = compiled(causal_sdpa, dynamic=True)
    function(*qkv(19))
    inputs = qkv(23)
    with torch.compiler.set_stance("fail_on_recompile"), kernels_run(device, 1):
        out = function(*inputs)
    assert_close(out, expected_of_causal_sdpa(*inputs), "float32")


def test_attention_with_every_option(device):
    options = {
        "mask": torch.rand(2, 1, 1, 19) < 0.8,
        "causal": True,
        "scale": 0.3,
        "window": 5,
        "softcap": 3.0,
        "sinks": torch.randn(4),
        "alibi_slopes": [0.1, 0.2, 0.3, 0.4],
        "kv_lengths": torch.tensor([19, 11]),
        "return_lse": True,
    }
    inputs, out = qkv(), torch.empty(2, 19, 4, 16).transpose(1, 2)
    with kernels_run(device, 1) as spent:
        _, lse = compiled(vk_sdpa.attention)(*inputs, **options, out=out, config="tiled")
    assert spent["tiled"] == 1
    for result, expected in zip((out, lse), reference.attention(*inputs, **options), strict=True):
        assert_close(result, expected, "float32")


@pytest.mark.parametrize(
    ("q", "kv"), [((19, 16), (19, 16)), ((1, 19, 16), (2, 2, 19, 16)), ((2, 4, 19, 16), (19, 16))]
)
def test_traced_shapes_are_the_real_ones(q, kv):
    from vk_sdpa import torch_ops

    arguments = torch.randn(q), torch.randn(kv), torch.randn(kv), None, True, None, False
    report = torch.library.opcheck(torch_ops.sdpa, arguments, test_utils="test_faketensor")
    assert report == {"test_faketensor": "SUCCESS"}


def test_device_arrays_run_between_graphs(device):
    q, k, v = qkv()
    resident = device.array(k), device.array(v)
    function = compiled(lambda q: vk_sdpa.attention(q * 2, *resident) + 1, fullgraph=False)
    with kernels_run(device, 1):
        out = function(q)
    assert_close(out, reference.attention(q * 2, k, v) + 1, "float32")


def test_merge_runs_between_graphs(device):
    def in_halves(q, k, v):
        parts = zip(k.split(19, dim=2), v.split(19, dim=2), strict=True)
        results = [vk_sdpa.attention(q, *part, return_lse=True) for part in parts]
        return vk_sdpa.merge(*zip(*results, strict=True))[0]

    inputs = qkv(38)
    with kernels_run(device, 2):
        out = compiled(in_halves, fullgraph=False)(*inputs)
    assert_close(out, reference.attention(*inputs), "float32")


def test_bad_arguments_raise_our_errors():
    with pytest.raises(vk_sdpa.ArgumentError, match="enable_gqa"):
        compiled(vk_sdpa.scaled_dot_product_attention)(*qkv())


def test_only_the_backward_pass_is_refused():
    q, k, v = qkv()
    out = compiled(causal_sdpa)(q, k.requires_grad_(), v)
    assert_close(out, expected_of_causal_sdpa(q, k, v), "float32")
    with pytest.raises(vk_sdpa.NoGradient):
        out.sum().backward()


def test_export(device):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return causal_sdpa(q, k, v)

    program, inputs = torch.export.export(Attention(), qkv()).module(), qkv()
    with kernels_run(device, 1):
        assert_close(program(*inputs), expected_of_causal_sdpa(*inputs), "float32")


@torch.no_grad()
def test_a_whole_model_in_one_graph(device):
    inputs = prompts(19, 19) | {"use_cache": False}
    with kernels_run(device, 2):
        logits = compiled(tiny("qwen2"))(**inputs).logits
    assert_same_logits(logits, tiny("qwen2", "eager")(**inputs).logits)


@torch.no_grad()
def test_a_compiled_model_with_a_vulkan_cache(device):
    model, tokens = tiny("llama"), prompts(20)["input_ids"]
    forward, cache = compiled(model, fullgraph=False), VulkanCache(model.config)
    with kernels_run(device, 4):
        logits = [forward(part, **{CACHE: cache}).logits for part in tokens.split(19, dim=1)]
    assert not any(layer.downloads for layer in cache.layers)
    assert_same_logits(torch.cat(logits, dim=1), tiny("llama", "eager")(tokens).logits)


@torch.no_grad()
def test_a_compiled_step_runs_where_dynamo_may_only_reuse_its_graphs(device):
    """That stance leaves dynamo's hook in place even outside the graph."""
    cache, (q, k, v) = VulkanCache(tiny("llama").config), qkv()
    step = compiled(
        lambda q, k, v: vulkan_attention(None, q, *cache.update(k, v, 0))[0], fullgraph=False
    )
    with kernels_run(device, 2):
        step(q[:, :, :18], k[:, :, :18], v[:, :, :18])
        with torch.compiler.set_stance("eager_on_recompile"):
            out = step(q[:, :, 18:], k[:, :, 18:], v[:, :, 18:])
    assert_close(out.transpose(1, 2), reference.attention(q[:, :, 18:], k, v), "float32")


def test_eager_calls_import_no_compiler():
    script = """
import sys, vk_sdpa
assert "torch" not in sys.modules
import torch
x = torch.ones(1, 1, 1, 16)
assert vk_sdpa.scaled_dot_product_attention(x, x, x).equal(x)
assert "torch._dynamo" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_generation_with_a_static_cache_in_one_graph(device, family, monkeypatch):
    model, inputs = tiny(family), prompts(3, 19)
    monkeypatch.setattr(model, "forward", compiled(model.forward))
    with kernels_run(device, 2 * 2):
        ours = generate(model, inputs, tokens=2, cache_implementation="static")
    assert_same_generation(ours, generate(tiny(family, "eager"), inputs, tokens=2))


@pytest.mark.parametrize("call", [vk_sdpa.attention, vk_sdpa.scaled_dot_product_attention])
def test_a_call_with_no_tensor_at_all_runs_between_graphs(call):
    q = qkv()[0]
    with vk_sdpa.Device() as device:  # a new one, which has yet to plan and to allocate
        resident = device.array(q)
        function = compiled(lambda x: (x + 1, call(*[resident] * 3)), fullgraph=False)
        assert_close(function(q)[1].numpy(), reference.attention(q, q, q), "float32")
