"""The index space of a call, and how it is cut into regions that fit a device's bindings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from vk_sdpa.errors import LimitError
from vk_sdpa.planning.job import BINDING_OF
from vk_sdpa.planning.numbers import ceil_div, round_up
from vk_sdpa.planning.plan import Binding
from vk_sdpa.planning.view import Shape, View

# Earlier axes are batch axes too, for arrays whose strides do not fold into one.
BATCH, HEAD, MEMBER, QUERY, KEY = range(-5, 0)
BINDING_ALIGNMENT = 256  # the coarsest that Vulkan lets a device ask for
KEY_ALIGNMENT = 16  # keeps the rows of a cut mask on vectors
MAX_JOBS = 1 << 16

Region = tuple[range, ...]  # a range on each axis


class TooLarge(LimitError):
    """No single plan can take these arrays. Smaller pieces of them may still run."""


class Operand(NamedTuple):
    """An array as a function of the index space."""

    view: View
    strides: Shape  # along each axis of the space
    row: int  # the `row` and `column` of job.glsl's View
    column: int
    channels: int  # elements that `column` steps over at each index

    @property
    def itemsize(self) -> int:
        return self.view.dtype.itemsize

    def reach(self, sizes: Shape) -> tuple[int, int]:
        """Bytes below and above a region's first element that it touches."""
        below, above = 0, 1
        for step, n in zip((*self.strides, self.column), (*sizes, self.channels), strict=True):
            if n > 1 and step < 0:
                below += step * (n - 1)
            elif n > 1:
                above += step * (n - 1)
        return below * self.itemsize, above * self.itemsize

    def first(self, region: Region) -> int:
        """The offset of a region's first element."""
        steps = zip(self.strides, region, strict=True)
        return self.view.offset + sum(step * span.start for step, span in steps)


def lift(view: View, sizes: Shape, rows: int, columns: int | None = None) -> Operand:
    """`view` is [..., heads, rows, columns]. Its columns are channels, unless they are keys."""
    members = sizes[MEMBER] if rows == QUERY else 1
    channels = view.shape[-1] if view.shape else 1
    shape = (*sizes[:HEAD], sizes[HEAD] * members, sizes[rows], channels)
    *batch, head, row, column = view.broadcast_to(shape).strides
    if rows == KEY:
        return Operand(view, (*batch, head, 0, 0, row), row, column, channels)
    if columns == KEY:
        return Operand(view, (*batch, head * members, head, row, column), row, column, 1)
    return Operand(view, (*batch, head * members, head, row, 0), row, column, channels)


class Space:
    """Operands by their field in a Job, over (*batch, head, member, query, key)."""

    def __init__(self, sizes: Shape, operands: Mapping[str, Operand], binding_bytes: int) -> None:
        self.sizes, self.operands = _fold_batch(sizes, operands)
        self.steps = [1] * (len(self.sizes) - 5) + [max(n, 1) for n in self.sizes[BATCH:]]
        self._limit = bindable_bytes(binding_bytes)
        for buffer in dict.fromkeys(op.view.buffer for op in self.operands.values()):
            self._fit_binding(
                {n: op for n, op in self.operands.items() if op.view.buffer == buffer}
            )

    def shrink(self, axes: Sequence[int], cost: Callable[[Shape], int], budget: int) -> None:
        """Shortens regions along each axis in turn, until the cost of one is within `budget`."""
        while cost(tuple(self.steps)) > budget and any(map(self._halve, axes)):
            pass

    def _halve(self, axis: int) -> bool:
        """Makes the ranges on `axis` about half as long, if they can be shorter."""
        step = halved(self.steps[axis], axis)
        shrinks = step < self.steps[axis]
        self.steps[axis] = step
        return shrinks

    def _fit_binding(self, bound: Mapping[str, Operand]) -> None:
        """Shortens regions until operands that share a buffer fit one binding."""

        def spread(axis: int) -> int:
            return max(abs(op.strides[axis]) for op in bound.values()) * (self.steps[axis] - 1)

        while (span := _span(bound.values(), tuple(self.steps))) > self._limit:
            widest_first = sorted(range(BATCH, 0), key=spread, reverse=True)
            if not any(self._halve(axis) for axis in widest_first):
                raise TooLarge(
                    f"a few rows of {', '.join(bound)} spread over {span:,} bytes, and the device "
                    f"binds {self._limit:,} at once. Pass an array whose last axis is contiguous."
                )

    def row_regions(self) -> Iterator[Region]:
        """Ranges over every axis but the keys."""
        check_count(self.sizes, self.steps)
        return product(*map(self._ranges, range(len(self.sizes) - 1)))

    def key_ranges(self) -> list[range]:
        check_count(self.sizes, self.steps)
        return self._ranges(KEY) or [range(0)]

    def _ranges(self, axis: int) -> list[range]:
        size, step = self.sizes[axis], self.steps[axis]
        return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def bind(
        self, region: Region, *names: str, **roles: str
    ) -> tuple[dict[int, Binding], dict[str, Any]]:
        """The bindings and the Job's fields that show `region` of the named operands.

        An operand fills the field of its own name, or the field that `roles` gives it.
        """
        sizes = tuple(map(len, region))
        roles |= {name: name for name in names if name in self.operands}
        operands = {role: self.operands[name] for role, name in roles.items()}
        extents = {name: (op.first(region), *op.reach(sizes)) for name, op in operands.items()}
        bindings: dict[int, Binding] = {}
        for name, operand in operands.items():
            first, below, _ = extents[name]
            lowest = first * operand.itemsize + below
            slot = BINDING_OF[name]
            start = max(lowest, 0) // BINDING_ALIGNMENT * BINDING_ALIGNMENT
            binding = Binding(operand.view.buffer, start if operand.view.size else 0)
            bindings[slot] = min(binding, bindings.get(slot, binding))

        job = _shape_fields(sizes)
        for name, operand in operands.items():
            first, _, above = extents[name]
            offset = first - bindings[BINDING_OF[name]].start // operand.itemsize
            # Operands that share a binding but not their strides drift apart from range to range.
            end = offset * operand.itemsize + above
            if operand.view.size and end > self._limit + BINDING_ALIGNMENT:
                raise TooLarge(
                    f"{name} lies {end:,} bytes into a binding, and the device binds "
                    f"{self._limit:,} at once. Give the scales and zero points one shape."
                )
            job[name] = (offset, *operand.strides[BATCH:QUERY], operand.row, operand.column)
        return bindings, {**job, "first_key": region[KEY].start}


def bindable_bytes(binding_bytes: int) -> int:
    """How far the elements of one binding may spread, wherever they start."""
    return min(binding_bytes, 1 << 31) - 2 * BINDING_ALIGNMENT


def halved(step: int, axis: int) -> int:
    return min(round_up(ceil_div(step, 2), KEY_ALIGNMENT if axis == KEY else 1), step)


def check_count(sizes: Shape, steps: Sequence[int]) -> None:
    """Refuses too many regions before any is listed."""
    count = prod(ceil_div(size, step) or 1 for size, step in zip(sizes, steps, strict=True))
    if count > MAX_JOBS:
        raise LimitError(
            f"the call would have to be cut into {count:,} parts to fit the device, and the most "
            f"is {MAX_JOBS:,}. Pass smaller or contiguous arrays."
        )


def row_count(sizes: Shape) -> int:
    return prod(sizes[BATCH:KEY])


def _shape_fields(sizes: Shape) -> dict[str, Any]:
    return {
        "pairs": sizes[BATCH] * sizes[HEAD],
        "heads": sizes[HEAD],
        "members": sizes[MEMBER],
        "rows": sizes[MEMBER] * sizes[QUERY],
        "keys": sizes[KEY],
    }


def _span(operands: Iterable[Operand], sizes: Shape) -> int:
    """Bytes from the lowest to the highest that these operands touch in a region."""
    edges = [op.view.offset * op.itemsize + reach for op in operands for reach in op.reach(sizes)]
    return max(edges) - min(edges)


def _fold_batch(sizes: Shape, operands: Mapping[str, Operand]) -> tuple[Shape, dict[str, Operand]]:
    """Joins the batch axes that every operand steps through evenly, and puts the longest last."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(sizes[:HEAD]):
        strides = [operand.strides[axis] for operand in operands.values()]
        if axes and axes[-1][1] == [step * size for step in strides]:
            axes[-1] = (axes[-1][0] * size, strides)
        elif size != 1:
            axes.append((size, strides))
    axes = sorted(axes, key=lambda entry: entry[0]) or [(1, [0] * len(operands))]
    folded = {}
    for i, (name, operand) in enumerate(operands.items()):
        batch = (strides[i] for _, strides in axes)
        folded[name] = operand._replace(strides=(*batch, *operand.strides[HEAD:]))
    return (*(size for size, _ in axes), *sizes[HEAD:]), folded
