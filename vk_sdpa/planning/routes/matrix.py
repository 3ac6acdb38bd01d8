"""matrix.comp: flash attention on cooperative matrices."""

from vk_sdpa.planning.config import Config
from vk_sdpa.planning.fragments import MatrixShape
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.numbers import (
    ceil_div,
    even_share,
    power_of_two,
    round_up,
)
from vk_sdpa.planning.problem import Problem, Varies
from vk_sdpa.planning.routes.tiling import (
    MIN_SLICE_KEYS,
    VEC4_BYTES,
    Tiling,
    require,
    require_multiple,
    require_registers,
    survey_bytes,
)
from vk_sdpa.planning.view import BF16, F16, F32

SUBGROUPS = 4
DESK_CHUNKS, DESK_TILES = 16, 2  # of q and of the output at once, as in matrix.comp
OUTPUT_REGISTERS = 128


def matrix_shapes(problem: Problem, device: DeviceInfo, n: int | None) -> list[MatrixShape]:
    """The device's matrices for this problem's types, largest first."""
    stored = {problem.k_dtype, problem.v_dtype}
    require(device.matrices, "the device has no cooperative matrices; use tiled")
    require(F32 not in stored, "matrix units would round f32 K or V to 16 bits; use tiled")
    require(not stored >= {F16, BF16}, "neither f16 nor bf16 holds both K and V; use tiled")
    require(
        Varies.PER_ELEMENT not in (problem.k_scale, problem.v_scale),
        "scales that vary by token and by channel could pass the range of 16 bits; use tiled",
    )
    dtype = BF16 if BF16 in stored else F16
    listed = [shape for shape in device.matrices if shape.dtype == dtype and n in (None, shape.n)]
    require(
        listed, f"the device has no {dtype.name} matrices" + (f" with matrix_n={n}" if n else "")
    )
    return sorted(listed, key=lambda shape: (shape.depth, shape.n), reverse=True)


def probed_shape(problem: Problem, device: DeviceInfo, config: Config, needs: str) -> MatrixShape:
    """The largest whose layout gave the constant that a kernel `needs`."""
    shapes = matrix_shapes(problem, device, config.matrix_n)
    usable = [shape for shape in shapes if needs in shape.constants]
    require(usable, "the device's matrices spread over its lanes in a way that it cannot use")
    return usable[0]


def binary_of(shader: str, shape: MatrixShape) -> str:
    return f"{shader}_bf16" if shape.dtype == BF16 else f"{shader}_f16"


def tile(problem: Problem, device: DeviceInfo, config: Config) -> Tiling:
    shape, lanes = probed_shape(problem, device, config, "ROW_SLOTS"), device.subgroup_size
    head_dim = round_up(max(problem.head_dim, 1), shape.depth)
    widest = OUTPUT_REGISTERS * lanes // shape.m
    block_v = config.block_v or round_up(even_share(max(problem.value_dim, 1), widest), shape.n)
    held = min(config.block_d or head_dim, head_dim)  # the rest of q stays in shared memory
    require_multiple("block_d", held, shape.depth)
    parked_pitch = (head_dim - held) // 8 | 1 if held < head_dim else 0
    desk = shape.m * max(min(held // 8, DESK_CHUNKS) | 1, DESK_TILES * shape.n // 4 + 1)

    room = (device.max_shared_bytes - survey_bytes(problem)) // VEC4_BYTES
    bands = power_of_two(ceil_div(problem.rows, shape.m))
    workgroup = config.workgroup or lanes * max(min(SUBGROUPS, bands, room // desk), 1)
    require_multiple("workgroup", workgroup, lanes)
    subgroups = workgroup // lanes
    block_q = config.block_q or subgroups * shape.m
    # Deeper blocks need fewer barriers, but wide heads leave no registers for them.
    depths = [n * shape.depth for n in ((2, 4) if head_dim <= 128 else (2,))]
    fitting = [keys for keys in depths if _staged(keys, head_dim, block_v) <= room]
    block_kv = config.block_kv or max(fitting, default=shape.depth)
    require_multiple("block_q", block_q, subgroups * shape.m)
    require_multiple("block_kv", block_kv, shape.depth)
    require_multiple("block_v", block_v, shape.n)
    require_registers(
        (block_q * (held // 2 + block_kv + block_v) + block_kv * head_dim // 2) // workgroup
    )

    return Tiling(
        config=Config(
            "matrix",
            workgroup=workgroup,
            block_q=block_q,
            block_kv=block_kv,
            block_v=block_v,
            block_d=held,
            matrix_n=shape.n,
            fill=config.fill or 2,
        ),
        shader=binary_of("matrix", shape),
        constants={
            **shape.constants,
            "WORKGROUP": workgroup,
            "SUBGROUP": lanes,
            "PARKED_TILES": (head_dim - held) // shape.depth,
            "BLOCK_Q": block_q,
            "BLOCK_KV": block_kv,
            "BLOCK_V": block_v,
        },
        shared_bytes=survey_bytes(problem)
        + VEC4_BYTES * block_q * parked_pitch
        + VEC4_BYTES * max(_staged(block_kv, head_dim, block_v), subgroups * desk),
        min_slice_keys=max(2 * block_q, MIN_SLICE_KEYS),
        loops_per_block=block_kv // shape.n * (head_dim + block_v) // shape.depth,
    )


def _staged(keys: int, head_dim: int, value_dim: int) -> int:
    """The vec4s of a block of K, whichever way it lies, and a block of V."""
    by_keys, by_channels = keys * (head_dim // 8 | 1), head_dim * (keys // 8 | 1)
    return max(by_keys, by_channels) + keys * (value_dim // 8 | 1)
