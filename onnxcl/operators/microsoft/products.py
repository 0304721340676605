"""Matrix products and convolutions, fused with the transposes before them or the activation after them."""

from collections.abc import Callable, Sequence

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.tensor import Tensor
from onnxcl.operators import activations
from onnxcl.operators.checks import shaped
from onnxcl.operators.convolution import convolution
from onnxcl.operators.linear import gemm, matmul
from onnxcl.operators.microsoft.schema import Floats, contrib, ranked
from onnxcl.operators.windows import Window

# Each function, and the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], list[str]]] = {
    "": (lambda x: x, []),
    "Clip": (Tensor.clip, ["low", "high"]),
    "Elu": (activations.elu, ["alpha"]),
    "HardSigmoid": (activations.hard_sigmoid, ["alpha", "beta"]),
    "HardSwish": (activations.hard_swish, []),
    "LeakyRelu": (activations.leaky_relu, ["alpha"]),
    "Relu": (activations.relu, []),
    "Selu": (activations.selu, ["alpha", "gamma"]),
    "Sigmoid": (activations.sigmoid, []),
    "Softplus": (activations.softplus, []),
    "Softsign": (activations.softsign, []),
    "Tanh": (lambda x: x.map("tanh"), []),
    "ThresholdedRelu": (activations.thresholded_relu, ["alpha"]),
}


@contrib("FusedMatMul")
def fused_matmul(
    a: Floats,
    b: Floats,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if (transBatchA or transBatchB) and not a.rank == b.rank > 2:
        raise ModelError(f"to transpose a batch, shapes {a.shape} and {b.shape} must have one rank of at least 3")
    a, b = _transposed(a, transBatchA, transA), _transposed(b, transBatchB, transB)
    # A 16-bit product may overflow before a small alpha brings it back.
    return matmul(a, b) if alpha == 1 else (matmul(a.widen(), b.widen()) * alpha).cast(a.dtype)


@contrib("FusedGemm")
def fused_gemm(
    a: Floats,
    b: Floats,
    c: Floats | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Tensor:
    function, names = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    if missing := [name for name in names if given.get(name) is None]:
        raise ModelError(f"its activation {activation} needs a value for {missing[0]}")
    y = gemm(ranked(a, "A", 2), b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, opset=opset)
    return function(y, **{name: given[name] for name in names})


@contrib("FusedConv")
def fused_convolution(
    x: Floats,
    w: Floats,
    bias: Floats | None = None,
    residual: Floats | None = None,
    *,
    window: Window,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
) -> Tensor:
    function, names = _activation(activation)
    if len(activation_params) < len(names):
        raise ModelError(f"its activation {activation} needs {len(names)} activation_params")
    y = convolution(x, w, bias, window=window, group=group)
    if residual:
        y = y + shaped(residual, y.shape, "Z")
    return function(y.widen(), **dict(zip(names, activation_params, strict=False))).cast(x.dtype)


@contrib("NhwcConv")
def channels_last_convolution(
    x: Floats, w: Floats, bias: Floats | None = None, *, window: Window, group: int = 1
) -> Tensor:
    """The weights have their channels last too."""
    return convolution(x.move_axis(-1, 1), w.move_axis(-1, 1), bias, window=window, group=group).move_axis(1, -1)


def _transposed(x: Tensor, batch: int, matrix: int) -> Tensor:
    """A transposed batch has the rows on its first axis. A vector is its own transpose."""
    x = x.move_axis(0, -2) if batch else x
    return x.move_axis(-1, -2) if matrix and x.rank > 1 else x


def _activation(name: str) -> tuple[Callable[..., Tensor], list[str]]:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation {name!r} has no lowering")
    return _ACTIVATIONS[name]
