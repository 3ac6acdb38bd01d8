"""Reads the methods of an ExecuTorch program. Tensor data is touched only when asked for."""

import dataclasses
import struct
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from vk_sdpa.errors import ProgramError
from vk_sdpa.graph import blob_format, reading
from vk_sdpa.graph.blob_reader import BlobReader
from vk_sdpa.graph.generated import pte
from vk_sdpa.graph.model import OPS_BY_TORCH_NAME, Graph, HostArray, Opaque, Tensor, Value

MAGIC = b"ET12"

# By torch's numbering of scalar types.
DTYPES: dict[int, np.dtype[Any]] = {
    **dict(enumerate(map(np.dtype, ["u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]))),
    11: np.dtype(bool),
    15: np.dtype(ml_dtypes.bfloat16),
}

# Magic, header size, the flatbuffer's size, the offset of the first segment.
_EXTENDED_HEADER = struct.Struct("<8x4sIQQ")


def read_pte(data: memoryview) -> dict[str, Graph]:
    with reading.reporting_damage():
        file = _File(data)
        methods = file.budget.entries(file.root.Methods, file.root.MethodsLength())
        return {reading.name(method.Name()): _Method(file, method).read() for method in methods}


class _File:
    """Locates the data that a program's methods refer to."""

    def __init__(self, data: memoryview) -> None:
        flatbuffer, segment_base = data, 0
        if bytes(data[8:12]) == b"eh00":
            header = reading.section(data, 0, _EXTENDED_HEADER.size, "the header")
            _, _, size, segment_base = _EXTENDED_HEADER.unpack(header)
            flatbuffer = reading.section(data, 0, size, "the graph")
        self.root = pte.Program.GetRootAs(flatbuffer)
        if self.root.Version() != 0:
            raise reading.too_new(f"its schema has version {self.root.Version()}")
        self.budget = reading.Budget()
        self._segments = [
            reading.section(data, segment_base + segment.Offset(), segment.Size(), "a segment")
            for segment in self.budget.entries(self.root.Segments, self.root.SegmentsLength())
        ]

    def blob(self, reference: Any) -> memoryview:
        if reference.InSegment():
            return self._segment(reference.Index())
        return self._inline(self.root.InlineBlobs, self.root.InlineBlobsLength(), reference.Index())

    def named_data(self, key: str) -> memoryview | None:
        index = self._named_segments.get(key)
        return None if index is None else self._segment(index)

    def tensor(self, table: Any) -> Value:
        dtype = DTYPES.get(table.ScalarType())
        if dtype is None:
            return Opaque(f"a tensor of type {table.ScalarType()}")
        tensor = Tensor(shape=reading.shape(table), dtype=dtype, dynamic=table.Dynamism() != 0)
        storage = table.Storage()
        if table.DataIndex() or (storage and storage.IsExternal()):
            return dataclasses.replace(tensor, read=lambda: self._constant(table, tensor))
        return tensor

    def _constant(self, table: Any, tensor: Tensor) -> HostArray:
        with reading.reporting_damage():
            order = self.budget.entries(table.DimOrder, table.DimOrderLength())
            if sorted(order) != list(range(len(tensor.shape))):
                raise reading.damaged(f"a {tensor} tensor has a wrong order of axes")
            in_memory = dataclasses.replace(tensor, shape=tuple(tensor.shape[i] for i in order))
            data = reading.view_as(self._tensor_data(table), in_memory)
            return data.transpose(tuple(np.argsort(order)))

    def _tensor_data(self, table: Any) -> memoryview:
        root, index, storage = self.root, table.DataIndex(), table.Storage()
        if storage and storage.IsExternal():
            raise ProgramError(
                f"the tensor {reading.name(storage.Name())!r} is in a separate .ptd file, which "
                "vk_sdpa.load does not read. Export again without external constants."
            )
        if table.Allocation():
            which = storage.MutableSegment() if storage else 0
            count = root.MutableSegmentsLength()
            packed = reading.entry(root.MutableSegments, count, which, "mutable segment")
        elif root.InlineConstantsLength():
            return self._inline(root.InlineConstants, root.InlineConstantsLength(), index)
        else:
            packed = reading.required(root.ConstantSegment(), "the segment of constants")
        offset = reading.entry(packed.Offsets, packed.OffsetsLength(), index, "constant")
        return self._segment(packed.Segment())[offset:]

    @cached_property
    def _named_segments(self) -> dict[str, int]:
        entries = self.budget.entries(self.root.NamedData, self.root.NamedDataLength())
        return {reading.name(named.Key()): named.Segment() for named in entries}

    def _segment(self, index: int) -> memoryview:
        return reading.entry(self._segments.__getitem__, len(self._segments), index, "segment")

    @staticmethod
    def _inline(get: Any, count: int, index: int) -> memoryview:
        stored = reading.entry(get, count, index, "inline data")
        return memoryview(stored.DataAsNumpy() if stored.DataLength() else b"")


class _Method:
    def __init__(self, file: _File, table: Any) -> None:
        self._file = file
        self._table = table
        self._entries = file.budget.entries
        self._slots = reading.Slots(table, pte, file.tensor)
        self._graph = Graph()
        self._operators = [
            (reading.name(operator.Name()), reading.name(operator.Overload()))
            for operator in self._entries(table.Operators, table.OperatorsLength())
        ]

    def read(self) -> Graph:
        table, graph, slots = self._table, self._graph, self._slots
        graph.inputs = [slots.define(i) for i in self._entries(table.Inputs, table.InputsLength())]
        for chain in self._entries(table.Chains, table.ChainsLength()):
            for instruction in self._entries(chain.Instructions, chain.InstructionsLength()):
                match instruction.ContentType():
                    case pte.AnyInstruction.Kernel:
                        self._add_kernel(reading.content(instruction, pte.Call))
                    case pte.AnyInstruction.Delegate:
                        self._add_delegate(reading.content(instruction, pte.Call))
                    case _:
                        graph.foreign_ops.add("control flow")
        graph.outputs = [slots[i] for i in self._entries(table.Outputs, table.OutputsLength())]
        return graph

    def _add_kernel(self, call: Any) -> None:
        operators = self._operators
        name, overload = reading.entry(operators.__getitem__, len(operators), call.Target(), "op")
        if name not in OPS_BY_TORCH_NAME:
            self._graph.foreign_ops.add(name)
            return
        args = self._entries(call.Args, call.ArgsLength())
        if overload.endswith("out"):
            args = args[:-1]  # the out tensor comes twice: as an argument, and as the result
        self._graph.calls.append(self._slots.call(OPS_BY_TORCH_NAME[name], args))

    def _add_delegate(self, call: Any) -> None:
        table, file = self._table, self._file
        file.budget.spend(10)  # opening a blob costs about as much as ten entries
        delegate = reading.entry(table.Delegates, table.DelegatesLength(), call.Target(), "blob")
        backend = reading.name(delegate.Backend())
        if backend not in (blob_format.OUR_BACKEND, blob_format.STOCK_BACKEND):
            self._graph.foreign_ops.add(f"a call of {backend}")
            return
        self._graph.uses_our_backend |= backend == blob_format.OUR_BACKEND
        data = file.blob(reading.required(delegate.Blob(), "a delegate's blob"))
        reader = BlobReader(data, file.named_data, file.budget)
        args = self._entries(call.Args, call.ArgsLength())
        inputs, outputs = len(reader.input_slots), len(reader.output_slots)
        if len(args) != inputs + outputs:
            raise reading.damaged(f"a delegate of {inputs + outputs} arguments gets {len(args)}")
        results = reader.inline(self._graph, [self._slots[slot] for slot in args[:inputs]])
        for slot, result in zip(args[inputs:], results, strict=True):
            self._slots[slot] = result
