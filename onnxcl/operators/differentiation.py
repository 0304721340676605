"""The operator that differentiates a part of its own model."""

from collections.abc import Callable, Mapping, Sequence

from onnxcl.errors import ModelError
from onnxcl.gradients import gradients
from onnxcl.graph.dtypes import is_float
from onnxcl.graph.node import current_scope
from onnxcl.graph.primitives import Marked
from onnxcl.graph.tensor import Tensor, full
from onnxcl.operators.registry import operator


@operator("ai.onnx.preview.training.Gradient")
def gradient(
    *inputs: Tensor,
    xs: Sequence[str],
    y: str,
    zs: Sequence[str] = (),
    evaluate: Callable[[str, Mapping[str, Tensor]], Tensor],
) -> list[Tensor]:
    """The gradient of the sum of `y`, with `inputs` in the place of `xs` and `zs`."""
    if len(inputs) != len(xs) + len(zs):
        raise ModelError(f"xs and zs name {len(xs) + len(zs)} values, but it has {len(inputs)} inputs")
    if wrong := [name for name, x in zip(xs, inputs, strict=False) if not is_float(x.dtype)]:
        raise ModelError(f"{wrong[0]!r} is no float, so it belongs in zs")
    watched = [Tensor.make(Marked(tag=(current_scope().origin, name)), x) for name, x in zip(xs, inputs, strict=False)]
    result = evaluate(y, dict(zip([*xs, *zs], [*watched, *inputs[len(xs) :]], strict=True)))
    nonempty = [x for x in watched if 0 not in x.shape]
    found = dict(zip(nonempty, gradients(result, nonempty), strict=True))
    return [found.get(x) or full(x.shape, 0, x.dtype) for x in watched]
