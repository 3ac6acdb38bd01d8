"""What each option, type and stride pattern costs beside the plain call, on device arrays."""

from dataclasses import replace

import numpy as np
import typer

import vk_sdpa
from benchmarks import results
from vk_sdpa.bench.ceilings import warm_up
from vk_sdpa.bench.workload import Workload, interleaved, random_array
from vk_sdpa.cases import Case
from vk_sdpa.planning.view import BF16, F16, F32, I8

CASES = {"prefill": "1,32/8,4096x4096,128,causal", "decode": "1,32/8,1x16384,128,causal"}
COLD_COPIES = 32


def variants(case, device):
    """Workloads that see the same keys as the plain call, unless their name says otherwise."""
    queries, keys = case.q_len, case.kv_len
    visible = np.tri(queries, keys, keys - queries, dtype=bool)

    def having(case=case, **options):
        return Workload(case, device, **options)

    def masked(mask):
        return having(causal=False, mask=device.array(mask))

    def lying(lay_out, names="qkv"):
        workload = having()
        for name, array in zip("qkv", workload.host, strict=True):
            if name in names:
                workload.inputs[name] = lay_out(array)
        return workload

    def token_major(array):
        return device.array(np.ascontiguousarray(array.swapaxes(1, 2))).swapaxes(1, 2)

    def strided_out():
        workload = having()
        workload.out = token_major(workload.host[0])
        return workload

    heads = np.linspace(0.001, 0.01, case.q_heads)
    return {
        "plain": having(),
        "bfloat16": having(replace(case, dtype=BF16, kv_dtype=BF16)),
        "f32 q, f16 K and V": having(replace(case, dtype=F32)),
        "int8 K and V": having(replace(case, kv_dtype=I8)),
        "bool mask": masked(visible),
        "additive mask": masked(np.where(visible, *np.array([0, -np.inf], F16))),
        "dense bias": having(mask=device.array(random_array((queries, keys), F16, 4))),
        "window over all keys": having(window=keys),
        "window of 512": having(window=512),
        "that window as a mask": masked(
            visible & ~np.tri(queries, keys, keys - queries - 512, dtype=bool)
        ),
        "softcap": having(softcap=50.0),
        "sinks": having(sinks=heads),
        "ALiBi": having(alibi_slopes=heads),
        "kv_lengths": having(kv_lengths=[keys]),
        "return_lse": having(return_lse=True),
        "[B, S, H, D] views": lying(token_major),
        "slices of a fused QKV": lying(
            lambda x: token_major(np.tile(x, (1, 3, 1, 1)))[:, : x.shape[1]]
        ),
        "slices of a cache": lying(
            lambda x: device.array(np.tile(x, (1, 1, 2, 1)))[:, :, :keys], "kv"
        ),
        "transposed K": lying(lambda x: device.array(x.swapaxes(2, 3).copy()).swapaxes(2, 3), "k"),
        "inner stride of 2": lying(lambda x: device.array(x.repeat(2, -1))[..., ::2], "kv"),
        "strided out": strided_out(),
    }


def cold_decode(case):
    """A binding limit of one batch entry makes a batch run as so many calls, each on other keys."""
    one_entry = case.kv_heads * case.kv_len * case.head_dim * case.kv_dtype.itemsize
    with vk_sdpa.Device(limits={"max_binding_bytes": one_entry + 4096}) as device:
        timers = {n: Workload(replace(case, batch=n), device).timer() for n in (1, COLD_COPIES)}
        warm_up(device)
        return [timing.median * 1e6 / n for n, timing in interleaved(timers, 9).items()]


def main():
    device, rows = vk_sdpa.Device(), {}
    for regime, shape in CASES.items():
        timers = {name: w.timer() for name, w in variants(Case.parse(shape), device).items()}
        warm_up(device)
        for name, timing in interleaved(timers, 9).items():
            rows.setdefault(name, {"variant": name})[regime] = timing.median * 1e6
    results.save("options", device.identity, list(rows.values()))

    shapes = "1,32/8,1x4096,128", "1,32/8,1x8192,64"
    rows = [
        dict(zip(("shape", "warm", "cold"), (s, *cold_decode(Case.parse(s))), strict=True))
        for s in shapes
    ]
    results.save("cold", device.identity, rows)


if __name__ == "__main__":
    typer.run(main)
