"""The operators that differentiate a part of their own model."""

from collections.abc import Callable, Mapping, Sequence

from onnxcl.errors import ModelError
from onnxcl.gradients import gradients
from onnxcl.gradients.tapes import Deferred, Watched, tag_of, tape_gradients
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


@operator("onnxcl.Watch")
def watch(x: Tensor, *, tape: int, number: int) -> Tensor:
    """`x`, as it enters what a traced gradient tape has recorded."""
    return Tensor.make(Marked(tag=Watched(tape, number)), x)


@operator("onnxcl.TapeGradient")
def tape_gradient(target: Tensor, *watched: Tensor, tape: int, deferred: int = 0) -> list[Tensor]:
    """Unlike Gradient, it computes nothing again, and can leave its work until a training step has its layout."""
    tags = [tag for x in watched if isinstance(tag := tag_of(x), Watched)]
    if len(tags) < len(watched):
        raise ModelError("what its gradient tape recorded needs the host, for a branch, an open loop or a size")
    if deferred:
        return [Tensor.make(Marked(tag=Deferred(tag)), x, target) for tag, x in zip(tags, watched, strict=True)]
    found = tape_gradients(target, tape)
    return [found.get(tag) or full(x.shape, 0, x.dtype) for tag, x in zip(tags, watched, strict=True)]
