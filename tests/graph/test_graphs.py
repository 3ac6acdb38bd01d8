"""Graphs that today's exporters rarely write, built here and passed through the blob format."""

import numpy as np
import pytest

from tests.graph import cases
from tests.graph.cases import CACHE_SHAPE, HEAD_DIM, KV_HEADS, MAX_LENGTH, Q_HEADS
from tests.helpers import assert_close
from vk_sdpa.errors import ProgramError
from vk_sdpa.graph import load
from vk_sdpa.graph.blob_writer import write_blob
from vk_sdpa.graph.model import Graph, Op, OpCall, Symbol, Tensor
from vk_sdpa.graph.survey import survey


def tensor(*shape):
    return Tensor(shape=shape, dtype=np.dtype(np.float32))


def call(op, *args, result):
    return OpCall(op, dict(zip(op.parameters, args, strict=True)), result)


class Layer:
    """The parts of a cached layer whose position is an integer input, as before executorch 1.1."""

    def __init__(self, cache_shape=CACHE_SHAPE):
        self.q = tensor(1, MAX_LENGTH, Q_HEADS, HEAD_DIM)
        self.k, self.v = (tensor(1, MAX_LENGTH, KV_HEADS, HEAD_DIM) for _ in "kv")
        self.keys, self.values = tensor(*cache_shape), tensor(*cache_shape)
        self.position = Symbol()
        self.updates = [
            call(Op.UPDATE_CACHE, new, cache, self.position, result=tensor(1))
            for new, cache in [(self.k, self.keys), (self.v, self.values)]
        ]

    def attend(self, **changes):
        args = {"q": self.q, "k": self.keys, "v": self.values, "position": self.position}
        args |= {"mask": None, "dropout": 0, "causal": True, "scale": None} | changes
        return OpCall(Op.CUSTOM_SDPA, args, tensor(*self.q.shape))

    def blob(self, *calls, inputs=()):
        outputs = [step.result for step in calls if step.op is Op.CUSTOM_SDPA]
        inputs = [self.q, self.k, self.v, self.position, *inputs]
        return write_blob(Graph(inputs, outputs, list(calls)))


@pytest.mark.parametrize("as_position", [int, np.atleast_1d])
def test_an_integer_input_may_be_an_int_or_a_tensor(as_position):
    layer = Layer()
    program = load(layer.blob(*layer.updates, layer.attend(scale=1)))
    for (q, k, v, (position,)), expected in cases.generation(scale=1.0):
        assert_close(program.run(q, k, v, as_position(position))[0], expected, np.float32)


def test_positions_may_be_computed():
    layer = Layer()
    length, end, doubled, halved, start = (Symbol() for _ in range(5))
    arithmetic = [
        call(Op.SIZE, layer.q, 1, result=length),
        call(Op.ADD, layer.position, length, result=end),
        call(Op.MUL, end, 2, result=doubled),
        call(Op.FLOORDIV, doubled, 2, result=halved),
        call(Op.SUB, halved, length, result=start),
    ]
    program = load(layer.blob(*arithmetic, *layer.updates, layer.attend(position=start)))
    for inputs, expected in cases.generation():
        assert_close(program.run(*inputs)[0], expected, np.float32)


def test_two_ops_may_share_caches():
    layer = Layer()
    program = load(layer.blob(*layer.updates, layer.attend(), layer.attend(scale=0.2)))
    steps = zip(cases.generation(), cases.generation(scale=0.2), strict=True)
    for (inputs, expected), (_, expected_with_scale) in steps:
        first, second = program.run(*inputs)
        assert_close(first, expected, np.float32)
        assert_close(second, expected_with_scale, np.float32)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x.blob(*x.updates, x.attend(dropout=0.1)), "custom_sdpa with dropout"),
        (lambda x: x.blob(x.updates[0], x.attend()), "update_cache apart from"),
        (lambda x: x.blob(*x.updates, x.attend(), inputs=[x.keys]), "buffers of the module"),
        (lambda x: x.blob(*x.updates, x.attend(position=Symbol())), "nothing has written"),
        (lambda x: x.blob(*x.updates, x.attend(q=3)), "the q of llama::custom_sdpa is 3"),
        (lambda x: x.blob(), "no attention op"),
    ],
)
def test_graphs_that_cannot_run_are_refused_at_load(build, message):
    with pytest.raises(ProgramError, match=message):
        load(build(Layer()))


def test_an_absurd_cache_is_refused_before_any_allocation(device):
    layer = Layer(cache_shape=(1, 2**31 - 1, KV_HEADS, HEAD_DIM))
    before = device.stats["allocations"]
    with pytest.raises(ProgramError, match=r"2,199,023,254,528 bytes.*max_bytes"):
        load(layer.blob(*layer.updates, layer.attend()))
    assert device.stats["allocations"] == before


def test_an_absurd_shape_is_described_without_planning_it(device):
    layer = Layer(cache_shape=(1, 2**31 - 1, KV_HEADS, HEAD_DIM))
    (row,) = survey(layer.blob(*layer.updates, layer.attend()), device)
    assert row["decode"] == row["prefill"] == "too large to plan"
