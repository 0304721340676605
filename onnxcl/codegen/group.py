"""The unit that becomes one kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxcl.graph.contractions import Contract
from onnxcl.graph.dims import Dim, Shape
from onnxcl.graph.dtypes import Element, element
from onnxcl.graph.functions import FUNCTIONS
from onnxcl.graph.indexing import flatten, spread
from onnxcl.graph.primitives import Constant, Input, Map
from onnxcl.graph.quantized import Words
from onnxcl.graph.recurrence import Iteration, Outcome, Slot
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Reshape
from onnxcl.plan.target import Target


@dataclass(eq=False)
class Group:
    """An anchor (a contraction, reductions over the same axes, or none) and the nodes fused around it."""

    anchors: list[Tensor] = field(default_factory=list)
    members: set[Tensor] = field(default_factory=set)  # the anchors, and what follows from them element by element
    nodes: set[Tensor] = field(default_factory=set)  # all that the kernel computes; anything else it reads from memory
    outputs: list[Tensor] = field(default_factory=list)
    loop: Iteration | None = None  # the loop in whose every iteration it runs
    overwrites: dict[Tensor, Tensor] = field(default_factory=dict)  # inputs, and the outputs that take their places
    after: list["Group"] = field(default_factory=list)  # the others that read those inputs

    @property
    def product(self) -> Contract | None:
        return next((x.op for x in self.anchors if isinstance(x.op, Contract)), None)

    @property
    def is_grouped(self) -> bool:
        return self.product is not None and self.product.is_grouped

    @property
    def is_heavy(self) -> bool:
        """Whether it has a long chain of arithmetic, of which a CPU overlaps two only if they are side by side."""
        return any(isinstance(x.op, Map) and not FUNCTIONS[x.op.function].cheap for x in self.nodes)


@dataclass(frozen=True)
class Setting:
    """What all of a plan's kernels have in common."""

    target: Target
    sizes: tuple[str, ...]  # the symbols, in the order of the buffer that holds their values
    stored_as: Mapping[Tensor, Element]  # where that is not a tensor's own type

    def storage(self, node: Tensor) -> Element:
        return self.stored_as.get(node) or element(node.dtype)


def is_literal(node: Tensor) -> bool:
    """Whether a constant is written into a kernel's text, rather than passed in memory."""
    return isinstance(node.op, Constant) and (node.value is None or node.value.size == 1)


def is_fed(node: Tensor) -> bool:
    """Whether a CPU may read it where the caller has it, which need not be aligned for wide vectors."""
    return isinstance((node.inputs[0] if isinstance(node.op, Words) else node).op, Input)


def read_spread(node: Tensor) -> int:
    """How many times longer an index can become on its way from a node to its input."""
    return spread(node.shape, node.inputs[0].shape) if isinstance(node.op, Reshape) else 1


def offset_in_buffer(node: Tensor, index: Shape) -> Dim:
    return flatten(index, node.shape) + (node.op.offset(node.spec) if isinstance(node.op, Slot) else 0)


def buffer_size(node: Tensor) -> Dim:
    """In elements. The values that a loop carries share a buffer."""
    if not isinstance(node.op, Slot):
        return node.size
    return (node.inputs[node.op.number] if isinstance(node.op, Outcome) else node).size * node.op.slots
