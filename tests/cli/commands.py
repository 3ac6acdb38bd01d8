"""Runs vk-sdpa for the tests."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from vk_sdpa.cli import app

DECODE = "1,4/2,1x100,16"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def output_of(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, repr(result.exception)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def without_a_driver(*arguments):
    nowhere = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), os.devnull)
    command = [sys.executable, "-m", "vk_sdpa.cli", *arguments]
    return subprocess.run(command, env=os.environ | nowhere, capture_output=True, text=True)
