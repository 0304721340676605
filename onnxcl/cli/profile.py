"""`onnxcl profile`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import notify, show, show_json
from onnxcl.errors import InputError

Trace = Annotated[
    Path | None, typer.Option("--trace", metavar="FILE", help="Write a trace for Perfetto or chrome://tracing.")
]


def profile(
    model: options.ModelPath,
    sources: options.Sources = None,
    shapes: options.Shapes = None,
    preprocess: options.Preprocess = None,
    crop: options.Crop = None,
    trace: Trace = None,
    device: options.Device = None,
    precision: options.Precision = options.Arithmetic.fp32,
    fallback: options.Fallback = options.Policy.warn,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Show the device's time in each kernel."""
    from onnxcl.cli.job import Job
    from onnxcl.storage.writing import check_destination, write_file

    if trace is not None:
        if trace.suffix.lower() != ".json" and trace.is_file():
            raise InputError(f"The trace would replace '{trace}'. Name a .json file.")
        check_destination(trace)
    job = Job(model, sources, shapes, preprocess, crop, device, precision, fallback, threads)
    result = job.session.profile(next(job.inputs.batches()).feed)
    if trace is not None:
        write_file(trace, json.dumps(result.chrome_trace()).encode())
        notify(f"Wrote {trace}.")
    if as_json:
        show_json({**asdict(result), "seconds": result.seconds})
    else:
        show(result)
