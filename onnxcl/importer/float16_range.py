"""Where a float16 value keeps the range of a float32 between nodes, as it does in onnxruntime on a CPU."""

from onnxcl.graph.dtypes import FLOAT16, FLOAT32
from onnxcl.graph.primitives import Cast, Constant, Input
from onnxcl.graph.tensor import Tensor

WIDE = "\0wide "  # a prefix for the name of a float16 value that also goes to a later stage as a float32
_ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Sqrt", "Reciprocal", "Log", "Softmax", "LogSoftmax", "Clip"}
    | {"MatMul", "Gemm", "Conv", "Einsum", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceL2"}
    | {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization", "LpNormalization"}
)


def as_operand(x: Tensor, op_type: str) -> Tensor:
    """Arithmetic takes what was cast to float16 as it was before, so a mask of -1e9 does not become infinite."""
    if op_type in _ARITHMETIC and x.op == Cast(FLOAT16) and x.inputs[0].dtype == FLOAT32:
        return x.inputs[0].cast(FLOAT16)
    return x


def may_overflow(x: Tensor) -> bool:
    """Whether `x` is a float16 that was computed as a float32, and so may not fit when it is stored."""
    return x.dtype == FLOAT16 and not isinstance(x.base.op, Input | Constant)
