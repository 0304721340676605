"""The entry point: checks what it can without TensorFlow, then exports and writes."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from onnxcl.converters.formats import SavedSource, identify, needs_conversion
from onnxcl.converters.settings import Settings
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.errors import ConversionError
from onnxcl.metadata import STATE
from onnxcl.storage.writing import check_destination, write_file

STATE_IS_LOST = (
    "The model keeps state between calls, but every run of its export starts afresh. To feed it a sequence "
    "piece by piece, convert it with stream=True (--stream), and pass each next_state_N on as state_N."
)


def convert(
    source: Any,
    output: str | os.PathLike[str] | None = None,
    input_signature: Any = None,
    *,
    example: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    signature: str | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    custom_objects: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    safe_mode: bool = True,
    stream: bool = False,
) -> onnx.ModelProto:
    """Export a model to ONNX, check the export against TensorFlow's own result, and write it to `output` if given.

    `source` is a Keras model, a `tf.function`, or the path of a `.keras`, `.h5`, `.pb` or `.tflite` file or of a
    SavedModel. `input_signature` holds a `tf.TensorSpec` (or a list or dict of them) for each argument. Sources that
    do not know their inputs need it; for others it pins sizes and names.

    `example` gives values to check with, by input name or as an `.npz` file; the other inputs are drawn.
    `signature` picks one of a SavedModel or a `.tflite` file, and `inputs` and `outputs` name a frozen graph's tensors.
    `custom_objects` (a dict, or a Python file that defines them) and `safe_mode` are those of Keras's `load_model`.
    `stream` gives the state that a `.tflite` file keeps between calls as further inputs and outputs.

    Any failure is a `ConversionError`, and leaves `output` as it was.
    """
    settings = Settings(input_signature, example, signature, inputs, outputs, custom_objects, safe_mode, stream or None)
    return convert_with(settings, source, output)


def convert_with(settings: Settings, source: Any, output: str | os.PathLike[str] | None = None) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        source = identify(Path(source))
    loaded_format = "saved_model" if hasattr(source, "signatures") else "object"
    settings.check(source.format if isinstance(source, SavedSource) else loaded_format)
    if output is not None:
        check_destination(Path(output), ConversionError)
        if needs_conversion(output):  # such a name could be the source's, and nothing would take the file for ONNX
            raise ConversionError(f"Cannot write ONNX to '{output}'. Name an .onnx file.")
    with quiet_tensorflow():
        from onnxcl.converters.export import export

        model = export(source, settings)
    if loses_state(model):
        warnings.warn(STATE_IS_LOST, stacklevel=3)
    if output is not None:
        write_file(Path(output), model.SerializeToString(), ConversionError)
    return model


def loses_state(model: onnx.ModelProto) -> bool:
    return any(entry.key == STATE for entry in model.metadata_props)
