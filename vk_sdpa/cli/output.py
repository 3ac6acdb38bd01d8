"""Tables for people, and JSON for programs."""

import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
DeviceOption = Annotated[str | None, typer.Option(help="An index or part of a name.")]
TARGETS_HELP = "Shapes such as 1,32/8,1x4096,128, names of suites or models, or .pte files."

GAP = "   "  # between columns

Column = list[str]  # a heading and its cells, padded to one width


class Bar:
    """Progress on stderr. Where that is a file or a pipe, each step gets a line instead."""

    def __init__(self, display: Progress, total: int) -> None:
        self._display, self._task = display, display.add_task("", total=total)

    def show(self, step: str) -> None:
        self._display.update(self._task, description=step)
        if self._display.disable:
            typer.echo(f"{self._display.tasks[0].percentage:3.0f}% {step}", err=True)

    def advance(self) -> None:
        self._display.advance(self._task)


@contextmanager
def progress(total: int, first_step: str | None = None) -> Iterator[Bar]:
    console = Console(stderr=True)
    step = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), step
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,  # drawing takes the interpreter from whatever is being timed
        disable=not console.is_terminal,
    ) as display:
        bar = Bar(display, total)
        if first_step:
            bar.show(first_step)
        yield bar


def print_json(document: Any) -> None:
    print(json.dumps(_finite(document), indent=2))


def print_rows(rows: Sequence[Mapping[str, Any]], as_json: bool, title: str | None = None) -> None:
    if as_json:
        print_json(list(rows))
        return
    console = Console()
    width = console.width if console.is_terminal else sys.maxsize
    rule = "-" if console.options.ascii_only else "─"

    def show(line: str, style: str = "") -> None:
        # Only the terminal breaks a long line, so a config can still be copied whole.
        console.print(Text(line.rstrip(), style), soft_wrap=True)

    if title:
        show(title, "bold")
    names = dict.fromkeys(name for row in rows for name in row)
    for number, part in enumerate(_parts([_column(name, rows) for name in names], width)):
        heading, *lines = zip(*part, strict=True)
        if number:
            lines = [cells for cells in lines if any(map(str.strip, cells[1:]))]
            if not lines:
                continue
            show("")
        show(GAP.join(heading), "bold")
        show(rule * min(len(GAP.join(heading)), width))
        for cells in lines:
            show(GAP.join(cells))


def _column(name: str, rows: Sequence[Mapping[str, Any]]) -> Column:
    values = [row.get(name) for row in rows]
    cells = [name.replace("_", " "), *map(_cell, values)]
    pad = str.rjust if any(type(value) in (int, float) for value in values) else str.ljust
    width = max(map(len, cells))
    return [pad(cell, width) for cell in cells]


def _parts(columns: list[Column], width: int) -> list[list[Column]]:
    """Cuts a table that is too wide between its columns. The first one leads every part."""
    parts = [columns[:2]] if columns else []
    for column in columns[2:]:
        if len(GAP.join(each[0] for each in (*parts[-1], column))) > width:
            parts.append([columns[0]])
        parts[-1].append(column)
    return parts


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN, which is the error of a result that was never written."""
    if isinstance(value, Mapping):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
