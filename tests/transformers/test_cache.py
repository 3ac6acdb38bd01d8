import warnings

import pytest
import torch
from transformers import DynamicCache, T5Config

import vk_sdpa
from tests.helpers import assert_close
from tests.transformers.models import (
    CACHE,
    WINDOW,
    assert_same_logits,
    generate,
    kernels_run,
    prompts,
    tiny,
)
from vk_sdpa import reference
from vk_sdpa.transformers import VulkanCache
from vk_sdpa.transformers.attention import vulkan_attention
from vk_sdpa.transformers.masks import vulkan_mask


def step(model, cache, length=1):
    with torch.inference_mode():
        return model(prompts(length)["input_ids"], **{CACHE: cache}).logits


def filled(family, *lengths):
    """A VulkanCache and a DynamicCache that were given the same updates of layer 0."""
    caches = VulkanCache(tiny(family).config), DynamicCache(config=tiny(family).config)
    for length in lengths:
        k, v = torch.randn(2, 2, 2, length, 16)
        for cache in caches:
            cache.update(k, v, 0)
    return caches


def assert_same_contents(ours, theirs):
    with pytest.warns(vk_sdpa.PerformanceWarning, match="reads a VulkanCache"):
        assert torch.equal(ours.layers[0].keys, theirs.layers[0].keys)
    assert torch.equal(ours.layers[0].values, theirs.layers[0].values)
    assert ours.get_seq_length() == theirs.get_seq_length()
    assert ours.get_mask_sizes(2, 0) == theirs.get_mask_sizes(2, 0)


@pytest.mark.usefixtures("unpaced")
def test_a_decode_step_moves_only_its_token_in_one_submit_per_layer(device):
    model = tiny("llama")
    cache = VulkanCache(model.config)
    step(model, cache, 40)
    step(model, cache)
    with kernels_run(device, 2) as spent:
        step(model, cache)
    q_bytes, kv_bytes = 4 * 16 * 4, 2 * 2 * 16 * 4
    assert spent["decode"] == spent["submits"] == 2
    assert spent["bytes_uploaded"] == 2 * (q_bytes + kv_bytes)
    assert spent["bytes_downloaded"] == 2 * q_bytes
    assert spent["recordings"] == 0


def test_a_sliding_layer_holds_less_than_two_windows():
    model = tiny("qwen2")
    cache = VulkanCache(model.config)
    for length in (40, *[1] * 2 * WINDOW):
        step(model, cache, length)
        assert len(cache.layers[0].store) < 2 * WINDOW
    assert cache.get_seq_length(0) == len(cache.layers[1].store) == 40 + 2 * WINDOW


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float16, 2e-3), ("int8", 2e-2)], ids=["float16", "int8"]
)
def test_a_narrower_cache_on_request(device, dtype, bound):
    cache = VulkanCache(tiny("llama").config, dtype=dtype)
    q, (k, v) = torch.randn(1, 4, 1, 16), torch.randn(2, 1, 2, 20, 16)
    with kernels_run(device, 1):
        out, _ = vulkan_attention(None, q, *cache.update(k, v, 0), None)
    assert device.last_plan.problem.k_dtype.name == str(dtype).removeprefix("torch.")
    assert out.dtype == torch.float32
    assert reference.relative_error(out.transpose(1, 2), reference.attention(q, k, v)) < bound
    with pytest.warns(vk_sdpa.PerformanceWarning):
        keys = cache.layers[0].keys.clone()
    assert keys.dtype == torch.float32
    assert reference.relative_error(keys, k) < bound


def test_the_cache_takes_the_models_dtype(device):
    cache = VulkanCache(tiny("llama").config)
    q, (k, v) = torch.randn(1, 4, 1, 16).bfloat16(), torch.randn(2, 1, 2, 20, 16).bfloat16()
    with kernels_run(device, 1):
        out, _ = vulkan_attention(None, q, *cache.update(k, v, 0), None)
    assert device.last_plan.problem.k_dtype.name == "bfloat16"
    assert_close(out.transpose(1, 2), reference.attention(q, k, v), "bfloat16")


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.batch_repeat_interleave(2),
        lambda cache: cache.batch_select_indices(torch.tensor([1])),
        lambda cache: cache.batch_select_indices(torch.tensor([False, True])),
        lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
    ],
    ids=["repeat", "select", "select by mask", "reorder"],
)
def test_batch_changes_match_a_dynamic_cache(family, change):
    caches = filled(family, 20, 1, 1)
    for cache in caches:
        change(cache)
    assert_same_contents(*caches)


def test_a_sliding_layer_rolls_back_what_it_recorded():
    caches = filled("qwen2", 20)
    k, v = torch.randn(2, 2, 2, 15, 16)
    for cache in caches:
        cache.activate_past_recording()
        cache.update(k, v, 0)
        cache.layers[0].crop(-14)
    assert_same_contents(*caches)


@pytest.mark.parametrize(("count", "message"), [(3, "pass -18"), (-9, "activate_past_recording")])
def test_an_impossible_crop_is_refused_and_changes_nothing(count, message):
    ours, theirs = filled("qwen2", 20, 1)
    with pytest.raises(vk_sdpa.ArgumentError, match=message):
        ours.crop(count)
    assert_same_contents(ours, theirs)


def test_a_reset_cache_starts_again():
    model = tiny("qwen2")
    cache = VulkanCache(model.config)
    first = step(model, cache, 20)
    cache.reset()
    assert torch.equal(step(model, cache, 20), first)


def test_update_keeps_what_it_was_given_even_if_the_caller_reuses_it():
    cache, k = VulkanCache(tiny("llama").config), torch.ones(1, 2, 3, 16)
    cache.update(k, k, 0)
    k.zero_()
    with pytest.warns(vk_sdpa.PerformanceWarning):
        assert cache.layers[0].keys.all()


@pytest.mark.filterwarnings("ignore::vk_sdpa.PerformanceWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_edits_that_the_device_would_miss_are_refused(mode):
    cache, _ = filled("llama", 4)
    with pytest.raises(vk_sdpa.ArgumentError, match="cannot be assigned"):
        cache.layers[0].keys = torch.zeros(2, 2, 4, 16)
    with mode():
        cache.layers[0].keys[:, 0].zero_()
    with pytest.raises(vk_sdpa.ArgumentError, match="edited in place"):
        cache.crop(-1)


def test_keys_that_outlive_a_change_are_refused():
    cache, _ = filled("llama", 4)
    keys = cache.layers[0].keys
    cache.crop(-1)
    with pytest.raises(vk_sdpa.ArgumentError, match="has changed since"):
        keys.sum()


def test_another_backend_can_use_the_cache_and_is_told_the_cost():
    model = tiny("qwen2", "eager")
    ours, theirs = VulkanCache(model.config), DynamicCache(config=model.config)
    with pytest.warns(vk_sdpa.PerformanceWarning, match='downloads.*attn_implementation="vulkan"'):
        logits = [step(model, ours, length) for length in (20, 1)]
    assert_same_logits(
        torch.cat(logits, 1), torch.cat([step(model, theirs, n) for n in (20, 1)], 1)
    )


def test_forgetting_the_cache_is_told_once():
    with pytest.warns(vk_sdpa.PerformanceWarning, match="VulkanCache") as caught:
        generate(tiny("llama"), prompts(5))
    assert sum("VulkanCache" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "llama4_text"])
def test_the_fast_way_warns_of_nothing(device, family):
    model = tiny(family)
    warnings.simplefilter("error", vk_sdpa.PerformanceWarning)
    with kernels_run(device, 8 * model.config.num_hidden_layers), torch.inference_mode():
        generate(model, prompts(3, 20), VulkanCache(model.config))


def test_wrong_configs_are_refused_with_the_remedy():
    with pytest.raises(vk_sdpa.ArgumentError, match=r"VulkanCache\.encoder_decoder"):
        VulkanCache(T5Config())
    with pytest.raises(vk_sdpa.ArgumentTypeError, match=r"model\.config"):
        VulkanCache(tiny("llama"))


def test_a_wrong_dtype_is_refused_when_the_cache_is_made():
    with pytest.raises(vk_sdpa.ArgumentTypeError, match="dtype is fp16"):
        VulkanCache(tiny("llama").config, dtype="fp16")


@pytest.mark.parametrize("spoil", [lambda k: k.to("meta"), torch.Tensor.to_sparse])
def test_an_update_that_is_not_dense_on_the_cpu_is_refused_at_once(spoil):
    cache, _ = filled("llama", 3)
    k = spoil(torch.ones(2, 2, 1, 16))
    with pytest.raises(vk_sdpa.ArgumentTypeError, match="on the CPU"):
        cache.update(k, k, 0)
    assert cache.get_seq_length() == 3


def test_results_are_never_reused_and_have_the_mode_of_their_own_step():
    cache, _ = filled("llama", 5)
    results, expected = [], []
    for inference in (True, True, True, False, False, True):
        q, (k, v) = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 2, 1, 16)
        with torch.inference_mode(inference), torch.no_grad():
            out, _ = vulkan_attention(torch.nn.Module(), q, *cache.update(k, v, 0))
        assert out.is_inference() == inference
        held = cache.layers[0].store
        results.append(out.transpose(1, 2).numpy())
        expected.append(reference.attention(q.numpy(), held.keys.numpy(), held.values.numpy()))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, result.dtype)


@pytest.mark.parametrize(
    "change",
    [
        {"q": torch.randn(2, 4, 1, 16)},  # no longer broadcast
        {"q": torch.randn(2, 6, 1, 16)},
        {"q": torch.randn(2, 4, 1, 16).half()},
        {"k": torch.randn(2, 2, 2, 16)},
        {"scaling": 2.0},
        {"softcap": 0.5},
    ],
    ids=["strides", "heads", "dtype", "tokens", "scaling", "softcap"],
)
@torch.no_grad()
def test_a_step_that_differs_from_those_before_is_not_taken_for_them(change):
    cache, _ = filled("llama", 9)

    def attend(q, k, **options):
        return vulkan_attention(torch.nn.Module(), q, *cache.update(k, -k, 0), **options)[0]

    usual = {"q": torch.randn(1, 4, 1, 16).expand(2, -1, -1, -1), "k": torch.randn(2, 2, 1, 16)}
    for _ in range(4):
        attend(**usual)
    given = usual | change
    out = attend(**given).transpose(1, 2).numpy()

    held = cache.layers[0].store
    keys, values = held.keys.numpy(), held.values.numpy()
    assert keys.shape[2] == 13 + given["k"].shape[2]
    options = {"scale": given.get("scaling"), "softcap": given.get("softcap")}
    assert_close(out, reference.attention(given["q"].numpy(), keys, values, **options), out.dtype)


def test_a_models_next_pass_notices_a_config_in_the_environment(device, monkeypatch):
    model = tiny("llama")
    cache = VulkanCache(model.config)
    for length in 9, 1, 1, 1:
        step(model, cache, length)
    monkeypatch.setenv("VK_SDPA_CONFIG", "tiled")
    before = device.stats["tiled"]
    step(model, cache)
    assert device.stats["tiled"] - before == model.config.num_hidden_layers


@torch.no_grad()
def test_a_config_that_is_set_amid_a_pass_does_not_outlast_it(device, monkeypatch):
    cache, _ = filled("llama", 40)
    q, k = torch.randn(2, 14, 1, 16), torch.randn(2, 2, 1, 16)
    for config in "tiled", "tiled", "":
        seen = cache.get_seq_length()
        mask = vulkan_mask(batch_size=2, q_length=1, kv_length=seen + 1, q_offset=seen)
        with monkeypatch.context() as environment:
            environment.setenv("VK_SDPA_CONFIG", config)
            vulkan_attention(torch.nn.Module(), q, *cache.update(k, k, 0), mask)
    assert device.last_plan.route == "decode"


def test_tokens_that_were_refused_cannot_be_attended_to_on_a_second_try():
    cache = VulkanCache(tiny("llama").config, dtype="float16")
    q, k = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 1, 16)
    cache.update(k, k, 0)
    entries = cache.update(k, k * 1e9, 0)
    for message in "Nothing was appended", "has changed since":
        with pytest.raises(vk_sdpa.ArgumentError, match=message):
            vulkan_attention(torch.nn.Module(), q, *entries)


def test_a_look_at_the_shape_of_the_keys_costs_no_submit(device):
    cache, _ = filled("llama", 5)
    before = device.stats["submits"]
    assert cache.layers[0].keys.shape == (2, 2, 5, 16)
    assert device.stats["submits"] == before
