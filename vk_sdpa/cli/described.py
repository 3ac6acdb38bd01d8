"""The --device of commands that run nothing, which may name a GPU that is not here."""

from dataclasses import replace
from typing import Annotated

import typer

from vk_sdpa.calls import find_device
from vk_sdpa.device.device import Device
from vk_sdpa.errors import ArgumentError, DeviceError
from vk_sdpa.planning.described import DESCRIBED
from vk_sdpa.planning.info import DeviceInfo

NAMES = ", ".join(DESCRIBED)

AnyDeviceOption = Annotated[
    str | None,
    typer.Option(help=f"An index, part of a name, or a device that need not be here: {NAMES}."),
]


def present_or_described(selector: str | None) -> Device | DeviceInfo:
    if info := DESCRIBED.get((selector or "").lower()):
        return replace(info, name=f"{info.name} (described)")
    try:
        return find_device(selector)
    except (ArgumentError, DeviceError) as error:
        raise type(error)(f"{error} Or give --device a described one: {NAMES}.") from error
