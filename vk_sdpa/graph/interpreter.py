"""Runs a Graph: its attention on the device, and its integer arithmetic on the host."""

from collections.abc import Callable, Sequence
from typing import Any

from vk_sdpa.cache import KVCache
from vk_sdpa.calls import DeviceLike, find_device
from vk_sdpa.errors import ArgumentError, ProgramError
from vk_sdpa.graph.checks import check_runnable
from vk_sdpa.graph.model import Graph, HostArray, Op, OpCall, Tensor, Value
from vk_sdpa.graph.recipe import Attention, make_recipe
from vk_sdpa.operators import attention

DEFAULT_MAX_BYTES = 16 << 30

# Given an attention's result and its shape on this run, returns the array that receives it.
Allocate = Callable[[Tensor, tuple[int, ...]], HostArray]

# What each Tensor and Symbol holds on this run. Literals are absent, and stand for themselves.
Values = dict[Value, Any]

_INTEGER_OPS: dict[Op, Callable[..., Any]] = {
    Op.SIZE: lambda tensor, axis: tensor.shape[_as_int(axis)],
    Op.SELECT: lambda tensor, axis, index: tensor.take(_as_int(index), _as_int(axis)),
    Op.ITEM: lambda tensor: tensor,
    Op.ADD: lambda a, b: _as_int(a) + _as_int(b),
    Op.SUB: lambda a, b: _as_int(a) - _as_int(b),
    Op.MUL: lambda a, b: _as_int(a) * _as_int(b),
    Op.FLOORDIV: lambda a, b: _as_int(a) // _as_int(b),
}


class Interpreter:
    """Owns the KV caches of one loaded graph. Once made, neither of them holds the file."""

    def __init__(
        self,
        graph: Graph,
        device: DeviceLike = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        recipe = make_recipe(graph)
        check_runnable(graph, recipe, max_bytes)
        self._graph = graph
        self._steps = recipe.steps
        self._device = find_device(device)
        self._constants: Values = {
            tensor: tensor.read().copy() for tensor in recipe.operands if tensor.read
        }
        self._initial_contents = {(k, v): _initial_contents(k, v) for k, v in recipe.cache_pairs}
        graph.release_source()
        self._caches: dict[Tensor, KVCache] = {}
        self.reset()

    def reset(self) -> None:
        for (k, v), contents in self._initial_contents.items():
            batch, capacity, heads, head_dim = k.shape
            self._caches[k] = cache = KVCache(
                batch,
                heads,
                head_dim,
                value_dim=v.shape[3],
                dtype=k.dtype,
                capacity=capacity,
                device=self._device,
            )
            if contents:
                cache.append(*contents)

    def run(self, inputs: Sequence[Any], allocate: Allocate) -> Values:
        values = self._constants.copy()
        values.update(zip(self._graph.inputs, inputs, strict=True))
        for step in self._steps:
            if isinstance(step, OpCall):
                values[step.result] = _compute_integer(step, values)
                continue
            q = values[step.q]
            values[step.result] = out = allocate(step.result, q.shape[:-1] + step.v.shape[-1:])
            if step.heads_first:
                self._attend_heads_first(step, values, q, out)
            else:
                self._attend_at_position(step, values, q.swapaxes(1, 2), out.swapaxes(1, 2))
        return values

    def _attend_heads_first(
        self, step: Attention, values: Values, q: HostArray, out: HostArray
    ) -> None:
        to_4d = (None,) * (4 - q.ndim)
        attention(
            q[to_4d],
            values[step.k][to_4d],
            values[step.v][to_4d],
            mask=values.get(step.mask),
            causal="top_left" if step.causal else False,
            scale=step.scale,
            out=out[to_4d],
            device=self._device,
        )

    def _attend_at_position(
        self, step: Attention, values: Values, q: HostArray, out: HostArray
    ) -> None:
        """llama's ops see the keys up to the last query, unless a mask alone says which to see."""
        mask, causal, scale = values.get(step.mask), step.causal, step.scale
        end = capacity = (step.k if step.cached else values[step.k]).shape[1]
        if causal or mask is None:
            end = _start(step.position, values, q.shape[2], capacity) + q.shape[2]
            mask = None if mask is None else mask[..., :end]

        if not step.cached:
            k, v = (values[tensor][:, :end].swapaxes(1, 2) for tensor in (step.k, step.v))
            attention(q, k, v, mask=mask, causal=causal, scale=scale, out=out, device=self._device)
            return

        cache = self._caches[step.k]
        if update := step.update:
            k, v = values[update.k].swapaxes(1, 2), values[update.v].swapaxes(1, 2)
            start = _start(update.position, values, k.shape[2], capacity)
            cache.seek(start)
            if start + k.shape[2] == end:
                cache.attend(q, k, v, mask=mask, causal=causal, scale=scale, out=out)
                return
            cache.append(k, v)
        cache.seek(end)
        cache.attend(q, mask=mask, causal=causal, scale=scale, out=out)


def _initial_contents(*caches: Tensor) -> list[HostArray]:
    """K and V as KVCache takes them, or nothing if both start at zero."""
    stored = [cache.read() if cache.read else cache.zeros() for cache in caches]
    if not any(cache.read and data.any() for cache, data in zip(caches, stored, strict=True)):
        return []
    return [data.swapaxes(1, 2).copy() for data in stored]


def _start(position: Value, values: Values, length: int, capacity: int) -> int:
    start = _as_int(values.get(position, position))
    if not 0 <= start <= capacity - length:
        raise ArgumentError(
            f"{length} token(s) at position {start} do not fit the program's {capacity} "
            "positions. Start again at position 0, or export with a longer context."
        )
    return start


def _compute_integer(call: OpCall, values: Values) -> int:
    args = [values.get(arg, arg) for arg in call.args.values()]
    try:
        result = _as_int(_INTEGER_OPS[call.op](*args))
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ProgramError(f"{call.op.torch_name} failed on these inputs: {error}") from error
    if result.bit_length() > 63:
        raise ProgramError(f"{call.op.torch_name} overflowed 64 bits on these inputs")
    return result


def _as_int(value: Any) -> int:
    """Older programs pass a position as a tensor of one element."""
    return value if type(value) is int else int(value.item() if hasattr(value, "item") else value)
