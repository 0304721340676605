"""The bodies of the Open Inference Protocol, version 2, with its extension for binary tensors."""

import json
import math
import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxcl.bridges.serve import long_json
from onnxcl.bridges.serve.long_json import PIECE_VALUES, LongList
from onnxcl.engine.feeds import NodeArg, check_names
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data, DType

HEADER_LENGTH = "Inference-Header-Content-Length"  # of the JSON, where binary tensors follow it
VERSION = "1"  # the only one that a model has

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The protocol's name, ONNX's name, and NumPy's type.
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
_DATATYPE_BY_DTYPE = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_DATATYPE_BY_ONNX = {f"tensor({name})": datatype for datatype, name, _ in _TYPES}
_JSON_TYPE_NAMES = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}
_JSON_TYPES_BY_KIND: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}  # others are floats
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region", "sequence_id")  # which change what is asked
_REQUIRED: Any = object()  # in place of a field's default
_MAX_RANK = 32
_MAX_QUOTED = 1000  # characters of an unknown name
_STREAMED_VALUES = 2**16  # an output with more becomes JSON only as its client reads it
_JSON_BYTES_PER_VALUE = 16  # roughly
_LENGTH_BYTES = 4  # before each string of a binary tensor


class InferRequest(NamedTuple):
    id: str | None
    feed: dict[str, Data]
    outputs: dict[str, bool]  # whether each is wanted in binary


class InferResponse(NamedTuple):
    json_parts: list[bytes | Data]  # a flat array stands for its values, which become text as they are sent
    binary_parts: list[memoryview]

    @property
    def nbytes(self) -> int:
        parts = (*self.json_parts, *self.binary_parts)
        return sum(part.nbytes if isinstance(part, np.ndarray) else len(part) for part in parts)


class ModelInterface:
    """What a model takes and gives, in the protocol's terms."""

    def __init__(self, name: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg], is_batched: bool) -> None:
        self.name, self._is_batched = name, is_batched
        self.inputs = {port.name: port for port in inputs}
        self.outputs = {port.name: port for port in outputs if port.type in _DATATYPE_BY_ONNX}
        for port in (*inputs, *outputs):
            if port.type not in _DATATYPE_BY_ONNX:
                why = f"{port.name!r} of the model {name!r} is a {port.type}, which the protocol cannot carry"
                if port in inputs or not self.outputs:
                    raise UnsupportedError(f"{why}. Export the model with a tensor of a common type there.")
                warnings.warn(f"{why}, so it is left out.", stacklevel=2)

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "onnx_onnxv1",
            "inputs": list(map(_described, self.inputs.values())),
            "outputs": list(map(_described, self.outputs.values())),
        }

    def read_cost(self, body: bytearray, header_length: str | None) -> int:
        """How many of the bytes `read` must parse. It only looks at the others as an array."""
        has_strings = any(_DATATYPE_BY_ONNX[port.type] == "BYTES" for port in self.inputs.values())
        return len(body) if has_strings else _json_length(body, header_length)

    def read(self, body: bytearray, header_length: str | None) -> InferRequest:
        """Parses a body, or raises InputError. Whether the shapes fit the model is left to its session."""
        length = _json_length(body, header_length)
        if header_length is not None and length == 0:
            return InferRequest(None, self._read_raw(body), dict.fromkeys(self.outputs, True))
        binary = memoryview(body)[length:]
        try:
            request = long_json.loads(body[:length] if binary else body)
        except (ValueError, RecursionError) as error:
            advice = f" If binary tensors follow it, send {HEADER_LENGTH}." if header_length is None else ""
            raise InputError(f"The request is not valid JSON: {error}.{advice}") from None
        feed, outputs = self._read_inputs(request, binary), self._read_outputs(request)
        return InferRequest(_field(request, "id", str, "The request", None), feed, outputs)

    def _read_inputs(self, request: Any, binary: memoryview) -> dict[str, Data]:
        feed = {}
        for item in _field(request, "inputs", list, "The request"):
            name = _name(item, self.inputs, "input")
            if name in feed:
                raise InputError(f"Input {name!r} is given twice.")
            datatype = _DATATYPE_BY_ONNX[self.inputs[name].type]
            feed[name], binary = _read_tensor(item, f"Input {name!r}", datatype, binary)
        if binary:
            raise InputError(f"{len(binary)} bytes follow the last input. Check each input's binary_data_size.")
        return feed

    def _read_outputs(self, request: Any) -> dict[str, bool]:
        in_binary = _field(_parameters(request, "The request"), "binary_data_output", bool, "The request", False)
        outputs = {}
        for item in _field(request, "outputs", list, "The request", []):
            name = _name(item, self.outputs, "output")
            outputs[name] = _field(_parameters(item, "An output"), "binary_data", bool, "An output", in_binary)
        return outputs or dict.fromkeys(self.outputs, in_binary)

    def _read_raw(self, body: bytearray) -> dict[str, Data]:
        """Triton's raw binary request: the only input's bytes, whose number gives its shape."""
        owner, advice = f"A raw binary request ({HEADER_LENGTH}: 0)", "Describe the inputs in a JSON header."
        if len(self.inputs) != 1:
            raise InputError(f"{owner} needs a model with one input, but this one has {len(self.inputs)}. {advice}")
        (port,) = self.inputs.values()
        shape, datatype = _shape(port), _DATATYPE_BY_ONNX[port.type]
        if self._is_batched and shape[:1] == [-1] and (datatype == "BYTES" or -1 in shape[1:]):
            shape[0] = 1  # as in Triton. Otherwise the bytes say how many rows there are
        if datatype == "BYTES":  # one string, without its length before it
            if set(shape) - {1}:
                raise InputError(f"{owner} holds one string, but {port.name!r} has the shape {shape}. {advice}")
            return {port.name: np.array([_text(memoryview(body), owner)], object).reshape(shape)}
        if shape.count(-1) > 1:
            raise InputError(f"{owner} cannot tell several open sizes, as in {port.name!r}, {shape}. {advice}")
        try:
            return {port.name: _from_binary(memoryview(body), _DTYPES[datatype]).reshape(shape)}
        except ValueError:
            raise InputError(f"{owner} has {len(body)} bytes, which make no {datatype} of shape {shape}.") from None

    def write_cost(self, request: InferRequest, results: Mapping[str, Data]) -> int:
        """Roughly how many bytes `write` makes value by value."""
        outputs = ((np.asarray(results[name]), in_binary) for name, in_binary in request.outputs.items())
        return _JSON_BYTES_PER_VALUE * sum(x.size for x, in_binary in outputs if _is_encoded_by_write(x, in_binary))

    def write(self, request: InferRequest, results: Mapping[str, Data]) -> InferResponse:
        fields = {"model_name": self.name, "model_version": VERSION}
        if request.id is not None:
            fields["id"] = request.id
        response = InferResponse([], [])
        text = [_up_to_list(fields, "outputs")]  # the JSON since the last streamed output
        for number, (name, in_binary) in enumerate(request.outputs.items()):
            x = np.asarray(results[name])
            flat = x.ravel().astype(object) if x.dtype.kind == "U" else x.ravel()
            item = {"name": name, "datatype": _DATATYPE_BY_DTYPE[flat.dtype], "shape": x.shape}
            if number > 0:
                text.append(b", ")
            if in_binary:
                content = _pack_strings(flat) if flat.dtype.kind == "O" else flat.view(np.uint8).data
                response.binary_parts.append(content)
                text.append(json.dumps(item | {"parameters": {"binary_data_size": len(content)}}).encode())
            elif _is_encoded_by_write(x, in_binary):
                pieces = (long_json.dump_piece(flat, start) for start in range(0, x.size, PIECE_VALUES))
                text += [_up_to_list(item, "data"), *pieces, b"]}"]
            else:
                response.json_parts.extend([b"".join([*text, _up_to_list(item, "data")]), flat])
                text = [b"]}"]
        response.json_parts.append(b"".join([*text, b"]}"]))
        return response


def _described(port: NodeArg) -> dict[str, Any]:
    return {"name": port.name, "datatype": _DATATYPE_BY_ONNX[port.type], "shape": _shape(port)}


def _shape(port: NodeArg) -> list[int]:
    return [size if type(size) is int else -1 for size in port.shape]


def _is_encoded_by_write(x: Data, in_binary: bool) -> bool:
    """True of strings and short JSON. Binary numbers need no encoding, and long JSON is streamed."""
    return x.dtype.kind in "OU" or (not in_binary and x.size <= _STREAMED_VALUES)


def _up_to_list(fields: Mapping[str, Any], key: str) -> bytes:
    """The JSON of an object with one more member, a list, up to where its values begin. "]}" closes it."""
    return json.dumps({**fields, key: []}).removesuffix("]}").encode()


def _json_length(body: bytearray, header_length: str | None) -> int:
    try:
        length = len(body) if header_length is None else int(header_length)
    except ValueError:
        length = -1
    if not 0 <= length <= len(body):
        raise InputError(f"{HEADER_LENGTH} is {reprlib.repr(header_length)}, but the body has {len(body)} bytes.")
    return length


def _field(item: Any, key: str, kind: type, owner: str, default: Any = _REQUIRED) -> Any:
    """A member of a JSON object, which must be of the type `kind`. Messages call the object `owner`."""
    if not isinstance(item, dict):
        raise InputError(f"{owner} must be a JSON object, not {reprlib.repr(item)}.")
    if (value := item.get(key)) is None:
        if default is _REQUIRED:
            raise InputError(f"{owner} has no {key!r}.")
        return default
    if type(value) is not kind:
        raise InputError(f"{owner} needs {_JSON_TYPE_NAMES[kind]} as its {key!r}, not {reprlib.repr(value)}.")
    return value


def _name(item: Any, known: Collection[str], kind: str) -> str:
    name: str = _field(item, "name", str, f"An {kind}")
    if name not in known:
        check_names([name if len(name) <= _MAX_QUOTED else f"{name[:_MAX_QUOTED]}..."], known, kind)
    return name


def _parameters(item: Any, owner: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(item, "parameters", dict, owner, {})
    if asked := [key for key in _UNSUPPORTED_PARAMETERS if parameters.get(key)]:
        raise InputError(f"{owner} has the parameter {asked[0]!r}, of an extension that onnxcl lacks. Leave it out.")
    return parameters


def _read_tensor(item: Any, owner: str, datatype: str, binary: memoryview) -> tuple[Data, memoryview]:
    """An input's tensor, and what is left of the binary data after it."""
    if (given := _field(item, "datatype", str, owner)) != datatype:
        raise InputError(f"{owner} has the datatype {reprlib.repr(given)}, but the model wants {datatype}.")
    shape, dtype = _field(item, "shape", list, owner), _DTYPES[datatype]
    if len(shape) > _MAX_RANK or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise InputError(f"{owner} needs a shape of sizes from 0 to 2**31 - 1, not {reprlib.repr(shape)}.")
    size = _field(_parameters(item, owner), "binary_data_size", int, owner, None)
    if size is None:
        flat = _from_json(item, shape, datatype, owner)
    elif item.get("data") is not None:
        raise InputError(f"{owner} has both data and a binary_data_size. Send one of them.")
    elif not 0 <= size <= len(binary):
        raise InputError(f"{owner} has a binary_data_size of {size}, but {len(binary)} bytes are left in the body.")
    elif dtype.kind == "O":
        flat = _unpack_strings(binary[:size], owner)
    elif size != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{owner} has {size} bytes, but {datatype} of shape {shape} takes {needed}.")
    else:
        flat = _from_binary(binary[:size], dtype)
    try:
        return flat.reshape(shape), binary[size or 0 :]
    except ValueError:
        raise InputError(f"{owner} has {flat.size} values, which do not make the shape {shape}.") from None


def _from_binary(binary: memoryview, dtype: DType) -> Data:
    if dtype.kind == "b":
        return np.asarray(np.frombuffer(binary, np.uint8) != 0)
    return np.require(np.frombuffer(binary, dtype), requirements="A")  # aligned: it follows JSON of any length


def _from_json(item: dict[str, Any], shape: list[int], datatype: str, owner: str) -> Data:
    """An input's "data" as a flat array. It is converted in short runs, between which other threads get the GIL."""
    misshapen = f"{owner} has data that is neither flat nor nested as its shape, {shape}."
    runs: Iterable[list[Any]]
    if isinstance(data := item.get("data"), LongList):
        punctuation = data.punctuation()
        capacity, runs = punctuation.count(b",") + 1, data.runs()
        if not (long_json.is_shaped(punctuation, [capacity]) or long_json.is_shaped(punctuation, shape)):
            raise InputError(misshapen)
    else:
        values = _field(item, "data", list, owner)
        if values and isinstance(values[0], list):
            values = [values]
            for size in shape:
                if not all(isinstance(row, list) and len(row) == size for row in values):
                    raise InputError(misshapen)
                values = [value for row in values for value in row]
        capacity = len(values)
        runs = (values[start : start + PIECE_VALUES] for start in range(0, capacity, PIECE_VALUES))
    flat, count = np.empty(capacity, _DTYPES[datatype]), 0
    for run in runs:
        flat[count : count + len(run)] = _converted(run, datatype, owner)
        count += len(run)
    return flat[:count]


def _converted(data: list[Any], datatype: str, owner: str) -> Data:
    """The values as an array. NumPy alone would take 1.5 as a whole number, and "1" or null as a float."""
    allowed = _JSON_TYPES_BY_KIND.get(_DTYPES[datatype].kind, {int, float})
    if not set(map(type, data)) <= allowed:
        stray = next(value for value in data if type(value) not in allowed)
        raise InputError(f"{owner} holds {reprlib.repr(stray)}, which is no {datatype}.")
    try:
        with np.errstate(over="raise"):
            return np.array(data, np.float64 if float in allowed else _DTYPES[datatype]).astype(_DTYPES[datatype])
    except (OverflowError, FloatingPointError):
        raise InputError(f"{owner} holds a number outside the range of {datatype}.") from None


def _unpack_strings(binary: memoryview, owner: str) -> Data:
    texts = []
    while binary:
        end = _LENGTH_BYTES + int.from_bytes(binary[:_LENGTH_BYTES], "little")
        if end > len(binary):
            raise InputError(f"{owner} ends within a string. Each is its length in four bytes, and then its text.")
        texts.append(_text(binary[_LENGTH_BYTES:end], owner))
        binary = binary[end:]
    return np.array(texts, object)


def _text(binary: memoryview, owner: str) -> str:
    try:
        return str(binary, "utf-8")
    except UnicodeDecodeError:
        raise InputError(f"{owner} holds a string that is not UTF-8, as ONNX needs.") from None


def _pack_strings(texts: Data) -> memoryview:
    packed = bytearray()
    for text in texts:
        encoded = text.encode(errors="replace")
        packed += len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded
    return memoryview(packed)
