"""`onnxcl bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import FAILURE, MISMATCH, notify, show

Models = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL]...", help="Built-in cases, .onnx or Keras files. [default: the networks]"),
]
Batches = Annotated[
    list[int] | None, typer.Option("--batch", metavar="N", help="Repeatable. [default: the model's own, or else 1]")
]
Precisions = Annotated[
    list[str] | None,
    typer.Option("--precision", metavar="NAME", help="fp32, tf32 or fp16. Repeatable. [default: fp32]"),
]
Peers = Annotated[
    list[str] | None,
    typer.Option(
        "--peer",
        metavar="NAME",
        help="onnxruntime, pytorch, pytorch-eager or tensorflow. Repeatable. [default: the strongest for the device]",
    ),
]
Seconds = Annotated[float, typer.Option("--seconds", metavar="S", help="Time spent timing each case.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the results as JSON.")]


def bench(
    models: Models = None,
    batches: Batches = None,
    device: options.Device = None,
    threads: options.Threads = None,
    precisions: Precisions = None,
    peers: Peers = None,
    seconds: Seconds = 3.0,
    as_json: options.Json = False,
    output: Output = None,
) -> None:
    """Measure onnxcl beside other runtimes, after checking that they agree."""
    from onnxcl.bench.report import progress, report
    from onnxcl.bench.suite import Settings, run_suite
    from onnxcl.converters.files import check_destination, write_atomically
    from onnxcl.models import NETWORKS

    settings = Settings(models or NETWORKS, batches or [None], precisions or ["fp32"], peers or None, threads, seconds)
    if output:
        check_destination(output)
    for results in run_suite(settings, device):
        notify(progress(results.cases[-1]))
        if output:  # after every case, since a driver's crash would take the process with it
            write_atomically(output, results.to_json().encode())
    show(results.to_json() if as_json else report(results))
    if not results.ok:
        is_mismatch = any(entry.status == "mismatch" for case in results.cases for entry in case.entries.values())
        raise typer.Exit(MISMATCH if is_mismatch else FAILURE)
