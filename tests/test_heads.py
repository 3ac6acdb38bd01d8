"""Head sizes, head counts and lengths that do not fill a vector or a block."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import DECODE_VARIANTS, KERNELS, ON_MATRICES, Case, assert_attention, on_routes
from vk_sdpa.planning.problem import MAX_HEAD_DIM
from vk_sdpa.planning.view import BF16, F16, F32

MANY_SIZES = (2, 3, 4, 7, 9, 17, 31, 32, 33, 40, 63, 65, 80, 96, 112, 136, 192, 255, 256, 320, 575)


@on_routes(
    Case(head_dim=1, dtype=F16),
    Case(head_dim=5, value_dim=11),
    Case(head_dim=72, value_dim=136, batch=1),
    Case(head_dim=576, value_dim=512, batch=1, heads=(2, 1), queries=3, keys=70, dtype=F16),
    *(Case(head_dim=size, dtype=F16, gpu=True) for size in MANY_SIZES),
    *(Case(head_dim=size, dtype=F32, gpu=True) for size in (1, 72, 80, 96, 136, 576)),
    *(Case(head_dim=size, dtype=BF16, gpu=True) for size in (1, 5, 64, 72, 128, 576)),
    *(
        Case(head_dim=sizes[0], value_dim=sizes[1], gpu=True)
        for sizes in ((192, 128), (1, 576), (576, 1), (576, 576))
    ),
)
def test_any_head_size_works(route):
    route.check(*route.case.inputs(), causal=True, return_lse=True)


@on_routes(
    Case(head_dim=12),
    *(Case(head_dim=size, gpu=True) for size in (1, 20, 68, 132, 260, 572)),
    only=["decode:tile2"],
)
def test_the_two_wide_tile_handles_an_odd_number_of_vec4s(route):
    route.check(*route.case.inputs(), causal=True)


@on_routes(Case(head_dim=72, value_dim=40, batch=1), only=["decode:matrix"])
@pytest.mark.parametrize("subgroups", [2, 3])
def test_a_teams_subgroups_share_out_the_channels(route, subgroups):
    team = subgroups * route.device.info.subgroup_size
    config = f"decode:matrix,team={team},workgroup={2 * team}"
    q, k, v = route.case.inputs()
    q = q.astype(F32) * np.where(np.arange(72) < 8, 4, 0.25).astype(F32)

    out = vk_sdpa.attention(q, k, v, causal=True, config=config)

    assert (route.plan.variant, route.plan.config.team) == ("matrix", team)
    assert_attention(out, q, k, v, causal=True)


@on_routes(Case(dtype=F16), Case(dtype=F32), but=["small"])
def test_every_head_size_has_a_plan(route):
    # A row of matrices lives in the registers of one subgroup, and narrow ones have too few.
    narrow = route.choice in ON_MATRICES and route.device.info.subgroup_size < 32
    for size in range(1, (256 if narrow else MAX_HEAD_DIM) + 1):
        inputs = route.case.inputs(head_dim=size, batch=1, queries=4, keys=2)
        assert vk_sdpa.explain(*inputs, config=route.choice).route == route.name


@on_routes(Case(queries=1), Case(), only=KERNELS)
@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (12, 2), (14, 2), (9, 3), (48, 2), (71, 1)])
def test_each_query_head_reads_its_own_kv_head_at_any_ratio(route, heads):
    q, k, v = route.case.inputs(heads=heads, batch=1)
    route.check(q, k, v, causal=True)

    v[...] = np.arange(heads[1])[:, None, None]
    route.assert_rows(route.attend(q, k, v), np.arange(heads[0])[:, None] // (heads[0] // heads[1]))


@on_routes(Case(queries=1, heads=(16, 2)), only=DECODE_VARIANTS)
def test_only_the_sharing_variants_serve_a_group_from_one_workgroup(route):
    plan = vk_sdpa.explain(*route.case.inputs(), config=route.choice)
    assert (plan.config.block_q > 1) == (plan.variant != "non_gqa")


@on_routes(
    *(Case(batch=1, queries=queries, keys=64) for queries in (1, 3, 5, 16, 17, 33, 64)),
    Case(batch=1, queries=2, keys=257),
    Case(batch=1, queries=129, keys=129),
)
def test_lengths_on_either_side_of_a_block_edge_work(route):
    for keys in (1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257):
        if keys <= route.case.keys:
            route.check(*route.case.inputs(keys=keys), causal=keys % 2 == 0)
