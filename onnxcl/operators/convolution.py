"""Convolutions. The primitive is channels-last and unpadded, so each is wrapped in permutes and pads."""

from collections.abc import Sequence
from dataclasses import replace

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, larger
from onnxcl.graph.primitives import Conv
from onnxcl.graph.tensor import Tensor, conv
from onnxcl.graph.transposed import transposed_in_parts
from onnxcl.operators.registry import operator
from onnxcl.operators.windows import Ints, Window, per_axis, split_padding


@operator("Conv")
def convolution(x: Tensor, w: Tensor, bias: Tensor | None = None, *, window: Window, group: int = 1) -> Tensor:
    axes = window.axes(x, window.kernel_of(w))
    x = x.move_axis(1, -1)
    for axis, geometry in enumerate(axes, 1):
        x = x.pad(axis, geometry.before, geometry.after)
    taps = w.permute([*range(2, w.rank), 1, 0])
    return _finish(conv(x, taps, (s.stride for s in axes), (s.dilation for s in axes), group), bias)


@operator("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    window: Window,
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    axes = (replace(window, pads=None) if output_shape else window).axes(x, window.kernel_of(w))
    extras = per_axis("output_padding", output_padding, len(axes), 0)
    if group < 1 or x.shape[1] != w.shape[0] or w.shape[0] % group:
        raise ModelError(f"weights of shape {w.shape} in {group} group(s) do not fit an input of shape {x.shape}")
    wanted: Sequence[Dim] = [s.length * s.stride for s in axes] if window.auto_pad.startswith("SAME") else []
    if output_shape:
        # Some exporters list the batch and the channels too.
        spatial = output_shape[2:] if len(output_shape) == x.rank else output_shape
        wanted = per_axis("output_shape", spatial, len(axes), 0)
    margins, sizes = list[Dim](), list[Dim]()
    for axis, (geometry, extra) in enumerate(zip(axes, extras, strict=True)):
        before, after = geometry.before, geometry.after
        uncropped = (geometry.length - 1) * geometry.stride + geometry.reach + extra
        if wanted:
            # An output longer than the taps can reach grows at its end, as with output_padding.
            surplus = uncropped - wanted[axis]
            before = split_padding(larger(surplus, 0), window.auto_pad)[0]
            after = surplus - before
        margins.append(before)
        sizes.append(uncropped - before - after)
    if not all(size > 0 for size in sizes):
        raise ModelError(f"its pads leave an output of sizes {sizes}")
    forward = Conv(tuple(s.stride for s in axes), tuple(s.dilation for s in axes), group)
    taps = w.permute([*range(2, w.rank), 1, 0])
    return _finish(transposed_in_parts(forward, x.move_axis(1, -1), taps, margins, sizes), bias)


def _finish(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias and bias.shape != y.shape[-1:]:
        raise ModelError(f"a bias of shape {bias.shape} does not fit {y.shape[-1]} features")
    return (y + bias if bias else y).move_axis(-1, 1)
