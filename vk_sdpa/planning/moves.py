"""Dispatches of copy.comp: re-laying out, converting, and appending to a cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vk_sdpa.planning.builder import Array, Builder
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.job import SCRATCH, Kernel
from vk_sdpa.planning.numbers import ceil_div
from vk_sdpa.planning.plan import STATUS_BUFFER, Binding, Commands
from vk_sdpa.planning.space import KEY, QUERY, Space, lift
from vk_sdpa.planning.view import DTYPES, Access, DType, Shape, View

WORKGROUP = 128
Format = tuple[DType, Access]


def format_constants(name: str, dtype: DType, access: Access) -> dict[str, int]:
    return {f"{name}_TYPE": DTYPES.index(dtype), f"{name}_ACCESS": access}


def row_sizes(shape: Shape, keys: int = 1) -> Shape:
    """The index space of an array's rows."""
    *batch, heads, rows, _ = (1, 1, 1, 1, *shape)[-max(len(shape), 4) :]
    return (*batch, heads, 1, rows, keys)


def move_rows(
    builder: Builder,
    formats: tuple[Format, Format],
    bindings: Mapping[int, Binding],
    job: Mapping[str, Any],
    width: int,
    appends: bool = False,
) -> None:
    """One dispatch from the job's `q` to its `result`."""
    constants = {**format_constants("Q", *formats[0]), **format_constants("RESULT", *formats[1])}
    kernel = Kernel.of("copy", {"WORKGROUP": WORKGROUP, "APPENDS": appends, **constants})
    builder.dispatch_items(
        kernel, bindings, {**job, "width": width}, job["rows"], ceil_div(width, 4), 4
    )


def copy(builder: Builder, source: View, target: View) -> None:
    target = target.unbroadcast()
    if not target.size:
        return
    source = source._replace(shape=tuple(map(min, source.shape, target.shape))).broadcast_to(
        target.shape
    )
    sizes = row_sizes(target.shape)
    operands = {"q": lift(source, sizes, QUERY), "result": lift(target, sizes, QUERY)}
    space = Space(sizes, operands, builder.device.max_binding_bytes)
    formats = (source.dtype, source.access), (target.dtype, target.access)
    for rows in space.row_regions():
        bindings, job = space.bind((*rows, range(1)), "q", "result")
        move_rows(builder, formats, bindings, job, operands["result"].channels)


def append(builder: Builder, new: View, cache: View, scale: View | None) -> None:
    """Writes `new` as the last valid rows of `cache`, wherever the call's kv_len puts those."""
    if not new.size:
        return
    sizes = row_sizes(new.shape, keys=cache.shape[-2])
    operands = {"q": lift(new, sizes, QUERY), "result": lift(cache, sizes, KEY)}
    if scale:
        operands["k_scale"] = lift(scale, sizes, KEY)
    space = Space(sizes, operands, builder.device.max_binding_bytes)
    formats = (new.dtype, new.access), (cache.dtype, cache.access)
    for rows in space.row_regions():
        for keys in space.key_ranges():
            bindings, job = space.bind((*rows, keys), *operands)
            bindings[SCRATCH] = Binding(STATUS_BUFFER, 0)
            job |= {"from_end": 1, "first_position": rows[-1].start - sizes[QUERY] - keys.start}
            move_rows(builder, formats, bindings, job, new.shape[-1], appends=True)


def append_both(builder: Builder, arrays: Mapping[str, Array]) -> None:
    """Appends new_k to k and new_v to v. The scales of an int8 cache share a buffer."""
    scale_names = [name for name in ("k_scale", "v_scale") if name in arrays]
    scales = {name: builder.read(scale_names[0], arrays[name]) for name in scale_names}
    for name in "kv":
        new = builder.read(f"new_{name}", arrays[f"new_{name}"])
        append(builder, new, builder.read(name, arrays[name]), scales.get(f"{name}_scale"))


def plan_append(device: DeviceInfo, arrays: Mapping[str, Array]) -> Commands:
    builder = Builder(device)
    append_both(builder, arrays)
    return builder.commands()


def plan_copy(device: DeviceInfo, arrays: Mapping[str, Array]) -> Commands:
    builder = Builder(device)
    copy(
        builder, builder.read("source", arrays["source"]), builder.write("target", arrays["target"])
    )
    return builder.commands()
