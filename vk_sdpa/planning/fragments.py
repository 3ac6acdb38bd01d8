"""Derives the layout of a cooperative matrix from what probe.comp reports."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vk_sdpa.planning.view import DType

Entry = tuple[int, int]  # row, column
Lanes = Sequence[Sequence[int]]  # for each, the row-major index of each element that it holds
MAX_ELEMENTS = 8  # a table is eight 4-bit entries


@dataclass(frozen=True, slots=True)
class MatrixShape:
    """(m x depth) times (depth x n) in `dtype`, summed in f32."""

    dtype: DType
    m: int
    n: int
    depth: int
    layout: tuple[tuple[str, int], ...] = ()  # the constants of layout.glsl; empty if none fits

    @property
    def constants(self) -> dict[str, int]:
        return {"M": self.m, "N": self.n, "DEPTH": self.depth, **dict(self.layout)}

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.depth} {self.dtype.name}"


def derive_layout(
    shape: MatrixShape, product: Lanes, left: Lanes, right: Lanes
) -> tuple[tuple[str, int], ...]:
    """The constants of layout.glsl, or nothing if no kernel can use this layout."""
    products = [[divmod(index, shape.n) for index in lane] for lane in product]
    lefts = [[divmod(index, shape.depth) for index in lane] for lane in left]
    if not (_holds_once(product, shape.m * shape.n) and _holds_once(left, shape.m * shape.depth)):
        return ()
    elements, left_elements = products[0], lefts[0]
    lane_steps = [products[1 << bit][0] for bit in range(len(products).bit_length() - 1)]
    if any(rows and columns for rows, columns in lane_steps):
        return ()
    if not (_is_shifted(products, lane_steps) and _is_shifted(lefts, lane_steps)):
        return ()
    # Weights become the next product's left operand without leaving their lane.
    side_by_side = [
        (row, tile * shape.n + column)
        for tile in range(shape.depth // shape.n)
        for row, column in elements
    ]
    if sorted(left_elements) != sorted(side_by_side):
        return ()

    slot_rows = sorted({row for row, _ in elements})
    tables = {
        "SLOT_ROWS": slot_rows,
        "ELEMENT_SLOTS": [slot_rows.index(row) for row, _ in elements],
        "ELEMENT_COLUMNS": [column for _, column in elements],
        "LANE_ROWS": [rows for rows, _ in lane_steps],
        "LANE_COLUMNS": [columns for _, columns in lane_steps],
        "LEFT_SOURCES": [side_by_side.index(entry) for entry in left_elements],
    }
    if any(len(table) > MAX_ELEMENTS or max(table, default=0) > 15 for table in tables.values()):
        return ()
    constants = {name: _packed(table) for name, table in tables.items()}
    return tuple({"ROW_SLOTS": len(slot_rows), **constants, **_right_layout(shape, right)}.items())


def _right_layout(shape: MatrixShape, right: Lanes) -> dict[str, int]:
    """Nothing unless each lane holds the entries that right_depth and right_column name."""
    held = [[divmod(index, shape.n) for index in lane] for lane in right]
    if not _holds_once(right, shape.depth * shape.n) or not 0 < len(held[0]) <= MAX_ELEMENTS:
        return {}
    depths = len({depth for depth, _ in held[0]})
    depth_lanes, adjacent = shape.depth // depths, min(depths, 2)

    def entry(lane: int, slots: int) -> Entry:
        column_slot, slot = divmod(slots, depths)
        depth = (slot // adjacent * depth_lanes + lane % depth_lanes) * adjacent + slot % adjacent
        return depth, (column_slot * len(held) + lane) // depth_lanes

    by_columns = sorted(held[0], key=lambda entry: entry[::-1])
    slots = [by_columns.index(each) for each in held[0]]
    if held != [[entry(lane, each) for each in slots] for lane in range(len(held))]:
        return {}
    return {"DEPTH_LANES": depth_lanes, "RIGHT_SLOTS": _packed(slots)}


def _holds_once(lanes: Lanes, entries: int) -> bool:
    return sorted(index for lane in lanes for index in lane) == list(range(entries))


def _is_shifted(lanes: list[list[Entry]], steps: list[Entry]) -> bool:
    """Whether each lane holds lane 0's entries, moved by the step of each bit of its number."""
    for number, entries in enumerate(lanes):
        taken = [step for bit, step in enumerate(steps) if number >> bit & 1]
        down, across = sum(step[0] for step in taken), sum(step[1] for step in taken)
        if entries != [(row + down, column + across) for row, column in lanes[0]]:
            return False
    return True


def _packed(entries: Iterable[int]) -> int:
    return sum(entry << 4 * i for i, entry in enumerate(entries))
