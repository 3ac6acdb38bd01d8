"""Chooses a config: drop what cannot run, score the rest, and let the earlier row win a tie."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from vk_sdpa.errors import UnsupportedConfig
from vk_sdpa.planning import routes
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.problem import Problem
from vk_sdpa.planning.records import WEIGHTS, Criteria, Record, facts_of
from vk_sdpa.planning.routes.tiling import Tiling, require
from vk_sdpa.planning.table import TABLE

TUNED_SCORE = 2 * sum(WEIGHTS.values())


@dataclass(frozen=True, slots=True)
class Candidate:
    record: Record
    score: int
    tiling: Tiling | None
    objection: str = ""  # why there is no tiling


@dataclass(frozen=True, slots=True)
class Choice:
    record: Record
    tiling: Tiling
    candidates: tuple[Candidate, ...]  # best first


def choose(
    problem: Problem,
    device: DeviceInfo,
    forced: Config | None = None,
    tuned: Record | None = None,
    is_broken: Callable[[Tiling], bool] = lambda tiling: False,
) -> Choice:
    """`is_broken` tells whether the driver is known to miscompile a kernel."""
    facts = facts_of(problem, device)
    scored = [(row, score) for row in TABLE if (score := row.when.score(facts)) is not None]
    scored.sort(key=lambda entry: -entry[1])
    if tuned:
        scored.insert(0, (tuned, TUNED_SCORE))
    if forced:
        scored = list(_forcing(forced, scored))

    candidates = []
    for record, score in scored:
        try:
            tiling = routes.tile(problem, device, record.use)
            require(not is_broken(tiling), "this driver computes it wrongly")
            candidates.append(Candidate(record, score, tiling))
        except UnsupportedConfig as objection:
            candidates.append(Candidate(record, score, None, str(objection)))
    for candidate in candidates:
        if candidate.tiling:
            return Choice(candidate.record, candidate.tiling, tuple(candidates))
    raise UnsupportedConfig(
        f"config {str(forced or candidates[-1].record.use)!r} cannot run ({problem}) on "
        f"{device.name}: {candidates[-1].objection}."
        + (" Omit config= and VK_SDPA_CONFIG to have one chosen." if forced else "")
    )


def _forcing(forced: Config, scored: list[tuple[Record, int]]) -> Iterator[tuple[Record, int]]:
    """The forced config, completed by each row of its shader in turn, and then by the route."""
    for record, score in scored:
        if forced.shares_shader(record.use):
            evidence = f"forced; other fields from this row, {record.evidence}"
            yield replace(record, use=forced.over(record.use), evidence=evidence), score
    yield Record("forced", Criteria(), forced, "forced"), 0
