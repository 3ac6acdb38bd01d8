"""Recognises attention in a Graph. Five ops and their cache updates become one kind of step."""

from dataclasses import dataclass, field

from vk_sdpa.graph.model import Graph, Op, OpCall, Symbol, Tensor, Value
from vk_sdpa.graph.reading import damaged

Integer = int | Symbol | Tensor  # a Tensor here holds one element

_ATTENTION_OPS = (Op.SDPA, Op.VULKAN_SDPA, Op.CUSTOM_SDPA, Op.SDPA_WITH_KV_CACHE, Op.QUANTIZED_SDPA)
_DESCRIBED_BUT_NOT_RUN = (Op.QUANTIZED_SDPA, Op.UPDATE_RING_CACHE)


@dataclass(frozen=True)
class Update:
    """New keys and values, and where in the caches they go."""

    k: Tensor
    v: Tensor
    position: Integer


@dataclass(frozen=True, kw_only=True)
class Attention:
    op: Op
    q: Tensor
    k: Tensor
    v: Tensor
    result: Tensor
    heads_first: bool  # [batch, heads, length, head_dim]; otherwise length comes before heads
    cached: bool  # k and v are caches, which outlive the run
    update: Update | None  # precedes the attention
    position: Integer | None  # of the first query among the keys, for llama's ops
    mask: Tensor | None
    causal: bool
    scale: float | None


@dataclass
class Recipe:
    """The OpCalls among the steps compute integers."""

    steps: list[Attention | OpCall] = field(default_factory=list)
    foreign_ops: set[str] = field(default_factory=set)

    @property
    def attentions(self) -> list[Attention]:
        return [step for step in self.steps if isinstance(step, Attention)]

    @property
    def cache_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(dict.fromkeys((step.k, step.v) for step in self.attentions if step.cached))

    @property
    def operands(self) -> set[Tensor]:
        values = (value for step in self.steps for value in operands(step))
        return {value for value in values if isinstance(value, Tensor)}


def operands(step: Attention | OpCall) -> list[Value]:
    """What a step reads on the host, which leaves out its caches."""
    if isinstance(step, OpCall):
        return list(step.args.values())
    values: list[Value] = [step.q, step.position, step.mask]
    if step.update:
        values += [step.update.k, step.update.v, step.update.position]
    return values if step.cached else [*values, step.k, step.v]


def make_recipe(graph: Graph) -> Recipe:
    return _Recogniser(graph).recipe


def is_integer(value: Value) -> bool:
    if isinstance(value, Tensor):
        return value.dtype.kind == "i" and value.nbytes == value.dtype.itemsize
    return type(value) is int or isinstance(value, Symbol)


class _Recogniser:
    def __init__(self, graph: Graph) -> None:
        self.recipe = Recipe(foreign_ops=set(graph.foreign_ops))
        self._caches = {call.args["cache"] for call in graph.calls if "cache" in call.args}
        self._caches |= {
            call.args[key]
            for call in graph.calls
            if call.op is Op.SDPA_WITH_KV_CACHE
            for key in ("k", "v")
        }
        self._pending: dict[Value, OpCall] = {}  # updates that wait for the op that reads the cache
        for call in graph.calls:
            self._add(call)
        if self._pending:
            self._refuse(Op.UPDATE_CACHE, "apart from an attention on its K and V")

    def _add(self, call: OpCall) -> None:
        if call.op in _DESCRIBED_BUT_NOT_RUN:
            self.recipe.foreign_ops.add(call.op.torch_name)
        if call.op is Op.UPDATE_CACHE:
            if call.args["cache"] in self._pending:
                self._refuse(call.op, "twice in a row on one cache")
            self._pending[call.args["cache"]] = call
        elif call.op in _ATTENTION_OPS:
            self.recipe.steps.append(self._attention(call))
        elif is_integer(call.result) and type(call.result) is not int:
            self.recipe.steps.append(call)
        elif call.op not in _DESCRIBED_BUT_NOT_RUN:
            self._refuse(call.op, "with a result that is no integer")

    def _attention(self, call: OpCall) -> Attention:
        op, args = call.op, call.args
        q, k, v = (_tensor(call, key) for key in ("q", "k", "v"))
        result = call.result
        ranks = (2, 3, 4) if op is Op.SDPA else (4,)
        if not isinstance(result, Tensor) or not (
            len(q.shape) == len(k.shape) == len(v.shape) == len(result.shape) in ranks
        ):
            raise damaged(f"{op.torch_name} maps q {q}, k {k} and v {v} to {result}")
        causal, scale = args.get("causal", False), args.get("scale")
        # Exporters merge equal scalars, so a float may be stored as an int.
        if not isinstance(causal, bool) or not isinstance(scale, int | float | None):
            raise damaged(f"{op.torch_name} has is_causal={causal} and scale={scale}")
        if args.get("dropout", 0) != 0:
            self._refuse(op, "with dropout")
        return Attention(
            op=op,
            q=q,
            k=k,
            v=v,
            result=result,
            heads_first=bool(args.get("heads_first", "position" not in args)),
            cached="position" in args and k in self._caches and v in self._caches,
            update=self._update(call) if "position" in args else None,
            position=_integer(call, "position") if "position" in args else None,
            mask=None if args["mask"] is None else _tensor(call, "mask"),
            causal=causal,
            scale=None if scale is None else float(scale),
        )

    def _update(self, call: OpCall) -> Update | None:
        k, v = call.args["k"], call.args["v"]
        if call.op is Op.SDPA_WITH_KV_CACHE:
            if k in self._pending or v in self._pending:
                self._refuse(Op.UPDATE_CACHE, f"before {call.op.torch_name}")
            # Its length argument is ignored: the stock exporter writes 1 for any length.
            return Update(_new(call, "new_k"), _new(call, "new_v"), _integer(call, "position"))
        if k is v or k not in self._pending or v not in self._pending:
            return None
        of_k, of_v = self._pending.pop(k), self._pending.pop(v)
        if of_k.args["position"] != of_v.args["position"]:
            self._refuse(Op.UPDATE_CACHE, "with separate positions for K and V")
        return Update(_new(of_k, "new"), _new(of_v, "new"), _integer(of_k, "position"))

    def _refuse(self, op: Op, circumstance: str) -> None:
        self.recipe.foreign_ops.add(f"{op.torch_name} {circumstance}")


def _tensor(call: OpCall, key: str) -> Tensor:
    value = call.args[key]
    if not isinstance(value, Tensor):
        raise damaged(f"the {key} of {call.op.torch_name} is {value}, not a tensor")
    return value


def _new(call: OpCall, key: str) -> Tensor:
    tensor = _tensor(call, key)
    if len(tensor.shape) != 4:
        raise damaged(f"{call.op.torch_name} writes a {tensor} to a cache")
    return tensor


def _integer(call: OpCall, key: str) -> Integer:
    value = call.args[key]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, Integer) or not is_integer(value):
        raise damaged(f"the {key} of {call.op.torch_name} is {value}, not an integer")
    return value
