"""Sizes that follow from a model's small integer inputs, such as an axis or paddings, and so need no stage."""

from collections.abc import Callable

from onnxcl.graph.dims import proven
from onnxcl.graph.dtypes import BOOL, is_float, is_integer
from onnxcl.graph.graph import in_order
from onnxcl.graph.primitives import ENTROPY, Cast, Constant, Input
from onnxcl.graph.recurrence import InLoop
from onnxcl.graph.tensor import Tensor

_FEW = 8  # elements of an input. More are data rather than settings, and each would become a symbol
_LARGEST_RESULT = 4 * _FEW  # elements of a tensor that is computed from such inputs


def from_settings(x: Tensor, read: Callable[[str], Tensor]) -> Tensor | None:
    """`x` as a constant, if it folds to one once the small integer inputs have been `read`."""
    nodes = in_order([x], lambda node: node.inputs if _is_plain(node) else ())
    if not all(map(_is_plain, nodes)):
        return None
    known: dict[Tensor, Tensor] = {}
    for node in nodes:
        op = node.op
        known[node] = read(op.name) if isinstance(op, Input) else Tensor.make(op, *(known[x] for x in node.inputs))
    return known[x] if isinstance(known[x].op, Constant) else None


def _is_plain(node: Tensor) -> bool:
    op = node.op
    if isinstance(op, Input):
        return is_integer(node.dtype) and proven(_FEW - node.size) and op.name != ENTROPY
    is_counting = isinstance(op, Cast) and node.inputs[0].dtype == BOOL  # each outcome would get a plan of its own
    is_small = isinstance(op, Constant) or proven(_LARGEST_RESULT - node.size)
    return is_small and not (is_counting or is_float(node.dtype) or isinstance(op, InLoop))
