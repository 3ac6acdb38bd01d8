"""decode.comp and decode_matrix.comp: a few queries, whose keys spread over many workgroups."""

from dataclasses import replace

from vk_sdpa.planning.config import Config
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.numbers import (
    ceil_div,
    even_share,
    power_of_two,
    power_of_two_within,
    round_up,
)
from vk_sdpa.planning.problem import Problem
from vk_sdpa.planning.routes.matrix import SUBGROUPS, binary_of, probed_shape
from vk_sdpa.planning.routes.tiling import (
    MAX_BLOCKS,
    VEC4_BYTES,
    Tiling,
    require,
    require_multiple,
    require_registers,
    survey_bytes,
    with_teams,
)

MAX_QUERIES = 256  # every few rows read K and V anew, which only brief work can afford
MAX_ROWS = 8
ROW_REGISTERS = 128  # for the queries and outputs of all rows
MAX_TEAMS = 32  # their outputs are joined one after another
MERGED_PER_LANE = 24  # with more slices, a dispatch of merge.comp is quicker
F32_MAX_BLOCKS = 64  # a team adds its keys up one by one, and f32 results would show a long sum


def tile(problem: Problem, device: DeviceInfo, config: Config) -> Tiling:
    require(
        problem.q_len <= MAX_QUERIES,
        f"decode serves up to {MAX_QUERIES} queries and there are {problem.q_len}; use tiled",
    )
    tile_teams = _on_matrices if config.variant == "matrix" else _on_vectors
    return _joined(problem, device, tile_teams(problem, device, config))


def _on_vectors(problem: Problem, device: DeviceInfo, config: Config) -> Tiling:
    variant = config.variant or "base"
    vec4s = 2 if variant == "tile2" else 1
    widest_team = min(max(device.subgroup_size, 16), 32)
    team = config.team or min(
        max(power_of_two(ceil_div(problem.widest_head, 4 * vec4s)), 4), widest_team
    )
    workgroup = config.workgroup or min(128, MAX_TEAMS * team)
    shader, constants, shared = with_teams("decode", device, workgroup, team)
    teams = workgroup // team

    slots = sum(
        max(ceil_div(dim, 4 * vec4s * team), 1) for dim in (problem.head_dim, problem.value_dim)
    )
    per_row = 4 * vec4s * slots
    most_rows = 1 if variant == "non_gqa" else MAX_ROWS
    rows = config.block_q or even_share(
        problem.rows, min(max(ROW_REGISTERS // per_row, 1), most_rows)
    )
    require(
        rows <= most_rows, f"decode:{variant} serves up to {most_rows} rows, not block_q={rows}"
    )
    block_kv = config.block_kv or max(4 * teams, 8)
    require_multiple("block_kv", block_kv, max(4 * teams, 8))
    keys = block_kv // teams
    require_registers(per_row * (rows + keys) + rows * keys)

    return Tiling(
        config=Config(
            "decode",
            variant,
            workgroup=workgroup,
            block_q=rows,
            block_kv=block_kv,
            team=team,
            fill=config.fill or 4,
        ),
        shader=shader,
        constants={
            **constants,
            "BLOCK_Q": rows,
            "BLOCK_KV": block_kv,
            "BLOCK_V": max(problem.value_dim, 1),
            "TILE": vec4s,
        },
        shared_bytes=shared,
        loops_per_block=rows * keys * (team + per_row),
        max_blocks=F32_MAX_BLOCKS if problem.all_f32 else MAX_BLOCKS,
    )


def _on_matrices(problem: Problem, device: DeviceInfo, config: Config) -> Tiling:
    shape, lanes = probed_shape(problem, device, config, "DEPTH_LANES"), device.subgroup_size
    team = config.team or lanes
    workgroup = config.workgroup or max(SUBGROUPS * lanes, team)
    require_multiple("team", team, lanes)
    require_multiple("workgroup", workgroup, team)
    shares, step = team // lanes, workgroup // team * shape.depth
    block_kv = config.block_kv or step
    require_multiple("block_kv", block_kv, step)
    rows = config.block_q or even_share(problem.rows, shape.m)
    require(rows <= shape.m, f"decode:matrix serves up to {shape.m} rows, not block_q={rows}")

    head_dim = round_up(max(problem.head_dim, 1), shares * 8 * shape.constants["DEPTH_LANES"])
    block_v = round_up(max(problem.value_dim, 1), shares * 4 * shape.n)
    require_registers(block_kv * (head_dim + block_v) // 2 // workgroup + rows * block_v // team)
    score_parts = shape.m * (block_kv * shares if shares > 1 else 1)
    return Tiling(
        config=Config(
            "decode",
            "matrix",
            workgroup=workgroup,
            block_q=rows,
            block_kv=block_kv,
            team=team,
            matrix_n=shape.n,
            fill=config.fill or 2,
        ),
        shader=binary_of("decode_matrix", shape),
        constants={
            **shape.constants,
            "WORKGROUP": workgroup,
            "SUBGROUP": lanes,
            "TEAM": team,
            "BLOCK_Q": rows,
            "BLOCK_KV": block_kv,
            "BLOCK_V": block_v,
        },
        shared_bytes=VEC4_BYTES * (1 + shape.m * (head_dim // 8 | 1) + score_parts // 4),
        loops_per_block=block_kv * (head_dim + block_v) // workgroup,
    )


def _joined(problem: Problem, device: DeviceInfo, tiling: Tiling) -> Tiling:
    """Adds what join.glsl needs."""
    rows, workgroup, team = (tiling.constants[name] for name in ("BLOCK_Q", "WORKGROUP", "TEAM"))
    shared = tiling.shared_bytes + survey_bytes(problem) + VEC4_BYTES
    quads = max(ceil_div(problem.value_dim, 4), 1)
    row_bytes = workgroup // team * VEC4_BYTES * (quads + 1)
    # Half the budget, where several workgroups are to fit on a core.
    room = device.max_shared_bytes // (1 if tiling.config.fill == 1 else 2) - shared
    at_once = even_share(rows, max(room // row_bytes, 1))
    most_lanes = min(team, tiling.constants.get("SUBGROUP", team))
    lanes = min(max(power_of_two_within(workgroup // (rows * quads)), 1), most_lanes)
    lanes *= device.shares_between_workgroups
    return replace(
        tiling,
        constants={**tiling.constants, "ROUND": at_once, "MERGE_LANES": lanes},
        shared_bytes=shared + at_once * row_bytes,
        merges_slices=MERGED_PER_LANE * lanes // ceil_div(rows * quads, workgroup),
    )
