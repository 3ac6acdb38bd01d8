"""Reads a Vulkan delegate blob, ours or a stock one."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from vk_sdpa.errors import ProgramError
from vk_sdpa.graph import blob_format, reading
from vk_sdpa.graph.generated import blob
from vk_sdpa.graph.model import Graph, HostArray, Opaque, Tensor, Value

NamedData = Callable[[str], memoryview | None]

_MAX_HASHED_BYTES = 1 << 28
_OPS = {name: op for op, name in blob_format.OP_NAMES.items()}


def read_blob(data: memoryview, named_data: NamedData = lambda key: None) -> Graph:
    with reading.reporting_damage():
        reader = BlobReader(data, named_data, reading.Budget())
        graph = Graph(inputs=reader.declared_inputs())
        graph.outputs = reader.inline(graph, graph.inputs)
    return graph


class BlobReader:
    def __init__(self, data: memoryview, named_data: NamedData, budget: reading.Budget) -> None:
        header = reading.section(data, 0, blob_format.HEADER.size, "a delegate's header")
        magic, _, start, size, raw_start, raw_size = blob_format.HEADER.unpack(header)
        if magic != blob_format.HEADER_MAGIC:
            raise reading.too_new(f"a delegate's header is {magic!r}")
        flatbuffer = reading.section(data, start, size, "a delegate's graph")
        if (magic := bytes(flatbuffer[4:8])) != blob_format.GRAPH_MAGIC:
            raise reading.too_new(f"a delegate's graph is {magic!r}")
        self._root = blob.Graph.GetRootAs(flatbuffer)
        if (version := reading.name(self._root.Version())) != blob_format.GRAPH_VERSION:
            raise reading.too_new(f"a delegate's graph has version {version!r}")

        raw_bytes = reading.section(data, raw_start, raw_size, "a delegate's data")
        tensors = _Tensors(self._root, raw_bytes, named_data)
        self._budget = budget
        self._slots = reading.Slots(self._root, blob, tensors.decode)
        self.input_slots = budget.entries(self._root.Inputs, self._root.InputsLength())
        self.output_slots = budget.entries(self._root.Outputs, self._root.OutputsLength())

    def declared_inputs(self) -> list[Value]:
        return [self._slots.define(slot) for slot in self.input_slots]

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Adds the blob's calls on `inputs` to `graph`, and returns the blob's outputs."""
        for slot, value in zip(self.input_slots, inputs, strict=True):
            self._slots[slot] = value
        for call in self._budget.entries(self._root.Calls, self._root.CallsLength()):
            name = reading.name(call.Name())
            if name not in _OPS and name != blob_format.PREPACK:
                graph.foreign_ops.add(name)
                continue
            args = self._budget.entries(call.Args, call.ArgsLength())
            if name in _OPS:
                graph.calls.append(self._slots.call(_OPS[name], args))
            elif len(args) == 2:
                self._slots[args[1]] = self._slots[args[0]]
            else:
                graph.foreign_ops.add(name)
        return [self._slots[slot] for slot in self.output_slots]


class _Tensors:
    """Apart from the reader, since a cycle through its slots would keep the file open."""

    def __init__(self, root: Any, raw_bytes: memoryview, named_data: NamedData) -> None:
        self._root, self._raw_bytes, self._named_data = root, raw_bytes, named_data

    def decode(self, table: Any) -> Value:
        # Under force_fp16 the two types differ only for tensors that the host passes in or out.
        dtypes = blob_format.DTYPES
        dtype = dtypes.get(table.HostDtype(), dtypes.get(table.Dtype()))
        if dtype is None:
            return Opaque(f"a tensor of type {table.Dtype()}")
        tensor = Tensor(shape=reading.shape(table), dtype=dtype, dynamic=True)
        if table.Constant() < 0:
            return tensor
        return dataclasses.replace(tensor, read=lambda: self._constant(table.Constant(), tensor))

    def _constant(self, index: int, tensor: Tensor) -> HostArray:
        with reading.reporting_damage():
            root = self._root
            constant = reading.entry(root.Constants, root.ConstantsLength(), index, "constant")
            key = reading.name(constant.Key())
            if not key:
                data = reading.section(self._raw_bytes, constant.Offset(), constant.Size(), "data")
                return reading.view_as(data, tensor)
            if (named := self._named_data(key)) is not None:
                return reading.view_as(named, tensor)
            # A key is its data's hash, so a bare blob still tells that its caches start at zero.
            if tensor.nbytes <= _MAX_HASHED_BYTES and key == _hash_of_zeros(tensor.nbytes):
                return tensor.zeros()
            raise ProgramError(
                f"the data of a {tensor} constant, {key!r}, is not in this file. "
                "Load the whole .pte, exported without external constants."
            )


def _hash_of_zeros(size: int) -> str:
    digest, block = hashlib.sha256(), bytes(1 << 20)
    for start in range(0, size, len(block)):
        digest.update(block[: size - start])
    return digest.hexdigest()
