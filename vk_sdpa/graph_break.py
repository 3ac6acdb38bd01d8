"""Leaves torch.compile's graph for one call. Imported only once dynamo has been."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback


def dynamo_is_watching() -> bool:
    """Asking is quicker than leaving a graph that is not there."""
    return torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_the_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
