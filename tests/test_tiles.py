"""The table's tiles have heights and teams that no route's default has."""

from dataclasses import replace

import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention, every_option
from vk_sdpa.planning.table import TABLE

TILES = sorted({str(replace(row.use, fill=None)) for row in TABLE if row.use.route == "tiled"})


@pytest.mark.gpu
@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize("config", TILES)
def test_every_tile_in_the_table_is_right_on_partial_blocks(device, config, with_options):
    case = Case(heads=(14, 2), queries=11, keys=601, head_dim=72, value_dim=44)
    q, k, v = case.inputs()
    options = {"causal": True} | (every_option(case) if with_options else {})
    try:
        result = vk_sdpa.attention(q, k, v, config=config, **options)
    except vk_sdpa.UnsupportedConfig as refusal:
        pytest.skip(str(refusal))

    assert set(config.split(",")) <= set(str(device.last_plan.config).split(","))
    assert_attention(result, q, k, v, **options)
