"""pack.comp, product.comp and weights.comp: attention as separate passes over stored scores."""

from vk_sdpa.errors import UnsupportedConfig
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.fragments import MatrixShape
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.problem import Problem
from vk_sdpa.planning.routes.matrix import binary_of, matrix_shapes
from vk_sdpa.planning.routes.tiling import (
    MAX_BLOCKS,
    MIN_SLICE_KEYS,
    VEC4_BYTES,
    Tiling,
    require,
    require_multiple,
    require_registers,
    survey_bytes,
)
from vk_sdpa.planning.view import DTYPES, F32

PLAIN = MatrixShape(F32, m=1, n=4, depth=8)  # the least that an invocation multiplies on its own


def tile(problem: Problem, device: DeviceInfo, config: Config) -> Tiling:
    require(problem.q_len > 1, "split would pack all of K and V for a single query; use decode")
    require(not problem.quantized, "split does not read quantized K or V; use tiled or matrix")
    shape = _matrix_shape(problem, device, config)
    if shape:  # two by two subgroups, each with as many matrices as fill about 128 registers
        unit, lanes, across = shape, device.subgroup_size, 4 if shape.m > 8 else 2
        workgroup, team = config.workgroup or 4 * lanes, config.team or 2
        block_q = config.block_q or 2 * across * shape.m
        columns = config.block_kv or 2 * across * shape.n
        step = config.block_d or 2 * shape.depth
        constants = {"M": shape.m, "N": shape.n, "DEPTH": shape.depth, "SUBGROUP": lanes}
    else:
        unit, lanes, constants = PLAIN, 1, {}
        workgroup, team = config.workgroup or 128, config.team or 16
        block_q, columns, step = config.block_q or 64, config.block_kv or 64, config.block_d or 8

    require_multiple("workgroup", workgroup, lanes * team)
    require_multiple("block_q", block_q, workgroup // lanes // team * unit.m)
    require_multiple("block_kv", columns, team * unit.n)
    require_multiple("block_d", step, max(unit.depth, 8))
    require_multiple("block_kv", columns, step)
    vectors = step * unit.dtype.itemsize // VEC4_BYTES
    require_multiple("workgroup", workgroup, vectors)
    require_multiple("block_q", block_q, workgroup // vectors)
    require_multiple("block_kv", columns, workgroup // vectors)
    require_registers(block_q * columns // workgroup)
    staged = 2 * (block_q + columns) * (vectors | 1)
    if shape:
        desks = workgroup // lanes * shape.m * (columns // team // 4 + 1)
        require(desks <= staged, f"block_d={step} leaves no room to store the sums; raise it")

    return Tiling(
        config=Config(
            "split",
            workgroup=workgroup,
            block_q=block_q,
            block_kv=columns,
            block_d=step,
            team=team,
            matrix_n=shape.n if shape else None,
            fill=config.fill or 2,
        ),
        shader=binary_of("product", shape) if shape else "product",
        constants={
            **constants,
            "WORKGROUP": workgroup,
            "TEAM": team,
            "BLOCK_Q": block_q,
            "BLOCK_D": step,
            # As the product with V sees a tile: it steps through keys, across channels.
            "BLOCK_KV": step,
            "BLOCK_V": columns,
            "Q_TYPE": DTYPES.index(unit.dtype),
            "MAX_BLOCKS": MAX_BLOCKS,
        },
        shared_bytes=VEC4_BYTES * staged + survey_bytes(problem),
        min_slice_keys=max(2 * block_q, MIN_SLICE_KEYS),
        loops_per_block=step * columns // team,
    )


def _matrix_shape(problem: Problem, device: DeviceInfo, config: Config) -> MatrixShape | None:
    """None where the products must be in plain arithmetic."""
    try:
        return matrix_shapes(problem, device, config.matrix_n)[0]
    except UnsupportedConfig:
        if config.matrix_n:
            raise
        return None
