"""Leaves torch.compile's graph for one call. Imported only once dynamo has been."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback

Result = TypeVar("Result")


def outside_the_graph(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    # Asking is quicker than leaving a graph that is not there.
    if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
        return _unwatched(function, *args, **kwargs)
    return function(*args, **kwargs)


def _unwatched(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    return function(*args, **kwargs)


_unwatched = torch.compiler.disable(_unwatched)  # as a decorator it hides the types
