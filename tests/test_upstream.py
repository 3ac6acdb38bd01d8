"""The test tables of ExecuTorch's Vulkan attention, and llama.cpp's accuracy cases for Adreno."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import DECODE_VARIANTS, Case, assert_attention, on_routes
from vk_sdpa import reference
from vk_sdpa.planning.view import F16, F32

MODELS = [(64, (32, 8)), (128, (16, 8)), (128, (24, 8))]  # Llama 3.2 1B, Qwen3 0.6B, Phi-4 mini
CACHED_STEPS = {
    4: ((8, 4), (3, 1, 1, 5, 1, 1, 2)),
    8: ((6, 2), (3, 1, 1, 5, 1, 1)),
    64: ((8, 2), (5, 1, 1, 1, 1, 3, 1)),
    128: ((24, 8), (111, 1, 1, 1, 57, 1, 1)),
}
# (queries, keys): causal, then the mean error, largest error and cosine that llama.cpp reports
ACCURACY = {
    (256, 512): (False, 6.7e-5, 8.9e-4, 0.9999935),
    (256, 256): (True, 7.9e-5, 9.9e-4, 0.9999993),
    (1, 512): (False, 7.5e-5, 4.9e-4, 0.9999924),
}


def uniform_inputs(case, low=-1.0, **changes):
    random = np.random.default_rng(0)
    return [random.uniform(low, 1, x.shape).astype(x.dtype) for x in case.inputs(**changes)]


def check_each_element(route):
    q, k, v = uniform_inputs(route.case)
    tolerance = 1e-3 if q.dtype == F32 else 1e-2
    out = route.check(q, k, v, causal=True)
    np.testing.assert_allclose(out, reference.attention(q, k, v, causal=True), tolerance, tolerance)


@on_routes(
    *(Case(1, (8, 2), 1, 32, head_dim, dtype=F32) for head_dim in (4, 64, 128)),
    *(
        Case(1, heads, 1, keys, head_dim, dtype=F16)
        for head_dim, heads in MODELS
        for keys in (512, 1024, 4096)
    ),
    only=DECODE_VARIANTS,
)
def test_each_decode_variant_passes_the_decode_table(route):
    check_each_element(route)


@on_routes(
    Case(1, (8, 2), 16, 16, 64, dtype=F32),
    *(
        Case(1, heads, length, length, head_dim, dtype=F16, gpu=length > 128)
        for head_dim, heads in MODELS
        for length in (128, 512)
    ),
)
def test_each_route_passes_the_prefill_table(route):
    check_each_element(route)


@on_routes(
    *(
        Case(1, heads, 1, head_dim=head_dim, dtype=F32)
        for head_dim, (heads, _) in CACHED_STEPS.items()
    ),
    only=DECODE_VARIANTS,
)
def test_a_cache_passes_the_table_of_mixed_prefill_and_decode(route):
    case = route.case
    steps = CACHED_STEPS[case.head_dim][1]
    q, k, v = uniform_inputs(case, low=0, queries=sum(steps), keys=sum(steps))
    expected = reference.attention(q, k, v, causal=True)
    cache = vk_sdpa.KVCache(1, case.heads[1], case.head_dim, capacity=sum(steps) + 128)

    for count in steps:
        new = np.s_[:, :, len(cache) : len(cache) + count]
        out = cache.attend(q[new], k[new], v[new], config=route.config if count == 1 else "tiled")
        assert count > 1 or route.plan.route == "decode"
        np.testing.assert_allclose(out, expected[new], rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys", "head_dim", "biased", "dtype"),
    [
        (1, 2, 4, 4, 8, False, F32),
        (1, 2, 4, 8, 8, True, F32),
        (1, 4, 4, 16, 16, False, F32),
        (2, 4, 8, 8, 16, False, F32),
        (1, 8, 4, 4, 32, True, F32),
        (1, 2, 5, 4, 32, False, F32),
        (1, 8, 4, 8, 32, False, F32),
        (1, 4, 8, 8, 16, False, F16),
        (1, 4, 8, 16, 16, True, F16),
    ],
)
def test_the_chosen_route_passes_the_uncached_table(
    batch, heads, queries, keys, head_dim, biased, dtype
):
    q, k, v = Case(batch, (heads, heads), queries, keys, head_dim, dtype=dtype).inputs(seed=42)
    mask = k[:, :1, None, :, 0].copy() if biased else None

    out = vk_sdpa.attention(q, k, v, mask=mask)

    assert_attention(out, q, k, v, mask=mask)
    rtol, atol = (1e-5, 1e-4) if dtype == F32 else (1e-2, 1e-2)
    np.testing.assert_allclose(out, reference.attention(q, k, v, mask=mask), rtol, atol)


@on_routes(*(Case(1, (8, 2), *lengths, 128, dtype=F16) for lengths in ACCURACY))
def test_f32_queries_on_an_f16_cache_are_as_exact_as_the_adreno_kernel(route):
    causal, mean_error, max_error, min_cosine = ACCURACY[route.case.queries, route.case.keys]
    q, k, v = uniform_inputs(route.case, dtype=F32)
    k, v = k.astype(F16), v.astype(F16)

    out = route.attend(q, k, v, causal=causal).astype(float).ravel()

    expected = reference.attention(q, k, v, causal=causal).ravel()
    errors = np.abs(out - expected)
    cosine = out @ expected / np.linalg.norm(out) / np.linalg.norm(expected)
    print(f"mean error {errors.mean():.1e}, largest {errors.max():.1e}, cosine {cosine:.9f}")
    assert errors.mean() <= mean_error
    assert errors.max() <= max_error
    assert cosine >= min_cosine
