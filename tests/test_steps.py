"""A cache step that resembles an earlier one skips the checks, and must not skip a difference."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention, assert_holds, filled, run_python
from vk_sdpa.planning.view import BF16, F16, F32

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


@pytest.mark.parametrize("capacity", [None, 50])
def test_a_first_call_that_another_cache_has_made_fills_this_one(device, capacity):
    caches = []
    for seed, dtype in enumerate([None, None, F16, F16, None]):
        q, k, v = (x.astype(F16).astype(F32) for x in STEP.inputs(seed, queries=3, keys=40))
        cache = vk_sdpa.KVCache(2, 2, 16, dtype=dtype, capacity=capacity)
        out = cache.attend(q, k, v)
        held = k.astype(dtype or F32), v.astype(dtype or F32)
        assert_attention(out, q, *held, causal=True)
        caches.append((cache, held))
    for cache, held in caches:
        assert_holds(cache, *held)


def test_a_repeated_first_call_that_is_refused_leaves_the_cache_empty():
    q, k, v = STEP.inputs(keys=3)
    vk_sdpa.KVCache(2, 2, 16, dtype=F16).attend(q, k, v)
    cache = vk_sdpa.KVCache(2, 2, 16, dtype=F16)
    with pytest.raises(vk_sdpa.ArgumentError, match="Nothing was appended"):
        cache.attend(q, k, v * 1e9)
    assert len(cache) == 0
    with pytest.raises(vk_sdpa.ArgumentError, match="This cache takes"):
        vk_sdpa.KVCache(1, 2, 16, dtype=F16).attend(q, k, v)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("gives_out", [False, True])
def test_steps_on_tensors_repeat_in_and_out_of_inference_mode(dtype, gives_out):
    torch = pytest.importorskip("torch")
    from vk_sdpa.tensors import from_numpy, to_numpy

    q, k, v = STEP.inputs(dtype=dtype)
    q = np.broadcast_to(q[:1], q.shape)
    cache = filled(k[:, :, :36], v[:, :, :36])
    for position in range(36, 44):
        with torch.inference_mode(position < 41):
            query = from_numpy(q[:1].copy()).expand(q.shape)
            given = torch.empty(q.shape, dtype=query.dtype) if gives_out else None
            out = cache.attend(query, *map(from_numpy, token((k, v), position)), out=given)
        assert out is given or not gives_out
        assert_attention(to_numpy(out, "out"), q, k[:, :, : position + 1], v[:, :, : position + 1])


def test_a_repeated_step_on_tensors_notices_one_that_it_cannot_take_as_it_is():
    torch = pytest.importorskip("torch")
    q, k, v = map(torch.from_numpy, STEP.inputs())
    cache, (new_k, new_v) = warmed(q, k, v), token((k, v), 40)

    for odd in new_k.to("meta"), new_k.to_sparse():
        with pytest.raises(vk_sdpa.ArgumentTypeError, match="dense torch tensor on the CPU"):
            cache.attend(q, odd, new_v)
    assert cache.attend(q, new_k.detach().requires_grad_(), new_v).requires_grad


def test_a_repeated_step_writes_an_inference_tensor_outside_that_mode():
    torch = pytest.importorskip("torch")
    q, k, v = STEP.inputs()
    cache = filled(k, v)
    with torch.inference_mode():
        out = torch.empty(q.shape)
    for _ in range(4):
        cache.attend(torch.from_numpy(q), out=out)
    assert_attention(out.numpy(), q, k, v)


def test_a_step_under_a_tracer_is_refused_and_spoils_no_later_one():
    torch = pytest.importorskip("torch")
    q, k, v = STEP.inputs(heads=(6, 2))
    cache, query = filled(k, v), torch.from_numpy(q)
    for _ in range(2):  # the next is the first to repeat
        cache.attend(query)

    class Step(torch.nn.Module):
        def forward(self, x):
            return x + cache.attend(query)

    with pytest.raises(vk_sdpa.ArgumentTypeError):
        torch.export.export(Step(), (query.clone(),), strict=False)
    assert_attention(cache.attend(2 * query).numpy(), 2 * q, k, v)


def test_an_interrupt_while_a_step_runs_leaves_the_cache_as_it_was(driver):
    q, k, v = STEP.inputs(keys=41)
    cache, new = warmed(q, k, v), token((k, v), 40)

    def interrupt():
        raise KeyboardInterrupt

    driver.inject("wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.attend(q, *new)
    assert_attention(cache.attend(q, *new), q, k, v)
