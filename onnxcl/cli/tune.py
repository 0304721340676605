"""`onnxcl tune`."""

from dataclasses import asdict
from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import progress_bar, show, show_json
from onnxcl.errors import InputError
from onnxcl.keyword_groups import ungrouped

Seconds = Annotated[float, typer.Option("--seconds", metavar="S", help="Start no new round after this long.")]


@ungrouped
def tune(
    model: options.ModelPath,
    *,
    inputs: options.Inputs,
    seconds: Seconds = 120.0,
    target: options.Target,
    as_json: options.Json = False,
) -> None:
    """Find and store this device's fastest tiles for a model."""
    from onnxcl.cli.job import Job

    if not seconds > 0:
        raise InputError(f"--seconds must be more than 0, not {seconds:g}.")
    job = Job(model, inputs, target)
    with progress_bar("Tuning") as progress:
        result = job.tune(seconds, progress)
    if as_json:
        show_json({**asdict(result), "path": str(result.path), "device": job.session.device.name})
    elif not result.before:
        show("The model has no matrix product or convolution whose tile could be tuned.")
    else:
        rejected = f" ({result.rejected} rejected)" if result.rejected else ""
        show(f"Rounds on {job.session.device.name}: {result.rounds}{rejected}.")
        show(f"Products take {result.after * 1e3:.3f} ms, against {result.before * 1e3:.3f} ms with the default tiles.")
        show(f"The results are stored in {result.path}, and later sessions on this device use them.")
