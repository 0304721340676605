"""`onnxcl compile`."""

from pathlib import Path
from typing import Annotated

from onnxcl.cli import options
from onnxcl.cli.terminal import show


def compile_model(
    model: options.ModelPath,
    output: Annotated[
        Path | None, options.option("--output -o", "FILE", "Without it, the model's name with .onnxcl, in this folder.")
    ] = None,
    shapes: options.Shapes = None,
    device: options.Device = None,
    precision: options.Precision = options.Arithmetic.fp32,
    fallback: options.Fallback = options.Policy.warn,
) -> None:
    """Compile ahead of time, into one file that starts at once."""
    from onnxcl.engine.feeds import random_feed
    from onnxcl.inference.session import InferenceSession
    from onnxcl.runtime.opencl.device import choose_device

    sizes, chosen = options.parse_shapes(shapes), choose_device(device)
    output = output or Path(f"{model.resolve().stem}.onnxcl")
    session = InferenceSession(
        options.onnx_path(model), device=chosen, precision=precision.value, fallback=fallback.value
    )
    feed = random_feed([session._ports[name] for name in session._required], sizes)
    session.run(None, feed)
    session.save(output)
    listed = "; ".join(f"{name}={','.join(map(str, x.shape))}" for name, x in feed.items()) or "no inputs"
    show(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB): {precision.value} on {chosen.name}, for {listed}.")
