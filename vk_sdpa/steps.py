"""Which of a cache's calls may be repeated without their checks."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from vk_sdpa import host
from vk_sdpa.calls import Request
from vk_sdpa.device.array import DeviceArray
from vk_sdpa.planning.plan import STEP_INPUTS, Plan
from vk_sdpa.planning.problem import shortest_in_bucket
from vk_sdpa.store import Layout

PLAIN = (type(None), bool, int, float, str, tuple)  # options that a key can hold as they are
Key = tuple[Hashable, Hashable, int]  # a kind of call, what the cache holds, and its bucket


class Step:
    """A call that passed every check. Those like it, on any cache, go straight to its plan."""

    __slots__ = (
        "commands",
        "is_packed",
        "is_plain",
        "key",
        "layout",
        "longest",
        "new_tokens",
        "plan",
        "shortest",
    )

    def __init__(self, key: Key, plan: Plan, new_tokens: int, length: int, layout: Layout) -> None:
        self.key, self.plan, self.new_tokens, self.layout = key, plan, new_tokens, layout
        # The lengths that it may bring a cache to.
        self.shortest, self.longest = shortest_in_bucket(length), plan.problem.kv_len
        commands = self.commands = plan.commands
        uploads, downloads = commands.uploads.values(), commands.downloads.values()
        # Whether q and any new k and v are all that goes up, and none of them is broadcast.
        self.is_plain = (
            bool(commands.stages)
            and commands.uploads.keys() == ({*STEP_INPUTS} if new_tokens else {"q"})
            and all(view.unbroadcast() == view for view in uploads)
        )
        self.is_packed = self.is_plain and all(view.is_packed for view in (*uploads, *downloads))


def options_key(options: dict[str, Any]) -> tuple[Any, ...]:
    """The values come with their types, since True, 1 and 1.0 are equal.

    The types are first, so that comparing keys stops before it meets an array.
    """
    values = options.values()
    return *options, *map(type, values), *values


def repeatable_plan(
    request: Request, given: dict[str, Any], options: dict[str, Any]
) -> Plan | None:
    """A call's plan, if it ran whole, on its arguments as given, and returned one array."""
    repeats = (
        # On the device, these may share memory with the cache or with q.
        not any(isinstance(given.get(name), DeviceArray) for name in ("new_k", "new_v", "out"))
        # Tensors have a key only if all of them can be taken as they are.
        and (
            host.is_tensor(given["q"]) or all(x is request.arrays.get(n) for n, x in given.items())
        )
        and all(isinstance(value, PLAIN) for value in options.values())
        and options.get("config", request.options.config) == request.options.config
        and not request.options.return_lse
        and not request.arrays.keys() & {"sinks", "slopes", "lengths"}
    )
    return request.whole_plan if repeats else None
