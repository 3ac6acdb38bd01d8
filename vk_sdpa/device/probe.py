"""Runs probe.comp, to learn how a device spreads its matrices over the lanes of a subgroup."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np

from vk_sdpa.device.disk import DiskCache
from vk_sdpa.device.queue import Queue
from vk_sdpa.errors import CompileError
from vk_sdpa.planning.builder import Array, Builder
from vk_sdpa.planning.fragments import MatrixShape, derive_layout
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.job import SCRATCH, Kernel
from vk_sdpa.planning.plan import Binding
from vk_sdpa.planning.routes.matrix import binary_of
from vk_sdpa.planning.view import F32, View

REPORT_FLOATS = 16  # per lane and matrix
MAX_EXACT_INDEX = 256  # in bf16


def with_layouts(info: DeviceInfo, queue: Queue, disk: DiskCache) -> DeviceInfo:
    layouts = json.loads(disk.read("layouts") or "{}")
    if missing := [shape for shape in info.matrices if str(shape) not in layouts]:
        layouts |= {str(shape): _probe(shape, info, queue) for shape in missing}
        disk.write("layouts", json.dumps(layouts).encode())
    shapes = (
        replace(shape, layout=tuple(map(tuple, layouts[str(shape)]))) for shape in info.matrices
    )
    return replace(info, matrices=tuple(shapes))


def _probe(shape: MatrixShape, info: DeviceInfo, queue: Queue) -> tuple[tuple[str, int], ...]:
    lanes = info.subgroup_size
    if shape.m * shape.depth > MAX_EXACT_INDEX or shape.n % 8 or shape.depth % shape.n:
        return ()
    report = np.zeros((lanes * 3, REPORT_FLOATS), F32)
    builder = Builder(info)
    builder.write("report", Array(View.dense(F32, report.shape), on_host=True))
    kernel = Kernel.of(
        binary_of("probe", shape), {"WORKGROUP": lanes, "SUBGROUP": lanes, **shape.constants}
    )
    builder.dispatch(kernel, {SCRATCH: Binding("report", 0)}, {}, 1, 1.0)
    try:
        queue.run(builder.commands(), {"report": report}, 0)
    except CompileError:
        return ()
    held = [[int(index) for index in row[1 : 1 + int(row[0])]] for row in report]
    return derive_layout(shape, held[0::3], held[1::3], held[2::3])
