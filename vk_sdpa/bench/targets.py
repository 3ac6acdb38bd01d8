"""From what a command line names (a shape, a suite, a model or a program) to cases."""

from __future__ import annotations

from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from vk_sdpa.bench.suites import MODELS, SUITES
from vk_sdpa.cases import SYNTAX, Case
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError
from vk_sdpa.graph.survey import survey
from vk_sdpa.planning.numbers import ceil_div
from vk_sdpa.planning.problem import THIN_QUERIES
from vk_sdpa.planning.view import DTYPES

MAX_BYTES = 16 << 30  # a case's arrays are made on the host first
SOFTWARE_FLOPS = 1.2e6  # in one call


def is_shape(target: str) -> bool:
    return target.lstrip()[:1].isdecimal() and "," in target and not Path(target).suffix


def cases_of(target: str, device: Device) -> list[Case]:
    """Each is checked, so that a mistake is named before anything is measured."""
    named = SUITES | MODELS
    if is_shape(target):
        cases = [Case.parse(target)]
    elif target.lower() in named:
        cases = named[target.lower()]
    elif Path(target).suffix == ".pte" or Path(target).is_file():
        cases = _program_cases(Path(target), device)
    else:
        known = get_close_matches(target.lower(), named) or named
        raise ArgumentError(
            f"{target!r} is not a shape, suite, model or file. Give {SYNTAX}, a .pte file, or one "
            f"of {', '.join(known)}."
        )
    for case in cases:
        case.call()
        case.require_within(MAX_BYTES)
    return cases


def shrunk(case: Case) -> Case:
    """Small enough for a software driver, with the same head size and heads per KV head."""
    group = case.q_heads // case.kv_heads
    while case.flops > SOFTWARE_FLOPS:
        if case.batch > 1:
            case = replace(case, batch=case.batch // 2)
        elif case.kv_heads > 1:
            case = replace(case, q_heads=case.kv_heads // 2 * group, kv_heads=case.kv_heads // 2)
        elif case.kv_len > 1 or case.q_len > THIN_QUERIES:
            queries = case.q_len if case.q_len <= THIN_QUERIES else ceil_div(case.q_len, 2)
            case = replace(case, q_len=queries, kv_len=ceil_div(case.kv_len, 2))
        else:
            break
    return case


def _program_cases(path: Path, device: Device) -> list[Case]:
    """Each kind of op at its upper bounds, and with one query where it can decode."""
    cases = []
    for row in survey(path, device):
        case = _case(row)
        cases += [replace(case, q_len=1), case] if row["decode"] else [case]
    if not (cases := [case for case in dict.fromkeys(cases) if case.flops]):
        raise ArgumentError(f"{path} has no attention ops. `vk-sdpa inspect` says more.")
    return cases


def _case(row: dict[str, Any]) -> Case:
    q, k, v = ((1, 1, *row[name])[-4:] for name in "qkv")
    by_name = {dtype.name: dtype for dtype in DTYPES}
    names = row["types"].split("/")
    if not set(names) <= set(by_name):
        raise ArgumentError(f"{row['op']} works on {row['types']}, which vk_sdpa cannot run.")
    sizes = q[0], q[1], k[1], q[2], k[2], q[3], v[3]
    return Case(*sizes, row["causal"], by_name[names[0]], by_name[names[-1]])
