"""`onnxcl profile`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import notify, show, show_json
from onnxcl.errors import InputError
from onnxcl.keyword_groups import ungrouped
from onnxcl.storage.writing import check_destination, write_file

Trace = Annotated[
    Path | None, typer.Option("--trace", metavar="FILE", help="Write a trace for Perfetto or chrome://tracing.")
]


@ungrouped
def profile(
    model: options.ModelPath,
    *,
    inputs: options.Inputs,
    trace: Trace = None,
    session: options.Session,
    as_json: options.Json = False,
) -> None:
    """Show the device's time in each kernel."""
    from onnxcl.cli.job import Job

    if trace is not None:
        if trace.suffix.lower() != ".json" and trace.is_file():
            raise InputError(f"The trace would replace '{trace}'. Name a .json file.")
        check_destination(trace)
    job = Job(model, inputs, session)
    result = job.session.profile(next(job.inputs.batches()).feed)
    if trace is not None:
        write_file(trace, json.dumps(result.chrome_trace()).encode())
        notify(f"Wrote {trace}.")
    if as_json:
        show_json({**asdict(result), "seconds": result.seconds})
    else:
        show(result)
