"""`vk-sdpa explain`"""

from typing import Annotated, Any

import typer

from vk_sdpa.bench.suites import MODELS, SUITES
from vk_sdpa.calls import plan_call
from vk_sdpa.cases import Case
from vk_sdpa.cli.described import AnyDeviceOption, present_or_described
from vk_sdpa.cli.output import JsonOption, print_json
from vk_sdpa.errors import ArgumentError
from vk_sdpa.planning.plan import Plan

MAX_BYTES = 256 << 30  # planning takes time in proportion to the arrays


def explain(
    shape: Annotated[str, typer.Argument(help="A shape such as 1,32/8,1x4096,128,causal.")],
    device: AnyDeviceOption = None,
    config: Annotated[
        str | None, typer.Option(envvar="VK_SDPA_CONFIG", help="Force this config.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show which kernel a shape gets, and why. Runs nothing."""
    case = _one_case(shape)
    case.require_within(MAX_BYTES)
    call = case.call()
    plan = plan_call(present_or_described(device), call, config)
    if as_json:
        print_json(_document(plan))
    else:
        print(plan)


def _one_case(text: str) -> Case:
    """The other targets of bench and tune stand for many shapes."""
    if cases := (SUITES | MODELS).get(text.lower()):
        shapes = "".join(f"\n  {case}" for case in cases)
        raise ArgumentError(f"explain takes one shape. Give one of those of {text}:{shapes}")
    if text.endswith(".pte"):
        raise ArgumentError(
            f"explain takes one shape. `vk-sdpa inspect {text}` shows those of a program."
        )
    return Case.parse(text)


def _document(plan: Plan) -> dict[str, Any]:
    return {
        "problem": str(plan.problem),
        "device": plan.device_name,
        "config": str(plan.config),
        "row": plan.choice.record.name,
        "evidence": plan.choice.record.evidence,
        "copies": list(plan.copies),
        "scratch_bytes": plan.scratch_bytes,
        "candidates": [
            {
                "row": each.record.name,
                "score": each.score,
                "config": str(each.tiling.config if each.tiling else each.record.use),
                "dropped": each.objection or None,
            }
            for each in plan.choice.candidates
        ],
        "dispatches": [
            {
                "kernel": each.kernel.shader,
                "workgroups": each.workgroups,
                "workgroup": each.kernel.workgroup,
            }
            for each in plan.dispatches
        ],
    }
