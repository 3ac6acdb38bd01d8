"""The small and split routes beside the general ones, on the shapes that inspired them."""

from contextlib import suppress

import typer

import vk_sdpa
from benchmarks import results
from vk_sdpa.bench.ceilings import warm_up
from vk_sdpa.bench.workload import Workload, interleaved
from vk_sdpa.cases import Case

SMALL = [
    f"25088,4/4,{length}x{length},{head_dim},{dtype}"
    for dtype in ("f16", "bf16", "f32")
    for head_dim in (6, 8, 16)
    for length in (8, 16)
]
SPLIT = [
    f"{shape},{dtypes}"
    for dtypes in ("f32,f16kv", "f32")
    for shape in (
        "1,30,4224x4224,128",
        "1,30,2048x2048,128",
        "1,30,2048x2048,128,causal",
        "1,1,16384x16384,512",
    )
]


def compare(section, shapes, routes, device):
    workloads = [Workload(Case.parse(shape), device) for shape in shapes]
    timers = [{} for _ in workloads]
    for workload, own in zip(workloads, timers, strict=True):
        workload.compile(routes)
        for route in routes:
            with suppress(vk_sdpa.UnsupportedConfig):
                own[route] = workload.timer(route)
    warm_up(device)
    rows = [
        {"shape": str(workload.case), "chosen": workload.plan().route}
        | {route: timing.median * 1e6 for route, timing in interleaved(own, 5).items()}
        for workload, own in zip(workloads, timers, strict=True)
    ]
    results.save(section, device.identity, rows)


def main():
    device = vk_sdpa.Device()
    compare("small", SMALL, ("small", "tiled"), device)
    compare("split", SPLIT, ("split", "matrix", "tiled"), device)


if __name__ == "__main__":
    typer.run(main)
