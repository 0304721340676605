"""`onnxcl convert`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import onnxcl
from onnxcl.cli import options
from onnxcl.cli.terminal import notify, show, show_json, show_table


def convert(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A .keras, .h5, .pb or .tflite file, or a SavedModel folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The .onnx file to write.")],
    as_json: options.Json = False,
) -> None:
    """Export a Keras or TensorFlow model to ONNX, and verify it."""
    from onnxcl.converters import needs_conversion
    from onnxcl.converters.api import convert_with
    from onnxcl.converters.settings import current_settings
    from onnxcl.engine.feeds import Port

    # Such a name could overwrite the source, and no other command would take the file for ONNX.
    if needs_conversion(output):
        raise onnxcl.InputError(f"Cannot write ONNX to '{output}'. Name an .onnx file, such as '{source.stem}.onnx'.")
    if source.exists() and needs_conversion(source):
        notify(f"Converting {source.name} ...")
    graph = convert_with(current_settings(), source, output).graph
    inputs, outputs = ([Port(value).describe() for value in values] for values in (graph.input, graph.output))
    if as_json:
        show_json({"path": str(output), "inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs))})
        return
    show(f"Wrote {output} ({output.stat().st_size / 1e6:.2f} MB). Its results agree with TensorFlow's.")
    ports = [*(("input", port) for port in inputs), *(("output", port) for port in outputs)]
    show_table([(f"  {kind}", port.name, port.type, f"({', '.join(map(str, port.shape))})") for kind, port in ports])
