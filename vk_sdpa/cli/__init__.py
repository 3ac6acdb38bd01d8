"""The `vk-sdpa` command."""

import sys
import warnings
from typing import Annotated

import typer

from vk_sdpa.cli.bench import bench
from vk_sdpa.cli.check import build, check
from vk_sdpa.cli.devices import devices
from vk_sdpa.cli.explain import explain
from vk_sdpa.cli.inspect import inspect
from vk_sdpa.cli.run import run
from vk_sdpa.cli.tune import tune
from vk_sdpa.errors import Error

app = typer.Typer(
    help="Scaled-dot-product attention for any Vulkan GPU.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (devices, explain, inspect, run, bench, tune, check):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vk-sdpa {build()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *location, **line: f"vk-sdpa: warning: {message}\n"
    try:
        app()
    except Error as error:
        sys.exit(f"vk-sdpa: {error}")
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"vk-sdpa: {reason}")
