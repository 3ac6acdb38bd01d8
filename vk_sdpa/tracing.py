"""Notices when torch.compile or torch.export is recording a call, without importing torch."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_traced(q: object = None) -> bool:
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    # torch.export calls us with stand-ins, and the flag that it raises is seen by every thread.
    stand_in = type(q) is not torch.Tensor and isinstance(q, torch.Tensor)
    return bool(
        torch.compiler.is_dynamo_compiling() or (stand_in and torch.compiler.is_compiling())
    )


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under torch.compile the function runs between two graphs. Dynamo cannot follow it inside."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # is_traced would not do: dynamo may pass over this frame, and still enter those below it.
        if sys.modules.get("torch._dynamo") is None:
            return function(*args, **kwargs)
        import vk_sdpa.graph_break

        return vk_sdpa.graph_break.outside_the_graph(function, *args, **kwargs)

    return call
