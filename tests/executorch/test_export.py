"""What the partitioner takes, and that the stock runtime then gets the right answer from us."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.backends.vulkan.serialization import vulkan_graph_serialize as stock
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.executorch.models import Cached, Function, export_cached, lower, tensors
from tests.graph import cases
from tests.graph.cases import CAPACITY, HEAD_DIM, KV_HEADS, Q_HEADS
from tests.helpers import assert_close
from vk_sdpa import ProgramError, load, reference
from vk_sdpa.executorch import VkSdpaPartitioner
from vk_sdpa.graph.blob_writer import write_blob
from vk_sdpa.graph.files import read_methods
from vk_sdpa.graph.survey import survey

Q_SHAPE, KV_SHAPE = (2, Q_HEADS, 7, HEAD_DIM), (2, KV_HEADS, 9, HEAD_DIM)


def lower_static(model, arrays):
    return lower(torch.export.export(model, tensors(arrays)), VkSdpaPartitioner())


@pytest.fixture
def execute(device):
    """Runs a method on numpy arrays, and checks that one of our kernels ran."""

    def execute(method, arrays):
        before = device.stats.copy()
        (out,) = method.execute(tensors(arrays))
        assert (device.stats - before)[device.last_plan.route] == 1
        return out.numpy()

    return execute


@pytest.mark.parametrize(
    ("fused", "dtype", "batch", "scale"), [(True, "float32", 2, 0.2), (False, "float16", 1, None)]
)
def test_cached_attention_generates(load_method, execute, fused, dtype, batch, scale):
    shape = (batch, 4096, KV_HEADS, HEAD_DIM)
    model = Cached(shape, dtype=getattr(torch, dtype), fused=fused, scale=scale)
    program = lower(export_cached(model, batch=batch, dtype=dtype), VkSdpaPartitioner())
    assert len(program) < 4096, "caches are stored as shapes"

    method = load_method(program)
    for inputs, expected in cases.generation(batch=batch, dtype=dtype, scale=scale):
        assert_close(execute(method, inputs), expected, np.dtype(dtype))


def test_masked_cached_attention_means_what_the_cpu_kernel_means(load_method, execute):
    (mask,) = cases.random_arrays((3, CAPACITY))
    method = load_method(lower_static(Cached(), [*cases.step_inputs(3, 0), mask]))
    eager = Cached()
    for position in (0, 9):
        inputs = [*cases.step_inputs(3, position), mask]
        on_cpu = eager(*tensors(inputs)).numpy()
        caches = eager.keys.numpy(), eager.values.numpy()
        expected = cases.attend_length_first(inputs[0], *caches, mask=mask)

        assert_close(on_cpu, expected, np.float32)
        assert_close(execute(method, inputs), expected, np.float32)


def test_aten_attention_stays_whole_before_xnnpack_with_dynamic_shapes(load_method, execute):
    model = Function(lambda *x: sdpa(*x, scale=0.3, enable_gqa=True).sigmoid())
    batch, queries, keys = (torch.export.Dim(name, min=1, max=12) for name in "bqk")
    of_keys = {0: batch, 2: keys}
    dynamic = ({0: batch, 2: queries}, of_keys, of_keys, {0: queries, 1: keys})
    example = tensors(cases.random_arrays(Q_SHAPE, KV_SHAPE, KV_SHAPE, (7, 9)))
    exported = torch.export.export(model, example, dynamic_shapes=(dynamic,))
    method = load_method(lower(exported, VkSdpaPartitioner(), XnnpackPartitioner()))

    for b, queries, keys in [(1, 1, 5), (3, 11, 12)]:
        kv_shape = (b, KV_HEADS, keys, HEAD_DIM)
        shapes = (b, Q_HEADS, queries, HEAD_DIM), kv_shape, kv_shape, (queries, keys)
        q, k, v, mask = inputs = cases.random_arrays(*shapes)
        expected = 1 / (1 + np.exp(-reference.attention(q, k, v, mask=mask, scale=0.3)))
        assert_close(execute(method, inputs), expected, np.float32)
    assert exported.graph.find_nodes(
        op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default
    ), "the caller's program is left as it was"


def test_aten_is_causal_aligns_top_left_without_a_batch_axis(load_method, execute):
    inputs = cases.random_arrays(Q_SHAPE[1:], KV_SHAPE[1:], KV_SHAPE[1:])
    model = Function(lambda *x: sdpa(*x, is_causal=True, enable_gqa=True))
    out = execute(load_method(lower_static(model, inputs)), inputs)
    assert_close(out, model(*(x.double() for x in tensors(inputs))).numpy(), np.float32)


def test_aten_attention_with_a_constant_bool_mask_between_transposes(load_method, execute):
    mask = torch.from_numpy(cases.pattern((7, 9)) > -0.5)

    def attend(*inputs):
        out = sdpa(*(x.transpose(1, 2) for x in inputs), mask, enable_gqa=True)
        return out.transpose(1, 2).reshape(2, 7, -1)

    arrays = cases.random_arrays(Q_SHAPE, KV_SHAPE, KV_SHAPE)
    inputs = [array.swapaxes(1, 2).copy() for array in arrays]
    out = execute(load_method(lower_static(Function(attend), inputs)), inputs)
    assert_close(out, attend(*(x.double() for x in tensors(inputs))).numpy(), np.float32)


@pytest.mark.parametrize(
    ("dtype", "q_shape", "reason"),
    [
        ("float64", (2, 2, 3, 8), "torch.float64"),
        ("float32", (1, 2, 3, 8), "need broadcasting"),
        ("float32", (2, 2, 3, 640), "limit of 576"),
    ],
)
def test_what_we_cannot_run_stays_with_the_runtime(load_method, caplog, dtype, q_shape, reason):
    inputs = cases.random_arrays(q_shape, *[(2, 2, 5, q_shape[-1])] * 2, dtype=dtype)
    program = lower_static(Function(sdpa), inputs)

    assert caplog.text.count("stays with the runtime") == 1
    assert reason in caplog.text
    assert survey(program, None) == []
    (out,) = load_method(program).execute(tensors(inputs))
    torch.testing.assert_close(out, sdpa(*tensors(inputs)))


class PeeksAtKeys(Cached):
    def forward(self, q, k, v, position):
        return super().forward(q, k, v, position) + self.keys[0, 0, 0, 0]


@pytest.mark.parametrize(
    ("fused", "warning"), [(True, "stays with the runtime"), (False, "will upload all its keys")]
)
def test_a_cache_that_other_ops_read_stays_on_the_host(load_method, caplog, fused, warning):
    method = load_method(lower(export_cached(PeeksAtKeys(fused=fused)), VkSdpaPartitioner()))

    assert warning in caplog.text
    first_key = cases.step_inputs(cases.LENGTHS[0], 0)[1][0, 0, 0, 0]
    for inputs, expected in cases.generation():
        assert_close(method.execute(tensors(inputs))[0].numpy(), expected + first_key, np.float32)


def test_executorchs_own_reader_parses_our_blob():
    blob = write_blob(read_methods(cases.PROGRAMS / "stock_vulkan.pte")["forward"])
    graph = stock.flatbuffer_to_vk_graph(stock.extract_vk_flatbuffer(blob))

    assert [call.name for call in graph.chain] == [
        "et_vk.select_as_symint.default",
        "sdpa_with_kv_cache.default",
    ]
    assert tuple(graph.values[graph.chain[1].args[3]].value.dims) == cases.CACHE_SHAPE


def test_generated_accessors_match_the_schemas():
    script = runpy.run_path(str(Path(__file__).parents[2] / "schema" / "generate.py"))
    for name in script["FLAGS"]:
        stored = (script["GENERATED"] / f"{name}.py").read_text()
        assert stored == script["generate"](name), "run python schema/generate.py"


def test_load_sends_a_whole_model_that_is_already_partitioned_to_the_runtime():
    model = Function(lambda q, k, v: sdpa(q, k, v).sigmoid())
    program = lower_static(model, cases.random_arrays(*3 * [KV_SHAPE]))
    with pytest.raises(ProgramError, match=r"sigmoid\. Its attention is already .*register\(\)"):
        load(program)
