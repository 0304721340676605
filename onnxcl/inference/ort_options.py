"""A model with the weights and sizes that a program has put into onnxruntime's SessionOptions."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime

from onnxcl.engine.source import Source, open_source
from onnxcl.errors import InputError, ModelError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.inference.ort_probes import (
    BLANK,
    array_in,
    blank,
    cached,
    memory_of,
    open_probe,
    returning,
    same_properties,
    tensor_in,
    whole_copy,
)
from onnxcl.storage.container import is_container
from onnxcl.storage.weight_files import weight_file

# A start from stored plans does without onnx, unless the options change the model.
if TYPE_CHECKING:
    import onnx

    from onnxcl.importer.model import ModelSource

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# With any value but this one, the model is read in another way, takes other inputs, or a file is written.
USUAL_CONFIG = {
    "session.load_model_format": "ONNX",
    "session.gqa_value_layout": "BNSH",
    "session.compile_only": "0",
    "session.collect_node_memory_stats_to_file": "",
    "ep.context_enable": "0",
}


class ConfiguredModel:
    """A model as onnxruntime would open it with these options. Its `source` is what a session compiles."""

    def __init__(self, model: ModelSource, options: Any) -> None:
        _check(options)
        self._options = whole_copy(options)  # the program may go on to change its own, for another model
        options = whole_copy(options)
        self.is_changed = False
        self.extra_inputs: list[str] = []  # that the model has been given, so that `overrides` can be fed
        self._shared: dict[str, bytearray] = {}  # what add_initializer's values held at first
        self._has_external_weights = bool(_config(options, WEIGHTS_FOLDER)) or _holds_external_weights(options)
        if self._has_external_weights:
            proto, probe = _load_through_onnxruntime(model, options)
            shared = _shared_weights(probe)
        else:
            source = self.source = open_source(model)
            probe = open_probe(cached("options", lambda: _options_probe(source.model.proto), source), options)
            shared = _shared_weights(probe)
            declared = [source.ports[name].describe() for name in source.required]
            if not shared and _fixed_sizes(probe.get_inputs()) == _fixed_sizes(declared):
                return
            proto = source.model.proto
        self._rewrite(proto, probe, shared)

    def overrides(self) -> dict[str, Data]:
        """The values of add_initializer that the program has written to since. onnxruntime shares their memory."""
        if not self._shared:
            return {}
        now = _supplied(self._probe, list(self._shared))
        return {name: array_in(value) for name, value in now.items() if self._shared[name] != memory_of(value)}

    def for_onnxruntime(self, model: str | bytes) -> tuple[str | bytes, Any]:
        """The model and options to open later. By then the program may have freed its external initializers."""
        if self._has_external_weights:
            return self.serialized(), same_properties(self._options)
        return model, self._options

    def serialized(self) -> bytes:
        """The model as it is now, which needs no options."""
        from onnx.numpy_helper import from_array

        proto = deepcopy(self.source.model.proto)
        _replace_weights(proto, [from_array(array, name) for name, array in self.overrides().items()])
        del proto.graph.input[len(proto.graph.input) - len(self.extra_inputs) :]
        return bytes(proto.SerializeToString())

    def _rewrite(self, proto: onnx.ModelProto, probe: Any, shared: dict[str, Any]) -> None:
        from onnx.helper import make_tensor_value_info

        from onnxcl.importer.model import Model
        from onnxcl.importer.protos import required_inputs

        for value, sizes in zip(required_inputs(proto), _fixed_sizes(probe.get_inputs()), strict=True):
            for axis, size in sizes.items():
                value.type.tensor_type.shape.dim[axis].dim_value = size
        inputs = {value.name for value in proto.graph.input}
        _replace_weights(proto, [tensor_in(value, name) for name, value in shared.items()])
        for name, value in shared.items():
            self._shared[name] = bytearray(memory_of(value))
            if name not in inputs:
                proto.graph.input.append(make_tensor_value_info(name, value.element_type(), value.shape()))
                self.extra_inputs.append(name)
        if shared:
            self._probe = probe
            # onnxruntime does not keep the values alive, and a program gets away with dropping those that it packs.
            self._owners = _possible_originals(list(shared.values()))
        self.source, self.is_changed = Source(Model(proto)), True


def _check(options: Any) -> None:
    if not isinstance(options, onnxruntime.SessionOptions):
        raise InputError(f"sess_options must be onnxruntime's SessionOptions or None, not {type(options).__name__}.")
    for key, usual in USUAL_CONFIG.items():
        if (value := _config(options, key)) not in ("", usual):
            raise UnsupportedError(f"Only onnxruntime can follow the config entry {key} = {value!r}. Leave it out.")


def _config(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def _holds_external_weights(options: Any) -> bool:
    """Whether external initializers were added. onnxruntime then refuses a probe whose weight lies in this file."""

    def build() -> bytes:
        import onnx

        tensor = onnx.TensorProto(name="onnxcl byte", data_type=onnx.TensorProto.UINT8, dims=[1])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=file.name)
        return returning([tensor])

    file, options = Path(__file__).resolve(), whole_copy(options)
    options.add_session_config_entry(WEIGHTS_FOLDER, str(file.parent))
    try:
        open_probe(cached("external", build), options)
    except UnsupportedError:
        return True
    return False


def _load_through_onnxruntime(model: ModelSource, options: Any) -> tuple[onnx.ModelProto, Any]:
    """The model with its external weights, from the options or from files inside its folder, and the probe."""
    path = Path(_config(options, WEIGHTS_FOLDER), "model.onnx").absolute()  # as if it lay beside its weights
    if isinstance(model, str | os.PathLike) and not _config(options, WEIGHTS_FOLDER):
        path = Path(model).absolute()
        options.add_session_config_entry(WEIGHTS_FOLDER, str(path.parent))
    proto = _without_external_weights(model)
    _check_locations(proto, path)
    probe = open_probe(_options_probe(proto), options)
    for name, tensor in _external_weights(proto).items():
        tensor.CopyFrom(tensor_in(_supplied(probe, [name])[name], tensor.name))
    return proto, probe


def _check_locations(proto: onnx.ModelProto, path: Path) -> None:
    """The onnxruntime of older Macs would read any file. One that is missing may be supplied by the options."""
    for tensor in _external_weights(proto).values():
        for location in (entry.value for entry in tensor.external_data if entry.key == "location"):
            try:
                if os.path.exists(path.parent / location):  # noqa: PTH110, since Path's raises for too long a name
                    weight_file(path, location)
            except ValueError as error:
                raise ModelError(
                    f"The external data of {tensor.name!r} cannot be read: {error}. Put it in the model's folder."
                ) from None


def _without_external_weights(model: ModelSource) -> onnx.ModelProto:
    import onnx
    from google.protobuf.message import DecodeError

    from onnxcl.importer.model import read_proto

    if isinstance(model, onnx.ModelProto):
        return deepcopy(model)
    with suppress(OSError, DecodeError, TypeError, ValueError):  # read_proto will say what is wrong
        if not is_container(model):
            return onnx.load_from_string(model if isinstance(model, bytes) else Path(model).read_bytes())
    return read_proto(model)


def _options_probe(proto: onnx.ModelProto) -> bytes:
    """A probe with the shapes of the model's inputs, its external weights, and a blank for each of the others."""
    import onnx

    from onnxcl.importer.protos import required_inputs

    inputs = []
    for number, value in enumerate(required_inputs(proto)):
        kind = onnx.TypeProto.Tensor(elem_type=onnx.TensorProto.FLOAT, shape=value.type.tensor_type.shape)
        inputs.append(onnx.ValueInfoProto(name=f"onnxcl input {number}", type=onnx.TypeProto(tensor_type=kind)))
    tensors = {name: blank(name) for name in _weight_names(proto)}
    for name, tensor in _external_weights(proto).items():
        tensors[name] = deepcopy(tensor)
        tensors[name].name = name
    return returning(tensors.values(), inputs)


def _supplied(probe: Any, names: Sequence[str]) -> dict[str, Any]:
    """The OrtValues that are not blank. Through a binding, since `run` would insist on the probe's inputs."""
    if not names:
        return {}
    binding = probe.io_binding()
    for name in names:
        binding.bind_output(name)
    probe.run_with_iobinding(binding)
    return {name: value for name, value in zip(names, binding.get_outputs(), strict=True) if value.shape() != BLANK}


def _shared_weights(probe: Any) -> dict[str, Any]:
    """What add_initializer has put in the place of the probe's blanks."""
    return _supplied(probe, [output.name for output in probe.get_outputs() if output.shape == BLANK])


def _fixed_sizes(inputs: Sequence[Any]) -> list[dict[int, int]]:
    return [{axis: size for axis, size in enumerate(value.shape) if isinstance(size, int)} for value in inputs]


def _possible_originals(copies: Sequence[Any]) -> list[Any]:
    """Every other OrtValue in the process that has the shape of one of these."""
    shapes, known = {tuple(value.shape()) for value in copies}, set(map(id, copies))
    others = (x for x in gc.get_referrers(onnxruntime.OrtValue) if isinstance(x, onnxruntime.OrtValue))
    return [x for x in others if id(x) not in known and x.is_tensor() and tuple(x.shape()) in shapes]


def _external_weights(proto: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The external tensors by their names in the probe. Only the first, the main graph's, have unique names."""
    from onnxcl.importer.protos import tensors_in

    return {
        tensor.name if number < len(proto.graph.initializer) else f"onnxcl tensor {number}": tensor
        for number, tensor in enumerate(tensors_in(proto))
        if tensor.data_location == tensor.EXTERNAL
    }


def _graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    from onnxcl.importer.protos import graphs_in

    return [graph for graph, _ in graphs_in(proto) if isinstance(graph, type(proto.graph))]


def _weight_names(proto: onnx.ModelProto) -> Iterator[str]:
    """To onnxruntime a Constant node is an initializer too."""
    for graph in _graphs(proto):
        yield from (tensor.name for tensor in graph.initializer)
        yield from (name for node in graph.node if node.op_type == "Constant" for name in node.output if name)


def _replace_weights(proto: onnx.ModelProto, tensors: Sequence[onnx.TensorProto]) -> None:
    """Adds the tensors to the main graph's initializers, and removes the weights of their names from every graph."""
    from onnxcl.importer.editing import remove

    names = {tensor.name for tensor in tensors}
    for graph in _graphs(proto):
        remove(graph.initializer, lambda tensor: tensor.name in names)
        remove(graph.node, lambda node: node.op_type == "Constant" and names.intersection(node.output))
    proto.graph.initializer.extend(tensors)
