"""Decides where kernels find each array of an attention call: in place wherever they can."""

from __future__ import annotations

from dataclasses import dataclass

from vk_sdpa.planning import moves
from vk_sdpa.planning.builder import Array, Builder
from vk_sdpa.planning.plan import EXTRAS_BUFFER, SCRATCH_BUFFER
from vk_sdpa.planning.problem import THIN_QUERIES, Problem
from vk_sdpa.planning.view import F32, VECTOR_BYTES, Access, View

SCALES = ("k_scale", "k_zero", "v_scale", "v_zero")
PER_HEAD = ("sinks", "slopes")


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A problem and the caller's arrays for it, already checked."""

    problem: Problem
    arrays: dict[str, Array]
    out: Array
    out_is_given: bool
    out_overlaps_input: bool = False
    scales_share_a_buffer: bool = False
    shift: int = 0


class Placement:
    """`views` are [..., heads, rows, columns], by their field in a Job."""

    def __init__(self, builder: Builder, call: Call) -> None:
        self._builder, self._call = builder, call
        self.views: dict[str, View] = {}
        self.copies: list[str] = []
        if "new_k" in call.arrays:
            moves.append_both(builder, call.arrays)
        for name in ("q", "k", "v", "mask"):
            if name in call.arrays:
                self.views[name] = self._input(name)
        self._scales()
        self._extras()
        self._results()
        builder.barrier()

    def deliver(self) -> None:
        """Call after the attention itself."""
        if self.views["result"] != self._out:
            moves.copy(self._builder, self.views["result"], self._out)

    def _input(self, name: str) -> View:
        array = self._call.arrays[name]
        # A mask's rows are always padded, so that its width never asks for another pipeline.
        view = self._builder.read(name, array, VECTOR_BYTES if name == "mask" else None)
        # A copy repays itself only where many rows read the same keys.
        is_read_once = name in ("k", "v") and self._call.problem.rows <= THIN_QUERIES
        if _reads_well(array.view, by_elements=is_read_once and not array.on_host):
            return view
        self.copies.append(name)
        return view if array.on_host else self._relaid(view, f"{name} {SCRATCH_BUFFER}")

    def _relaid(self, view: View, buffer: str) -> View:
        target = self._builder.reserve(view.compacted(buffer))
        moves.copy(self._builder, view, target)
        return target

    def _scales(self) -> None:
        """All scales and zero points must lie in one buffer, as f32."""
        arrays = {name: self._call.arrays[name] for name in SCALES if name in self._call.arrays}
        buffer = "scales"
        for name, array in arrays.items():
            packed = array.view._replace(dtype=F32).compacted(buffer, F32.itemsize)
            if self._call.scales_share_a_buffer:
                self.views[name] = self._builder.read(next(iter(arrays)), array)
            elif array.on_host:
                self.views[name] = self._builder.upload(name, packed)
            else:
                self.views[name] = self._builder.reserve(packed)
                moves.copy(self._builder, self._builder.read(name, array), self.views[name])
                self.copies.append(name)

    def _extras(self) -> None:
        for name in (*PER_HEAD, "lengths"):
            if name in self._call.arrays:
                view = self._call.arrays[name].view
                view = self._builder.upload(name, view.compacted(EXTRAS_BUFFER, F32.itemsize))
                # Slopes and sinks lack rows and columns, and lengths lack heads too.
                for _ in range(2 if name in PER_HEAD else 3):
                    view = view.with_axis(len(view.shape))
                self.views[name] = view

    def _results(self) -> None:
        call, out = self._call, self._call.out
        self._out = self._builder.write("out", out, is_new=not call.out_is_given)
        self.views["result"] = self._out
        if self._out.size and (call.out_overlaps_input or not _writes_well(self._out)):
            dense = View.dense(out.view.dtype, out.view.shape, f"out {SCRATCH_BUFFER}")
            self.views["result"] = self._builder.reserve(dense)
            self.copies.append("out")
        if call.problem.has_lse:
            shape = out.view.shape[:-1]
            lse = Array(View.dense(F32, shape), out.on_host)
            self.views["lse"] = self._builder.write("lse", lse, is_new=True).with_axis(len(shape))


def _writes_well(view: View) -> bool:
    return view.access <= Access.WORDS and min(view.strides) >= 0


def _reads_well(view: View, *, by_elements: bool) -> bool:
    if not view.size or not view.shape:
        return True
    forwards = all(view.strides[axis] > 0 for axis in view.moving_axes)
    adjacent = view.shape[-1] == 1 or view.strides[-1] in (0, 1) or view.transposed
    return forwards and (adjacent or by_elements)
