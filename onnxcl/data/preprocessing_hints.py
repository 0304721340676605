"""Choosing the preprocessing of a model's images from what the model, and the files beside it, say."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import onnx

from onnxcl.converters.pixel_scale import probe, wanted_mode
from onnxcl.data.images import declared_sizes
from onnxcl.data.preprocessing import MODES, Framing, Preprocessing
from onnxcl.data.processor_config import find_config, read_config
from onnxcl.engine.feeds import Port
from onnxcl.errors import Error, InputError
from onnxcl.graph.dims import recording
from onnxcl.graph.dtypes import Data
from onnxcl.graph.primitives import Spec
from onnxcl.graph.tensor import constant
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from onnxcl.metadata import PREPROCESS, UNKNOWN

OWN_SCALING = "as the model's own first steps expect"
_RANGES = {"nominalrange_0_255": "raw", "normalized_0_1": "unit", "normalized_1_1": "tf"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_PREPARING = _ARITHMETIC | {
    *("Cast", "CastLike", "Clip", "Identity", "Neg", "Reciprocal", "Sqrt", "Max", "Floor"),
    *("Concat", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Resize", "Slice", "Split", "Transpose"),
    *("Constant", "Shape", "Squeeze", "Unsqueeze"),
}


class Choice(NamedTuple):
    """A preprocessing, and the words that tell the user where it came from."""

    preprocessing: Preprocessing
    reason: str

    @classmethod
    def of(cls, text: str, reason: str) -> Self:
        return cls(Preprocessing.parse(text), reason)


@dataclass(frozen=True)
class PreprocessingHints:
    metadata: Mapping[str, str]
    from_layers: Callable[[Port], Choice | None]  # what the model's first layers expect of an input
    path: Path | None = None  # of the file that the user named

    @classmethod
    def of(cls, model: Model, path: Path | None = None) -> Self:
        metadata = {entry.key: entry.value for entry in model.proto.metadata_props}
        return cls(metadata, partial(_from_graph, model), path)

    def choose(self, port: Port, asked: str | None = None) -> Choice:
        """A mode that is `asked` for decides the scale of the pixels, and leaves the size and the crop as they are."""
        if asked is not None:
            choice = Choice.of(asked, "as asked")
            if asked in MODES:
                with suppress(InputError):  # asking is the way out of a configuration that cannot be followed
                    return _with_framing_of(choice, self.recorded() or self._configured())
            return choice
        if stated := self.stated(port):
            return stated
        modes = "".join(f"\n  {mode:7}{meaning}" for mode, (_, meaning) in MODES.items())
        raise InputError(
            f"Nothing in the model or beside it says how the pixels of {port.name!r} are scaled, and a wrong scale "
            f"gives wrong answers. Pass --preprocess (preprocess= in Python) with the mode that it takes:{modes}"
        )

    def stated(self, port: Port) -> Choice | None:
        """What the model or the files beside it say, if anything."""
        if self.metadata.get(PREPROCESS):  # if it is unknown, whatever else the model shows is out of date
            return self.recorded()
        shown = self._declared()
        if shown is None:
            takes_integers = port.dtype is not None and port.dtype.kind in "iu"
            shown = Choice.of("raw", "as the input takes whole numbers") if takes_integers else self.from_layers(port)
        # Where both give a scaling, the exporter has built the configuration's into the model.
        return _with_framing_of(shown, self._configured()) if shown else self._configured()

    def recorded(self) -> Choice | None:
        text = self.metadata.get(PREPROCESS)
        return Choice.of(text, "from the model's metadata") if text and text != UNKNOWN else None

    def _declared(self) -> Choice | None:
        """What ONNX's own metadata for images says. A format without a range has that of its 8 bits."""
        given = {key.lower(): value.lower() for key, value in self.metadata.items()}
        layout, extent = given.get("image.bitmappixelformat", ""), given.get("image.nominalpixelrange")
        if not layout and not extent:
            return None
        if extent and extent not in _RANGES:
            raise InputError(f"The model asks for pixels in {extent!r}. Give arrays, or a mode with --preprocess.")
        scaling, _ = MODES[_RANGES[extent] if extent else "raw"]
        return Choice(Preprocessing(replace(scaling, bgr=layout.startswith("bgr"))), "from the model's metadata")

    def _configured(self) -> Choice | None:
        config = find_config(self.path) if self.path else None
        return Choice(read_config(config), f"from '{config}'") if config else None


def _with_framing_of(choice: Choice, other: Choice | None) -> Choice:
    if other is None or other.preprocessing.framing == Framing():
        return choice
    both = replace(other.preprocessing, scaling=choice.preprocessing.scaling)
    return Choice(both, f"{choice.reason}, with the size {other.reason}")


def _from_graph(model: Model, port: Port) -> Choice | None:
    front = _preparing_nodes(model, port.name)
    if front is None or port.shape is None:
        return None

    def run(image: Data) -> list[Data]:
        x = image.astype(port.dtype)
        with recording(), np.errstate(all="ignore"):
            graph = lower(front, {port.name: Spec(x.shape, x.dtype)}, lambda *_: constant(x)).graph
            return list(graph.evaluate({port.name: x}).values())

    try:
        mode = wanted_mode(probe(declared_sizes(port.shape), run))
    except Error:  # at a made-up size, say
        return None
    return Choice.of(mode, OWN_SCALING) if mode else None


def _preparing_nodes(model: Model, name: str) -> Model | None:
    """A model of the nodes between an input and the first layer, with every result an output. None if none scales."""
    known, prepared, op_types = {name, *model.initializers}, [name], set()
    for number in model.needed(value.name for value in model.outputs):
        node = model.nodes[number]
        if node.op_type in _PREPARING and known.issuperset(model.reads[number]):
            known.update(node.output)
            if node.op_type != "Shape" and set(prepared) & set(node.input):
                prepared += filter(None, node.output)
                op_types.add(node.op_type)
    if not op_types & _ARITHMETIC:
        return None
    nodes = [model.nodes[number] for number in model.needed(prepared)]
    read = {x for node in nodes for x in node.input}
    graph = onnx.helper.make_graph(
        nodes,
        "front",
        [value for value in model.inputs if value.name == name],
        list(map(onnx.helper.make_empty_tensor_value_info, prepared[1:])),
        [tensor for key, tensor in model.initializers.items() if key in read],
    )
    return Model(onnx.helper.make_model(graph, opset_imports=model.proto.opset_import), is_ours=True)
