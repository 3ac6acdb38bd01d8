"""How commands print their tables."""

import io
import sys
from functools import partial

import pytest
from rich.console import Console

from tests.cli.commands import output_of
from vk_sdpa.cli.output import print_rows


@pytest.fixture
def narrow_terminal(monkeypatch):
    terminal = partial(Console, force_terminal=True, color_system=None, width=80, height=24)
    monkeypatch.setattr("vk_sdpa.cli.output.Console", terminal)


@pytest.mark.usefixtures("narrow_terminal")
def test_a_narrow_terminal_gets_a_table_in_parts_and_every_cell_whole(capsys):
    rows = [
        {"#": 1, "name": "n" * 60, "us": 2.5, "config": "c" * 90, "note": None},
        {"#": 2, "name": "m", "us": 1234.0, "config": None, "note": None},
    ]

    print_rows(rows, as_json=False)

    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["#", "name", "us"],
        ["─" * 72],
        ["1", "n" * 60, "2.5"],
        ["2", "m", "1,234"],
        [],
        ["#", "config"],
        ["─" * 80],
        ["1", "c" * 90],
    ]


@pytest.mark.usefixtures("narrow_terminal")
def test_a_narrow_terminal_shows_the_names_of_a_device_whole(device):
    table = output_of("devices")

    assert device.info.name in table
    assert device.info.driver in table


def test_a_file_gets_one_line_for_each_row_in_its_own_encoding(monkeypatch):
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", file)

    print_rows([{"a": "x" * 200, "b": 1, "c": None}], as_json=False)

    file.seek(0)
    assert file.read().splitlines()[1:] == ["-" * 208, "x" * 200 + "   1"]
