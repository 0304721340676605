"""`onnxcl explain`."""

from dataclasses import asdict

from onnxcl.cli import options
from onnxcl.cli.terminal import show, show_json


def explain(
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
    """Show each node's kernel, the memory and the FLOPs."""
    from onnxcl.cli.job import Job

    job = Job(model, sources, shapes, preprocess, crop, device, precision, fallback, threads)
    explanation = job.session.explain(next(job.inputs.batches()).feed)
    if as_json:
        show_json({**asdict(explanation), "flops": explanation.flops})
    else:
        show(explanation)
