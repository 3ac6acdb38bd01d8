"""The tuning file, the candidates, and vk-sdpa tune."""

import json
import subprocess
import sys
import warnings
from itertools import cycle
from pathlib import Path

import pytest

import vk_sdpa
from tests.cli.commands import DECODE, invoke, output_of
from vk_sdpa import tuning
from vk_sdpa.bench.candidates import MAX_CANDIDATES, candidates
from vk_sdpa.bench.workload import Workload
from vk_sdpa.cases import Case
from vk_sdpa.planning import routes
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.described import DESCRIBED
from vk_sdpa.planning.selection import choose

VERSION_1 = (Path(__file__).parent / "formats" / "tuning_v1.json").read_text()
EXAMPLE = "Example GPU, Example driver 1.0"
TUNED = "decode:non_gqa,workgroup=64,block_q=1,block_kv=64,team=4,fill=4"


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch, device):
    monkeypatch.setenv("VK_SDPA_TUNING", str(tmp_path / "tuning.json"))
    device.plans.clear()
    yield tmp_path / "tuning.json"
    device.plans.clear()


@pytest.fixture
def own_text(device):
    return VERSION_1.replace(json.dumps(EXAMPLE), json.dumps(device.identity))


@pytest.fixture
def samples(monkeypatch):
    """Gives tune three candidates, and in place of a clock the samples that the test sets."""
    samples = {"base": [1.0], "tile2": [1.0], "non_gqa": [1.0]}

    def offered(problem, info):
        return [routes.tile(problem, info, Config("decode", name)).config for name in samples]

    monkeypatch.setattr("vk_sdpa.bench.tuner.candidates", offered)
    monkeypatch.setattr(
        Workload, "timer", lambda _, config: cycle(samples[config.variant]).__next__
    )
    return samples


def chosen_row(shape):
    return output_of("explain", shape, "--json")["row"]


def test_a_version_1_file_steers_real_calls(file, own_text, device):
    file.write_text(own_text)
    workload = Workload(Case.parse(DECODE), device)

    assert workload.error() < workload.bound
    assert str(device.last_plan.config) == TUNED
    assert "vk-sdpa tune" in str(device.last_plan)
    assert str(file) in output_of("explain", DECODE)


@pytest.mark.parametrize(
    ("shape", "hits"),
    [
        ("1,4/2,1x65,16", True),
        ("1,4/2,1x128,16,causal", True),
        ("2,4/2,33x50,16,causal,f32", True),
        ("2,4/2,33x50,16,f32", False),
        ("1,4/2,1x129,16", False),
        ("1,4/2,1x64,16", False),
        ("1,4/2,2x128,16", False),
        ("1,4/1,1x128,16", False),
        ("1,4/2,1x128,16/8", False),
        ("1,4/2,1x128,16,int8", False),
        ("1,4/2,1x128,16,f32kv", False),
    ],
)
def test_an_entry_serves_nearby_lengths_only(file, own_text, shape, hits):
    file.write_text(own_text)

    assert (chosen_row(shape) == "tuned") == hits


def test_entries_of_another_device_are_not_used(file):
    file.write_text(VERSION_1)

    assert chosen_row(DECODE) != "tuned"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_be_saved_on_windows(file, own_text, encoding):
    file.write_text(own_text, encoding, newline="\r\n")

    assert chosen_row(DECODE) == "tuned"


def test_an_illegal_entry_is_dropped_like_a_row(file, own_text):
    file.write_text(own_text.replace(TUNED, "tiled,workgroup=8192"))

    shown = output_of("explain", DECODE, "--json")

    assert shown["config"].startswith("decode")
    assert shown["candidates"][0]["row"] == "tuned"
    assert "workgroup=8192" in shown["candidates"][0]["dropped"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        pytest.param(VERSION_1[:90], "line", id="cut"),
        pytest.param(VERSION_1.replace('"version": 1', '"version": 2'), "version 2", id="newer"),
        pytest.param(VERSION_1.replace("non_gqa", "fast"), "names no kernel", id="config"),
        pytest.param(VERSION_1.replace("1x128", "128"), "is not a shape", id="shape"),
        pytest.param(VERSION_1.replace('"config"', '"use"'), '"config"', id="field"),
        pytest.param("[]", '"version"', id="list"),
        pytest.param("[" * 100_000, "cannot be used", id="deep"),
    ],
)
def test_a_damaged_file_is_named_once_and_left_intact(file, text, named):
    file.write_text(text)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = [chosen_row(DECODE), chosen_row("1,1,9x9,8")]
    refusal = invoke("tune", DECODE).exception

    assert "tuned" not in rows
    (warning,) = (each.message for each in caught if str(file) in str(each.message))
    assert isinstance(refusal, vk_sdpa.ArgumentError)
    assert named in str(warning)
    assert named in str(refusal)
    assert file.read_text() == text


def test_saving_keeps_other_devices_and_links(file, tmp_path, device):
    target = tmp_path / "shared.json"
    target.write_text(VERSION_1)
    file.symlink_to(target)

    tuning.save(device, Case.parse(DECODE), {"config": "tiled"})

    expected = json.loads(VERSION_1)
    expected["devices"][device.identity] = {"1,4/2,1x128,16": {"config": "tiled"}}
    assert json.loads(target.read_text()) == expected


def test_tuners_that_save_at_once_lose_nothing(file):
    saver = """
import sys, types
from vk_sdpa import tuning
device = types.SimpleNamespace(identity="GPU", plans={})
print(flush=True)
input()
for heads in range(1, 41):
    tuning.save(device, tuning.Case.parse(f"1,{heads},1x16,{sys.argv[1]}"), {"config": "tiled"})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    savers = [subprocess.Popen([sys.executable, "-c", saver, dim], **pipes) for dim in "123"]
    for each in savers:
        each.stdout.readline()
    for each in savers:
        each.stdin.write(b"\n")
    for each in savers:
        each.communicate()

    assert len(json.loads(file.read_text())["devices"]["GPU"]) == 3 * 40


@pytest.mark.parametrize("name", DESCRIBED)
@pytest.mark.parametrize("shape", ["1,32/8,1x4096,128", "1,8,2048x2048,64", "999,4,16x16,8"])
def test_candidates_are_legal_and_start_with_the_table(name, shape):
    info, problem = DESCRIBED[name], Case.parse(shape).call().problem

    found = candidates(problem, info)

    assert found[0] == choose(problem, info).tiling.config
    assert 8 < len(set(found)) == len(found) <= MAX_CANDIDATES
    assert [routes.tile(problem, info, config).config for config in found] == found


def test_every_route_and_variant_comes_before_any_second_tiling():
    found = candidates(Case.parse("9,4/2,8x16,16").call().problem, DESCRIBED["h100"])

    assert {str(config).partition(",")[0] for config in found[:8]} == {
        *("decode:base", "decode:tile2", "decode:non_gqa", "decode:matrix"),
        *("tiled", "matrix", "small", "split"),
    }


def test_tune_saves_a_winner_that_the_next_call_uses(samples, file, device):
    samples["non_gqa"] = [0.5]
    workload = Workload(Case.parse("1,4/2,1x90,16"), device)
    assert workload.plan().variant != "non_gqa"

    (row,) = output_of("tune", DECODE, "--json")

    assert (row["result"], row["timed"], row["default_us"] / row["us"]) == ("saved", 3, 2)
    assert workload.error() < workload.bound
    assert str(device.last_plan.config) == row["config"]
    assert device.last_plan.variant == "non_gqa"
    stored = json.loads(file.read_text())["devices"][device.identity]["1,4/2,1x128,16"]
    assert stored.keys() == json.loads(VERSION_1)["devices"][EXAMPLE]["1,4/2,1x128,16"].keys()


@pytest.mark.parametrize("seconds", [[0.99], [0.5, 0.8, 1.2]], ids=["close", "noisy"])
def test_a_gain_within_the_noise_is_not_saved(samples, file, seconds):
    samples["tile2"] = seconds

    (row,) = output_of("tune", DECODE, "--json")

    assert row["result"] == "default kept"
    assert not file.exists()


def test_an_entry_that_no_longer_wins_is_removed(samples, file, own_text, device):
    file.write_text(own_text)

    output_of("tune", DECODE)

    entries = json.loads(file.read_text())["devices"][device.identity]
    assert list(entries) == ["2,4/2,64x64,16,causal,f32"]


def test_a_fast_but_wrong_config_is_not_saved(samples, file, monkeypatch):
    samples["non_gqa"] = [0.1]
    measured = Workload.error
    monkeypatch.setattr(
        Workload, "error", lambda self, c: 0.1 if c.variant == "non_gqa" else measured(self, c)
    )

    with pytest.warns(vk_sdpa.PerformanceWarning, match="non_gqa.*left out"):
        (row,) = output_of("tune", DECODE, "--json")

    assert (row["result"], row["rejected"]) == ("default kept", 1)
    assert not file.exists()


def test_a_spent_budget_cuts_candidates_and_shapes():
    first, second = output_of("tune", DECODE, "1,4/2,1x900,16", "--budget", 1e-6, "--json")

    assert 2 == first["timed"] < first["candidates"]
    assert second["result"] == "out of time"
