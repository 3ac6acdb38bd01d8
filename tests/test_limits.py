"""Work splits itself to fit a device's limits, and runs on one that offers only the floor."""

from dataclasses import fields, replace

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import (
    KERNELS,
    ON_MATRICES,
    ROUTES,
    Case,
    assert_attention,
    assert_holds,
    assert_same_bits,
    every_option,
    filled,
    normal,
    on_routes,
    quantize,
    route_params,
)
from tests.layouts import LAYOUTS
from vk_sdpa import DeviceInfo
from vk_sdpa.planning.problem import MAX_HEAD_DIM
from vk_sdpa.planning.view import BF16, F16, F32, I8

FLOOR = {
    field.name: field.default
    for field in fields(DeviceInfo)
    if field.name.startswith(("max_", "subgroup", "matrices")) and field.default is not None
}
SMALL_BINDING = 1 << 16
LONG_KEYS = Case(queries=3, keys=2500)
MANY_HEADS = Case(1, (65536, 65536), 10, 10), Case(65536, (1, 1), 10, 10)


@pytest.fixture(scope="module")
def floor():
    with vk_sdpa.Device(limits=FLOOR) as device:
        yield device


@pytest.fixture(scope="module")
def cramped():
    with vk_sdpa.Device(limits={"max_binding_bytes": SMALL_BINDING}) as device:
        yield device


def assert_fits_the_floor(plan):
    assert plan.choice.tiling.shared_bytes <= 16 << 10
    for dispatch in plan.dispatches:
        assert dispatch.kernel.workgroup <= 128
        assert not dispatch.kernel.subgroup_size
        assert not dispatch.kernel.shader.endswith(("_shuffles", "f16"))


def assert_was_cut(plan):
    shaders = [dispatch.kernel.shader for dispatch in plan.dispatches]
    uncut = 2 if plan.route == "split" else 1  # that route makes two products
    assert shaders.count(plan.choice.tiling.shader) > uncut


@on_routes(Case(dtype=F16), only=KERNELS, but=ON_MATRICES)
def test_every_option_works_on_the_floor(route, floor):
    route = replace(route, device=floor)
    route.check(*route.case.inputs(), causal=True, **every_option(route.case))
    assert_fits_the_floor(route.plan)


@pytest.mark.parametrize("queries", [1, 20])
def test_the_widest_head_works_on_the_floor(floor, queries):
    inputs = Case(1, (2, 1), queries, 70, MAX_HEAD_DIM, dtype=BF16).inputs()
    assert_attention(vk_sdpa.attention(*inputs, device=floor), *inputs)
    assert_fits_the_floor(floor.last_plan)


@pytest.mark.parametrize(("queries", "keys"), [(1, 4096), (16, 16), (1024, 1024)])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_every_head_size_has_a_plan_on_the_floor(floor, queries, keys, dtype):
    mask = np.ones((queries, keys), bool)
    for size in range(1, MAX_HEAD_DIM + 1):
        q, k = (
            np.broadcast_to(np.zeros(size, dtype), (heads, length, size))
            for heads, length in ((16, queries), (2, keys))
        )
        assert_fits_the_floor(vk_sdpa.explain(q, k, k, mask=mask, device=floor))


def test_a_device_without_matrices_refuses_that_route(floor):
    with pytest.raises(vk_sdpa.UnsupportedConfig, match="no cooperative matrices"):
        vk_sdpa.attention(*Case(dtype=F16).inputs(), config="matrix", device=floor)


@on_routes(
    LONG_KEYS,
    Case(batch=1, queries=2100, keys=40),
    Case(batch=150, queries=5, keys=9),
    Case(batch=1, heads=(900, 300), queries=3, keys=9),
    Case(batch=1, heads=(900, 1), queries=3, keys=9),
    Case(batch=1, heads=(2, 1), queries=300, keys=333),  # only the mask is too large
)
def test_work_is_cut_along_any_axis_that_passes_the_binding_limit(route, cramped):
    route = replace(route, device=cramped)
    inputs, options = route.case.inputs(), every_option(route.case)

    for visibility in ({}, {"causal": True}, {"causal": "top_left", "window": 1000}):
        route.check(*inputs, **options, **visibility)
        assert_was_cut(route.plan)


@on_routes(replace(LONG_KEYS, keys=9000, dtype=F16, quantized=True), only=["decode", *ON_MATRICES])
def test_quantized_keys_and_their_scales_are_cut_together(route, cramped):
    route = replace(route, device=cramped)
    q, k, v = route.case.inputs()
    route.check(q, quantize(k, I8, (3,)), quantize(v, I8, (3,)))
    assert_was_cut(route.plan)


@on_routes(LONG_KEYS, only=["decode"])
@pytest.mark.parametrize("layout", ["fused", "cache slice", "reversed rows"])
def test_views_on_the_device_are_cut_too(route, cramped, layout):
    route = replace(route, device=cramped)
    q, k, v = route.case.inputs(batch=1)
    views = [LAYOUTS[layout].lay(x, cramped)[1] for x in (q, k, v)]
    assert_attention(route.attend(*views, causal=True), q, k, v, causal=True)
    assert_was_cut(route.plan)


def test_a_cache_may_pass_the_binding_limit(cramped):
    q, k, v = LONG_KEYS.inputs()
    cache = filled(k[:, :, :1000], v[:, :, :1000], device=cramped)
    cache.append(k[:, :, 1000:-3], v[:, :, 1000:-3])

    out = cache.attend(q, k[:, :, -3:], v[:, :, -3:])

    assert_was_cut(cramped.last_plan)
    assert_attention(out, q, k, v, causal=True)
    assert_holds(cache, k, v)


def test_merge_is_cut_too(cramped):
    outputs, lses = normal((2, 3, 1500, 16)), np.zeros((2, 3, 1500), F32)
    out, lse = vk_sdpa.merge(outputs, lses, device=cramped)
    np.testing.assert_allclose(out, outputs.mean(0), atol=1e-6)
    np.testing.assert_allclose(lse, np.log(2), rtol=1e-6)


def test_the_parameters_of_many_dispatches_may_pass_the_binding_limit(cramped):
    inputs = Case(batch=60, queries=1, keys=2100).inputs()
    assert_attention(vk_sdpa.attention(*inputs, device=cramped), *inputs)
    assert len(cramped.last_plan.commands.parameters) > SMALL_BINDING


@on_routes(Case(batch=1, heads=(2, 1), keys=2500), but=["split"])
def test_keys_are_sliced_where_a_driver_cuts_long_loops(route):
    with vk_sdpa.Device(limits={"max_loop_iterations": 256, "cores": 1}) as device:
        route = replace(route, device=device)
        route.check(*route.case.inputs())
        tiling = route.plan.choice.tiling
        workgroups = route.plan.dispatches[0].workgroups
    blocks = 2500 / tiling.config.block_kv
    assert workgroups >= blocks / max(256 // tiling.loops_per_block, 1)


@on_routes(Case(batch=40))
def test_a_long_grid_goes_out_in_pieces_with_the_same_bits(route, driver, monkeypatch):
    inputs = route.case.inputs()
    whole = route.attend(*inputs)
    monkeypatch.setattr("vk_sdpa.device.launch.MAX_WORKGROUPS", 3)

    assert_same_bits(replace(route, device=vk_sdpa.Device()).attend(*inputs), whole)
    assert max(driver.grids) == 3


@pytest.mark.limits
@pytest.mark.parametrize(
    "route",
    [
        *route_params(MANY_HEADS, ["small"]),
        *route_params([replace(case, gpu=True) for case in MANY_HEADS], ROUTES),
    ],
    indirect=True,
)
def test_65536_heads_or_batch_rows(route):
    inputs = route.case.inputs()
    out = route.check(*inputs)
    assert_attention(out[-1:, -1:], *(x[-1:, -1:] for x in inputs))


@pytest.mark.limits
@on_routes(Case(1, (8, 8), 1, 32769, 128), Case(1, (1, 1), 1, 262145, 128), only=["decode"])
def test_keys_of_more_than_128_mib(route):
    q, k, v = route.case.flat_inputs()
    route.assert_rows(route.attend(q, k, v), (route.case.keys - 1) / 2)
    route.check(normal(q.shape), k, k)


@pytest.mark.limits
@on_routes(Case(1, (1, 1), 1, 70000), Case(1, (1, 1), 2, 70000), only=KERNELS)
def test_keys_past_the_65535th_count(route):
    q, k, v = route.case.inputs()
    route.check(q, k, v)
    v[...] = np.arange(70000)[:, None] >= 65536
    route.assert_rows(route.attend(np.zeros_like(q), k, v), (70000 - 65536) / 70000)


@pytest.mark.limits
@on_routes(Case(1, (1, 1), 2, 32768, 128, dtype=F16), but=ON_MATRICES)
def test_a_wide_head_with_many_keys_stays_within_the_loop_limit(route):
    route.check(*route.case.inputs())
