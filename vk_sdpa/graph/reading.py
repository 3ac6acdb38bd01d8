"""What both readers share. Flatbuffers' Python accessors trust the file, so the checks are here."""

import dataclasses
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from vk_sdpa.errors import Error, ProgramError
from vk_sdpa.graph.model import HostArray, Op, Opaque, OpCall, Symbol, Tensor, Value

T = TypeVar("T")

MAX_ENTRIES = 200_000  # a 30-layer Llama has about 4,400
MAX_RANK = 16
MAX_NAME_BYTES = 512


def damaged(finding: str) -> ProgramError:
    return ProgramError(f"the program is damaged: {finding}. Copy or export it again.")


def too_new(finding: str) -> ProgramError:
    return ProgramError(
        f"the program is in a format that this vk_sdpa cannot read: {finding}. "
        "Upgrade vk_sdpa, or export again with executorch 1.4 or 1.5."
    )


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Translates what the accessors raise when an offset leads out of the buffer."""
    try:
        yield
    except Error:
        raise
    except (struct.error, TypeError, ValueError) as error:
        raise damaged("an offset or a length points outside the file") from error


class Budget:
    """Bounds the work of reading a file, whose vectors may all point at one long vector."""

    def __init__(self) -> None:
        self._left = MAX_ENTRIES

    def spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise damaged(f"it lists more than the limit of {MAX_ENTRIES:,} ops and arguments")

    def entries(self, get: Callable[[int], T], count: int) -> list[T]:
        self.spend(count)
        return [get(index) for index in range(count)]


def entry(get: Callable[[int], T], count: int, index: int, what: str) -> T:
    if not 0 <= index < count:
        raise damaged(f"it refers to {what} {index}, and has {count}")
    return get(index)


def required(table: T | None, what: str) -> T:
    if table is None:
        raise damaged(f"{what} is missing")
    return table


def content(holder: Any, kind: Callable[[], Any]) -> Any:
    """The member of `holder`'s union, as a table of the given kind."""
    member, table = required(holder.Content(), "the content of a value or an op"), kind()
    table.Init(member.Bytes, member.Pos)
    return table


def section(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    if offset + size > len(data):
        raise damaged(f"{what} ends at byte {offset + size:,} of {len(data):,}, so it is truncated")
    return data[offset : offset + size]


def name(raw: bytes | None) -> str:
    """Names reach terminals, so one with control characters counts as damage."""
    text = (raw or b"")[: MAX_NAME_BYTES + 1].decode(errors="replace")
    if len(raw or b"") > MAX_NAME_BYTES or not text.isprintable():
        raise damaged(f"the name {text[:40]!r} is overlong or unprintable")
    return text


def shape(table: Any) -> tuple[int, ...]:
    rank = table.SizesLength()
    if rank > MAX_RANK:
        raise damaged(f"a tensor has {rank:,} axes, and the limit is {MAX_RANK}")
    sizes = tuple(table.Sizes(axis) for axis in range(rank))
    if not all(0 <= size < 2**31 for size in sizes):
        raise damaged(f"a tensor has the shape {list(sizes)}")
    return sizes


def view_as(data: memoryview, tensor: Tensor) -> HostArray:
    stored = section(data, 0, tensor.nbytes, f"the data of a {tensor} tensor")
    return np.frombuffer(stored, tensor.dtype).reshape(tensor.shape)


class Slots:
    """A graph's numbered values. Most belong to foreign ops, so each is decoded on first use."""

    def __init__(self, table: Any, schema: Any, tensor: Callable[[Any], Value]) -> None:
        """The two schemas name their kinds of value alike, and differ in tags and in tensors."""
        self._table = table
        self._schema = schema
        self._tensor = tensor
        self._values: dict[int, Value] = {}

    def __getitem__(self, index: int) -> Value:
        if index not in self._values:
            stored = entry(self._table.Values, self._table.ValuesLength(), index, "value")
            self._values[index] = self._decode(stored)
        return self._values[index]

    def __setitem__(self, index: int, value: Value) -> None:
        self._values[index] = value

    def define(self, index: int) -> Value:
        """Gives a fresh value to a slot that is written at run time."""
        value = self[index]
        if isinstance(value, Tensor):
            value = dataclasses.replace(value, read=None)
        elif type(value) is int or isinstance(value, Symbol):
            value = Symbol()  # a .pte holds a placeholder 0 here
        self[index] = value
        return value

    def call(self, op: Op, indices: Sequence[int]) -> OpCall:
        """`indices` are the op's arguments, then its result."""
        *args, result = indices or [0]
        if len(args) != len(op.parameters):
            raise too_new(f"{op.torch_name} has {len(args)} arguments, not {len(op.parameters)}")
        values = {key: self[index] for key, index in zip(op.parameters, args, strict=True)}
        return OpCall(op, values, self.define(result))

    def _decode(self, stored: Any) -> Value:
        tag, schema = stored.ContentType(), self._schema
        match _kinds_by_tag(schema).get(tag):
            case "Null":
                return None
            case "SymInt":
                return Symbol()
            case "Tensor":
                return self._tensor(content(stored, schema.Tensor))
            case "Int" | "Double" | "Bool" as kind:
                scalar: Value = content(stored, getattr(schema, kind)).Value()
                return scalar
            case _:
                return Opaque(f"a value of kind {tag}")


@functools.cache
def _kinds_by_tag(schema: Any) -> dict[int, str]:
    return {
        tag: kind
        for kind, tag in vars(schema.AnyValue).items()
        if isinstance(tag, int) and kind[0] != "_"
    }
