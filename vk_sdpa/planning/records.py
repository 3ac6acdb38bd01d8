"""A row of the config table: when it applies, how well it fits, and on what evidence."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from vk_sdpa.planning.config import Config
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.problem import THIN_QUERIES, Problem, key_bucket
from vk_sdpa.planning.view import F32

TINY = 32
FEW_ROWS = 8
Span = tuple[int, int | None]  # inclusive; None is unbounded

# What a met criterion adds to a row's score. The kind of problem decides the route, so it
# outweighs the device, which outweighs the sizes: those only refine a route's tiling.
WEIGHTS = {
    "tiny": 256,
    "few_rows": 128,
    "matrix_units": 64,
    "thin_q": 32,
    "vendor": 16,
    "architecture": 8,
    "scores": 8,
    "integrated": 4,
    "quantized": 2,
    "f32": 2,
    "head_dim": 1,
    "rows": 1,
    "all_rows": 1,
    "keys": 1,
}


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """A row applies if it meets every criterion that it sets."""

    tiny: bool | None = None  # head size and both lengths up to TINY
    few_rows: bool | None = None  # one query, or so few that a KV head has up to FEW_ROWS rows
    matrix_units: bool | None = None
    thin_q: bool | None = None  # up to THIN_QUERIES queries
    vendor: str | None = None
    architecture: str | None = None  # "xe/xe2" also serves "xe/xe2/xe3", which descends from it
    integrated: bool | None = None
    quantized: bool | None = None
    f32: bool | None = None  # K or V
    head_dim: Span | None = None  # the wider of q's and V's
    rows: Span | None = None  # queries times the query heads of a KV head
    all_rows: Span | None = None  # of all heads and batch entries: how much there is to share out
    keys: Span | None = None  # compared with the key bucket
    scores: Span | None = None  # all_rows times keys; few of them leave the device waiting

    def score(self, facts: Facts) -> int | None:
        """None if the row does not apply."""
        total = 0
        for name, wanted in self._wanted:
            found = facts[name]
            if isinstance(wanted, tuple):
                met = wanted[0] <= found <= (wanted[1] or found)
            elif name == "architecture":
                met = f"{found}/".startswith(f"{wanted}/")
                total += wanted.count("/")
            else:
                met = wanted == found
            if not met:
                return None
            total += WEIGHTS[name]
        return total

    @cached_property
    def _wanted(self) -> list[tuple[str, Any]]:
        every = ((field.name, getattr(self, field.name)) for field in fields(self))
        return [(name, wanted) for name, wanted in every if wanted is not None]


Facts = dict[str, Any]


def facts_of(problem: Problem, device: DeviceInfo) -> Facts:
    all_rows, keys = problem.batch * problem.kv_heads * problem.rows, key_bucket(problem.kv_len)
    return {
        "tiny": max(problem.widest_head, problem.q_len, problem.kv_len) <= TINY,
        "few_rows": problem.q_len <= 1 or problem.rows <= FEW_ROWS,
        "matrix_units": bool(device.matrices),
        "thin_q": problem.q_len <= THIN_QUERIES,
        "vendor": device.vendor,
        "architecture": device.architecture,
        "integrated": device.kind == "integrated",
        "quantized": problem.quantized,
        "f32": F32 in (problem.k_dtype, problem.v_dtype),
        "head_dim": problem.widest_head,
        "rows": problem.rows,
        "all_rows": all_rows,
        "keys": keys,
        "scores": all_rows * keys,
    }


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    when: Criteria
    use: Config
    evidence: str  # measured on which device, borrowed from whom, or a default


def row(name: str, config: str, evidence: str, **criteria: Any) -> Record:
    return Record(name, Criteria(**criteria), Config.parse(config), evidence)


def over(limit: int) -> Span:
    return limit + 1, None
