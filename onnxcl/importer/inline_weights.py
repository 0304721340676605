"""Parsing a model's file without the weights inside it. Protobuf would hold the file and a copy of them all at once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

_KEY = "\0inline"  # of a tensor's external data: its offset and length in the model's own file
_LEAST_BYTES = 4096
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # of the others

Span = tuple[int, int]  # an offset and a length


def parse_around_weights(path: Path) -> tuple[onnx.ModelProto, dict[int, Span]]:
    """The model, and where the raw data lies that it lacks, by the number of the initializer."""
    model, spans = onnx.ModelProto(), dict[int, Span]()

    def graph(end: int) -> None:
        _merge(model.graph, file, end, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    def initializer(end: int) -> None:
        _merge(model.graph.initializer.add(), file, end, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, raw_data)

    def raw_data(end: int) -> None:
        spans[len(model.graph.initializer) - 1] = file.tell(), end - file.tell()

    with path.open("rb") as file:
        _merge(model, file, path.stat().st_size, onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)
    return model, spans


def leave(tensor: onnx.TensorProto, span: Span) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key=_KEY, value="{} {}".format(*span))


def refuse_forged_span(tensor: onnx.TensorProto) -> None:
    """For a tensor as its file has it."""
    if any(entry.key == _KEY for entry in tensor.external_data):
        raise DecodeError("a key has a character that no name has")


def inline_span(tensor: onnx.TensorProto) -> Span | None:
    found = (entry.value.split() for entry in tensor.external_data if entry.key == _KEY)
    return next(((int(offset), int(length)) for offset, length in found), None)


def read_span(path: Path, span: Span) -> bytes:
    with path.open("rb") as file:
        file.seek(span[0])
        return file.read(span[1])


def _merge(message: Any, file: BinaryIO, end: int, field: int, take: Callable[[int], None]) -> None:
    """Parse the fields up to `end` into `message`, but let `take` have each long one with the number `field`."""
    start = file.tell()

    def parse_up_to(stop: int) -> None:
        file.seek(start)
        message.MergeFromString(file.read(stop - start))

    while (before := file.tell()) < end:
        number, wire_type = divmod(_varint(file), 8)
        if wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            break  # protobuf knows what to make of it
        length = _FIXED_BYTES.get(wire_type) or _varint(file)
        first = file.tell()
        after = first if wire_type == _VARINT else first + length
        if after > end:
            raise DecodeError("a field reaches beyond its message")
        if (number, wire_type) == (field, _DELIMITED) and length >= _LEAST_BYTES:
            parse_up_to(before)
            file.seek(first)
            take(start := after)
        file.seek(after)
    parse_up_to(end)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number does not end")
