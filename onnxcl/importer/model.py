"""Reading an ONNX model, and checking that it is one."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar, cast

import onnx
from google.protobuf.message import DecodeError

from onnxcl.errors import Error, ModelError, check_the_path
from onnxcl.graph.dtypes import Data
from onnxcl.graph.graph import in_order
from onnxcl.importer.canonical import canonicalize
from onnxcl.importer.inline_weights import inline_span, leave, parse_around_weights, read_span, refuse_forged_span
from onnxcl.importer.inlining import inline_functions
from onnxcl.importer.operator_sets import is_driven
from onnxcl.importer.protos import fill, graphs_of, is_large, model_from, outline, stored_block, tensors_in
from onnxcl.importer.validation import check_structure, node_fault
from onnxcl.operators.registry import array_of, find
from onnxcl.storage.container import Container, evict, is_container
from onnxcl.storage.weight_files import weight_file

T = TypeVar("T")
ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
OnExternal: TypeAlias = Callable[[str, Path], None]
_AS_IN_NUMPY = [
    getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8", "INT32", "INT64")
]


class Place(NamedTuple):
    """Where a subgraph is."""

    outer: Model
    number: int
    attribute: str


class Model:
    """An ONNX model or one of its subgraphs, indexed for lowering. A node is known by its place in `nodes`."""

    def __init__(self, source: ModelSource | Container, *, is_ours: bool = False) -> None:
        """A ModelProto that `is_ours` was made by onnxcl, and may use reserved names: those that hold a NUL.

        A container is the cache's copy of a model. Its weights stay in that file, and are read as they are needed.
        """
        self._store = source if isinstance(source, Container) else None
        if isinstance(source, Container):
            check_structure(proto := model_from(source, leaves_weights=True))
        else:
            proto = source if is_ours and isinstance(source, onnx.ModelProto) else read_proto(source)
        if proto.functions:
            proto = inline_functions(proto)
            check_structure(proto)
        self._index(proto, proto.graph, None)

    def _index(self, proto: onnx.ModelProto, graph: onnx.GraphProto, place: Place | None) -> None:
        self.outline, self.graph, self.place = proto, graph, place  # which may lack the contents of weights
        self.opsets = {o.domain: o.version for o in proto.opset_import}
        self.opset: int = self.opsets.get("", 0)
        self.nodes: list[onnx.NodeProto] = list(graph.node)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.initializers]
        self.outputs = list(graph.output)
        self.captured: list[str] = []  # the outer values that a body is given
        if place is not None:
            self._capture(place.outer)
        self.producers: dict[str, int] = {name: n for n, node in enumerate(self.nodes) for name in node.output if name}
        self.bodies: dict[int, dict[str, Model]] = {}  # by node and attribute
        self.reads = [self._open_bodies(n) if is_driven(node) else _reads(node) for n, node in enumerate(self.nodes)]
        for number, node in enumerate(self.nodes):
            # Such a node may yet fall back, so it goes on reading all that its subgraphs name.
            if graphs_of(node.attribute) and not is_driven(node) and find(node, self.opsets):
                self._open_bodies(number)
        self._check()

    def _capture(self, outer: Model) -> None:
        """Outer weights and Constant nodes become the body's own, so that it is compiled for their values."""
        for name in _free_names(self.graph):
            producer = outer.nodes[outer.producers[name]] if name in outer.producers else None
            if producer is not None and producer.op_type == "Constant":
                self.nodes.append(producer)
                continue
            self.captured.append(name)
            if name in outer.initializers:
                self.initializers[name] = outer.initializers[name]

    def _open_bodies(self, number: int) -> list[str]:
        """Index a node's subgraphs, and return what the node reads."""
        names = [name for name in self.nodes[number].input if name]
        for attribute in self.nodes[number].attribute:
            if attribute.HasField("g"):
                body = self.bodies.setdefault(number, {})[attribute.name] = Model.__new__(Model)
                body._store = self._store
                body._index(self.outline, attribute.g, Place(self, number, attribute.name))
                names += body.captured
        return list(dict.fromkeys(names))

    def name(self, number: int) -> str:
        """A node's name, or that of its first output."""
        name: str | bytes = self.nodes[number].name or next(iter(self.nodes[number].output), "")
        return name.decode(errors="replace") if isinstance(name, bytes) else name

    def label(self, number: int) -> str:
        """How messages name a node."""
        label = f"{repr(self.nodes[number].op_type)[1:-1]} node {self.name(number)!r}"
        return label if self.place is None else f"{label} inside {self.place.outer.label(self.place.number)}"

    def blame(self, number: int, error: Error) -> Error:
        """`error` with the node's name in front. A full sentence, from a node in its body, stays as it is."""
        return error if str(error).endswith(".") else type(error)(f"{self.label(number)}: {error}.")

    def bind(self, inputs: Sequence[T]) -> dict[str, T]:
        """A subgraph's inputs by name."""
        if len(inputs) != len(self.inputs):
            raise ModelError(f"its subgraph takes {len(self.inputs)} input(s), but is given {len(inputs)}")
        return {value.name: x for value, x in zip(self.inputs, inputs, strict=True)}

    def source(self, name: str) -> str:
        """The value that `name` is a copy of, or itself."""
        while name in self.producers:
            node = self.nodes[self.producers[name]]
            if node.op_type != "Identity" or node.domain:
                break
            name = node.input[0]
        return name

    def type_of(self, name: str) -> onnx.TypeProto:
        """A value's declared or inferred type, which is blank if it is unknown."""
        graph = self._inferred
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.name == name and value.type.WhichOneof("value"):
                return cast(onnx.TypeProto, value.type)
        return self.place.outer.type_of(name) if self.place and name in self.captured else onnx.TypeProto()

    @property
    def inferred_outputs(self) -> list[onnx.ValueInfoProto]:
        """The outputs, with what shape inference adds to their declarations."""
        return list(self._inferred.output)

    @cached_property
    def _inferred(self) -> onnx.GraphProto:
        if self.place is not None:
            outer, number, attribute = self.place
            graphs: dict[str, onnx.GraphProto] = {item.name: item.g for item in outer._inferred.node[number].attribute}
            return graphs[attribute]
        try:
            return onnx.shape_inference.infer_shapes(outline(self.outline)[0]).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return self.graph

    def initializer(self, name: str) -> Data:
        tensor = self.initializers[name]
        if self._store is None or (block := stored_block(tensor)) is None or tensor.data_type not in _AS_IN_NUMPY:
            return weights_of(self.tensor(name))
        data, dtype = self._store.view(block), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        evict(data)
        if min(tensor.dims) < 0 or data.size != math.prod(tensor.dims) * dtype.itemsize:
            return weights_of(self.tensor(name))  # which says what is wrong
        view: Data = data.view(dtype).reshape(tensor.dims)
        view.flags.writeable = False
        return view

    def tensor(self, name: str) -> onnx.TensorProto:
        """An initializer, with its contents."""
        tensor: onnx.TensorProto = self.initializers[name]
        if self._store is None or stored_block(tensor) is None:
            return tensor
        fill(tensor := deepcopy(tensor), self._store)
        return tensor

    @property
    def proto(self) -> onnx.ModelProto:
        """The whole model, with all of its weights in memory."""
        if self._store is None:
            return self.outline
        whole = deepcopy(self.outline)
        for tensor in filter(stored_block, whole.graph.initializer):
            fill(tensor, self._store)
        return whole

    def needed(self, names: Iterable[str], have: Iterable[str] = ()) -> list[int]:
        """The nodes that compute `names` from the values in `have`, each after those that it reads."""
        known = set(have)

        def producers(values: Iterable[str]) -> list[int]:
            return [self.producers[name] for name in values if name in self.producers and name not in known]

        return in_order(producers(names), lambda number: producers(self.reads[number]))

    def _check(self) -> None:
        if self.graph.sparse_initializer:
            raise ModelError(
                "The model has sparse initializers, which onnxcl cannot read. Store them as dense tensors."
            )
        if not all(0 <= version < 2**31 for version in (self.outline.ir_version, *self.opsets.values())):
            raise ModelError("The model is damaged: its IR version or an opset is no version. Export it again.")
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = self.outline.ir_version, self.opsets
        for number, node in enumerate(self.nodes):  # also those that no output needs, since other tools read them
            if fault := node_fault(node, self.opsets, context):
                raise ModelError(f"{self.label(number)} is invalid: {fault.rstrip('.')}. Export the model again.")
        defined = {*self.initializers, *self.captured, *(value.name for value in self.inputs)}
        for number in self.needed(value.name for value in self.outputs):
            node = self.nodes[number]
            if missing := [name for name in self.reads[number] if name not in defined]:
                cause = "depends on the node itself" if missing[0] in self.producers else "nothing defines"
                raise ModelError(f"The model is invalid: {self.label(number)} reads {missing[0]!r}, which {cause}.")
            if twice := [name for name in node.output if name and (name in defined or self.producers[name] != number)]:
                raise ModelError(f"The model is invalid: {twice[0]!r} is defined twice.")
            defined.update(node.output)
        if missing := [value.name for value in self.outputs if value.name not in defined]:
            raise ModelError(f"The model is invalid: nothing defines its output {missing[0]!r}.")


def weights_of(tensor: onnx.TensorProto) -> Data:
    try:
        return array_of(tensor)
    except ModelError as error:
        raise ModelError(f"The weights {tensor.name!r} cannot be read: {error}. Export the model again.") from None


def read_proto(
    source: ModelSource, on_external: OnExternal | None = None, *, leaves_weights: bool = False
) -> onnx.ModelProto:
    """`on_external` is told the location and the real path of external weights, before they are read.

    If it `leaves_weights`, large weights, in that file or in others, are left for `load_external`.
    """
    advice = "Pass an .onnx file, or make one with `onnxcl convert`."
    if isinstance(source, onnx.ModelProto):
        proto, what = source, "The ModelProto"
    elif isinstance(source, bytes | str | os.PathLike):
        what = "The data" if isinstance(source, bytes) else repr(os.fspath(source))
        try:
            proto = _load(source, on_external, leaves_weights)
        except FileNotFoundError:
            raise ModelError(f"There is no file {what}. {check_the_path()}") from None
        except OSError as error:
            raise ModelError(f"{what} cannot be read: {error.strerror or error}. {advice}") from None
        except DecodeError:
            raise ModelError(f"{what} is not an ONNX model, or is cut short. {advice}") from None
        except ValueError as error:  # a NUL, say
            raise ModelError(f"{what} is no path: {error}. {advice}") from None
    else:
        raise ModelError(
            f"A model is a path, bytes or a ModelProto, not a {type(source).__name__}. "
            "For a Keras model, pass onnxcl.convert(model)."
        )
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{what} is not an ONNX model: it has no graph with outputs and an opset. {advice}")
    if not leaves_weights and (absent := [x.name for x in tensors_in(proto) if x.data_location == x.EXTERNAL]):
        raise ModelError(
            f"{what} keeps the weights {absent[0]!r} in another file, but has no folder to find that in. "
            "Pass the model's path."
        )
    proto = canonicalize(proto)
    check_structure(proto)
    return proto


def _load(
    source: str | os.PathLike[str] | bytes, on_external: OnExternal | None, leaves_weights: bool
) -> onnx.ModelProto:
    if is_container(source):
        return model_from(Container(source))
    if isinstance(source, bytes):
        return onnx.load_from_string(source)
    if leaves_weights:
        proto, spans = parse_around_weights(Path(source))
    else:
        proto, spans = onnx.load(source, "protobuf", load_external_data=False), {}
    names = [tensor.name for tensor in proto.graph.initializer]
    leaves_weights &= len(set(names)) == len(names)  # repeats are compared by their contents
    for tensor in tensors_in(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            refuse_forged_span(tensor)
            is_left = leaves_weights and is_large(tensor)
            load_external(tensor, Path(source), on_external, only_finds=is_left)
    for number, span in spans.items():
        tensor = proto.graph.initializer[number]
        if tensor.HasField("raw_data"):  # it had external data too, or gave this field twice
            return _load(source, on_external, False)
        if leaves_weights and is_large(tensor) and not tensor.external_data:
            leave(tensor, span)
        else:
            tensor.raw_data = read_span(Path(source), span)
    return proto


def external_bytes(tensor: onnx.TensorProto, path: Path) -> bytes:
    if span := inline_span(tensor):
        return read_span(path, span)
    load_external(tensor := deepcopy(tensor), path)
    return bytes(tensor.raw_data)


def load_external(
    tensor: onnx.TensorProto, path: Path, on_external: OnExternal | None = None, *, only_finds: bool = False
) -> None:
    """Read a tensor's external data into it. `path` is the file that names the tensor."""
    locations = [entry for entry in tensor.external_data if entry.key == "location"]
    try:
        if not only_finds and (span := inline_span(tensor)):
            tensor.raw_data = read_span(path, span)
            tensor.ClearField("data_location")
            del tensor.external_data[:]
            return
        if len(locations) != 1 or not isinstance(locations[0].value, str) or "\0" in locations[0].value:
            raise ValueError("it needs one location")
        file = weight_file(path, locations[0].value)
        if str(file).encode(errors="replace").decode() != str(file):
            raise ModelError(f"ONNX cannot read weights from {str(file)!r}, whose name is not UTF-8. Rename it.")
        if on_external:
            on_external(locations[0].value, file)
        if only_finds:
            return
        locations[0].value = file.name  # ONNX's loader follows no link
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT  # onnx 1.23 leaves these two to the caller
        del tensor.external_data[:]
    except (onnx.checker.ValidationError, ValueError, TypeError, OverflowError, RuntimeError, OSError) as error:
        raise ModelError(
            f"The weights {tensor.name!r} of {str(path)!r} cannot be read: {repr(str(error))[1:-1].rstrip('.')}. "
            "Copy their file into the model's folder."
        ) from None


def _reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    return list(dict.fromkeys([*names, *(name for graph in graphs_of(node.attribute) for name in _free_names(graph))]))


def _free_names(graph: onnx.GraphProto) -> list[str]:
    own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    own |= {name for node in graph.node for name in node.output}
    used = [*(name for node in graph.node for name in _reads(node)), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(used) if name not in own]
