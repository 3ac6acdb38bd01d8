"""vk-sdpa explain and inspect, on present and described devices."""

import json

import pytest

from tests.cli.commands import DECODE, output_of, without_a_driver
from tests.graph.cases import PROGRAMS
from vk_sdpa.bench.workload import Workload
from vk_sdpa.cases import Case
from vk_sdpa.planning.described import DESCRIBED


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1, 32/8, 1 \N{MULTIPLICATION SIGN} 4096, 128", "1,32/8,1x4096,128"),
        ("2,4,8X8,192/128,BF16,causal", "2,4/4,8x8,192/128,causal,bf16"),
        ("1,4/1,1x9,8,int8,f32", "1,4/1,1x9,8,f32,int8"),
    ],
)
def test_shapes_are_read_as_people_type_them(typed, meant):
    assert str(Case.parse(typed)) == meant


@pytest.mark.parametrize("shape", [DECODE, "1,4/2,1x5000,16,int8", "3,4/2,70x90,24,causal,bf16"])
def test_explain_gives_the_plan_of_a_real_call(device, shape):
    plan = Workload(Case.parse(shape), device).request(None).explain()

    shown = output_of("explain", shape, "--json")

    assert (shown["config"], shown["scratch_bytes"]) == (str(plan.config), plan.scratch_bytes)
    assert [(each["kernel"], each["workgroups"]) for each in shown["dispatches"]] == [
        (each.kernel.shader, each.workgroups) for each in plan.dispatches
    ]
    assert output_of("explain", shape) == f"{plan}\n"


def test_explain_says_why_a_candidate_was_dropped():
    shown = output_of("explain", "1,8,512x512,64,f32", "--device", "H100", "--json")

    dropped = [each for each in shown["candidates"] if each["config"].startswith("matrix")]
    assert dropped
    assert all("f32" in each["dropped"] for each in dropped)


@pytest.mark.parametrize("name", DESCRIBED)
def test_explain_plans_for_every_described_device(name):
    shown = output_of("explain", "1,32/8,512x512,128,causal", "--device", name, "--json")

    assert shown["device"] == f"{DESCRIBED[name].name} (described)"
    assert max(each["workgroup"] for each in shown["dispatches"]) <= DESCRIBED[name].max_invocations


def test_explain_needs_no_driver_for_a_described_device():
    described = without_a_driver("explain", DECODE, "--device", "adreno-740")
    present = without_a_driver("explain", DECODE)

    assert described.returncode == 0
    assert "config    decode:tile2" in described.stdout
    assert present.returncode == 1
    assert "adreno-740" in present.stderr
    assert "Traceback" not in present.stderr


def test_inspect_needs_no_driver():
    arguments = "inspect", PROGRAMS / "format_v1.pte", "--json"
    described = without_a_driver(*arguments, "--device", "adreno-740")
    unnamed = without_a_driver(*arguments)
    explained = output_of("explain", "1,8/2,1x16,64,causal,f32", "--device", "adreno-740", "--json")

    assert described.returncode == unnamed.returncode == 0
    (row,) = json.loads(described.stdout)
    assert row["decode"] == explained["config"]
    assert json.loads(unnamed.stdout) == [row | {"prefill": "no device", "decode": "no device"}]
    assert "no configs, because no Vulkan" in unnamed.stderr
    assert "adreno-740" in unnamed.stderr
