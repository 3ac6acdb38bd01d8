"""Views are used as they lie, on the host and on the device. `plan.copies` lists the others."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import (
    ON_MATRICES,
    Case,
    assert_attention,
    assert_same_bits,
    coin_flips,
    normal,
    on_routes,
)
from tests.layouts import LAYOUTS, STRIDED_ROWS, UNREADABLE
from vk_sdpa.planning.view import F16, Access

HALVES = Case(dtype=F16)  # two elements to a word, so alignment matters


@pytest.fixture(params=["host", "device"])
def home(request, device):
    return device if request.param == "device" else None


def laid(layout, values, home):
    return LAYOUTS[layout].lay(values, home)[1]


@on_routes(HALVES)
@pytest.mark.parametrize(
    "layout", [*STRIDED_ROWS, "on a word", "off a word", "transposed", "transposed off a vector"]
)
def test_strided_inputs_are_read_in_place(route, home, layout):
    inputs = route.case.inputs()
    dense = route.attend(*inputs, causal=True)
    scratch = route.plan.scratch_bytes

    out = route.attend(*(laid(layout, x, home) for x in inputs), causal=True)

    assert (route.plan.copies, route.plan.scratch_bytes) == ((), scratch)
    assert_attention(out, *inputs, causal=True)
    if layout in STRIDED_ROWS:  # the others take another pipeline, which may round differently
        assert_same_bits(out, dense)


@on_routes(Case(head_dim=20, dtype=F16), only=ON_MATRICES)
def test_a_transposed_k_is_read_in_vectors_whose_last_keys_never_matter(route):
    q, k, v = route.case.inputs()
    lengths = [route.case.keys - 3, 5]
    for row, length in zip(k, lengths, strict=True):
        row[:, length:] = np.nan
    transposed = laid("transposed", k, route.device)

    out = route.attend(q, transposed, v, kv_lengths=lengths)

    assert transposed.view.access == Access.TRANSPOSED_VECTORS
    assert_attention(out, q, np.nan_to_num(k), v, kv_lengths=lengths)


@on_routes(HALVES)
@pytest.mark.parametrize("layout", UNREADABLE)
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_only_the_input_that_kernels_cannot_read_is_copied(route, home, layout, name):
    inputs = dict(zip("qkv", route.case.inputs(queries=9), strict=True))
    dense = route.attend(**inputs)
    scratch = route.plan.scratch_bytes

    out = route.attend(**inputs | {name: laid(layout, inputs[name], home)})

    assert route.plan.copies == (name,)
    assert (route.plan.scratch_bytes > scratch) == (home is not None)
    assert_same_bits(out, dense)


@on_routes(HALVES)
def test_keys_with_gaps_are_read_in_place_where_few_rows_read_them(route):
    q, k, v = route.case.inputs(queries=2)

    out = route.attend(q, *(laid("inner stride 2", x, route.device) for x in (k, v)))

    assert route.plan.copies == ()
    assert_same_bits(out, route.attend(q, k, v))


@on_routes()
def test_q_k_and_v_may_be_slices_of_one_fused_array(route, home):
    fused = normal((2, 13, 4 + 2 + 2, 16), route.case.dtype)
    heads = (home.array(fused) if home else fused).swapaxes(1, 2)

    route.check(heads[:, :4], heads[:, 4:6], heads[:, 6:], causal=True)

    assert route.plan.copies == ()


@on_routes(HALVES)
@pytest.mark.parametrize("axis", range(3))
def test_broadcast_axes_are_not_expanded(route, home, axis):
    inputs, views = route.case.inputs(), []
    for x in inputs:
        one = x.take([0], axis)
        views.append(
            home.array(one).broadcast_to(x.shape) if home else np.broadcast_to(one, x.shape)
        )
    before = route.device.stats["bytes_uploaded"]

    out = route.attend(*views)

    sent = route.device.stats["bytes_uploaded"] - before
    assert sent == (0 if home else sum(x.nbytes // x.shape[axis] for x in inputs))
    assert route.plan.copies == ()
    assert_attention(out, *views)


@on_routes(HALVES)
def test_channels_may_be_broadcast_too(route):
    route.check(*(np.broadcast_to(x[..., :1], x.shape) for x in route.case.inputs()))


@on_routes(HALVES)
def test_a_sparse_view_does_not_upload_its_gaps(route):
    q, k, v = route.case.inputs()
    wide = np.zeros((*k.shape[:-1], 4096), F16)
    wide[..., :16] = k

    route.check(q, wide[..., :16], v)

    assert route.plan.commands.sizes["k"] <= 2 * k.nbytes


@on_routes(HALVES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_may_be_any_view_and_its_gaps_stay_untouched(route, home, layout):
    inputs = route.case.inputs()
    result = route.attend(*inputs)
    holder, out = LAYOUTS[layout].lay(np.zeros_like(result), home)

    assert route.attend(*inputs, out=out) is out

    if layout in STRIDED_ROWS or layout in ("dense", "on a word"):
        assert route.plan.copies == ()
    elif home:
        assert route.plan.copies == ("out",)
    assert_attention(out, *inputs)
    assert_same_bits(holder, LAYOUTS[layout].lay(np.asarray(out))[0])


@on_routes(Case(head_dim=1, dtype=F16))
def test_out_keeps_a_gap_that_shares_a_word_with_it(route):
    inputs = route.case.inputs()
    holder = route.device.array(np.full((*inputs[0].shape[:-1], 2), 7, F16))

    route.attend(*inputs, out=holder[..., :1])

    assert_attention(holder[..., :1], *inputs)
    assert (holder.numpy()[..., 1] == 7).all()


@on_routes(Case(heads=(2, 2), queries=13, keys=13), Case(heads=(2, 2), queries=150, keys=150))
@pytest.mark.parametrize("overwritten", range(3))
def test_out_may_be_one_of_the_inputs(route, home, overwritten):
    inputs = route.case.inputs()
    arrays = [home.array(x) if home else x.copy() for x in inputs]
    assert_attention(route.attend(*arrays, out=arrays[overwritten]), *inputs)


@on_routes(only=["decode", "tiled"])
@pytest.mark.parametrize("layout", ["length first", "off a word", "transposed", "reversed rows"])
def test_a_mask_may_be_a_view(route, home, layout):
    inputs, mask = route.case.inputs(), coin_flips((2, 4, route.case.queries, route.case.keys))

    out = route.attend(*inputs, mask=laid(layout, mask, home))

    assert route.plan.copies == (("mask",) if layout in UNREADABLE else ())
    assert_attention(out, *inputs, mask=mask)


@on_routes(Case(84, (3, 3), 3, 3), Case(84, (3, 3), 3, 3, 64, gpu=True))
def test_swapped_axes_of_equal_size_are_not_confused(route, home):
    inputs = route.case.inputs()
    route.check(*((home.array(x) if home else x).swapaxes(1, 2) for x in inputs))


def test_a_field_of_packed_records_is_read_though_its_stride_splits_an_element():
    q, k, v = Case().inputs()
    records = np.zeros(k.shape[:-1], [("flag", "u1"), ("key", "f4", 16)])
    records["key"] = k
    assert_attention(vk_sdpa.attention(q, records["key"], v), q, k, v)
