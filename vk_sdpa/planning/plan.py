"""A plan: everything that a device needs to run a call, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from vk_sdpa.planning.config import Config
from vk_sdpa.planning.job import Kernel
from vk_sdpa.planning.numbers import power_of_two
from vk_sdpa.planning.problem import Problem
from vk_sdpa.planning.selection import Choice
from vk_sdpa.planning.view import View

PARAMETERS_BUFFER, SCRATCH_BUFFER, STATUS_BUFFER = "parameters", "scratch", "status"
EXTRAS_BUFFER = "extras"
STEP_INPUTS = "q", "new_k", "new_v"  # all that a plain step of a cache uploads
PRINTED_DISPATCHES = 12
MAX_LIGHT_FLOPS = 5e8  # 25 ms at a slow GPU's 20 GFLOP/s


class Binding(NamedTuple):
    buffer: str
    start: int  # in bytes; it runs as far as the buffer and the device allow


class Dispatch(NamedTuple):
    kernel: Kernel
    bindings: tuple[Binding | None, ...]
    workgroups: int
    job: int  # index in the parameters


Stages = tuple[tuple[Dispatch, ...], ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Commands:
    """Stages run in order, and the dispatches of one stage may run together."""

    stages: Stages
    flops: tuple[float, ...]  # of each job, or its bytes where it only moves data
    may_skip_work: bool  # a mask or lengths can make the real work far less than `flops`
    parameters: bytes
    uploads: dict[str, View]  # where each host array goes
    zeros: tuple[View, ...]  # cleared before each call
    downloads: dict[str, View]  # where each host result comes from
    resident: tuple[str, ...]  # buffers that are the caller's DeviceArrays of that name
    sizes: dict[str, int]  # bytes of each other buffer
    results: dict[str, View] = field(default_factory=dict)  # arrays to make for the caller
    pads_grids: bool = False  # so that prompts of many lengths share a recording

    @cached_property
    def recorded_stages(self) -> Stages:
        """For a recording of the whole call. Kernels pass over the workgroups that only pad."""
        if not self.pads_grids:
            return self.stages
        return tuple(
            tuple(each._replace(workgroups=power_of_two(each.workgroups)) for each in stage)
            for stage in self.stages
        )

    @cached_property
    def is_light(self) -> bool:
        return sum(self.flops) < MAX_LIGHT_FLOPS


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """How an attention call runs. Print it to see why."""

    problem: Problem
    device_name: str
    choice: Choice
    copies: tuple[str, ...]  # the arrays that kernels cannot use as they lie
    commands: Commands

    @property
    def config(self) -> Config:
        return self.choice.tiling.config

    @cached_property
    def route(self) -> str:
        return self.config.route

    @property
    def variant(self) -> str | None:
        return self.config.variant

    @property
    def dispatches(self) -> list[Dispatch]:
        return [dispatch for stage in self.commands.stages for dispatch in stage]

    @property
    def scratch_bytes(self) -> int:
        """Device memory beyond the call's own arrays."""
        sizes = self.commands.sizes.items()
        return sum(size for name, size in sizes if name.endswith(SCRATCH_BUFFER))

    def __str__(self) -> str:
        record = self.choice.record
        lines = [
            f"problem   {self.problem}",
            f"device    {self.device_name}",
            f"config    {self.config}",
            f"because   {record.name}: {record.evidence}",
            f"copies    {', '.join(self.copies) or 'none'}",
            f"scratch   {self.scratch_bytes:,} bytes",
            "candidates",
            *_candidate_lines(self.choice),
            "dispatches",
            *_dispatch_lines(self.dispatches),
        ]
        return "\n".join(lines)


def _candidate_lines(choice: Choice) -> Iterator[str]:
    width = max(len(each.record.name) for each in choice.candidates)
    for each in choice.candidates:
        mark = "*" if each.record is choice.record else " "
        verdict = each.tiling.config if each.tiling else f"dropped: {each.objection}"
        yield f"  {mark} {each.score:4}  {each.record.name:{width}}  {verdict}"


def _dispatch_lines(dispatches: list[Dispatch]) -> Iterator[str]:
    for each in dispatches[:PRINTED_DISPATCHES]:
        yield f"    {each.kernel.shader:16} {each.workgroups:7} x {each.kernel.workgroup}"
    if len(dispatches) > PRINTED_DISPATCHES:
        yield f"    and {len(dispatches) - PRINTED_DISPATCHES} more"
