"""`onnxcl check`."""

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import MISMATCH, show, show_json


def check(
    model: options.ModelPath,
    sources: options.Sources = None,
    shapes: options.Shapes = None,
    preprocess: options.Preprocess = None,
    crop: options.Crop = None,
    device: options.Device = None,
    precision: options.Precision = options.Arithmetic.fp32,
    fallback: options.Fallback = options.Policy.warn,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Compare with onnxruntime; exit 1 on a mismatch."""
    from onnxcl.cli.job import Job, report_fields

    report = Job(model, sources, shapes, preprocess, crop, device, precision, fallback, threads).check()
    if as_json:
        show_json(report_fields(report))
    else:
        show(report)
    if not report.ok:
        raise typer.Exit(MISMATCH)
