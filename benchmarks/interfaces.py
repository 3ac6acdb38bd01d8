"""Wall time through each interface that users call, with copies and Python, and start-up time."""

import compileall
import statistics
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import typer

import vk_sdpa
from benchmarks import results
from vk_sdpa import reference
from vk_sdpa.bench.ceilings import warm_up
from vk_sdpa.bench.workload import random_array
from vk_sdpa.cases import Case
from vk_sdpa.planning.view import F16

PROGRAM = Path(__file__).parents[1] / "tests" / "graph" / "programs" / "llama_3_2_1b_layer.pte"
SHAPES = "1,32/8,1x4096,128,causal", "1,32/8,1x4096,64,causal", "1,32/8,2048x2048,64,causal"

START_UP = """
from time import perf_counter as now
import numpy
start = now()
import vk_sdpa
imported = now()
from vk_sdpa.device import driver
manager, found = driver.start()
found[0].open(manager, b"")
del manager
opened = now()
x = numpy.ones((1, 8, 512, 64), "f2")
vk_sdpa.attention(x, x, x, causal=True)
print(imported - start, opened - imported, now() - opened)
"""


def median_microseconds(call, seconds=0.25):
    call(), call()
    warm_up(vk_sdpa.default_device())
    times, end = [], perf_counter() + seconds
    while len(times) < 5 or perf_counter() < end:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return statistics.median(times) * 1e6


def calls(case):
    device = vk_sdpa.default_device()
    q, k, v = arrays = [random_array(shape, F16, seed) for seed, shape in enumerate(case.shapes)]
    tensors, resident = [torch.from_numpy(x) for x in arrays], [device.array(x) for x in arrays]
    wide = [x.bfloat16() for x in tensors]  # torch's quickest type on the CPU
    past = case.kv_len - case.q_len
    new = [np.ascontiguousarray(x) for x in (q, k[:, :, past:], v[:, :, past:])]
    cache = vk_sdpa.KVCache(1, case.kv_heads, case.head_dim)
    cache.append(k, v)

    def cached(inputs):
        cache.crop(past)
        cache.attend(*inputs)

    new_tensors = [torch.from_numpy(x) for x in new]
    yield "numpy", lambda: vk_sdpa.attention(*arrays, causal=True)
    yield "torch", lambda: vk_sdpa.attention(*tensors, causal=True)
    yield "DeviceArray", lambda: vk_sdpa.attention(*resident, causal=True)
    yield "KVCache, numpy", lambda: cached(new)
    yield "KVCache, torch", lambda: cached(new_tensors)
    if case.head_dim == 64:
        program, inputs = vk_sdpa.load(PROGRAM), [x.swapaxes(1, 2).copy() for x in new]
        position = np.array([past])
        yield ".pte", lambda: program.run(*inputs, position)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    yield "torch's own, on the CPU", lambda: sdpa(*wide, is_causal=not past, enable_gqa=True)


def program_error(tokens=4096, steps=8):
    """Of the .pte's prefill and decode together, on a spread of rows."""
    arrays = [random_array((1, tokens, heads, 64), F16, i) for i, heads in enumerate((32, 8, 8))]
    program, edges = vk_sdpa.load(PROGRAM), [0, *range(tokens - steps, tokens + 1)]
    outputs = [
        program.run(*(x[:, start:end] for x in arrays), np.array([start]))[0]
        for start, end in pairwise(edges)
    ]
    rows = [*range(0, tokens - steps, 97), *range(tokens - steps, tokens)]
    expected = reference.attention(*(x.swapaxes(1, 2) for x in arrays), causal=True, rows=rows)
    return reference.relative_error(np.concatenate(outputs, 1).swapaxes(1, 2)[:, :, rows], expected)


def main():
    rows = {}
    for shape in SHAPES:
        for name, call in calls(Case.parse(shape)):
            rows.setdefault(name, {"interface": name})[shape] = median_microseconds(call)
    identity = vk_sdpa.default_device().identity
    results.save("interfaces", identity, list(rows.values()))

    compileall.compile_dir(Path(vk_sdpa.__file__).parent, quiet=1)  # as installing it does
    runs = [subprocess.check_output([sys.executable, "-c", START_UP]).split() for _ in range(4)]
    imported, driver, first = np.median(np.array(runs[1:], float), 0) * 1e3
    row = {"import_ms": imported, "driver_ms": driver, "first_result_ms": first}
    results.save(
        "start",
        identity,
        [{name: float(x) for name, x in row.items()} | {"pte_error": program_error()}],
    )


if __name__ == "__main__":
    typer.run(main)
