"""What an export says about itself: the names of its dimensions, and its metadata."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxcl.converters.check.samples import Sample, shares_batch
from onnxcl.converters.graphs.tracing import Traced
from onnxcl.converters.keras.pixels import wanted_pixels
from onnxcl.metadata import PREPROCESS

BATCH = "batch"


def describe_interface(model: onnx.ModelProto, traced: Traced, samples: Sequence[Sample]) -> None:
    """Declare inputs and outputs as TensorFlow knows them, in place of tf2onnx's `unk__123` dimensions."""
    model.graph.name, model.graph.doc_string = traced.name, ""
    shared = shares_batch(traced, samples)
    batched = [name for name, spec in traced.inputs.items() if spec.shape.as_list()[:1] == [None]]
    inputs = [
        _value(name, samples[0].inputs[name].dtype, spec.shape, name in (batched if shared else batched[:1]))
        for name, spec in traced.inputs.items()
    ]
    outputs = []
    for name, tensor in zip(traced.outputs, traced.function.outputs, strict=True):
        seen = samples[0].outputs[name]
        shape = [None] * seen.ndim if tensor.shape.rank is None else tensor.shape
        outputs.append(
            _value(name, seen.dtype, shape, shared and bool(batched) and _follows(samples, name, batched[0]))
        )
    for field, values in ((model.graph.input, inputs), (model.graph.output, outputs)):
        del field[:]
        field.extend(values)


def _follows(samples: Sequence[Sample], output: str, batched_input: str) -> bool:
    sizes = {(sample.outputs[output].shape[:1], sample.inputs[batched_input].shape[:1]) for sample in samples}
    return len(sizes) > 1 and all(ours == batch for ours, batch in sizes)


def _value(name: str, dtype: np.dtype[Any], shape: Sequence[int | None], batched: bool) -> onnx.ValueInfoProto:
    dimensions = [
        size if size is not None else BATCH if batched and axis == 0 else f"{name}_dim{axis}"
        for axis, size in enumerate(shape)
    ]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dimensions)


def record_metadata(model: onnx.ModelProto, source: Any, stored: Mapping[str, str]) -> None:
    """What training stored with the source, and else that it takes raw pixels or those of a published network.

    Any other scale follows from the model's arithmetic, which the export shows as well as the source does.
    """
    entries = dict(stored)
    has_images = any(len(value.type.tensor_type.shape.dim) in (3, 4) for value in model.graph.input)
    pixels = wanted_pixels(source) if has_images and PREPROCESS not in stored else None
    if pixels and (pixels.base or pixels.mode == "raw"):
        entries[PREPROCESS] = pixels.mode
    for key, value in entries.items():
        model.metadata_props.add(key=key, value=value)
