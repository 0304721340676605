"""Normalization layers. Statistics are computed in float32 at least, and a variance from centred values."""

from collections.abc import Iterable, Sequence

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Shape, multiple_of, same
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, DType
from onnxcl.graph.tensor import Tensor, constant, where
from onnxcl.graph.views import Reshape
from onnxcl.operators.arithmetic import pow_
from onnxcl.operators.checks import broadcastable, dtype_of
from onnxcl.operators.registry import operator


@operator("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    outputs: int,
) -> list[Tensor]:
    """Before opset 14, asking for more outputs is what selects training."""
    if x.rank == 0:
        raise ModelError("the input has no batch axis")
    wide = x.widen() if x.rank > 1 else x.widen().reshape((*x.shape, 1))
    features = wide.shape[1:2] if spatial else wide.shape[1:]
    gain, offset, old_mean, old_variance = (
        _per_feature(values, features, wide, name)
        for name, values in {"scale": scale, "B": bias, "the mean": mean, "the variance": variance}.items()
    )
    is_training = bool(training_mode) if opset >= 14 else outputs > 1
    if not is_training:
        gain = gain / (old_variance + epsilon).map("sqrt")
        return [(wide * gain + (offset - old_mean * gain)).cast(x.dtype).reshape(x.shape)]
    centred, new_mean, new_variance = _moments(wide, [0, *range(1 + len(features), wide.rank)])
    y = centred * (gain / (new_variance + epsilon).map("sqrt")) + offset
    # The fifth output of the old versions is left to the fallback: runtimes disagree on what it holds.
    statistics = [
        old_mean * momentum + new_mean * (1 - momentum),
        old_variance * momentum + new_variance * (1 - momentum),
        new_mean,
    ]
    return [y.cast(x.dtype).reshape(x.shape), *(value.cast(mean.dtype).reshape(features) for value in statistics)]


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    channels, wide = _channels(x), _unflattened(x).widen()
    centred, _, variance = _moments(wide, range(2, wide.rank))
    gain = _per_feature(scale, channels, wide, "scale") / (variance + epsilon).map("sqrt")
    return (centred * gain + _per_feature(bias, channels, wide, "B")).cast(x.dtype).reshape(x.shape)


def _unflattened(x: Tensor) -> Tensor:
    """PyTorch writes a group norm as an instance norm of flattened groups. Kept apart, channels can stay last."""
    if not isinstance(x.op, Reshape) or x.rank != 3 or (image := x.inputs[0]).rank < 3:
        return x
    (batch, channels, *space), groups = image.shape, x.shape[1]
    if not (same(batch, x.shape[0]) and isinstance(groups, int) and groups > 0 and multiple_of(channels, groups)):
        return x
    return image.reshape((batch, groups, channels // groups, *space))


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    """Before opset 21, `scale` and `bias` have a value for each group rather than each channel."""
    (channels,) = _channels(x)
    if num_groups < 1 or channels % num_groups:
        raise ModelError(f"{channels} channels do not split into {num_groups} groups")
    groups = (num_groups, channels // num_groups)
    wide = x.cast(_statistics_type(x, stash_type)).reshape((x.shape[0], *groups, *x.shape[2:]))
    centred, _, variance = _moments(wide, range(2, wide.rank))

    def spread(values: Tensor, name: str) -> Tensor:
        if opset < 21:
            return _per_feature(values, groups[:1], wide, name)
        return _per_feature(values, (channels,), wide, name).reshape((*groups, *[1] * (x.rank - 2)))

    y = centred * _inverse_root(variance + epsilon) * spread(scale, "scale") + spread(bias, "bias")
    return y.cast(x.dtype).reshape(x.shape)


@operator("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    dtype = _statistics_type(x, stash_type)
    centred, mean, variance = _moments(x.cast(dtype), range(x.axis(axis), x.rank))
    inverse = _inverse_root(variance + epsilon)
    y = centred * inverse * broadcastable(scale, x.shape, "Scale").cast(dtype)
    if bias is not None:
        y = y + broadcastable(bias, x.shape, "B").cast(dtype)
    return [y.cast(x.dtype), mean.cast(dtype_of(stash_type)), inverse.cast(dtype_of(stash_type))]


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return rms_normalized(x, scale, axis, epsilon, stash_type)[0]


def rms_normalized(x: Tensor, scale: Tensor, axis: int, epsilon: float, stash_type: int = 1) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of the root mean square."""
    wide = x.cast(_statistics_type(x, stash_type))
    inverse = _inverse_root((wide * wide).mean(range(x.axis(axis), x.rank), keepdims=True) + epsilon)
    gain = broadcastable(scale, x.shape, "scale").widen()
    return ((wide * inverse).cast(gain.dtype) * gain).cast(scale.dtype), inverse


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centred, _, variance = _moments(x.widen(), axes or range(x.rank))
    return (centred / (variance.map("sqrt") + epsilon)).cast(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}")
    wide = x.widen()
    norm = abs(wide).sum(axis, keepdims=True) if p == 1 else (wide * wide).sum(axis, keepdims=True).map("sqrt")
    return where(norm.equal(0), 0, wide / norm).cast(x.dtype)


@operator("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if _channels(x) == (0,):
        return x
    wide = x.widen()
    neighbours = wide.pad(1, (size - 1) // 2, size // 2).window(1, size)
    energy = bias + alpha / size * (neighbours * neighbours).sum(2)
    return (wide * pow_(energy, constant(-beta, wide.dtype))).cast(x.dtype)


def _moments(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean and the variance. The mean square less the squared mean would cancel."""
    axes = list(axes)
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return centred, mean, (centred * centred).mean(axes, keepdims=True)


def _inverse_root(x: Tensor) -> Tensor:
    return 1 / x.map("sqrt")


def _statistics_type(x: Tensor, stash_type: int) -> DType:
    """`stash_type` counts as the least precision: doubles stay doubles, as in onnxruntime."""
    return FLOAT64 if FLOAT64 in (x.dtype, dtype_of(stash_type)) else FLOAT32


def _channels(x: Tensor) -> Shape:
    if x.rank < 2:
        raise ModelError(f"shape {x.shape} has no channel axis")
    return x.shape[1:2]


def _per_feature(values: Tensor, features: Shape, x: Tensor, name: str) -> Tensor:
    """`values`, of shape `features`, in the type of `x` and lined up with its axes after the first."""
    if values.shape != features:
        raise ModelError(f"{name} must have shape {features}, not {values.shape}")
    return values.cast(x.dtype).reshape((*features, *[1] * (x.rank - 1 - len(features))))
