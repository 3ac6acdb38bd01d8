"""Reads the examples out of the docs, and runs their command lines in this process."""

import re
import runpy
import shlex
import sys
import warnings
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from tests.helpers import ROOT
from vk_sdpa.cli import main

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def text_of(page, heading=None):
    """A whole page, or what lies between a heading and the next."""
    text = (ROOT / page).read_text()
    return text if heading is None else re.split("\n##+ ", text.split(f"# {heading}\n")[1])[0]


def blocks(text, language):
    return [code for kind, code in FENCED.findall(text) if kind == language]


def spans(text):
    """The code within prose and tables."""
    return [" ".join(span.split()) for span in re.findall("`([^`]+)`", FENCED.sub("", text))]


def table(text):
    """The cells of each row, below the heading."""
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows[2:]]


def command_lines(text):
    typed = [line for code in blocks(text, "sh") for line in code.splitlines()]
    shown = [line for code in blocks(text, "console") for line in re.findall(r"(?m)^\$ (.*)", code)]
    return [line for each in typed + shown if (line := each.partition("#")[0].strip())]


def run_python(text):
    """Runs the examples as one program, and returns its variables."""
    variables = {"__name__": "example"}
    exec("\n".join(blocks(text, "python")), variables)
    return variables


def run_line(line):
    """Runs `vk-sdpa ...` or `python SCRIPT ...`, and returns what it prints. A failure exits."""
    command, _, file = line.partition(" > ")
    program, *arguments = shlex.split(command)
    argv = arguments if program == "python" else [program, *arguments]
    with (
        patch.object(sys, "argv", argv),
        patch("warnings.formatwarning", warnings.formatwarning),  # which vk-sdpa replaces
        redirect_stdout(StringIO()) as printed,
    ):
        try:
            if program == "python":
                runpy.run_path(str(ROOT / argv[0]), run_name="__main__")
            else:
                main()
        except SystemExit as stopped:
            if stopped.code:
                raise
    if file:
        Path(file).write_text(printed.getvalue())
    return printed.getvalue()
