"""`onnxcl check`."""

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import MISMATCH, show, show_json
from onnxcl.keyword_groups import ungrouped


@ungrouped
def check(
    model: options.ModelPath, *, inputs: options.Inputs, session: options.Session, as_json: options.Json = False
) -> None:
    """Compare with onnxruntime; exit 1 on a mismatch."""
    from onnxcl.cli.job import Job, report_fields

    report = Job(model, inputs, session).check()
    if as_json:
        show_json(report_fields(report))
    else:
        show(report)
    if not report.ok:
        raise typer.Exit(MISMATCH)
