"""Turns one partition into a delegate blob."""

import dataclasses
from typing import Any, final

import numpy as np
import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.sym_util import eval_upper_bound
from torch.export import ExportedProgram
from torch.fx import Node

from vk_sdpa.executorch import nodes
from vk_sdpa.graph.blob_writer import write_blob
from vk_sdpa.graph.model import Graph, OpCall, Symbol, Tensor, Value


@final
class VkSdpaBackend(BackendDetails):  # type: ignore[misc]
    """The class's name is the backend's id in the .pte."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: Any) -> PreprocessResult:
        return PreprocessResult(processed_bytes=write_blob(_to_graph(edge_program)))


def _to_graph(program: ExportedProgram) -> Graph:
    graph = Graph()
    buffers = program.graph_signature.inputs_to_buffers
    values: dict[str, Value] = {}
    returned: dict[Node, list[Value]] = {}  # by wrapped ops

    for node in program.graph.nodes:
        if node.name in buffers:
            values[node.name] = _cache((program.state_dict | program.constants)[buffers[node.name]])
        elif node.op == "placeholder":
            values[node.name] = _variable(node.meta["val"])
            graph.inputs.append(values[node.name])
        elif nodes.is_getitem(node):
            values[node.name] = returned[node.args[0]][node.args[1]]
        elif nodes.is_permute(node):  # the partitioner takes only those that cancel
            values[node.name] = values[node.args[0].name]
        elif call := nodes.parse(node):
            example = node.meta["val"]
            values[node.name] = result = _variable(example[0] if call.written else example)
            returned[node] = [result, *(values[buffer.name] for buffer in call.written)]
            args = {
                key: values[arg.name] if isinstance(arg, Node) else arg
                for key, arg in call.args.items()
            }
            graph.calls.append(OpCall(call.op, args, result))

    graph.outputs = [values[str(name)] for name in program.graph_signature.user_outputs]
    return graph


def _variable(example: Any) -> Value:
    return _tensor(example) if isinstance(example, torch.Tensor) else Symbol()


def _tensor(example: torch.Tensor) -> Tensor:
    dtype = np.dtype(str(example.dtype).removeprefix("torch."))
    return Tensor(shape=tuple(map(eval_upper_bound, example.shape)), dtype=dtype, dynamic=True)


def _cache(contents: Any) -> Tensor:
    tensor = _tensor(contents)
    return dataclasses.replace(tensor, read=contents.detach().numpy) if contents.any() else tensor
