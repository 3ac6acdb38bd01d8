"""Random shapes, types, strides and options, on every route, against float64.

VK_SDPA_EXAMPLES sets how many problems each route gets. Each compiles a pipeline of its own.
"""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import (
    KERNELS,
    ON_MATRICES,
    Case,
    coin_flips,
    has_matrices,
    normal,
    on_routes,
    quantize,
)
from tests.layouts import LAYOUTS
from vk_sdpa import Quantized, reference
from vk_sdpa.planning.problem import MAX_HEAD_DIM, THIN_QUERIES
from vk_sdpa.planning.routes import small
from vk_sdpa.planning.view import BF16, F16, F32, FLOATS, I8, U8

GRAINS = [(0, 1, 2, 3), (0, 2, 3), (3,), (0, 2)]


def optional(strategy):
    return st.none() | strategy


def cases(route, on_gpu):
    widest, queries, keys = (MAX_HEAD_DIM, 150, 1500) if on_gpu else (40, 70, 300)
    dtypes = FLOATS
    if route.name == "small":
        widest, queries, keys = small.MAX_HEAD_DIM, small.MAX_LENGTH, small.MAX_LENGTH
    query_counts = st.integers(1, queries)
    if route.name == "decode":
        query_counts = st.integers(1, THIN_QUERIES) | query_counts
    if route.choice in ON_MATRICES:
        dtypes = [dtype for dtype in (F16, BF16) if has_matrices(route.device, dtype)]
    sizes = st.integers(1, min(widest, 130)) | st.integers(1, widest)
    return st.builds(
        Case,
        batch=st.integers(1, 3),
        heads=st.builds(lambda n, group: (n * group, n), st.integers(1, 3), st.integers(1, 9)),
        queries=query_counts,
        keys=st.integers(1, keys),
        head_dim=sizes,
        value_dim=optional(sizes),
        dtype=st.sampled_from(dtypes),
        quantized=st.booleans(),
    ).filter(lambda case: case.suits(route.choice))


@st.composite
def operands(draw, case):
    q, k, v = case.inputs(seed=draw(st.integers(0, 9)))
    if draw(st.booleans()):
        q = q.astype(F32)
    if case.quantized:
        formats = st.tuples(st.sampled_from([I8, U8]), st.sampled_from(GRAINS))
        k, v = quantize(k, *draw(formats)), quantize(v, *draw(formats))
    return q, k, v


@st.composite
def masks(draw, case):
    sizes = case.batch, case.heads[0], case.queries, case.keys
    shape = tuple(draw(st.sampled_from([size, 1])) for size in sizes)
    dtype, shown = draw(st.sampled_from([bool, *FLOATS])), coin_flips(shape)
    return shown if dtype is bool else np.where(shown, 3 * normal(shape), -np.inf).astype(dtype)


def option_sets(case):
    def lists(elements, size):
        return st.lists(elements, min_size=size, max_size=size)

    side = optional(st.integers(0, case.keys))
    return st.fixed_dictionaries(
        {
            "causal": st.sampled_from([False, True, "top_left"]),
            "return_lse": st.booleans(),
            "mask": optional(masks(case)),
            "scale": optional(st.floats(-2, 2).map(lambda x: x * case.head_dim**-0.5)),
            "window": optional(st.tuples(side, side) | st.integers(1, case.keys)),
            "softcap": optional(st.floats(0.5, 100)),
            "sinks": optional(lists(st.floats(-5, 5, width=32), case.heads[0])),
            # These keep the bias within the ±30 that the error bounds are stated for.
            "alibi_slopes": optional(
                lists(st.floats(0, 8 / (case.queries + case.keys)), case.heads[0])
            ),
            "kv_lengths": optional(lists(st.integers(0, case.keys), case.batch)),
        }
    )


def placed(data, array, device):
    if isinstance(array, Quantized):
        return Quantized(placed(data, array.values, device), array.scale, array.zero_point)
    layout = data.draw(st.sampled_from(list(LAYOUTS)), label="layout")
    on_device = data.draw(st.booleans(), label="on the device")
    return LAYOUTS[layout].lay(array, device if on_device else None)[1]


@on_routes(only=KERNELS)
@given(data=st.data())
def test_any_problem_matches_float64(route, on_gpu, data):
    case = data.draw(cases(route, on_gpu), label="case")
    (q, k, v), options = data.draw(operands(case)), data.draw(option_sets(case), label="options")
    expected, expected_lse = reference.attention(q, k, v, **options | {"return_lse": True})
    # Outputs can cancel, so the error is measured against the sums of magnitudes.
    size = reference.attention(
        q, k, np.abs(reference.doubles(v)), **options | {"return_lse": False}
    )
    arrays = {"q": q, "k": k, "v": v, "mask": options["mask"]}
    if data.draw(st.booleans(), label="gives out"):
        arrays["out"] = np.zeros(expected.shape, q.dtype)
    arrays = {name: placed(data, x, route.device) for name, x in arrays.items() if x is not None}

    result = replace(route, case=case, shares_pipelines=False).attend(**options | arrays)

    out, lse = result if options["return_lse"] else (result, expected_lse)
    bound = reference.error_bound(q.dtype, *(getattr(x, "values", x).dtype for x in (k, v)))
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    assert np.linalg.norm(reference.doubles(out) - expected) <= bound * np.linalg.norm(size)
    np.testing.assert_allclose(np.asarray(lse), expected_lse, bound, bound)
