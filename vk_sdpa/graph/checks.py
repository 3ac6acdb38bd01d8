"""Decides, before any memory is taken, whether a graph can run."""

from vk_sdpa.errors import ProgramError
from vk_sdpa.graph.model import Graph, Symbol, Tensor, Value
from vk_sdpa.graph.reading import damaged
from vk_sdpa.graph.recipe import Attention, Recipe, operands
from vk_sdpa.planning.view import BOOL, FLOATS

_MAX_OPS_NAMED = 24


def check_runnable(graph: Graph, recipe: Recipe, max_bytes: int) -> None:
    _check_ops(graph, recipe)
    for attention in recipe.attentions:
        _check_tensors(attention)
    _check_data_flow(graph, recipe)
    stored = [tensor for pair in recipe.cache_pairs for tensor in pair]
    stored += [tensor for tensor in recipe.operands if tensor.read]
    if (needed := sum(tensor.nbytes for tensor in stored)) > max_bytes:
        raise ProgramError(
            f"the program's caches and constants take {needed:,} bytes, over the limit of "
            f"{max_bytes:,}. If that size is intended, pass a larger max_bytes to vk_sdpa.load."
        )


def _check_ops(graph: Graph, recipe: Recipe) -> None:
    if names := sorted(recipe.foreign_ops):
        if len(names) > _MAX_OPS_NAMED:
            names[_MAX_OPS_NAMED:] = [f"and {len(names) - _MAX_OPS_NAMED} more"]
        remedy = (
            "Its attention is already delegated to vk_sdpa, so"
            if graph.uses_our_backend
            else "Export it with vk_sdpa.executorch.VkSdpaPartitioner, and"
        )
        raise ProgramError(
            f"vk_sdpa runs attention alone, and the program also has: {', '.join(names)}. "
            f"{remedy} run it on ExecuTorch's runtime after vk_sdpa.executorch.register()."
        )
    if not recipe.attentions:
        raise ProgramError("the program has no attention op. `vk-sdpa inspect` lists those it has.")


def _check_tensors(step: Attention) -> None:
    name, q, k, v = step.op.torch_name, step.q, step.k, step.v
    for tensor in (q, k, v, *((step.update.k, step.update.v) if step.update else ())):
        if tensor.dtype not in FLOATS:
            raise ProgramError(
                f"{name} takes a {tensor}. Export it in float32, float16 or bfloat16."
            )
    if (mask := step.mask) and not (mask.shape and mask.dtype in (*FLOATS, BOOL)):
        raise damaged(f"{name} has the mask {mask}")
    if v.shape[-1] != step.result.shape[-1] or q.dtype != step.result.dtype:
        raise damaged(f"{name} maps q {q} and v {v} to {step.result}")
    if step.cached and (k.shape[:3] != v.shape[:3] or k.dtype != v.dtype or 0 in k.shape + v.shape):
        raise damaged(f"{name} has the caches {k} and {v}")


def _check_data_flow(graph: Graph, recipe: Recipe) -> None:
    if not all(isinstance(value, Tensor | Symbol) for value in graph.inputs):
        raise ProgramError("the program has an input that is neither a tensor nor an integer")
    caches = [tensor for pair in recipe.cache_pairs for tensor in pair]
    if len(set(caches)) != len(caches):
        raise ProgramError("the program pairs one cache with several others, or with itself")

    results: set[Value] = {step.result for step in recipe.steps}
    if not (results | set(graph.inputs) | recipe.operands).isdisjoint(caches):
        raise ProgramError(
            "the program passes a KV cache in, or reads it outside attention, and vk_sdpa keeps "
            "caches on the device. Export them as buffers of the module."
        )
    known = set(graph.inputs)
    for step in recipe.steps:
        for value in operands(step):
            if _is_variable(value) and value not in known:
                raise damaged(f"{step.op.torch_name} reads a {value} that nothing has written")
        known.add(step.result)

    attended = {step.result for step in recipe.attentions}
    if len(attended.intersection(graph.outputs)) != len(graph.outputs):
        raise ProgramError("each output of the program must be the result of its own attention op")


def _is_variable(value: Value) -> bool:
    return isinstance(value, Symbol) or (isinstance(value, Tensor) and not value.read)
