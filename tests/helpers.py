"""Inputs, comparisons, and the means to run one test on every route that can serve it."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest

import vk_sdpa
from vk_sdpa import reference
from vk_sdpa.planning.config import VARIANTS
from vk_sdpa.planning.problem import THIN_QUERIES
from vk_sdpa.planning.routes import decode, small
from vk_sdpa.planning.view import BF16, F16, F32, I8

ROOT = Path(__file__).parent.parent
ROUTES = (*VARIANTS, "decode:matrix")  # that variant is a shader of its own
ON_MATRICES = "matrix", "decode:matrix"
DECODE_VARIANTS = tuple(f"decode:{variant}" for variant in VARIANTS["decode"])
KERNELS = (*DECODE_VARIANTS, *(route for route in VARIANTS if route != "decode"))

# Queries and keys that fill more than a block of the route, and end in a partial one.
USUAL_LENGTHS = {"decode": (5, 301), "small": (19, 61)}
OTHER_LENGTHS = (37, 150)
PINNED_SIZES = {"decode": ",block_q=4", "small": f",block_q=32,block_kv={small.MAX_LENGTH}"}
MAX_REFERENCE_SCORES = 1 << 24


def assert_close(out, expected, dtype):
    """`dtype` is the narrowest input's."""
    assert tuple(out.shape) == tuple(expected.shape)
    assert reference.relative_error(out, expected) < reference.error_bound(np.dtype(dtype))


def assert_same_bits(first, second):
    first, second = np.asarray(first), np.asarray(second)
    assert (first.dtype, first.shape) == (second.dtype, second.shape)
    bits = f"u{first.itemsize}"
    np.testing.assert_array_equal(first.view(bits), second.view(bits))


def assert_attention(result, q, k, v, **options):
    """Compares with float64: every row, or of a large problem a spread of rows."""
    dtypes = [getattr(x, "values", x).dtype for x in (q, k, v)]
    bound = reference.error_bound(*dtypes)
    out, lse = result if options.get("return_lse") else (result, None)
    out = np.asarray(out)
    assert out.dtype == q.dtype
    assert np.isfinite(out).all()

    rows = slice(None)
    if out[..., :1].size * k.shape[-2] > MAX_REFERENCE_SCORES:
        rows = np.unique(np.linspace(0, q.shape[-2] - 1, 23).astype(int))
    expected, expected_lse = reference.attention(
        q, k, v, rows=rows, **options | {"return_lse": True}
    )
    assert out[..., rows, :].shape == expected.shape
    assert reference.relative_error(out[..., rows, :], expected) < bound
    if lse is not None:
        assert lse.dtype == F32
        np.testing.assert_allclose(np.asarray(lse)[..., rows], expected_lse, bound, bound)


def normal(shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32).astype(dtype, copy=False)


def coin_flips(shape, seed=0):
    """A mask that shows about two keys in three."""
    return normal(shape, seed=seed) > -0.4


def quantize(values, dtype, axes):
    """With a scale for each slice along `axes`. uint8 also gets zero points, and int8 none."""
    values = values.astype(np.float64)
    if dtype == I8:
        scale, zero_point = np.abs(values).max(axes, keepdims=True) / 127, 0
    else:
        low = values.min(axes, keepdims=True)
        scale = np.maximum(values.max(axes, keepdims=True) - low, 1) / 254
        zero_point = np.ceil(-low / scale)
    return vk_sdpa.Quantized(np.rint(values / scale + zero_point).astype(dtype), scale, zero_point)


def run_python(script, **environment):
    """Runs a script in a new interpreter, which must end cleanly."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


@dataclass(frozen=True)
class Case:
    """The sizes of a problem. What is None takes the route's usual value.

    Each head size and dtype costs a software driver a second or two per route, so most tests keep
    the defaults and share their pipelines.
    """

    batch: int = 2
    heads: tuple[int, int] = (4, 2)
    queries: int | None = None
    keys: int | None = None
    head_dim: int = 16
    value_dim: int | None = None
    dtype: np.dtype | None = None
    quantized: bool = False
    gpu: bool = False  # too slow for a software driver

    def __str__(self):
        changed = [f.name for f in fields(self) if getattr(self, f.name) is not f.default]
        return ",".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")

    @property
    def widest_head(self):
        return max(self.head_dim, self.value_dim or 0)

    def on(self, choice):
        queries, keys = USUAL_LENGTHS.get(choice.partition(":")[0], OTHER_LENGTHS)
        usual = {"queries": queries, "keys": keys, "dtype": F16 if choice in ON_MATRICES else F32}
        return replace(self, **{n: x for n, x in usual.items() if getattr(self, n) is None})

    def suits(self, choice):
        """Restates the routes' rules, so that a route which refuses more than these fails."""
        case = self.on(choice)
        if choice in ON_MATRICES and case.dtype == F32:
            return False
        return {
            "decode": case.queries <= decode.MAX_QUERIES,
            "small": case.widest_head <= small.MAX_HEAD_DIM
            and max(case.queries, case.keys) <= small.MAX_LENGTH,
            "split": case.queries > 1 and not case.quantized,
        }.get(choice.partition(":")[0], True)

    def needs_a_gpu(self, choice):
        """SwiftShader takes most of a minute for a prompt on `decode`."""
        return self.gpu or (choice.startswith("decode") and self.on(choice).queries > THIN_QUERIES)

    def inputs(self, seed=0, **changes):
        case = replace(self, **changes).on("tiled")
        value_dim = case.head_dim if case.value_dim is None else case.value_dim
        shapes = (
            (case.batch, case.heads[0], case.queries, case.head_dim),
            (case.batch, case.heads[1], case.keys, case.head_dim),
            (case.batch, case.heads[1], case.keys, value_dim),
        )
        return [normal(shape, case.dtype, (seed, i)) for i, shape in enumerate(shapes)]

    def flat_inputs(self, **changes):
        """Every key weighs the same and V counts the keys, so a result is the mean index seen."""
        q, k, v = self.inputs(**changes)
        q[...] = 0
        v[...] = np.arange(v.shape[-2])[:, None]
        return q, k, v


@dataclass(frozen=True)
class Route:
    """A forced route or variant on a device, with a case that it can serve."""

    device: vk_sdpa.Device
    choice: str
    case: Case
    shares_pipelines: bool = True

    @property
    def name(self):
        return self.choice.partition(":")[0]

    @property
    def config(self):
        """For software drivers, pins the sizes that follow the row count or compile slowly."""
        info, widest = self.device.info, self.case.widest_head
        if info.kind != "software":
            return self.choice
        if self.name == "matrix":
            subgroups, keys = (1, 8) if widest > 64 else (2, 16)
            return f"matrix,workgroup={subgroups * info.subgroup_size},block_kv={keys}"
        if not self.shares_pipelines or self.choice == "decode:non_gqa" or widest > 128:
            return self.choice
        return self.choice + PINNED_SIZES.get(self.name, "")

    @property
    def plan(self):
        """That of the last call, which must have taken this route."""
        plan = self.device.last_plan
        assert str(plan.config).startswith(self.choice)
        return plan

    def attend(self, q, k, v, **options):
        self.device.last_plan = None
        result = vk_sdpa.attention(q, k, v, config=self.config, device=self.device, **options)
        assert self.plan.route == self.name
        return result

    def check(self, q, k, v, **options):
        result = self.attend(q, k, v, **options)
        assert_attention(result, q, k, v, **options)
        return result

    def assert_rows(self, out, values):
        """Each row holds one value throughout. `values` broadcast to [batch, heads, queries]."""
        expected = np.broadcast_to(np.asarray(values, float)[..., None], out.shape)
        bound = reference.error_bound(self.case.dtype)
        np.testing.assert_allclose(reference.doubles(out), expected, rtol=bound)


def filled(k, v, **settings):
    cache = vk_sdpa.KVCache(*k.shape[:2], k.shape[-1], value_dim=v.shape[-1], **settings)
    cache.append(k, v)
    return cache


def assert_holds(cache, k, v):
    assert len(cache) == k.shape[2]
    assert_same_bits(cache.keys, k)
    assert_same_bits(cache.values, v)


def has_matrices(device, dtype):
    wanted = BF16 if dtype == BF16 else F16
    return any(shape.dtype == wanted for shape in device.info.matrices)


def route_params(cases, choices):
    """Each route's tests go to one worker of `--dist loadgroup`, which compiles its pipelines."""
    return [
        pytest.param(
            (choice, case.on(choice)),
            id=f"{choice}-{case}".rstrip("-"),
            marks=[
                pytest.mark.xdist_group(choice.partition(":")[0]),
                *[pytest.mark.gpu] * case.needs_a_gpu(choice),
            ],
        )
        for case in cases
        for choice in choices
        if case.suits(choice)
    ]


def every_option(case):
    heads, keys = case.heads[0], case.keys
    return {
        "mask": coin_flips((case.batch, 1, case.queries, keys)),
        "scale": 0.4,
        "softcap": 3,
        "sinks": np.linspace(-2, 6, heads),
        "alibi_slopes": np.linspace(0, 20 / (case.queries + keys), heads),
        "kv_lengths": np.linspace(keys - 1, keys // 3, case.batch).astype(int),
        "return_lse": True,
    }


def on_routes(*cases, only=ROUTES, but=()):
    """Gives the `route` fixture each of the cases, on each route that suits it."""
    choices = [choice for choice in only if choice not in but]
    return pytest.mark.parametrize("route", route_params(cases or [Case()], choices), indirect=True)
