"""A cache step that resembles an earlier one skips the checks, and must not skip a difference."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention, assert_holds, filled, run_python
from vk_sdpa.planning.view import F16

STEP = Case(queries=1, keys=80)


def token(arrays, position):
    return [x[:, :, position : position + 1] for x in arrays]


def warmed(q, k, v, **settings):
    """Holds 40 tokens, and has seen the same step often enough to repeat it."""
    cache = filled(k[:, :, :36], v[:, :, :36], **settings)
    for position in range(36, 40):
        cache.attend(q, *token((k, v), position))
    return cache


def test_repeated_steps_are_right_across_buckets_and_after_a_crop(device):
    q, k, v = STEP.inputs()
    cache = warmed(q, k, v)
    for position in (*range(40, 70), *range(10, 20)):
        cache.crop(position)
        out = cache.attend(q, *token((k, v), position))
        assert_attention(out, q, k[:, :, : position + 1], v[:, :, : position + 1])
        assert device.last_plan.problem.kv_len < 2 * max(position + 1, 9)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 2.0},
        {"window": [3, 0]},
        {"causal": "top_left"},
        {"return_lse": True},
        {"sinks": (1, 2, 3, 4)},
        {"alibi_slopes": np.ones(4)},
    ],
    ids=str,
)
def test_a_step_with_other_options_follows_them(options):
    q, k, v = STEP.inputs(keys=43)
    cache = warmed(q, k, v)
    for position in range(40, 43):
        result = cache.attend(q, *token((k, v), position), **options)
    assert_attention(result, q, k, v, **{"causal": True} | options)


def test_a_step_notices_a_config_in_the_environment(device, monkeypatch):
    q, k, v = STEP.inputs()
    cache = warmed(q, k, v)
    monkeypatch.setenv("VK_SDPA_CONFIG", "tiled")
    cache.attend(q, *token((k, v), 40))
    assert device.last_plan.route == "tiled"


def test_a_repeated_step_is_still_refused_what_the_cache_cannot_hold():
    q, k, v = STEP.inputs()
    cache = warmed(q, k, v, dtype=F16, capacity=41)
    v[:, :, 41] = 1e9
    with pytest.raises(vk_sdpa.ArgumentError, match="Nothing was appended"):
        cache.attend(q, *token((k, v), 41))
    cache.attend(q, *token((k, v), 40))
    with pytest.raises(vk_sdpa.LimitError, match="room for 41"):
        cache.attend(q, *token((k, v), 42))
    assert_holds(cache, k[:, :, :41].astype(F16), v[:, :, :41].astype(F16))


def test_a_repeated_step_is_still_refused_an_array_of_another_device(device):
    q, k, v = STEP.inputs()
    cache = warmed(device.array(q), k, v)
    with vk_sdpa.Device() as other, pytest.raises(vk_sdpa.ArgumentError, match="another Device"):
        cache.attend(other.array(q), *token((k, v), 40))


def test_caches_and_device_arrays_work_inside_a_compiled_function():
    pytest.importorskip("torch")
    run_python("""
        import torch, vk_sdpa
        from tests.helpers import Case, assert_attention

        @torch.compile(backend="eager")
        def step(q, k, v):
            cache = vk_sdpa.KVCache(2, 2, 16)
            cache.append(k[:, :, :-1], v[:, :, :-1])
            cache.select([1, 0])
            cache.select([1, 0])
            cache.drop_oldest(2)
            out = cache.copy(1).attend(2 * q, k[:, :, -1:], v[:, :, -1:])
            again = vk_sdpa.attention(cache.device.array(q), cache.keys, cache.values)
            return out + 1, again.numpy(), cache.keys.numpy()

        q, k, v = Case(queries=1).inputs()
        shifted, again, keys = step(*map(torch.from_numpy, (q, k, v)))
        assert_attention(shifted.numpy() - 1, 2 * q, k[:, :, 3:], v[:, :, 3:])
        assert_attention(again, q, k[:, :, 2:-1], v[:, :, 2:-1])
        assert (keys == k[:, :, 2:-1]).all()
    """)


def test_a_repeated_step_refuses_what_a_first_one_does():
    q, k, v = Case(queries=1).inputs()
    cache = filled(k, v)
    for _ in range(3):
        cache.attend(q, window=2)

    with pytest.raises(vk_sdpa.Error, match="window"):
        cache.attend(q, window=2.0)
