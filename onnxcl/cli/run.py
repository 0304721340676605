"""`onnxcl run`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import MISMATCH, notify, show, show_json
from onnxcl.keyword_groups import ungrouped


@ungrouped
def run(
    model: options.ModelPath,
    *,
    inputs: options.Inputs,
    labels: Annotated[
        Path | None, typer.Option("--labels", exists=True, metavar="FILE", help="The names of the classes, one a line.")
    ] = None,
    top: Annotated[int | None, typer.Option("--top", min=1, metavar="N", help="Show the N best classes.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz, or one as .npy.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare with onnxruntime; exit 1 on a mismatch.")] = False,
    session: options.Session,
    as_json: options.Json = False,
) -> None:
    """Run a model, converting it first if need be."""
    from onnxcl.cli.job import Job, report_fields
    from onnxcl.cli.results import rank, result_fields, show_results
    from onnxcl.data.tensor_files import check_tensor_file, write_tensors
    from onnxcl.inference.batches import run_batches

    job = Job(model, inputs, session)
    if output is not None:
        check_tensor_file(output, len(job.session.get_outputs()))
    results = run_batches(job.session, job.inputs.batches())
    if output is not None:
        write_tensors(output, results.outputs)
        notify(f"Wrote {output}.")
    answers = rank(results, labels, top, job.session.get_modelmeta().custom_metadata_map)
    if not as_json:
        show_results(results, answers, job.session.device.name)
    report = job.check() if check else None
    if as_json:
        fields = result_fields(results, answers, job.session.device.name)
        show_json({**fields, "check": None if report is None else report_fields(report)})
    elif report is not None:
        show(report)
    if report is not None and not report.ok:
        raise typer.Exit(MISMATCH)
