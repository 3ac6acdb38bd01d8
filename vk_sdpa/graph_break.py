"""Leaves torch.compile's graph for one call. Imported only once dynamo has been."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback

Result = TypeVar("Result")


def dynamo_is_watching() -> bool:
    """Asking is quicker than leaving a graph that is not there."""
    return torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None


def outside_the_graph(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    return function(*args, **kwargs)


outside_the_graph = torch.compiler.disable(outside_the_graph)  # as a decorator it hides the types
