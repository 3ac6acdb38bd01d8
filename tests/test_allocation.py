"""Host arrays and caches may pass the most that a device allocates at once."""

from dataclasses import replace

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import (
    Case,
    assert_attention,
    assert_holds,
    every_option,
    filled,
    normal,
    on_routes,
    quantize,
    run_python,
)
from tests.injection import OUT_OF_DEVICE_MEMORY
from vk_sdpa import KVCache, LimitError
from vk_sdpa.planning.view import BF16, F16, F32, I8, U8

LIMIT = 1 << 15  # 512 rows of 16 floats
LONG_KEYS = Case(queries=3, keys=1300)
LARGE_MASK = Case(batch=1, heads=(2, 1), queries=16, keys=1300, head_dim=8)  # cuts queries and keys
SHARDED = Case(batch=3, heads=(6, 3), queries=2, keys=300)


@pytest.fixture(scope="module")
def small():
    with vk_sdpa.Device(limits={"max_allocation_bytes": LIMIT, "cores": 1}) as device:
        yield device


@pytest.fixture(autouse=True)
def _one_small_kernel(monkeypatch):
    """Pieces come in many shapes, and a software driver would compile a tile for each."""
    monkeypatch.setenv("VK_SDPA_CONFIG", "decode:base,workgroup=128,block_q=2,block_kv=128")


def assert_ran_in_pieces(device):
    assert device.last_plan.pieces > 1
    assert max(buffer.size for buffer in device.queue.memory.buffers) <= LIMIT


def check(device, q, k, v, **options):
    assert_attention(vk_sdpa.attention(q, k, v, device=device, **options), q, k, v, **options)
    assert_ran_in_pieces(device)
    assert device.last_plan.route == "decode"


def assert_takes_two_pieces(route):
    with vk_sdpa.Device(limits={"max_allocation_bytes": 16 * LIMIT}) as device:
        replace(route, device=device).check(*route.case.inputs(), causal=True)
        assert device.last_plan.pieces == 2


def with_additive_mask(case):
    options = every_option(case)
    return options | {"mask": np.where(options["mask"], normal(options["mask"].shape), -np.inf)}


@pytest.mark.parametrize(
    "case",
    [
        LARGE_MASK,
        replace(LARGE_MASK, batch=2, heads=(4, 2), queries=3),
        replace(LARGE_MASK, keys=700),  # only the mask is too large
        replace(LARGE_MASK, batch=70, keys=9),
        replace(LARGE_MASK, heads=(90, 30), keys=9),
        replace(LARGE_MASK, heads=(90, 1), keys=9),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "visibility",
    [{}, {"causal": True}, {"causal": "top_left", "window": 520}, {"window": (600, 2)}],
    ids=str,
)
def test_every_option_is_right_whichever_axis_is_cut(small, case, visibility):
    check(small, *case.inputs(), **with_additive_mask(case), **visibility)


@pytest.mark.parametrize("causal", [True, "top_left"])
def test_positions_are_right_without_kv_lengths(small, causal):
    mask = normal((LARGE_MASK.queries, LARGE_MASK.keys))
    check(small, *LARGE_MASK.inputs(), mask=mask, causal=causal)
    assert small.last_plan.pieces == 4


@on_routes(Case(1, (2, 1), 40, 17_000, dtype=F16, gpu=True), but=["matrix"])
def test_a_prefill_takes_pieces(route):
    assert_takes_two_pieces(route)


@on_routes(Case(1, (2, 1), 3, 17_000, dtype=F16), only=["matrix"])
def test_the_matrix_route_takes_pieces(route):
    assert_takes_two_pieces(route)


def test_a_row_whose_keys_are_all_hidden_stays_zero(small):
    out, lse = vk_sdpa.attention(
        *LONG_KEYS.inputs(), kv_lengths=[0, 0], return_lse=True, device=small
    )
    assert not out.any()
    assert (lse == -np.inf).all()


def test_many_merges_round_only_once_more(small):
    check(small, *Case(1, (1, 1), 2, 12_000, dtype=BF16).inputs())


def test_quantized_arrays_are_cut_with_their_scales(small):
    q, k, v = LONG_KEYS.inputs(batch=1, keys=4500)
    check(small, q, quantize(k, I8, (3,)), quantize(v, U8, (2,)))


def test_broadcast_and_transposed_arrays_of_any_rank_are_cut(small):
    q, k, v = LONG_KEYS.inputs(keys=600)
    check(small, np.stack([q, -q]), np.asfortranarray(k[0, 0])[None], v[:, :1])
    out = vk_sdpa.attention(q[0, 0], k[0, 0], v[0, 0], device=small)
    assert_attention(out[None], q[0, :1], k[0, :1], v[0, :1])


@pytest.mark.parametrize(("queries", "keys"), [(0, 1300), (16, 0)])
def test_an_empty_axis_beside_a_long_one(small, queries, keys):
    inputs = Case(batch=9, queries=queries, keys=keys).inputs()
    assert vk_sdpa.explain(*inputs, device=small).problem.q_len == queries
    out = vk_sdpa.attention(*inputs, device=small)
    assert out.shape == inputs[0].shape
    assert not out.any()


@pytest.mark.parametrize("case", [LONG_KEYS, Case(batch=9, queries=3, keys=100)], ids=str)
def test_a_query_on_the_device_gets_its_results_there(small, case):
    q, k, v = case.inputs()
    result = vk_sdpa.attention(small.array(q), k, v, return_lse=True)
    assert all(isinstance(x, vk_sdpa.DeviceArray) for x in result)
    assert_attention(result, q, k, v, return_lse=True)
    assert_ran_in_pieces(small)


@pytest.mark.parametrize("overlaps", [False, True])
def test_out_may_be_strided_or_an_input(small, overlaps):
    x = normal((40, 1, 16, 16))
    before, out = x.copy(), x[::-1] if overlaps else np.empty((40, 1, 16, 32), F32)[..., ::2]
    assert vk_sdpa.attention(x, x, x, out=out, device=small) is out
    assert_attention(out, before, before, before)


def test_explain_tells_of_the_pieces(small):
    inputs = LONG_KEYS.inputs()
    plan = vk_sdpa.explain(*inputs, device=small)
    check(small, *inputs)
    assert (plan.problem.kv_len, plan.pieces) == (1300, small.last_plan.pieces)
    assert f"pieces    {plan.pieces}" in str(plan)


def test_merge_takes_pieces_too(small):
    outputs, lses = normal((2, 3, 700, 16)), np.zeros((2, 3, 700), F32)
    out, lse = vk_sdpa.merge(outputs, lses, device=small)
    np.testing.assert_allclose(out, outputs.mean(0), atol=1e-6)
    np.testing.assert_allclose(lse, np.log(2), rtol=1e-6)


@pytest.mark.parametrize("capacity", [None, 301])
def test_a_cache_grows_past_the_limit_and_loses_nothing(small, capacity):
    q, k, v = SHARDED.inputs()
    cache = filled(k[:, :, :20], v[:, :, :20], capacity=capacity, device=small)
    cache.append(k[:, :, 20:292], v[:, :, 20:292])

    for end in range(294, 301, 2):
        out = cache.attend(q, k[:, :, end - 2 : end], v[:, :, end - 2 : end])
        assert_attention(out, q, k[:, :, :end], v[:, :, :end], causal=True)

    assert_ran_in_pieces(small)
    assert_holds(cache, k, v)
    options = every_option(SHARDED)
    assert_attention(cache.attend(q, **options), q, k, v, causal=True, **options)
    assert_attention(vk_sdpa.attention(q, cache.keys, cache.values), q, k, v)


def test_an_int8_cache_takes_more_tokens_than_one_allocation_of_floats(small):
    q, k, v = LONG_KEYS.inputs()
    cache = KVCache(2, 2, 16, dtype="int8", device=small)

    out = cache.attend(q, k, v)

    assert_ran_in_pieces(small)
    assert_attention(out, q, cache.keys, cache.values, causal=True)
    assert (np.abs(cache.values.numpy() - v) <= np.abs(v).max(-1, keepdims=True) / 253).all()


def test_a_cache_in_shards_selects_drops_and_appends_its_own_entries(small):
    _, k, v = SHARDED.inputs(keys=200)
    cache = filled(k, v, device=small)
    cache.select([2, 0, 0, 1])
    cache.drop_oldest(7)
    cache.append(cache.keys, cache.values)
    assert_holds(cache, *(np.tile(x[[2, 0, 0, 1], :, 7:], (2, 1)) for x in (k, v)))


def test_a_value_that_the_last_shard_refuses_changes_nothing(small):
    q, k, v = SHARDED.inputs()
    cache = filled(k, v, dtype=F16, device=small)
    spoiled = v.copy()
    spoiled[-1, -1, -1, -1] = 1e9
    for count in (1, 300):
        with pytest.raises(vk_sdpa.ArgumentError, match="Nothing was appended"):
            cache.attend(q, k[:, :, -count:], spoiled[:, :, -count:])
        assert_holds(cache, k.astype(F16), v.astype(F16))


def test_running_out_of_memory_among_the_shards_changes_nothing(driver):
    _, k, v = SHARDED.inputs(keys=200)
    cache = filled(k, v, device=vk_sdpa.Device(limits={"max_allocation_bytes": LIMIT}))
    driver.inject("tensor", OUT_OF_DEVICE_MEMORY, after=5, times=1 << 30)
    with pytest.raises(vk_sdpa.OutOfMemory):
        cache.append(k, v)
    driver.heal()
    assert_holds(cache, k, v)


def test_a_head_of_a_cache_may_fill_an_allocation_and_no_more(small):
    _, k, v = Case(keys=341, head_dim=24).inputs()
    cache = filled(k, v, device=small)
    with pytest.raises(LimitError, match=r"one head of 342 tokens .* merge"):
        cache.append(k[:, :, :1], v[:, :, :1])
    assert_holds(cache, k, v)


def test_what_cannot_be_cut_is_refused_with_a_remedy(small):
    q, k, v = SHARDED.inputs()
    with pytest.raises(LimitError, match="Keep it on the host"):
        small.array(k)
    with pytest.raises(LimitError, match="Keep it on the host"):
        vk_sdpa.attention(small.array(q).broadcast_to((99, *q.shape)), k, v)
    with pytest.raises(LimitError, match=r"Rearrange its \.numpy"):
        filled(k, v, device=small).keys.swapaxes(1, 2)
    with pytest.raises(LimitError, match="smaller batch"):
        KVCache(1 << 20, 1 << 20, 16, capacity=100, device=small).attend(q)


@pytest.mark.parametrize(
    ("heads", "queries", "keys"),
    [(1 << 20, 1 << 28, 8), (1024, 1 << 28, 1 << 28)],
)
def test_absurd_shapes_are_refused_before_their_parts_are_listed(heads, queries, keys):
    q, k = (np.broadcast_to(np.zeros(16, F32), (64, heads, n, 16)) for n in (queries, keys))
    with pytest.raises(LimitError, match="parts to fit the device"):
        vk_sdpa.explain(q, k, k, config="tiled")


def test_the_warning_of_a_software_driver_points_at_the_caller(on_gpu):
    script = "import vk_sdpa; vk_sdpa.KVCache(1, 1, 4)"
    assert run_python(script).stderr.count("<string>:1: PerformanceWarning") == (not on_gpu)
