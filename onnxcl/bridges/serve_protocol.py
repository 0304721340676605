"""The bodies of the Open Inference Protocol, version 2, with its extension for binary tensors."""

from __future__ import annotations

import json
import math
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.feeds import NodeArg, check_names

HEADER_LENGTH = "Inference-Header-Content-Length"  # of the JSON, where binary tensors follow it
VERSION = "1"  # the only one that a model has

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The protocol's name, ONNX's, and the type.
_TYPES: list[tuple[str, str, Any]] = [
    ("BOOL", "bool", np.bool_),
    *((name.upper(), name, name) for name in _INTEGERS),
    ("FP16", "float16", np.float16),
    ("FP32", "float", np.float32),
    ("FP64", "double", np.float64),
    ("BF16", "bfloat16", ml_dtypes.bfloat16),
    ("BYTES", "string", object),
]
_DTYPES = {datatype: np.dtype(dtype) for datatype, _, dtype in _TYPES}
_BY_DTYPE = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_BY_ONNX = {f"tensor({name})": datatype for datatype, name, _ in _TYPES}
_JSON_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}
_ELEMENTS: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
# Ignoring one of these would answer another question than the one asked.
_LACKING = ("classification", "shared_memory_region", "sequence_id")


@dataclass(frozen=True)
class Question:
    id: str | None
    feed: dict[str, Data]
    outputs: dict[str, bool]  # whether each is wanted in binary


class Interface:
    """What a model takes and gives, in the protocol's terms."""

    def __init__(self, name: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> None:
        for port in (*inputs, *outputs):
            if port.type not in _BY_ONNX:
                why = f"{port.name!r} of the model {name!r} is a {port.type}, which the protocol cannot carry"
                if port in inputs or not any(other.type in _BY_ONNX for other in outputs):
                    raise UnsupportedError(f"{why}. Export the model with a tensor of a common type there.")
                warnings.warn(f"{why}, so it is left out.", stacklevel=2)
        self.name = name
        self.inputs = {port.name: port for port in inputs}
        self.outputs = {port.name: port for port in outputs if port.type in _BY_ONNX}

    def metadata(self) -> dict[str, Any]:
        inputs, outputs = (
            [
                {"name": x.name, "datatype": _BY_ONNX[x.type], "shape": [n if type(n) is int else -1 for n in x.shape]}
                for x in ports.values()
            ]
            for ports in (self.inputs, self.outputs)
        )
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "onnx_onnxv1",
            "inputs": inputs,
            "outputs": outputs,
        }

    def read(self, body: bytes, header_length: str | None) -> Question:
        """Raises InputError for whatever is malformed. Whether the shapes fit the model is left to its session."""
        request, binary = _split(body, header_length)
        feed = {}
        for item in _field(request, "inputs", list, "The request"):
            name = _field(item, "name", str, "An input")
            check_names([name], self.inputs, "input")
            if name in feed:
                raise InputError(f"Input {name!r} is given twice.")
            feed[name], binary = _read_tensor(item, f"Input {name!r}", _BY_ONNX[self.inputs[name].type], binary)
        if binary:
            raise InputError(f"{len(binary)} bytes follow the last input. Check each input's binary_data_size.")
        in_binary = _field(_parameters(request, "The request"), "binary_data_output", bool, "The request", False)
        outputs = {}
        for item in _field(request, "outputs", list, "The request", []):
            name = _field(item, "name", str, "An output")
            check_names([name], self.outputs, "output")
            outputs[name] = _field(_parameters(item, "An output"), "binary_data", bool, "An output", in_binary)
        identity = _field(request, "id", str, "The request", None)
        return Question(identity, feed, outputs or dict.fromkeys(self.outputs, in_binary))

    def write(self, question: Question, results: Mapping[str, Data]) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary tensors follow that."""
        outputs, tails = [], []
        for name, in_binary in question.outputs.items():
            x = np.asarray(results[name])
            x = x.astype(object) if x.dtype.kind == "U" else x
            item: dict[str, Any] = {"name": name, "datatype": _BY_DTYPE[x.dtype], "shape": x.shape}
            if in_binary:
                tails.append(_packed(x) if x.dtype.kind == "O" else x.tobytes())
                item["parameters"] = {"binary_data_size": len(tails[-1])}
            else:
                item["data"] = x.ravel().tolist()
            outputs.append(item)
        reply = {"model_name": self.name, "model_version": VERSION, "outputs": outputs}
        head = json.dumps(reply if question.id is None else reply | {"id": question.id}).encode()
        return b"".join([head, *tails]), len(head) if tails else None


def _split(body: bytes, header_length: str | None) -> tuple[Any, memoryview]:
    try:
        length = len(body) if header_length is None else int(header_length)
    except ValueError:
        length = -1
    if not 0 <= length <= len(body):
        raise InputError(f"{HEADER_LENGTH} is {reprlib.repr(header_length)}, but the body has {len(body)} bytes.")
    try:
        return json.loads(body[:length]), memoryview(body)[length:]
    except (ValueError, RecursionError) as error:
        advice = f" If binary tensors follow it, send {HEADER_LENGTH}." * (header_length is None)
        raise InputError(f"The request is not valid JSON: {error}.{advice}") from None


def _field(item: Any, key: str, kind: type, owner: str, default: Any = ...) -> Any:
    if not isinstance(item, dict):
        raise InputError(f"{owner} must be a JSON object, not {reprlib.repr(item)}.")
    if (value := item.get(key)) is None:
        if default is ...:
            raise InputError(f"{owner} has no {key!r}.")
        return default
    if type(value) is not kind:
        raise InputError(f"{owner} needs {_JSON_KINDS[kind]} as its {key!r}, not {reprlib.repr(value)}.")
    return value


def _parameters(item: Any, owner: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(item, "parameters", dict, owner, {})
    if asked := [key for key in _LACKING if parameters.get(key)]:
        raise InputError(f"{owner} has the parameter {asked[0]!r}, of an extension that onnxcl lacks. Leave it out.")
    return parameters


def _read_tensor(item: Any, owner: str, datatype: str, binary: memoryview) -> tuple[Data, memoryview]:
    """And what is then left of the binary data."""
    if (given := _field(item, "datatype", str, owner)) != datatype:
        raise InputError(f"{owner} has the datatype {reprlib.repr(given)}, but the model wants {datatype}.")
    shape, dtype = _field(item, "shape", list, owner), _DTYPES[datatype]
    if len(shape) > 32 or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise InputError(f"{owner} needs a shape of sizes from 0 to 2**31 - 1, not {reprlib.repr(shape)}.")
    size = _field(_parameters(item, owner), "binary_data_size", int, owner, None)
    if size is None:
        flat = _from_json(_field(item, "data", list, owner), shape, datatype, owner)
    elif item.get("data") is not None:
        raise InputError(f"{owner} has both data and a binary_data_size. Send one of them.")
    elif not 0 <= size <= len(binary):
        raise InputError(f"{owner} has a binary_data_size of {size}, but {len(binary)} bytes are left in the body.")
    elif dtype.kind == "O":
        flat = _unpacked(binary[:size], owner)
    elif size != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{owner} has {size} bytes, but {datatype} of shape {shape} takes {needed}.")
    elif dtype.kind == "b":
        flat = np.frombuffer(binary[:size], np.uint8) != 0
    else:
        flat = np.require(np.frombuffer(binary[:size], dtype), requirements="A")  # it follows JSON of any length
    try:
        return flat.reshape(shape), binary[size or 0 :]
    except ValueError:
        raise InputError(f"{owner} has {flat.size} values, which do not make the shape {shape}.") from None


def _from_json(data: list[Any], shape: list[int], datatype: str, owner: str) -> Data:
    """NumPy alone would take 1.5 as a whole number, and "1" or null as a float."""
    if data and isinstance(data[0], list):
        data = [data]
        for size in shape:
            if not all(isinstance(row, list) and len(row) == size for row in data):
                raise InputError(f"{owner} has data that is neither flat nor nested as its shape, {shape}.")
            data = [value for row in data for value in row]
    allowed = _ELEMENTS.get(_DTYPES[datatype].kind, {int, float})
    if not set(map(type, data)) <= allowed:
        stray = next(value for value in data if type(value) not in allowed)
        raise InputError(f"{owner} holds {reprlib.repr(stray)}, which is no {datatype}.")
    try:
        with np.errstate(over="raise"):
            return np.array(data, np.float64 if float in allowed else _DTYPES[datatype]).astype(_DTYPES[datatype])
    except (OverflowError, FloatingPointError):
        raise InputError(f"{owner} holds a number outside the range of {datatype}.") from None


def _unpacked(binary: memoryview, owner: str) -> Data:
    texts = []
    while binary:
        end = 4 + int.from_bytes(binary[:4], "little")
        if end > len(binary):
            raise InputError(f"{owner} ends within a string. Each is its length in four bytes, and then its text.")
        try:
            texts.append(str(binary[4:end], "utf-8"))
        except UnicodeDecodeError:
            raise InputError(f"{owner} holds a string that is not UTF-8, as ONNX needs.") from None
        binary = binary[end:]
    return np.array(texts, object)


def _packed(texts: Data) -> bytes:
    encoded = (text.encode(errors="replace") for text in texts.flat)
    return b"".join(len(text).to_bytes(4, "little") + text for text in encoded)
