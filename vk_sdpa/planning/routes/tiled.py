"""tiled.comp: flash attention in plain arithmetic. Its defaults fit the floor."""

from math import gcd

from vk_sdpa.planning.config import Config
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.numbers import even_share, power_of_two_within, round_up
from vk_sdpa.planning.problem import Problem
from vk_sdpa.planning.routes.tiling import (
    VEC4_BYTES,
    Tiling,
    require_multiple,
    require_registers,
    survey_bytes,
    with_teams,
)

MAX_COLUMNS = 4  # vec4s of one row's output in an invocation
MAX_V_VEC4S = 1024  # of V in shared memory at once


def tile(problem: Problem, device: DeviceInfo, config: Config) -> Tiling:
    value_dim = max(problem.value_dim, 1)
    team = config.team or (8 if value_dim <= 96 else 16)
    workgroup = config.workgroup or 128
    shader, constants, shared = with_teams("tiled", device, workgroup, team)
    band = 4 * workgroup // team
    block_q = config.block_q or band
    block_kv = config.block_kv or max(32, team)
    v_step = max(4 * team, 8)
    block_v = config.block_v or round_up(even_share(value_dim, 4 * team * MAX_COLUMNS), v_step)
    block_d = config.block_d or round_up(even_share(max(problem.head_dim, 1), 16), 8)
    require_multiple("block_q", block_q, band)
    require_multiple("block_kv", block_kv, max(team, 8))
    require_multiple("block_v", block_v, v_step)
    require_multiple("block_d", block_d, 8)
    require_registers(
        (block_q * (block_kv + 2 * block_v) + (block_q + block_kv) * block_d) // workgroup
    )

    shared += survey_bytes(problem)
    products = (block_q + block_kv) * (block_d // 4 + 1)
    weights = block_kv * (block_q // 4 + 1)
    room = (device.max_shared_bytes - shared) // VEC4_BYTES - weights
    # As many keys of V at once as fit, in a power of two that divides the block.
    fitting = power_of_two_within(min(room, MAX_V_VEC4S) // (block_v // 4))
    v_keys = gcd(block_kv, max(fitting, 4))
    return Tiling(
        config=Config(
            "tiled",
            workgroup=workgroup,
            block_q=block_q,
            block_kv=block_kv,
            block_v=block_v,
            block_d=block_d,
            team=team,
            fill=config.fill or 2,
        ),
        shader=shader,
        constants={
            **constants,
            "BLOCK_Q": block_q,
            "BLOCK_KV": block_kv,
            "BLOCK_V": block_v,
            "BLOCK_D": block_d,
            "V_KEYS": v_keys,
        },
        shared_bytes=shared + VEC4_BYTES * max(products, weights + v_keys * block_v // 4),
        loops_per_block=problem.head_dim + 2 * block_kv + block_q // band * team,
    )
