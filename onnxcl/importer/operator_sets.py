"""Sets of ONNX operators that are treated alike. Importing this does not load onnx."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

# The host runs these between stages, on values that stay on the device, wherever they have no lowering that fits.
DRIVEN = frozenset(
    {"If", "Loop", "Scan", "Identity", "Optional", "OptionalGetElement", "OptionalHasElement"}
    | {"SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength"}
    | {"SequenceMap", "SplitToSequence", "ConcatFromSequence"}
)
# These always draw random numbers. Dropout does so only in training mode.
RANDOM = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial")


def is_driven(node: "onnx.NodeProto") -> bool:
    return node.op_type in DRIVEN and not node.domain
