"""KVCache keeps what it was given, and a decode step on it is one submit."""

import copy
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import (
    DECODE_VARIANTS,
    Case,
    assert_attention,
    assert_close,
    assert_holds,
    assert_same_bits,
    every_option,
    filled,
    on_routes,
)
from tests.layouts import LAYOUTS
from vk_sdpa import KVCache, reference
from vk_sdpa.planning.view import BF16, F16, F32

STEP = Case(queries=1)


@on_routes(Case(keys=64))
@pytest.mark.parametrize("capacity", [None, 41])
def test_attending_in_steps_equals_one_causal_call(route, capacity):
    q, k, v = route.case.inputs(queries=41, keys=41)
    cache, outputs = KVCache(2, 2, 16, capacity=capacity), []

    for start, end in pairwise(accumulate([0, 13, 2, 2, 16, 3, 5])):
        outputs.append(cache.attend(*(x[:, :, start:end] for x in (q, k, v)), config=route.config))
        assert route.plan.route == route.name

    assert_attention(np.concatenate(outputs, 2), q, k, v, causal=True)
    assert_holds(cache, k, v)


@on_routes(Case(), only=("tiled", "matrix", "decode"))
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.usefixtures("unpaced")
def test_prompts_of_like_lengths_share_a_recording(route, masked):
    stats, made = route.device.stats, []
    # The first three make the recordings, and grow the buffers, that the others need.
    for length in (283, 301, 283, 300, 297, 290, 279):
        length -= 60 * (route.name == "decode")
        q, k, v = route.case.inputs(queries=length, keys=length)
        mask = np.random.default_rng(length).random((length, length)) < 0.7 if masked else None
        before = stats["recordings"]
        out = KVCache(2, 2, 16).attend(q, k, v, mask=mask, config=route.config)
        made.append(stats["recordings"] - before)
        assert route.plan.route == route.name
        assert_attention(out, q, k, v, causal=True, mask=mask)
    assert made[3:] == [0] * 4


@on_routes(Case(batch=1, heads=(3, 1)), only=("decode", "decode:matrix"))
@pytest.mark.parametrize(("queries", "is_surveyed"), [(19, False), (101, True)])
def test_decode_serves_a_masked_turn_on_a_long_context(route, queries, is_surveyed):
    """Its keys are sliced, on a grid that is padded."""
    q, k, v = route.case.inputs(queries=queries, keys=700)
    mask = (np.random.default_rng(0).random((queries, 700)) < 0.7) & (np.arange(700) // 150 != 1)
    cache = KVCache(1, 1, 16)
    cache.append(k[:, :, :-queries], v[:, :, :-queries])
    new = k[:, :, -queries:], v[:, :, -queries:]
    for _ in range(3):  # the last is a whole recording
        cache.crop(700 - queries)
        out = cache.attend(q, *new, mask=mask, config=f"{route.config},fill=256")
        assert_attention(out, q, k, v, causal=True, mask=mask)
    assert route.plan.route == "decode"
    assert ("survey" in {each.kernel.shader for each in route.plan.dispatches}) == is_surveyed


@on_routes(STEP, only=DECODE_VARIANTS)
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.usefixtures("unpaced")
def test_a_decode_step_at_a_new_position_is_one_submit_and_makes_nothing(route, on_device):
    q, k, v = route.case.inputs(keys=320)
    cache, stats = filled(k[:, :, :260], v[:, :, :260]), route.device.stats
    new = [route.device.array(x[:, :, :1]) if on_device else x[:, :, :1] for x in (q, k, v)]
    for _ in range(4):  # the first steps learn the kernel's speed
        cache.attend(*new, config=route.config)
    plan, before = route.plan, stats.copy()

    for _ in range(50):
        cache.attend(*new, config=route.config)

    made = Counter({name: stats[name] - before[name] for name in stats})
    assert (made["submits"], made["decode"]) == (50, 50)
    assert (made["allocations"], made["pipelines"], made["recordings"]) == (0, 0, 0)
    assert made["bytes_uploaded"] == (0 if on_device else 50 * sum(x.nbytes for x in new))
    assert route.plan is plan


@on_routes(*(Case(queries=3, keys=keys) for keys in (7, 256, 301)), only=["decode"])
def test_attend_takes_the_options_of_attention(route):
    q, k, v = route.case.inputs()
    options = every_option(route.case) | {"window": 200, "causal": False}
    cache = filled(k[:, :, :-3], v[:, :, :-3])

    result = cache.attend(q, k[:, :, -3:], v[:, :, -3:], config=route.config, **options)

    assert route.plan.route == "decode"
    assert_attention(result, q, k, v, **options)


def test_a_mask_that_is_wider_than_the_cache_is_refused():
    q, k, v = STEP.inputs(keys=5)
    with pytest.raises(vk_sdpa.ArgumentError, match="mask"):
        filled(k, v).attend(q, mask=np.ones(6, bool))


def test_an_empty_cache_gives_zeros_and_takes_its_dtype_from_the_first_append():
    q, k, v = STEP.inputs(dtype=F16)
    cache = KVCache(2, 2, 16)
    assert not cache.attend(q).any()
    cache.append(k, v)
    assert_holds(cache, k, v)


def test_explain_tells_the_plan_of_attend_and_changes_nothing(device):
    q, k, v = STEP.inputs()
    cache, new = filled(k, v), (k[:, :, :1], v[:, :, :1])

    plan = cache.explain(q, *new)

    assert_holds(cache, k, v)
    cache.attend(q, *new)
    assert plan.config == device.last_plan.config


@pytest.mark.parametrize("case", [Case(), Case(head_dim=5, value_dim=11, dtype=F16)], ids=str)
def test_growing_loses_nothing(case):
    _, k, v = case.inputs(keys=2100)
    cache = filled(k[:, :, :0], v[:, :, :0])
    for start, end in pairwise([0, 255, 256, 257, 513, 2100]):
        cache.append(k[:, :, start:end], v[:, :, start:end])
    assert_holds(cache, k, v)


@pytest.mark.parametrize("layout", ["length first", "off a word", "transposed", "reversed rows"])
def test_any_view_can_be_appended(device, layout):
    _, k, v = Case(dtype=F16).inputs()
    assert_holds(filled(LAYOUTS[layout].lay(k)[1], LAYOUTS[layout].lay(v, device)[1]), k, v)


def test_a_cache_can_append_its_own_entries():
    _, k, v = Case().inputs()
    cache = filled(k, v)
    cache.append(cache.keys, cache.values)
    assert_holds(cache, np.tile(k, (2, 1)), np.tile(v, (2, 1)))


@pytest.mark.parametrize("dtypes", [(F16, F16), (BF16, BF16), (F32, F16)], ids=str)
def test_appending_rounds_to_the_nearest_value_of_the_caches_dtype(dtypes):
    _, k, v = Case().inputs()
    k[0, 0, 0, :4] = 65519, -65504, 3e-8, 1 + 2**-11
    assert_holds(filled(k, v, dtype=dtypes), k.astype(dtypes[0]), v.astype(dtypes[1]))


@on_routes(Case(queries=2, keys=64))
@pytest.mark.parametrize("stale", [6e4, np.inf, np.nan])
def test_cropped_entries_never_matter(route, stale):
    q, k, v = route.case.inputs(keys=10)
    old, new = ([x[:, :, part] for x in (k, v)] for part in (np.s_[:8], np.s_[8:]))
    cache = filled(*old)
    cache.append(*[np.full((2, 2, 32, 16), stale, k.dtype)] * 2)

    cache.crop(8)
    out = cache.attend(q, *new, config=route.config)

    assert route.plan.route == route.name
    assert_same_bits(out, filled(*old).attend(q, *new, config=route.config))
    assert_attention(out, q, k, v, causal=True)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", 65520), ("float16", -1e9), (BF16, 3.4e38), ("int8", np.nan), ("int8", np.inf)],
)
@pytest.mark.parametrize("count", [1, 300], ids=["in place", "growing"])
@pytest.mark.parametrize("spoiled", [0, 1], ids=["k", "v"])
def test_a_value_that_does_not_fit_raises_and_changes_nothing(dtype, value, count, spoiled):
    _, k, v = Case().inputs()
    cache = filled(k, v, dtype=dtype)
    before = cache.keys.numpy(), cache.values.numpy()
    new = Case().inputs(keys=count)[1:]
    new[spoiled][1, 1, -1, 15] = value

    with pytest.raises(vk_sdpa.ArgumentError, match="Nothing was appended"):
        cache.append(*new)

    np.testing.assert_array_equal((cache.keys.numpy(), cache.values.numpy()), before)
    cache.append(k, v)
    assert len(cache) == 2 * k.shape[2]


def test_an_attend_that_raises_appends_nothing():
    q, k, v = STEP.inputs(keys=3)
    cache = filled(k, v, dtype=F16)
    for query, new_v in ((q, v * 1e6), (q[..., :8], v)):
        with pytest.raises(vk_sdpa.ArgumentError):
            cache.attend(query, k, new_v)
        assert_holds(cache, k.astype(F16), v.astype(F16))


def test_an_append_past_a_fixed_capacity_raises_and_changes_nothing():
    q, k, v = STEP.inputs(keys=6)
    cache = filled(k, v, capacity=11)
    for overfill in (lambda: cache.append(k, v), lambda: cache.attend(q, k, v)):
        with pytest.raises(vk_sdpa.LimitError, match="holds 6 tokens and has room for 11"):
            overfill()
        assert_holds(cache, k, v)


@pytest.mark.parametrize("size", [1, 1e-20, 1e20, 0])
def test_int8_entries_are_within_half_a_step_of_their_token(size):
    _, k, v = (x * F32.type(size) for x in Case(value_dim=21).inputs(keys=300))
    cache = filled(k[:, :, :200], v[:, :, :200], dtype="int8")
    cache.append(k[:, :, 200:], v[:, :, 200:])

    for stored, given in ((cache.keys, k), (cache.values, v)):
        assert stored.values.dtype == np.int8
        half_step = np.abs(given).max(-1, keepdims=True) / 254
        assert (np.abs(stored.numpy() - given) <= 1.001 * half_step).all()


@on_routes(Case(queries=3, dtype=F16, quantized=True))
def test_an_int8_cache_is_exact_on_the_values_that_it_stores(route):
    q, k, v = route.case.inputs()
    cache = filled(k[:, :, :-3], v[:, :, :-3], dtype="int8")

    out = cache.attend(q, k[:, :, -3:], v[:, :, -3:], config=route.config)

    assert route.plan.copies == ()
    assert_attention(out, q, cache.keys, cache.values, causal=True)


def test_keys_with_a_large_bias_can_stay_wider_than_the_values():
    q, k, v = STEP.inputs()
    biased = k + 400 * (np.arange(16) == 3).astype(F32)
    out = filled(biased, v, dtype=("float32", "int8")).attend(q)
    assert reference.relative_error(out, reference.attention(q, k, v)) < 0.01


@pytest.mark.parametrize("dtype", [F32, "int8"])
@pytest.mark.parametrize("capacity", [None, 150])
@pytest.mark.parametrize(
    ("method", "argument", "kept"),
    [
        ("drop_oldest", 0, np.s_[:]),
        ("drop_oldest", 7, np.s_[:, :, 7:]),
        ("drop_oldest", 150, np.s_[:, :, 150:]),
        ("select", [1, 0], [1, 0]),
        ("select", [1, 1, 0], [1, 1, 0]),
        ("select", [1], [1]),
    ],
    ids=str,
)
def test_entries_can_be_dropped_and_batch_rows_chosen(dtype, capacity, method, argument, kept):
    _, k, v = Case().inputs()
    cache = filled(k, v, dtype=dtype, capacity=capacity)
    before = cache.keys.numpy(), cache.values.numpy()

    getattr(cache, method)(argument)

    assert (cache.batch, len(cache)) == k[kept].shape[::2]
    for stored, old in zip((cache.keys, cache.values), before, strict=True):
        assert_same_bits(stored.numpy(), old[kept])


@pytest.mark.parametrize("capacity", [None, 150])
def test_a_copy_goes_its_own_way(capacity):
    _, k, v = Case().inputs()
    cache = filled(k, v, capacity=capacity)
    twin, tail = copy.deepcopy(cache), cache.copy(start=100)

    cache.crop(0)
    cache.append(v, k)

    assert_holds(cache, v, k)
    assert_holds(twin, k, v)
    assert_holds(tail, k[:, :, 100:], v[:, :, 100:])


def test_attend_sees_the_entries_that_select_and_drop_oldest_leave():
    q, k, v = STEP.inputs()
    cache = filled(k, v)
    cache.attend(q)
    cache.select([1, 0])
    cache.drop_oldest(3)
    assert_close(cache.attend(q), reference.attention(q, k[::-1, :, 3:], v[::-1, :, 3:]), F32)


def test_seek_uncovers_old_entries_and_then_zeros_in_a_fixed_cache():
    _, k, v = Case().inputs(keys=5)
    cache = filled(k, v, capacity=9)
    cache.seek(2)
    cache.seek(9)
    assert_holds(cache, *(np.pad(x, [(0, 0), (0, 0), (0, 4), (0, 0)]) for x in (k, v)))


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda cache, k, v: KVCache(0, 2, 16), ValueError, "batch is 0"),
        (lambda cache, k, v: KVCache(1, 2.0, 16), TypeError, "kv_heads is 2.0"),
        (lambda cache, k, v: KVCache(1, 2, 577), ValueError, "head_dim is 577"),
        (lambda cache, k, v: KVCache(1, 2, 16, capacity=-1), ValueError, "capacity is -1"),
        (lambda cache, k, v: KVCache(1, 2, 16, dtype="float64"), TypeError, "float64"),
        (lambda cache, k, v: cache.append(k[:1], v[:1]), ValueError, "This cache takes"),
        (lambda cache, k, v: cache.append(k, v[:, :, :2]), ValueError, "This cache takes"),
        (lambda cache, k, v: cache.append(k, v.astype(float)), TypeError, "v is float64"),
        (lambda cache, k, v: cache.attend(k, k), TypeError, "v is a NoneType"),
        (lambda cache, k, v: cache.attend(k, kv_lengths=[6, 1]), ValueError, "kv_lengths"),
        (lambda cache, k, v: cache.attend(np.tile(k, (2, 1, 1, 1))), ValueError, "batch"),
        (lambda cache, k, v: cache.crop(6), ValueError, "from 0 to 5"),
        (lambda cache, k, v: cache.crop(-1), ValueError, "from 0 to 5"),
        (lambda cache, k, v: cache.seek(6), ValueError, "from 0 to 5"),
        (lambda cache, k, v: cache.drop_oldest(6), ValueError, "from 0 to 5"),
        (lambda cache, k, v: cache.copy(6), ValueError, "start is 6"),
        (lambda cache, k, v: cache.select([2]), ValueError, "batch index is 2"),
        (lambda cache, k, v: cache.select([]), ValueError, "number of batch indices"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, error, words):
    _, k, v = Case().inputs(keys=5)
    cache = filled(k, v)
    with pytest.raises(error, match=words) as raised:
        misuse(cache, k, v)
    assert isinstance(raised.value, vk_sdpa.Error)
    assert_holds(cache, k, v)


def test_repeated_steps_fill_the_out_that_each_is_given():
    q, k, v = Case().inputs(queries=12, keys=12)
    cache, out = KVCache(2, 2, 16, capacity=16), np.zeros_like(q)

    for token in range(12):
        step_q, step_k, step_v, step_out = (x[:, :, token : token + 1] for x in (q, k, v, out))
        step_out.flags.writeable = False
        with pytest.raises(vk_sdpa.ArgumentError, match="read-only"):
            cache.attend(step_q, step_k, step_v, out=step_out)
        step_out.flags.writeable = True
        assert cache.attend(step_q, step_k, step_v, out=step_out) is step_out

    assert_attention(out, q, k, v, causal=True)
    assert_holds(cache, k, v)
