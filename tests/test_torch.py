"""scaled_dot_product_attention means what torch's float64 MATH backend computes."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_close, coin_flips, normal, on_routes
from vk_sdpa import reference
from vk_sdpa.planning.view import BF16, F16, F32

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
tensors = pytest.importorskip("vk_sdpa.tensors")

L, S, D = 5, 9, 16


def oracle(q, k, v, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        attn_mask = attn_mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), attn_mask, **options
        )


def random_tensors(*shapes, dtype=F32):
    return [tensors.from_numpy(normal(shape, dtype, seed)) for seed, shape in enumerate(shapes)]


def usual_tensors():
    return random_tensors((2, 2, L, D), (2, 2, S, D), (2, 2, S, D))


@pytest.fixture
def check(route, monkeypatch):
    monkeypatch.setenv("VK_SDPA_CONFIG", route.config)

    def check(*shapes, **options):
        inputs = random_tensors(*shapes, dtype=route.case.dtype)
        out = vk_sdpa.scaled_dot_product_attention(*inputs, **options)
        assert route.plan.route == route.name
        assert out.dtype == inputs[0].dtype
        assert_close(out, oracle(*inputs, **options), route.case.dtype)

    return check


@on_routes()
@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3), (2, 3), (2, 3)),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2)),
        ((2, 1, 2, 3), (2, 1, 2, 3), (2, 1, 2, 3)),
        ((2, 3), (1, 3), (1, 3)),
        ((1, 3), (2, 3), (1, 3)),
        ((1, 3), (1, 3), (2, 3)),
        ((2, 3), (2, 1), (2, 1)),
        ((2, 1), (2, 3), (2, 3)),
        ((2, 3), (), ()),
        ((), (2, 3), (3,)),
        ((2, 1, 3), (1, 4, 3), (4, 3)),
    ],
    ids=str,
)
def test_leading_axes_of_any_number_broadcast(check, q, k, v):
    check((*q, L, D), (*k, S, D), (*v, S, D))


@on_routes()
@pytest.mark.parametrize("shape", [(L, S), (1, S), (3, 1, S), (2, 1, 1, L, S), (4, 1, L, S)])
@pytest.mark.parametrize("make_mask", [coin_flips, normal])
def test_masks_broadcast_over_five_dimensions(check, shape, make_mask):
    mask = torch.from_numpy(make_mask(shape))
    check((2, 4, 3, L, D), (2, 4, 3, S, D), (2, 4, 3, S, D), attn_mask=mask)


@on_routes()
@pytest.mark.parametrize(("queries", "keys"), [(L, S), (S, L), (S, S)])
def test_is_causal_aligns_top_left(check, queries, keys):
    check((2, queries, D), (2, keys, D), (2, keys, D), is_causal=True)


@on_routes(Case(), Case(dtype=F16), Case(dtype=BF16))
def test_scale_and_enable_gqa_apply_in_each_dtype(check):
    check((2, 6, L, D), (2, 2, S, D), (2, 2, S, D), scale=0.7, enable_gqa=True)


def test_a_mask_and_is_causal_combine_though_torch_refuses_them():
    inputs, mask = usual_tensors(), torch.from_numpy(coin_flips((L, S)))
    out = vk_sdpa.scaled_dot_product_attention(*inputs, mask, 0.0, True)
    assert_close(out, oracle(*inputs, mask.tril()), F32)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((2, 2, L, D), (2, 2, 0, D), (2, 2, 0, D)),
        ((2, 2, 0, D), (2, 2, S, D), (2, 2, S, D)),
        ((0, 2, L, D), (0, 2, S, D), (0, 2, S, D)),
        ((2, 0, L, D), (2, 2, S, D), (2, 2, S, D)),
        ((2, 2, L, D), (2, 2, S, D), (2, 2, S, 0)),
        ((2, 2, L, 0), (2, 2, S, 0), (2, 2, S, D)),
    ],
    ids=["keys", "queries", "batch", "query heads", "value_dim", "head_dim"],
)
def test_an_empty_axis_gives_what_torch_gives(q, k, v):
    inputs = random_tensors(q, k, v)
    out = vk_sdpa.scaled_dot_product_attention(*inputs, enable_gqa=True)
    assert_close(out, oracle(*inputs, enable_gqa=True), F32)


def test_no_kv_heads_give_zeros():
    inputs = random_tensors((2, 2, L, D), (2, 0, S, D), (2, 0, S, D))
    out = vk_sdpa.scaled_dot_product_attention(*inputs, enable_gqa=True)
    assert torch.equal(out, torch.zeros(2, 2, L, D))


def test_the_result_has_the_kind_of_the_query(device):
    q, k, v = usual_tensors()
    for query in (q, q.numpy(), device.array(q)):
        out = vk_sdpa.scaled_dot_product_attention(query, k, device.array(v))
        assert type(out) is type(query)
        assert_close(out, oracle(q, k, v), F32)


def test_tensors_serve_for_every_array_argument():
    q, k, v = usual_tensors()
    options = {
        "sinks": torch.tensor([1.0, 2.0], dtype=torch.bfloat16),
        "scale": torch.tensor(0.5),
        "return_lse": True,
    }
    out = torch.empty(2, L, 2, D).transpose(1, 2)

    result, lse = vk_sdpa.attention(q, k, v, out=out, **options)

    assert result is out
    assert isinstance(lse, torch.Tensor)
    assert_close(out, reference.attention(q, k, v, **options | {"scale": 0.5})[0], F32)


@pytest.mark.parametrize("needy", range(3))
def test_gradients_run_forward_and_a_backward_pass_raises(needy):
    inputs = usual_tensors()
    inputs[needy].requires_grad_()

    out = vk_sdpa.scaled_dot_product_attention(*inputs)

    assert_close(out, oracle(*inputs), F32)
    with pytest.raises(vk_sdpa.NoGradient, match="forward only"):
        (out.sum() + inputs[needy].sum()).backward()
    with torch.no_grad():
        assert not vk_sdpa.scaled_dot_product_attention(*inputs).requires_grad


@pytest.mark.parametrize(
    ("change", "options", "error", "words"),
    [
        (lambda q, k, v: (q.double(), k.double(), v.double()), {}, TypeError, "float64"),
        (lambda q, k, v: (q, k.half(), v), {}, TypeError, "share a dtype"),
        (lambda q, k, v: (q.to("meta"), k, v), {}, TypeError, "on the CPU"),
        (lambda q, k, v: (q, k.to_sparse(), v), {}, TypeError, "dense"),
        (lambda q, k, v: (q, k, v), {"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        (lambda q, k, v: (q.repeat(1, 2, 1, 1), k, v), {}, ValueError, "enable_gqa=True"),
        (lambda q, k, v: (q[:, [0, 1, 1]], k, v), {"enable_gqa": True}, ValueError, "multiple"),
        (lambda q, k, v: (q, k, v[:, :1]), {}, ValueError, "agree in heads and length"),
    ],
    ids=["float64", "mixed", "meta", "sparse", "dropout", "gqa", "indivisible", "k and v"],
)
def test_what_is_not_supported_gets_a_clear_error(change, options, error, words):
    with pytest.raises(error, match=words) as raised:
        vk_sdpa.scaled_dot_product_attention(*change(*usual_tensors()), **options)
    assert isinstance(raised.value, vk_sdpa.Error)


def test_the_float64_reference_agrees_with_torch_on_every_option():
    q, k, v = (x.double() for x in random_tensors((2, 4, L, D), (2, 2, S, D), (2, 2, S, 3)))
    mask, sinks, slopes = (x.double() for x in random_tensors((2, 1, L, S), (4,), (4,)))
    lengths = [S, 6]
    out, lse = reference.attention(
        *(q, k, v),
        **{"mask": mask, "window": (3, 1), "scale": 0.3, "softcap": 2, "sinks": sinks},
        **{"alibi_slopes": slopes, "kv_lengths": lengths, "return_lse": True},
    )

    for row, keys in enumerate(lengths):
        own_k, own_v = (x[row, :, :keys].repeat_interleave(2, 0) for x in (k, v))
        ahead = torch.arange(keys) - torch.arange(keys - L, keys)[:, None]
        scores = 2 * torch.tanh(0.3 * q[row] @ own_k.mT / 2)
        scores += mask[row, ..., :keys] - slopes[:, None, None] * ahead.abs()
        scores = scores.masked_fill((ahead < -3) | (ahead > 1), -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(4, L, 1)], -1)
        np.testing.assert_allclose(out[row], scores.softmax(-1)[..., :-1] @ own_v, atol=1e-14)
        np.testing.assert_allclose(lse[row], scores.logsumexp(-1), atol=1e-14)
    np.testing.assert_allclose(
        reference.attention(q, k, v, causal="top_left"),
        oracle(q, k, v, is_causal=True, enable_gqa=True),
        atol=1e-14,
    )


def test_a_cache_ties_its_result_to_new_keys_that_need_gradients(device):
    q, k, v = (torch.randn(1, 2, 1, 16) for _ in range(3))
    cache = vk_sdpa.KVCache(1, 2, 16)
    for _ in range(3):
        assert not cache.attend(q, k, v).requires_grad

    out = cache.attend(q, k.requires_grad_(), v)

    with pytest.raises(vk_sdpa.NoGradient):
        out.sum().backward()


def test_repeated_steps_from_tensors_give_tensors(device):
    inputs = [torch.randn(1, heads, 5, 16).bfloat16() for heads in (4, 2, 2)]
    cache = vk_sdpa.KVCache(1, 2, 16)

    steps = [cache.attend(*(x[:, :, at : at + 1] for x in inputs)) for at in range(5)]

    assert {step.dtype for step in steps} == {torch.bfloat16}
    assert_close(torch.cat(steps, 2), reference.attention(*inputs, causal=True), "bfloat16")


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("gives_out", [False, True])
def test_large_tensors_which_torch_copies_give_what_their_arrays_do(dtype, gives_out):
    arrays = [normal((1, length, 4, 64), dtype, length).swapaxes(1, 2) for length in (2, 5000)]
    (q, k), mask = map(tensors.from_numpy, arrays), coin_flips((2, 5000))
    given = torch.empty_like(q) if gives_out else None
    v = np.broadcast_to(arrays[1][:, :1], k.shape)
    expected = vk_sdpa.attention(*arrays, v, mask=mask, return_lse=True)

    out, lse = vk_sdpa.attention(
        q, k, k[:, :1].expand_as(k), mask=torch.from_numpy(mask), return_lse=True, out=given
    )

    assert out is given or not gives_out
    assert torch.equal(out, tensors.from_numpy(expected[0]))
    assert torch.equal(lse, torch.from_numpy(expected[1]))


def test_a_result_of_large_tensors_stays_tied_to_a_mask_that_needs_gradients():
    q, k = random_tensors((1, 4, 1, 64), (1, 4, 5000, 64))
    out = vk_sdpa.attention(q, k, k, mask=torch.zeros(5000, requires_grad=True))
    with pytest.raises(vk_sdpa.NoGradient):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        lambda f, q: make_fx(f)(q),
        lambda f, q: make_fx(f, pre_dispatch=True)(q),
        lambda f, q: torch.func.functionalize(f)(q),
    ],
    ids=["jit", "fx", "fx before dispatch", "functionalize"],
)
def test_a_trace_is_refused_and_spoils_no_later_call(trace):
    q, k = random_tensors((1, 4, 1, 64), (1, 4, 5000, 64))
    expected = vk_sdpa.attention(q, k, k)
    with pytest.raises(vk_sdpa.ArgumentTypeError, match=r"Use torch\.export"):
        trace(lambda x: vk_sdpa.attention(x, k, k) + 0, q)
    assert torch.equal(vk_sdpa.attention(q, k, k), expected)
