"""The operations that tf2onnx translates rightly by itself. Each has a row in the sweep, as each handler has.

Whatever else tf2onnx offers to translate is refused, since it reports success for wrong translations too.
"""

TRUSTED = frozenset(
    """Abs Acos Acosh Add AddV2 AdjustContrastv2 All Any Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor
    BroadcastTo Ceil CheckNumerics Cos Cosh Cumsum Div Elu EnsureShape Erf Exp ExpandDims Fill Floor Gather GreaterEqual
    Identity IdentityN If Invert IsNan LeakyRelu LessEqual LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixDeterminant
    Maximum Mean Minimum Mul Multinomial Neg Prod RandomShuffle RealDiv Reciprocal Relu6 Rint Rsqrt Selu Shape Sigmoid
    Sign Sin Sinh Size Softmax Softplus Softsign Sqrt Square SquaredDifference StopGradient StringToNumber Sub Sum Tan
    Tanh Tile""".split()  # noqa: SIM905
)
INERT = frozenset(("Const", "NoOp", "Placeholder", "PlaceholderV2", "PlaceholderWithDefault"))  # they compute nothing
