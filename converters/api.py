"""The entry point: checks what it can without TensorFlow, then exports and writes."""

import os
from pathlib import Path
from typing import Any

import onnx

from onnxcl.converters.files import check_destination, write_atomically
from onnxcl.converters.formats import identify, needs_conversion
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.errors import ConversionError


def convert(source: Any, output: str | os.PathLike[str] | None = None, input_signature: Any = None) -> onnx.ModelProto:
    """Export a model to ONNX, check the export against TensorFlow's own result, and write it to `output` if given.

    `source` is a Keras model, a `tf.function`, or the path of a `.keras` file, a `.h5` file or a SavedModel folder.
    `input_signature` holds a `tf.TensorSpec` (or a list or dict of them) for each argument. Subclassed models and
    functions that have no signature need it; for other sources it pins sizes and names.

    Any failure is a `ConversionError`, and leaves `output` as it was.
    """
    if isinstance(source, str | os.PathLike):
        source = identify(Path(source))
    if output is not None:
        check_destination(Path(output))
        if needs_conversion(output):  # such a name could be the source's, and nothing would take the file for ONNX
            raise ConversionError(f"Cannot write ONNX to '{output}'. Name an .onnx file.")
    with quiet_tensorflow():
        from onnxcl.converters.export import export

        model = export(source, input_signature)
    if output is not None:
        write_atomically(Path(output), model.SerializeToString())
    return model
