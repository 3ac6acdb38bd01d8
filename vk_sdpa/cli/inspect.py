"""vk-sdpa inspect"""

from pathlib import Path
from typing import Annotated

import typer

from vk_sdpa.cli.described import AnyDeviceOption, present_or_described
from vk_sdpa.cli.output import JsonOption, print_rows
from vk_sdpa.errors import DeviceError
from vk_sdpa.graph.survey import survey


def inspect(
    program: Annotated[Path, typer.Argument(help="A .pte file or a Vulkan delegate blob.")],
    device: AnyDeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the attention ops of any ExecuTorch program, without loading its weights.

    Shapes are upper bounds, in the order batch, heads, length, head size.
    Ops that are alike are listed once, and cache_bytes is their total.
    """
    try:
        chosen = present_or_described(device)
    except DeviceError as error:
        if device is not None:
            raise
        typer.echo(f"vk-sdpa: there are no configs, because {error}", err=True)
        chosen = None
    rows = survey(program, chosen)
    if as_json:
        print_rows(rows, as_json=True)
        return
    if not rows:
        typer.echo(
            "No attention ops. Exporters decompose torch's scaled_dot_product_attention into "
            "matrix products, unless vk_sdpa.executorch.VkSdpaPartitioner keeps it whole."
        )
    # A dozen columns would not fit a terminal, so each kind of op gets a table of its own.
    for row in rows:
        title = f"{row.pop('method')}: {row.pop('count')} x {row.pop('op')}"
        row["cache_bytes"] = f"{row['cache_bytes']:,}"
        fields = [{"field": name, "value": value} for name, value in row.items()]
        print_rows(fields, as_json=False, title=title)
