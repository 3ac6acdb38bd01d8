"""Every way of generating gives the tokens and logits of `eager`."""

import copy

import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

from tests.transformers.models import (
    FAMILIES,
    WINDOW,
    assert_same_generation,
    calls,
    generate,
    kernels_run,
    prompts,
    tiny,
)
from vk_sdpa.transformers import VulkanCache

pytestmark = pytest.mark.filterwarnings("ignore::vk_sdpa.PerformanceWarning")
every_family = pytest.mark.parametrize("family", FAMILIES)
LONG = 3 * WINDOW + 1
CACHES = {
    "vulkan": VulkanCache,
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config=config, max_cache_len=48),
}


def skip_where_eager_fails_too(condition):
    if condition and transformers.__version__.startswith("5.17."):
        pytest.skip("this release of transformers fails here with its own attention too")


def layers(model):
    return model.config.num_hidden_layers


@every_family
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("lengths", [(LONG, LONG), (3, LONG)], ids=["long", "left-padded"])
def test_greedy(device, family, cache, lengths):
    skip_where_eager_fails_too((family, cache) == ("llama4_text", "static"))
    model, inputs = tiny(family), prompts(*lengths)
    with kernels_run(device, 8 * layers(model)):
        ours = generate(model, inputs, CACHES[cache](model.config))
    assert_same_generation(ours, generate(tiny(family, "eager"), inputs))


@pytest.mark.parametrize("family", ["qwen2", "llama4_text"])
def test_short_prompt_grows_past_the_window(device, family):
    model, inputs = tiny(family), prompts(2, 3)
    with kernels_run(device, LONG * layers(model)):
        ours = generate(model, inputs, VulkanCache(model.config), LONG)
    assert_same_generation(ours, generate(tiny(family, "eager"), inputs, tokens=LONG))


@every_family
def test_second_turns_on_a_cache_and_on_its_copy(device, family):
    model = tiny(family)
    cache = VulkanCache(model.config)
    first = generate(model, prompts(LONG, LONG), cache, 3).sequences
    for each, reply in ((copy.deepcopy(cache), 3), (cache, 2)):
        tokens = torch.cat([first, prompts(reply, reply)["input_ids"]], dim=1)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        with kernels_run(device, 3 * layers(model)):
            ours = generate(model, inputs, each, 3)
        assert_same_generation(ours, generate(tiny(family, "eager"), inputs, tokens=3))


@every_family
def test_beams(device, family):
    model, inputs = tiny(family), prompts(3, LONG)
    with kernels_run(device, 8 * layers(model)):
        ours = generate(model, inputs, VulkanCache(model.config), num_beams=3)
    assert_same_generation(ours, generate(tiny(family, "eager"), inputs, num_beams=3))


@every_family
@pytest.mark.parametrize("seed", [0, 1], ids=["drafts accepted", "drafts rejected"])
def test_assisted_decoding(device, family, seed):
    windowed = family in ("qwen2", "gemma2", "gpt_oss", "gemma4_text", "llama4_text")
    skip_where_eager_fails_too(windowed and not seed)
    model, inputs = tiny(family), prompts(LONG)
    assistant = tiny("llama" if seed else family, "eager", seed)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    before, passes = device.stats.copy(), []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        ours = generate(model, inputs, VulkanCache(model.config), assistant_model=assistant)
    assert calls(device.stats - before) == len(passes) * layers(model)
    assert (len(passes) > 4) == bool(seed)
    assert_same_generation(ours, generate(tiny(family, "eager"), inputs))
