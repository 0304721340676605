"""`onnxcl demo`."""

import typer

import onnxcl
from onnxcl.cli import options
from onnxcl.cli.terminal import MISMATCH, show, show_table

_SHOWN = 10


def demo(device: options.Device = None) -> None:
    """Convert, run and cross-check a bundled Keras classifier."""
    from onnxcl.data.inputs import Batch
    from onnxcl.inference.batches import run_batches
    from onnxcl.models.demo import CLASS_NAMES, MODEL_PATH, load_images
    from onnxcl.runtime.opencl.device import choose_device

    chosen = choose_device(device)
    path = options.onnx_path(MODEL_PATH)
    images, truths = load_images()
    with onnxcl.InferenceSession(path, device=chosen, fallback="error") as session:
        feed = {session.get_inputs()[0].name: images}
        results = run_batches(session, [Batch(feed, [], len(images))])
    (scores,) = results.outputs.values()
    answers = scores.argmax(axis=1)
    show(f"A Keras network classifies Fashion-MNIST test images on {chosen.name} ({chosen.platform}):\n")
    rows = [(n, CLASS_NAMES[answers[n]], f"{scores[n].max():.0%}", CLASS_NAMES[truths[n]]) for n in range(_SHOWN)]
    show_table([("image", "answer", "confidence", "label"), *rows])
    show(f"\n{(answers == truths).sum()} of {len(images)} images are classified correctly.")
    show(f"first call {results.first_seconds * 1e3:.2f} ms, warm call {results.warm_seconds * 1e3:.2f} ms\n")
    report = onnxcl.check(path, feed, device=chosen, fallback="error")
    show(report)
    if not report.ok:
        raise typer.Exit(MISMATCH)
