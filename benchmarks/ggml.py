"""Times ggml's Vulkan flash attention, the kernel of llama.cpp, through ctypes.

GGML_LIBS names a folder with libggml-base.so.1 and libggml-vulkan.so. ggml reads its settings once
per process, so `Workers` runs this file anew for each of its matrix paths.
"""

import ctypes
import json
import os
import statistics
import sys
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import product
from pathlib import Path
from subprocess import PIPE, Popen
from time import perf_counter

import numpy as np

from vk_sdpa.bench.workload import random_array
from vk_sdpa.cases import Case
from vk_sdpa.planning.numbers import round_up
from vk_sdpa.planning.view import BF16, F16, F32, I8

PATHS = {
    "coopmat2": {},
    "coopmat": {"GGML_VK_DISABLE_COOPMAT2": "1"},
    "scalar": {"GGML_VK_DISABLE_COOPMAT2": "1", "GGML_VK_DISABLE_COOPMAT": "1"},
}
TYPES = {F32: 0, F16: 1, I8: 8, BF16: 30}  # int8 is its q8_0
Q8_BLOCK = np.dtype([("scale", F16), ("values", I8, 32)])
SUM_IN_F32 = 10
KEY_PADDING = 256  # as in llama.cpp, where it unlocks the fastest kernels
GRAPH_SECONDS, MAX_REPEATS, SAMPLES = 0.015, 1000, 5
WORKERS = {"coopmat2": 6, "coopmat": 4, "scalar": 2}

SIGNATURES = {  # the result, then the arguments
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "permute": (c_void_p, c_void_p, c_void_p, *[c_int] * 4),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "prec_set_acc": (c_bool, c_void_p, c_int),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_add_node": (None, c_void_p, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class ContextSettings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("without_data", c_bool))


class Ggml:
    def __init__(self):
        folder = Path(os.environ["GGML_LIBS"])
        base = ctypes.CDLL(folder / "libggml-base.so.1", ctypes.RTLD_GLOBAL)
        for name, (result, *arguments) in {
            **SIGNATURES,
            "init": (c_void_p, ContextSettings),
        }.items():
            function = getattr(base, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        start = ctypes.CDLL(folder / "libggml-vulkan.so").ggml_backend_vk_init
        start.restype = c_void_p
        self.backend = start(c_size_t(0))


class Attention:
    """One case on the device. Its q and output are f32, which is all that ggml takes."""

    def __init__(self, ggml, case, token_major, padded):
        self.ggml, self.memory, self._graphs = ggml, None, {}
        self.context = ggml.init(ContextSettings(4 << 20, None, True))
        keys = round_up(case.kv_len, KEY_PADDING) if padded else case.kv_len
        contents = []

        def tensor(dtype, heads, length, width):
            middle = (heads, length) if token_major else (length, heads)
            made = ggml.new_tensor_4d(self.context, TYPES[dtype], width, *middle, case.batch)
            contents.append(
                (made, _random(dtype, case.batch * heads * length * width, len(contents)))
            )
            return ggml.permute(self.context, made, 0, 2, 1, 3) if token_major else made

        q = tensor(F32, case.q_heads, case.q_len, case.head_dim)
        k, v = (
            tensor(case.kv_dtype, case.kv_heads, keys, d) for d in (case.head_dim, case.value_dim)
        )
        mask = None
        if keys != case.kv_len or (case.causal and case.q_len > 1):
            last = case.kv_len - 1 - case.causal * np.arange(case.q_len)[::-1, None]
            mask = ggml.new_tensor_4d(self.context, TYPES[F16], keys, case.q_len, 1, 1)
            contents.append((mask, np.where(np.arange(keys) <= last, *np.array([0, -np.inf], F16))))
        self.op = ggml.flash_attn_ext(self.context, q, k, v, mask, case.head_dim**-0.5, 0, 0)
        ggml.prec_set_acc(self.op, SUM_IN_F32)
        if ggml.backend_supports_op(ggml.backend, self.op):
            self.memory = ggml.backend_alloc_ctx_tensors(self.context, ggml.backend)
        for made, values in contents if self.memory else ():
            ggml.backend_tensor_set(made, values.ctypes.data, 0, values.nbytes)

    def seconds(self, repeats):
        """Of one among repeats. They all write one output, so ggml puts barriers between them."""
        ggml = self.ggml
        if repeats not in self._graphs:
            graph = self._graphs[repeats] = ggml.new_graph_custom(self.context, repeats + 16, False)
            ggml.build_forward_expand(graph, self.op)
            for _ in range(repeats - 1):
                ggml.graph_add_node(graph, self.op)
        start = perf_counter()
        if ggml.backend_graph_compute(ggml.backend, self._graphs[repeats]):
            raise RuntimeError("ggml failed to run the graph")
        return (perf_counter() - start) / repeats


def _random(dtype, count, seed):
    if dtype != I8:
        return random_array((count,), dtype, seed)
    blocks = np.empty(count // 32, Q8_BLOCK)
    blocks["scale"], blocks["values"] = 1 / 32, random_array((count // 32, 32), I8, seed)
    return blocks


def _prepared(ggml, case):
    """The case in each of ggml's layouts and paddings, compiled. None of them if it cannot run."""
    paddings = {False, case.kv_len % KEY_PADDING != 0 and case.kv_len > 32}
    supported = (case.head_dim | case.value_dim) % 8 == 0
    variants = [
        Attention(ggml, case, *choice) for choice in product((False, True), paddings) if supported
    ]
    return [attention for attention in variants if attention.memory and attention.seconds(1)]


def _median_seconds(attention):
    repeats = min(max(int(GRAPH_SECONDS / attention.seconds(4)), 2), MAX_REPEATS)
    # ggml sizes its submissions from the graph before, so the first two runs do not count.
    return statistics.median([attention.seconds(repeats) for _ in range(SAMPLES + 2)][2:])


def _work(warm_up_seconds, shapes):
    start, ggml = perf_counter(), Ggml()
    heavy = _prepared(ggml, Case.parse("1,16,2048x2048,128"))[0]
    cases = [_prepared(ggml, Case.parse(shape)) for shape in shapes]
    print(
        f"ggml has prepared {len(cases)} cases after {perf_counter() - start:.0f} s",
        file=sys.stderr,
    )
    print("ready", flush=True)
    input()
    until = perf_counter() + warm_up_seconds  # an idle GPU lowers its clocks
    while perf_counter() < until:
        heavy.seconds(4)
    print(json.dumps([min(map(_median_seconds, each), default=None) for each in cases]), flush=True)
    input()


class Workers:
    """ggml takes seconds to compile a kernel, so several processes prepare the cases at once."""

    def __init__(self, cases_by_path):
        self._workers = []
        for path, cases in cases_by_path.items():
            count = WORKERS[path]
            for share in (cases[first::count] for first in range(count)):
                warm_up = 0.1 if self._workers else 1.0
                command = [sys.executable, "-m", __name__, str(warm_up), *map(str, share)]
                process = Popen(
                    command, env=os.environ | PATHS[path], stdin=PIPE, stdout=PIPE, text=True
                )
                self._workers.append((path, share, process))

    def wait_until_idle(self):
        for _, _, process in self._workers:
            process.stdout.readline()

    def times(self):
        """Each case's best seconds on each of its paths. The workers take turns on the GPU."""
        times = {}
        for path, share, process in self._workers:
            print(file=process.stdin, flush=True)
            for case, seconds in zip(share, json.loads(process.stdout.readline()), strict=True):
                if seconds:
                    times.setdefault(case, {})[path] = seconds
        for _, _, process in self._workers:
            process.communicate("\n")
        return times


if __name__ == "__main__":
    _work(float(sys.argv[1]), sys.argv[2:])
