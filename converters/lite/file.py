"""Reading a TensorFlow Lite file, by TensorFlow's own schema: tf2onnx's is years behind it."""

import contextlib
import copy
import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from onnx import helper
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils
from tf2onnx.flexbuffers import read_flexbuffer

from onnxcl.converters.graphs.tracing import choose_signature
from onnxcl.converters.lite.graph import COPY, Graph, Operator, Quantization, Tensor
from onnxcl.converters.lite.memory import COPIED, check_room
from onnxcl.converters.lite.micro import widen_svdfs
from onnxcl.converters.lite.weights import Bytes, decode
from onnxcl.errors import ConversionError

_MOST_ELEMENTS = 2**31  # of one tensor, which the interpreter counts in 32 bits
_PACKED_TYPES = {"INT4": ("int8", 4), "UINT4": ("uint8", 4), "INT2": ("int8", 2)}
_OTHER_TYPES = {"FLOAT8_E4M3FN": "float8_e4m3fn", "FLOAT8_E5M2": "float8_e5m2", "STRING": "object"}
_TYPE_OPTIONS = {"idx_out_type", "in_data_type", "out_data_type", "out_type", "output_type"}
_ENUM_OPTIONS = {
    "combiner": schema.CombinerType,
    "fused_activation_function": schema.ActivationFunctionType,
    "kernel_type": schema.LSTMKernelType,
    "mode": schema.MirrorPadMode,
    "padding": schema.Padding,
    "type": schema.LSHProjectionType,
    "weights_format": schema.FullyConnectedOptionsWeightsFormat,
}


class LiteFile:
    """`graph` is what the signature computes, with the names of its inputs and outputs in order.

    `source` is what the interpreter is to read: a path, or else the content.
    """

    def __init__(self, path: Path, signature: str | None) -> None:
        self.path, self._is_mended = path, False
        with self.damage_reported():
            self._content = np.frombuffer(content := path.read_bytes(), np.uint8)
            self.model = flatbuffer_utils.convert_bytearray_to_object(content)
            self._gather_outside_data()
            signatures = {_text(x.signatureKey): x for x in self.model.signatureDefs or ()}
            chosen = signatures[choose_signature(signatures, signature)] if signatures or signature else None
            self.subgraph: int = chosen.subgraphIndex if chosen else 0
            self._reading: list[int] = []
            self.graph = self._graph(self.subgraph, chosen)
            self._is_mended |= widen_svdfs(self.model)
            self.source = self.packed(self.model.subgraphs) if self._is_mended else str(path.absolute())

    def packed(self, subgraphs: Sequence[Any]) -> bytes:
        """The file with other subgraphs, and without signatures."""
        model = copy.copy(self.model)
        model.subgraphs, model.signatureDefs = subgraphs, None
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))

    @contextlib.contextmanager
    def damage_reported(self) -> Iterator[None]:
        try:
            yield
        except ConversionError:
            raise
        except Exception as error:  # a wrong offset or index shows as any exception at all
            raise self._damaged("it is damaged or cut short") from error

    def _damaged(self, cause: str) -> ConversionError:
        return ConversionError(f"Cannot load '{self.path}': {cause}.\nDownload it or convert it again.")

    def _gather_outside_data(self) -> None:
        """Large files keep weights behind the flatbuffer, and 1 is the offset of none."""

        def outside(offset: int, size: int) -> Bytes:
            return np.frombuffer(self._content, np.uint8, size, offset)

        for buffer in self.model.buffers or ():
            if buffer.offset > 1:
                buffer.data, buffer.offset, buffer.size = outside(buffer.offset, buffer.size), 0, 0
        for entry in (entry for subgraph in self.model.subgraphs for entry in subgraph.operators or ()):
            if entry.largeCustomOptionsOffset > 1:
                entry.customOptions = outside(entry.largeCustomOptionsOffset, entry.largeCustomOptionsSize)
                entry.largeCustomOptionsOffset = entry.largeCustomOptionsSize = 0

    def _graph(self, number: int, signature: Any = None) -> Graph:
        """Each use of a subgraph gets a copy, since its translation is wired into its caller."""
        if number in self._reading:
            raise self._damaged(f"subgraph {number} calls itself")
        self._reading.append(number)
        subgraph = self.model.subgraphs[number]
        tensor = functools.cache(lambda index: self._tensor(number, index))
        graph = Graph(list(map(tensor, numbers(subgraph.inputs))), list(map(tensor, numbers(subgraph.outputs))), [])
        for fed in graph.inputs:
            fed.value = None
        for index, entry in enumerate(subgraph.operators or ()):
            inputs = [None if x == -1 else tensor(x) for x in numbers(entry.inputs)]
            outputs = [tensor(x) for x in numbers(entry.outputs) if x != -1]
            graph.operators += _inlined(self._operator(entry, inputs, outputs, index))
        self._reading.pop()
        if not self._reading:
            sides = [[(x.name, x) for x in side] for side in (dict.fromkeys(graph.inputs), graph.outputs)]
            # Tools that edit a file often leave its signature behind.
            if signature and signature.outputs and _indices(signature.inputs) == set(numbers(subgraph.inputs)):
                ports = (signature.inputs or (), signature.outputs)
                sides = [sorted({_text(x.name): tensor(x.tensorIndex) for x in side}.items()) for side in ports]
            self.input_names, self.output_names = ([name for name, _ in side] for side in sides)
            graph.inputs, graph.outputs = ([x for _, x in side] for side in sides)
            if not graph.outputs:
                raise self._damaged("it has no outputs")
        return graph

    def check_order(self, graph: Graph) -> None:
        written = set(graph.inputs)
        for operator in [*graph.operators, Operator(COPY, [*graph.outputs], [])]:
            for tensor in operator.operands:
                if tensor not in written and tensor.value is None:
                    raise self._damaged(f"tensor {tensor.index} ('{tensor.name}') is read, but has no value")
            written.update(operator.outputs)
            for body in operator.bodies:
                self.check_order(body)

    def _tensor(self, subgraph: int, index: int) -> Tensor:
        entry = self.model.subgraphs[subgraph].tensors[index]
        stored = numbers(entry.shape)
        for shape in (stored, numbers(entry.shapeSignature)):
            if index < 0 or abs(math.prod(filter(None, shape))) >= _MOST_ELEMENTS:
                raise self._damaged(f"tensor {index} has the shape {shape}")
        dtype, bits = _dtype(entry.type)
        tensor = Tensor(_text(entry.name), dtype, numbers(entry.shapeSignature) or stored)
        tensor.index, tensor.stored_shape, tensor.has_rank = index, tuple(stored), bool(entry.hasRank)
        if getattr(entry, "externalBuffer", 0):
            raise ConversionError(
                f"'{self.path}' keeps its weights in another file. Convert it again with them inside."
            )
        data = self.model.buffers[entry.buffer].data if entry.buffer else None
        if dtype is None:
            return tensor
        if entry.isVariable or entry.sparsity is not None:
            check_room(tensor.name, stored, COPIED)
        if entry.isVariable:
            tensor.variable = (subgraph, index)
        elif data is not None and len(data):
            tensor.shape, tensor.value = stored, decode(data, dtype, bits, stored, entry.sparsity)
        elif entry.sparsity is not None or (0 in stored and index not in self._written(subgraph)):
            tensor.shape, tensor.value = stored, np.zeros(stored, dtype)
        if entry.quantization is not None and dtype.kind in "iu":
            self._read_quantization(tensor, entry.quantization, subgraph)
        return tensor

    def _written(self, subgraph: int) -> set[int]:
        return {x for entry in self.model.subgraphs[subgraph].operators or () for x in numbers(entry.outputs)}

    def _read_quantization(self, tensor: Tensor, entry: Any, subgraph: int) -> None:
        if hasattr(entry.details, "blockSize"):
            assert tensor.value is not None
            blocks = tensor.value.reshape(-1, entry.details.blockSize).astype(np.float32)
            if entry.details.zeroPoints > 0:
                blocks -= self._column(subgraph, entry.details.zeroPoints)
            blocks *= self._column(subgraph, entry.details.scales)
            tensor.dtype, tensor.value = blocks.dtype, blocks.reshape(tensor.stored_shape)
        elif any(scale := numbers(entry.scale)):
            zero_point = np.broadcast_to(numbers(entry.zeroPoint) or 0, len(scale)).tolist()
            # Early converters gave a bias the axis of its weights, which today's interpreter refuses.
            if entry.quantizedDimension and len(tensor.stored_shape) == 1:
                entry.quantizedDimension, self._is_mended = 0, True
            axis = entry.quantizedDimension if len(scale) > 1 else 0
            tensor.quantization = Quantization(tuple(scale), tuple(zero_point), axis)

    def _column(self, subgraph: int, index: int) -> NDArray[np.float32]:
        return np.asarray(self._tensor(subgraph, index).value, np.float32).reshape(-1, 1)

    def _operator(self, entry: Any, inputs: list[Tensor | None], outputs: list[Tensor], index: int) -> Operator:
        code = self.model.operatorCodes[entry.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)  # the older field ends at 127
        kind = _names(schema.BuiltinOperator).get(number, f"builtin operator number {number}")
        if kind == "CUSTOM":
            return Operator(_text(code.customCode), inputs, outputs, _custom_options(entry), index, is_custom=True)
        table = entry.builtinOptions or entry.builtinOptions2 or _default_options(kind)
        fields = vars(table) if table else {}
        options = {re.sub("[A-Z]", r"_\g<0>", name).lower(): value for name, value in fields.items()}
        return Operator(kind, inputs, outputs, {name: self._option(name, x) for name, x in options.items()}, index)

    def _option(self, name: str, value: Any) -> Any:
        """As tf2onnx's mappings expect it."""
        if name.endswith("subgraph_index"):
            return self._graph(value)
        if name in _TYPE_OPTIONS:
            return helper.np_dtype_to_tensor_dtype(np.dtype(_dtype(value)[0]))
        if name in _ENUM_OPTIONS:
            return _names(_ENUM_OPTIONS[name])[value]
        return numbers(value) if value is None or isinstance(value, np.ndarray) else value


def numbers(vector: Any) -> list[Any]:
    """A vector of the schema's, which is None where it is absent."""
    return [] if vector is None else np.asarray(vector).tolist()


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace").replace("\0", "")


def _indices(ports: Any) -> set[int]:
    return {port.tensorIndex for port in ports or ()}


@functools.cache
def _names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


def _dtype(code: int) -> tuple[np.dtype[Any] | None, int | None]:
    """With the bits of a type that is narrower than a byte."""
    if (name := _names(schema.TensorType).get(code)) is None:
        raise ConversionError(
            f"The file has tensors of type number {code}, which is unknown to TensorFlow {tf.__version__}. Upgrade it."
        )
    if name in _PACKED_TYPES:
        return np.dtype(_PACKED_TYPES[name][0]), _PACKED_TYPES[name][1]
    return None if name in ("RESOURCE", "VARIANT") else np.dtype(_OTHER_TYPES.get(name, name.lower())), None


@functools.cache
def _default_options(kind: str) -> Any:
    """A file may leave out a table whose fields all have their defaults."""
    is_reduction = kind in ("MEAN", "SUM") or kind.startswith("REDUCE_")
    wanted = f"{'REDUCER' if is_reduction else kind.replace('_', '')}OPTIONST"
    return next((table() for name, table in vars(schema).items() if name.upper() == wanted), None)


def _custom_options(entry: Any) -> dict[str, Any]:
    """They are said to be a flexbuffer even where they are a C struct, so a handler gets the bytes too."""
    options: dict[str, Any] = {"custom_options": numbers(entry.customOptions)}
    content = bytes(options["custom_options"])
    with contextlib.suppress(Exception):
        if content[-2] >> 2 == 9:  # the type of the root is a map
            options |= {
                key: x for key, x in read_flexbuffer(content).items() if isinstance(x, int | float | str | list)
            }
    return options


def _inlined(operator: Operator) -> list[Operator]:
    """A composite names a kernel that a runtime may have, and carries the graph that it stands for."""
    if operator.kind != "STABLEHLO_COMPOSITE":
        return [operator]
    (body,) = operator.bodies
    entering = [Operator(COPY, [x], [y]) for x, y in zip(operator.inputs, body.inputs, strict=True)]
    leaving = [Operator(COPY, [x], [y]) for x, y in zip(body.outputs, operator.outputs, strict=True)]
    for tensor in body.all_tensors():
        tensor.index = -1
    for inner in (operators := [*entering, *body.operators, *leaving]):
        inner.index = operator.index
    return operators
