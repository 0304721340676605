"""Normalization layers that are fused with the sum before them, or with the activation after them."""

from dataclasses import dataclass

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.tensor import Tensor, full
from onnxcl.operators.activations import swish
from onnxcl.operators.checks import broadcastable, dtype_of, shaped
from onnxcl.operators.microsoft.schema import Flag, Floats, biased, contrib, ranked
from onnxcl.operators.normalization import group_normalization, layer_normalization, rms_normalized


@contrib("SimplifiedLayerNormalization", domain="")
def simplified_layer_normalization(
    x: Floats, scale: Floats, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    y, inverse = rms_normalized(x, scale, axis, epsilon, stash_type)
    return [y, inverse.cast(dtype_of(stash_type))]


@contrib("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Floats, skip: Floats, gamma: Floats, bias: Floats | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    """The second output is the mean that was subtracted: none."""
    total = _residual_sum(x, skip, bias)
    y, inverse = rms_normalized(total, shaped(gamma, x.shape[-1:], "gamma").widen(), -1, epsilon)
    return [y.cast(x.dtype), full(inverse.shape, 0, FLOAT32), inverse.cast(FLOAT32), total.cast(x.dtype)]


@contrib("SkipLayerNormalization")
def skip_layer_normalization(
    x: Floats,
    skip: Floats,
    gamma: Floats,
    beta: Floats | None = None,
    bias: Floats | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _residual_sum(x, skip, bias)
    y, mean, inverse = normalized_rows(total, gamma, beta, epsilon)
    return [y.cast(x.dtype), mean, inverse, total.cast(x.dtype)]


@dataclass(frozen=True)
class _Groups:
    """The attributes of GroupNorm and SkipGroupNorm."""

    activation: Flag  # whether SiLU follows
    groups: int
    channels_last: Flag = 1
    epsilon: float = 1e-5


@contrib("GroupNorm")
def group_norm(x: Floats, gamma: Floats, beta: Floats, *, attributes: _Groups) -> Tensor:
    channels = 3 if attributes.channels_last else 1
    image = ranked(x, "the input", 4).widen().move_axis(channels, 1)
    y = group_normalization(image, gamma, beta, num_groups=attributes.groups, epsilon=attributes.epsilon, opset=21)
    return (swish(y) if attributes.activation else y).move_axis(1, channels).cast(x.dtype)


@contrib("SkipGroupNorm")
def skip_group_norm(
    x: Floats, gamma: Floats, beta: Floats, skip: Floats, bias: Floats | None = None, *, attributes: _Groups
) -> list[Tensor]:
    channels = 3 if attributes.channels_last else 1
    image = ranked(x, "the input", 4).move_axis(channels, 3)
    batch, _, _, width = image.shape
    if ranked(skip, "skip", 2, 4).rank == 2:
        skip = shaped(skip, (batch, width), "skip").reshape((batch, 1, 1, width))
    else:
        skip = broadcastable(skip, x.shape, "skip").move_axis(channels, 3)
    total = biased(image.widen() + skip.widen(), bias).move_axis(3, channels)
    return [group_norm(total, gamma, beta, attributes=attributes).cast(x.dtype), total.cast(x.dtype)]


def normalized_rows(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> list[Tensor]:
    row = x.shape[-1:]
    return layer_normalization(x, shaped(gamma, row, "gamma"), beta and shaped(beta, row, "beta"), epsilon=epsilon)


def _residual_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """Only the batch axis of `skip` broadcasts."""
    if ranked(x, "the input", 2, 3).shape[-2:] != skip.shape[-2:] or skip.dtype != x.dtype:
        raise ModelError(f"skip ({skip.dtype} {skip.shape}) does not fit the input ({x.dtype} {x.shape})")
    return biased(x.widen() + broadcastable(skip, x.shape, "skip").widen(), bias)
