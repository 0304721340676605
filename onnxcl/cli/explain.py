"""`onnxcl explain`."""

from dataclasses import asdict

from onnxcl.cli import options
from onnxcl.cli.terminal import show, show_json
from onnxcl.keyword_groups import ungrouped


@ungrouped
def explain(
    model: options.ModelPath, *, inputs: options.Inputs, session: options.Session, as_json: options.Json = False
) -> None:
    """Show each node's kernel, the memory and the FLOPs."""
    from onnxcl.cli.job import Job

    job = Job(model, inputs, session)
    explanation = job.session.explain(next(job.inputs.batches()).feed)
    if as_json:
        show_json({**asdict(explanation), "flops": explanation.flops})
    else:
        show(explanation)
