"""small.comp: many tiny heads in each workgroup."""

from vk_sdpa.planning.config import Config
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.numbers import ceil_div, power_of_two, power_of_two_within, round_up
from vk_sdpa.planning.problem import Problem
from vk_sdpa.planning.routes.tiling import (
    VEC4_BYTES,
    Tiling,
    require,
    require_multiple,
    require_registers,
)

MAX_HEAD_DIM = 32
MAX_LENGTH = 64


def tile(problem: Problem, device: DeviceInfo, config: Config) -> Tiling:
    require(
        problem.widest_head <= MAX_HEAD_DIM and max(problem.q_len, problem.kv_len) <= MAX_LENGTH,
        f"small serves head sizes up to {MAX_HEAD_DIM} and lengths up to {MAX_LENGTH}; use tiled",
    )
    keys = config.block_kv or max(round_up(problem.kv_len, 8), 8)
    require(keys >= problem.kv_len, f"block_kv={keys} must hold all {problem.kv_len} keys")
    quads = ceil_div(problem.widest_head, 4)
    # A lane to a row, and enough of them to fetch the keys quickly.
    lanes = power_of_two(config.block_q or max(problem.rows, keys // 2, 4))
    team = config.team or min(lanes, config.workgroup or 32, 32)
    block_q = config.block_q or team
    team_bytes = VEC4_BYTES * (keys * quads | 1)
    teams = power_of_two_within(device.max_shared_bytes // team_bytes)
    workgroup = config.workgroup or team * max(min(teams, 128 // team), 1)
    require_multiple("workgroup", workgroup, team)
    require_multiple("block_q", block_q, team)
    require_registers(block_q // team * (4 * quads + keys) + 8 * keys * quads // team)
    return Tiling(
        config=Config("small", workgroup=workgroup, block_q=block_q, block_kv=keys, team=team),
        shader="small",
        constants={
            "WORKGROUP": workgroup,
            "TEAM": team,
            "BLOCK_KV": keys,
            "BLOCK_Q": block_q // team,  # of a lane
            "BLOCK_V": max(problem.value_dim, 1),
        },
        shared_bytes=workgroup // team * team_bytes,
        loops_per_block=1,
        teams_claim_rows=True,
    )
