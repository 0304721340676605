"""`onnxcl compile`."""

from pathlib import Path
from typing import Annotated

from onnxcl.cli import options
from onnxcl.cli.terminal import show
from onnxcl.keyword_groups import ungrouped


@ungrouped
def compile_model(
    model: options.ModelPath,
    output: Annotated[
        Path | None, options.option("--output -o", "FILE", "Without it, the model's name with .onnxcl, in this folder.")
    ] = None,
    shapes: options.Shapes = None,
    *,
    target: options.Target,
) -> None:
    """Compile ahead of time, into one file that starts at once."""
    from onnxcl.engine.feeds import random_feed
    from onnxcl.importer.model import Model
    from onnxcl.inference.session import InferenceSession
    from onnxcl.runtime.opencl.device import choose_device

    sizes, chosen = options.parse_shapes(shapes), choose_device(target.device)
    output = output or Path(f"{model.resolve().stem}.onnxcl")
    path = options.onnx_path(model)
    feed = random_feed(Model(path).inputs, sizes)
    session = InferenceSession(path, **target.keywords())
    session.run(None, feed)
    session.save(output)
    listed = "; ".join(f"{name}={','.join(map(str, x.shape))}" for name, x in feed.items()) or "no inputs"
    megabytes = output.stat().st_size / 1e6
    show(f"Wrote {output} ({megabytes:,.1f} MB): {target.precision} on {chosen.name}, for {listed}.")
