"""`onnxcl bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import FAILURE, MISMATCH, notify, show

if TYPE_CHECKING:
    from onnxcl.bench.suite import Settings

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
        help="onnxruntime, pytorch, pytorch-eager, tensorflow, openvino, jax or tinygrad. Repeatable. "
        "[default: the strongest for the device]",
    ),
]
Seconds = Annotated[float, typer.Option("--seconds", metavar="S", help="Time spent timing each case.")]
Startup = Annotated[
    bool, typer.Option("--startup", help="Measure the time to a first result, and peak memory, in new processes.")
]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the results as JSON.")]


def bench(
    models: Models = None,
    batches: Batches = None,
    device: options.Device = None,
    threads: options.Threads = None,
    precisions: Precisions = None,
    peers: Peers = None,
    seconds: Seconds = 3.0,
    startup: Startup = False,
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
    if startup:
        _measure_startups(settings, device, as_json, output)
        return
    for results in run_suite(settings, device):
        notify(progress(results.cases[-1]))
        if output:  # after every case, since a driver's crash would take the process with it
            write_atomically(output, results.to_json().encode())
    show(results.to_json() if as_json else report(results))
    if not results.ok:
        is_mismatch = any(entry.status == "mismatch" for case in results.cases for entry in case.entries.values())
        raise typer.Exit(MISMATCH if is_mismatch else FAILURE)


def _measure_startups(settings: Settings, choice: str | None, as_json: bool, output: Path | None) -> None:
    from onnxcl.bench.startup import measure_startups, to_json
    from onnxcl.converters.files import write_atomically
    from onnxcl.runtime.device import choose_device

    device, startups = choose_device(choice), []
    for startup in measure_startups(settings, device):
        startups.append(startup)
        if output:
            write_atomically(output, to_json(startups, device).encode())
        if not as_json:
            show(str(startup))
    if as_json:
        show(to_json(startups, device))
    if not all(startup.agrees for startup in startups):
        raise typer.Exit(MISMATCH)
