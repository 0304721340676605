"""A group with its kernel, and how much work that is."""

from typing import NamedTuple

from onnxcl.codegen.group import Group, Setting
from onnxcl.codegen.kernel import Rendered
from onnxcl.graph.dims import Dim
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.updates import Write


class RenderedGroup(NamedTuple):
    group: Group
    kernel: Rendered
    iterations: Dim = 1  # how often its work is done


def flops(group: Group) -> Dim:
    return sum(x.op.flops(x.spec, *(source.spec for source in x.inputs)) for x in group.nodes)


def traffic(kernel: Rendered, setting: Setting) -> Dim:
    tensors = (x for x in set(kernel.arguments) if isinstance(x, Tensor))
    return sum((x.inputs[1] if isinstance(x.op, Write) else x).size * setting.storage(x).item_bytes for x in tensors)


def together(steps: list[RenderedGroup]) -> Group:
    return Group(
        nodes={x for step in steps for x in step.group.nodes}, outputs=[x for step in steps for x in step.group.outputs]
    )
