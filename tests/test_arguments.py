"""Every wrong shape, type, device or option is named before anything is submitted."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention, normal, on_routes
from vk_sdpa.planning.view import F16, F32

Q, K, V = Case(queries=3, keys=5).inputs()
READ_ONLY = np.frombuffer(Q.tobytes(), F32).reshape(Q.shape)

WRONG_VALUES = [
    ({"q": Q[0, 0, 0]}, r"q has the shape \(16,\)"),
    ({"k": K[..., :8]}, "agree in their last axis"),
    ({"v": V[:, :, :4]}, "agree in heads and length"),
    ({"v": V[:, :1]}, "agree in heads and length"),
    ({"q": Q[:, :3]}, "3 heads, which is not a multiple of the 2"),
    ({"q": normal((3, 4, 3, 16))}, "batch axes"),
    ({"v": normal((2, 2, 5, 577))}, "head size is 577, and the most is 576"),
    (dict.fromkeys("kv", np.broadcast_to(K[:, :, :1], (2, 2, 1 << 30, 16))), "1,073,741,824"),
    ({"mask": np.ones((2, 5), bool)}, r"mask has the shape \(2, 5\)"),
    ({"mask": np.ones((2, 3, 5), bool)}, "does not broadcast"),
    ({"mask": np.ones((1, 1, 1, 1, 5), bool)}, "does not broadcast"),
    ({"causal": "left"}, "causal is 'left'"),
    ({"causal": 2}, "causal is 2"),
    ({"causal": np.ones(3, bool)}, "causal is array"),
    ({"window": {1, 2}}, r"window is \{1, 2\}"),
    ({"window": 0}, "window is 0"),
    ({"window": (-1, 0)}, r"window is \(-1, 0\)"),
    ({"window": (1, 2, 3)}, "window is"),
    ({"window": 2.5}, "window is 2.5"),
    ({"scale": np.nan}, "scale is nan"),
    ({"scale": 1e39}, "scale is 1e"),
    ({"softcap": 0}, "softcap is 0"),
    ({"softcap": np.inf}, "softcap is inf"),
    ({"sinks": [1, 2]}, r"sinks has the shape \(2,\), and must be \(4,\)"),
    ({"alibi_slopes": np.ones((2, 4))}, "alibi_slopes has the shape"),
    ({"kv_lengths": [1]}, "kv_lengths has the shape"),
    ({"kv_lengths": [1, 6]}, "from 0 to the 5 keys"),
    ({"kv_lengths": [-1, 2]}, "from 0 to the 5 keys"),
    ({"out": Q[:1].copy()}, "out has the shape"),
    ({"out": READ_ONLY}, "read-only"),
    ({"out": np.lib.stride_tricks.as_strided(Q.copy(), strides=(0, 192, 64, 4))}, "broadcast"),
    ({"config": "fast"}, "names no kernel"),
    ({"config": "decode:tile3"}, "decode:tile2"),
    ({"config": "tiled,block_q"}, "not a setting"),
    ({"config": "tiled,block_q=0"}, "not a setting"),
    ({"config": "tiled,blocks=4"}, "not a setting"),
    ({"device": "no such GPU"}, "no device matches 'no such GPU'"),
    ({"device": 9}, "no device matches 9"),
]
WRONG_TYPES = [
    ({"q": Q.tolist()}, "q is a list"),
    ({"k": None}, "k is a NoneType"),
    ({"v": np.ma.masked_array(V)}, "v is a MaskedArray"),
    ({"q": Q.astype(float)}, "q is float64"),
    ({"k": K.astype(np.complex64)}, "k is complex64"),
    ({"v": V.astype(np.int32)}, "v is int32"),
    ({"v": V.astype(object)}, "v is object"),
    ({"k": K.astype(np.int8)}, r"Quantized\(k, scale\)"),
    ({"q": vk_sdpa.Quantized(Q.astype(np.int8), 1)}, "q is a Quantized"),
    ({"mask": np.ones(5, np.int64)}, "mask is int64"),
    ({"mask": np.ones(5)}, "mask is float64"),
    ({"scale": "big"}, "scale is 'big'"),
    ({"scale": "1"}, "scale is '1'"),
    ({"softcap": True}, "softcap is True"),
    ({"softcap": [1, 2]}, "softcap is"),
    ({"sinks": ["a"] * 4}, "sinks holds"),
    ({"sinks": [[1], [2, 3]]}, "sinks is not an array"),
    ({"kv_lengths": [1.5, 2]}, "kv_lengths holds float64"),
    ({"out": Q.astype(F16)}, "out is float16"),
    ({"device": 1.5}, "device is 1.5"),
]


@pytest.mark.parametrize("call", [vk_sdpa.attention, vk_sdpa.explain])
@pytest.mark.parametrize(
    ("error", "change", "words"),
    [
        pytest.param(error, change, words, id=words)
        for error, table in ((ValueError, WRONG_VALUES), (TypeError, WRONG_TYPES))
        for change, words in table
    ],
)
def test_a_wrong_argument_is_named_before_anything_runs(device, call, error, change, words):
    before = device.stats.copy()
    with pytest.raises(error, match=words) as raised:
        call(**{"q": Q, "k": K, "v": V} | change)
    assert isinstance(raised.value, vk_sdpa.Error)
    assert device.stats == before


@pytest.mark.parametrize(
    ("case", "config", "reason"),
    [
        (Case(queries=257), "decode:base", "up to 256 queries"),
        (Case(queries=257), "decode:tile2", "up to 256 queries"),
        (Case(queries=1), "decode:non_gqa,block_q=2", "up to 1 rows"),
        (Case(queries=1), "decode,block_d=8", "no setting block_d"),
        (Case(keys=5000), "small", "lengths up to"),
        (Case(dtype=F32), "matrix", "use tiled"),
        (Case(), "tiled,team=3", "not a power of two"),
        (Case(), "tiled,block_kv=12", "not a multiple"),
        (Case(queries=4, keys=64), "small,workgroup=128,team=4", "shared memory"),
        (Case(), "tiled,block_q=65536", "would hold"),
        (Case(queries=4, keys=4), "small,workgroup=4096", "more than the device's"),
    ],
    ids=str,
)
def test_forcing_a_config_that_cannot_run_says_why(case, config, reason):
    with pytest.raises(vk_sdpa.UnsupportedConfig, match=reason):
        vk_sdpa.attention(*case.inputs(), config=config)


@pytest.mark.parametrize(
    ("right", "wrong"), [(4, 4.0), (1, True), ((3, 0), (3.0, 0)), ((3, 0), [3, False])], ids=str
)
def test_a_wrong_window_is_refused_even_after_one_that_equals_it(right, wrong):
    vk_sdpa.attention(Q, K, V, window=right)
    with pytest.raises(vk_sdpa.ArgumentError, match="window is"):
        vk_sdpa.attention(Q, K, V, window=wrong)


def test_the_config_argument_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("VK_SDPA_CONFIG", "decode:tile2")
    assert vk_sdpa.explain(Q, K, V).variant == "tile2"
    assert vk_sdpa.explain(Q, K, V, config="tiled").route == "tiled"


def test_an_array_from_another_device_is_refused(device):
    with vk_sdpa.Device() as other, pytest.raises(vk_sdpa.ArgumentError, match="k lives on"):
        vk_sdpa.attention(device.empty(Q.shape, F32), other.empty(K.shape, F32), V)


@on_routes()
def test_explain_runs_nothing_and_tells_the_plan_that_then_runs(route):
    inputs, before = route.case.inputs(), route.device.stats.copy()

    plan = vk_sdpa.explain(*inputs, causal=True, config=route.config)

    assert route.device.stats == before
    route.attend(*inputs, causal=True)
    assert (plan.config, plan.dispatches) == (route.plan.config, route.plan.dispatches)
    assert all(str(fact) in str(plan) for fact in (plan.config, plan.problem, plan.device_name))


def test_numpy_scalars_and_lists_serve_as_options():
    out = vk_sdpa.attention(Q, K, V, causal=np.True_, scale=F32.type(0.5), window=[np.int64(1), 0])
    assert_attention(out, Q, K, V, causal=True, scale=0.5, window=2)
