"""The layout of a cooperative matrix is derived from a probe, and refused if it does not fit."""

from dataclasses import replace

import pytest

from vk_sdpa.errors import UnsupportedConfig
from vk_sdpa.planning import routes
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.fragments import MatrixShape, derive_layout
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.problem import Problem
from vk_sdpa.planning.view import F16


def nvidia(width):
    """Four lanes share rows r and r + 8, and each holds two neighbours of every eight columns."""
    return [
        [
            (lane // 4 + down) * width + across + lane % 4 * 2 + step
            for across in range(0, width, 8)
            for down in (0, 8)
            for step in (0, 1)
        ]
        for lane in range(32)
    ]


def column_a_lane(size):
    return [[row * size + lane for row in range(size)] for lane in range(size)]


def row_a_lane(size):
    return [[lane * size + column for column in range(size)] for lane in range(size)]


def entry(table, index):
    return table >> 4 * index & 15


def place(layout, lane, element):
    """The row and column that the kernel works out from the constants."""
    bits = [bit for bit in range(8) if lane >> bit & 1]
    row = entry(layout["SLOT_ROWS"], entry(layout["ELEMENT_SLOTS"], element))
    column = entry(layout["ELEMENT_COLUMNS"], element)
    return (
        row + sum(entry(layout["LANE_ROWS"], bit) for bit in bits),
        column + sum(entry(layout["LANE_COLUMNS"], bit) for bit in bits),
    )


@pytest.mark.parametrize(
    ("sizes", "product", "left", "rows_a_lane", "bits_along_a_row"),
    [
        ((16, 8, 16), nvidia(8), nvidia(16), 2, 0b011),
        ((16, 16, 16), nvidia(16), nvidia(16), 2, 0b011),
        ((16, 8, 16), nvidia(8), [lane[::-1] for lane in nvidia(16)], 2, 0b011),
        ((8, 8, 8), column_a_lane(8), column_a_lane(8), 8, 0b111),
        ((8, 8, 8), row_a_lane(8), row_a_lane(8), 1, 0),
    ],
    ids=["NVIDIA 16x8", "NVIDIA 16x16", "another order", "lavapipe", "a row a lane"],
)
def test_the_constants_place_every_element_where_the_probe_saw_it(
    sizes, product, left, rows_a_lane, bits_along_a_row
):
    shape = MatrixShape(F16, *sizes)
    layout = dict(derive_layout(shape, product, left, []))

    assert layout["ROW_SLOTS"] == rows_a_lane
    moving = sum(1 << bit for bit in range(8) if entry(layout["LANE_COLUMNS"], bit))
    assert moving == bits_along_a_row
    for lane, held in enumerate(product):
        for element, index in enumerate(held):
            assert place(layout, lane, element) == divmod(index, shape.n)
        for element, index in enumerate(left[lane]):
            tile, source = divmod(entry(layout["LEFT_SOURCES"], element), len(held))
            row, column = place(layout, lane, source)
            assert (row, tile * shape.n + column) == divmod(index, shape.depth)


COLUMNS = column_a_lane(8)


@pytest.mark.parametrize(
    ("size", "product", "left"),
    [
        (8, COLUMNS, row_a_lane(8)),
        (8, COLUMNS, [lane * 2 for lane in COLUMNS]),
        (8, [[0] * 8] * 8, COLUMNS),
        (8, [[]] * 8, [[]] * 8),
        (8, *[[*COLUMNS[:6], COLUMNS[7], COLUMNS[6]]] * 2),
        (8, *[[*COLUMNS[:7], COLUMNS[7][::-1]]] * 2),
        (16, column_a_lane(16), column_a_lane(16)),
    ],
    ids=[
        "weights would change lanes",
        "entries held twice",
        "nonsense",
        "no report",
        "two lanes swapped",
        "one lane in another order",
        "too many elements a lane",
    ],
)
def test_a_layout_that_the_kernel_cannot_use_is_refused(size, product, left):
    assert derive_layout(MatrixShape(F16, size, size, size), product, left, []) == ()


def nvidia_right(width):
    """Four lanes share columns c and c + 8, and each holds two neighbours of every eight rows."""
    return [
        [
            (down + lane % 4 * 2 + step) * width + lane // 4 + across
            for across in range(0, width, 8)
            for down in (0, 8)
            for step in (0, 1)
        ]
        for lane in range(32)
    ]


@pytest.mark.parametrize(
    ("sizes", "product", "right", "depth_lanes", "slots"),
    [
        ((16, 16, 16), nvidia(16), nvidia_right(16), 4, 0x76543210),
        ((16, 8, 16), nvidia(8), [lane[::-1] for lane in nvidia_right(8)], 4, 0x0123),
        ((8, 8, 8), COLUMNS, row_a_lane(8), 8, 0x76543210),
        ((8, 8, 8), COLUMNS, COLUMNS, 1, 0x76543210),
        ((8, 8, 8), COLUMNS, COLUMNS[::-1], None, None),
        ((8, 8, 8), COLUMNS, [[]] * 8, None, None),
    ],
    ids=["NVIDIA", "another order", "lavapipe", "a column a lane", "lanes reversed", "no report"],
)
def test_decode_takes_only_the_right_operands_that_it_can_fill(
    sizes, product, right, depth_lanes, slots
):
    shape = MatrixShape(F16, *sizes)
    left = nvidia(16) if shape.m == 16 else COLUMNS
    shape = replace(shape, layout=derive_layout(shape, product, left, right))
    device = DeviceInfo(name="a GPU", subgroup_size=len(left), max_subgroups=16, matrices=(shape,))
    problem = Problem(q_heads=1, kv_heads=1, q_len=1, kv_len=64, head_dim=16, value_dim=16)

    assert routes.tile(problem, device, Config("matrix")).config.matrix_n == shape.n
    if depth_lanes:
        constants = routes.tile(problem, device, Config("decode", "matrix")).constants
        assert (constants["DEPTH_LANES"], constants["RIGHT_SLOTS"]) == (depth_lanes, slots)
    else:
        with pytest.raises(UnsupportedConfig, match="lanes"):
            routes.tile(problem, device, Config("decode", "matrix"))


def test_the_matrix_route_needs_a_usable_layout():
    shape = MatrixShape(F16, 8, 8, 8)
    device = DeviceInfo(name="a GPU", subgroup_size=8, max_subgroups=16, matrices=(shape,))
    usable = replace(
        device, matrices=(replace(shape, layout=derive_layout(shape, *[COLUMNS] * 3)),)
    )
    problem = Problem(q_heads=1, kv_heads=1, q_len=64, kv_len=64, head_dim=16, value_dim=16)

    assert routes.tile(problem, usable, Config("matrix")).config.matrix_n == 8
    with pytest.raises(UnsupportedConfig, match="lanes"):
        routes.tile(problem, device, Config("matrix"))
