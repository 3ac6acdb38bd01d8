"""The scratch layout of sliced attention, and the dispatches that turn it into results."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vk_sdpa.planning.builder import Array, Builder
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.job import RESULT, SCRATCH, Kernel, Q
from vk_sdpa.planning.moves import format_constants, move_rows, row_sizes
from vk_sdpa.planning.numbers import ceil_div, power_of_two, round_up
from vk_sdpa.planning.plan import SCRATCH_BUFFER, Binding, Commands
from vk_sdpa.planning.routes.tiling import with_teams
from vk_sdpa.planning.space import BATCH, HEAD, KEY, MEMBER, QUERY, Region, Space, lift, row_count
from vk_sdpa.planning.view import F32, Access, Shape, View

MAX_SCRATCH_BYTES = 64 << 20
IN_SCRATCH = Binding(SCRATCH_BUFFER, 0)
SCRATCH_FORMAT = F32, Access.WORDS
MERGE_WORKGROUP = 128
SLICES_IN_FLIGHT = 4  # per lane, as in merge.comp


def scratch_view(sizes: Shape, offset: int, per_row: int, column: int = 1) -> tuple[int, ...]:
    """A Job's View of `per_row` floats for each row of a region. Axes of one entry broadcast."""
    strides: list[int] = []
    step = per_row
    for axis in (QUERY, MEMBER, HEAD, BATCH):
        strides.insert(0, step if sizes[axis] > 1 else 0)
        step *= sizes[axis]
    return (offset, *strides, column)


@dataclass(frozen=True, slots=True)
class Partials:
    """For each row of a region: its LSE, and each slice's peak, sum and output."""

    sizes: Shape
    slices: int  # 0 if kernels store the result themselves
    value_dim: int
    has_lse: bool

    @property
    def floats(self) -> int:
        return self._outputs_at + row_count(self.sizes) * self.slices * self._width

    @property
    def _width(self) -> int:
        return round_up(max(self.value_dim, 1), 4)

    @property
    def _outputs_at(self) -> int:
        return round_up(row_count(self.sizes) * (self.has_lse + 2 * self.slices), 4)

    def fields(self, first_slice: int = 0) -> dict[str, Any]:
        rows, slices, width = row_count(self.sizes), self.slices, self._width
        peaks_at = rows * self.has_lse + first_slice
        outputs_at = self._outputs_at + first_slice * width
        return {
            "has_lse": self.has_lse,
            "sliced": slices > 0,
            "lse": scratch_view(self.sizes, 0, 1),
            "peak": scratch_view(self.sizes, peaks_at, slices),
            "sum": scratch_view(self.sizes, peaks_at + rows * slices, slices),
            "partial": scratch_view(self.sizes, outputs_at, slices * width, width),
        }


def fit_scratch(space: Space, device: DeviceInfo, floats: Callable[[Shape], int]) -> None:
    """Shortens the space's ranges of rows until one of them needs little enough scratch."""
    budget = min(MAX_SCRATCH_BYTES, device.max_binding_bytes) // F32.itemsize
    space.shrink((BATCH, HEAD, QUERY, MEMBER), floats, budget)


def merge_slices(
    builder: Builder, space: Space, region: Region, partials: Partials, **constants: int
) -> None:
    team = min(power_of_two(ceil_div(partials.slices, SLICES_IN_FLIGHT)), 32)
    shader, team_constants, _ = with_teams("merge", builder.device, MERGE_WORKGROUP, team)
    result = space.operands["result"].view
    constants |= team_constants | format_constants("RESULT", result.dtype, result.access)

    bindings, job = space.bind(region, "result", "sinks")
    chunks = ceil_div(max(partials.value_dim, 1), 4)
    job |= partials.fields()
    job |= {"width": partials.value_dim, "slices": partials.slices, "has_sinks": "sinks" in job}
    bindings[SCRATCH] = IN_SCRATCH
    kernel, elements = Kernel.of(shader, constants), 4 * partials.slices
    builder.dispatch_items(kernel, bindings, job, job["rows"], chunks, elements, team)
    builder.barrier()


def deliver_lse(builder: Builder, space: Space, region: Region, partials: Partials) -> None:
    bindings, job = space.bind(region, result="lse")
    job["q"] = partials.fields()["lse"]
    move_rows(builder, (SCRATCH_FORMAT, SCRATCH_FORMAT), {**bindings, Q: IN_SCRATCH}, job, width=1)
    builder.barrier()


def plan_merge(device: DeviceInfo, arrays: Mapping[str, Array]) -> Commands:
    """Joins out0, out1, ... by lse0, lse1, ... into out and lse."""
    builder, parts = Builder(device), len(arrays) // 2
    first = arrays["out0"]
    shape, value_dim = first.view.shape, first.view.shape[-1]
    out = Array(View.dense(first.view.dtype, shape), first.on_host)
    lse = Array(View.dense(F32, shape[:-1]), first.on_host)
    views = {name: builder.read(name, array) for name, array in arrays.items()}
    views["result"] = builder.write("out", out, is_new=True)
    views["lse"] = builder.write("lse", lse, is_new=True)
    if not lse.view.size:
        return builder.commands()

    sizes = row_sizes(shape)
    operands = {
        name: lift(view.with_axis(len(shape) - 1) if "lse" in name else view, sizes, QUERY)
        for name, view in views.items()
    }
    space = Space(sizes, operands, device.max_binding_bytes)
    fit_scratch(space, device, lambda steps: Partials(steps, parts, value_dim, has_lse=True).floats)
    for rows in space.row_regions():
        region = (*rows, range(sizes[KEY]))
        partials = Partials(tuple(map(len, region)), parts, value_dim, has_lse=True)
        builder.grow(SCRATCH_BUFFER, partials.floats * F32.itemsize)
        for part in range(parts):  # each becomes a slice, whose peak is its LSE
            fields = partials.fields(part)
            _to_scratch(builder, space, region, f"lse{part}", fields["peak"], width=1)
            if value_dim:
                _to_scratch(builder, space, region, f"out{part}", fields["partial"], value_dim)
        builder.barrier()
        merge_slices(builder, space, region, partials, NORMALISED=True, NATURAL_UNITS=True)
        deliver_lse(builder, space, region, partials)
    return builder.commands()


def _to_scratch(
    builder: Builder, space: Space, region: Region, name: str, target: tuple[int, ...], width: int
) -> None:
    source = space.operands[name].view
    bindings, job = space.bind(region, q=name)
    bindings[RESULT], job["result"] = IN_SCRATCH, target
    move_rows(builder, ((source.dtype, source.access), SCRATCH_FORMAT), bindings, job, width)
