"""vk-sdpa check."""

import json

import pytest

from tests.cli.commands import invoke
from vk_sdpa.bench.candidates import ROUTES
from vk_sdpa.bench.trials import trials_of


def test_check_covers_every_route_and_type():
    trials = [trial for config in ROUTES for trial in trials_of(config)]
    decode = "decode:base", "decode:tile2", "decode:non_gqa", "decode:matrix"

    assert {(str(trial.config), trial.case.kv_dtype.name) for trial in trials} == {
        (route, dtype)
        for route in (*decode, "tiled", "matrix", "small", "split")
        for dtype in ("float32", "float16", "bfloat16", "int8")
    }


@pytest.mark.parametrize("stored", [True, False])
def test_check_runs_kernels_whatever_verdict_is_stored(driver, monkeypatch, stored):
    driver.miscompiled = ("small",) if stored else ()
    monkeypatch.setattr("vk_sdpa.verify.verdict", lambda *arguments: stored)

    result = invoke("check", "--config", "small", "--json")

    rows = json.loads(result.stdout)["results"]
    assert [row["verdict"] for row in rows] == ["FAILED" if stored else "ok"] * 5
    assert all(row["config"].startswith("small,") for row in rows)
    assert result.exit_code == stored


def test_check_reports_a_refused_shader_with_the_system(driver, device):
    driver.refused = ("small",)

    result = invoke("check", "--config", "small")

    assert result.exit_code == 1
    for expected in device.info.name, device.info.driver, "could not compile small", "5 FAILED":
        assert expected in result.stdout
