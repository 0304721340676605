"""Bring the graph into the forms that the templates take."""

from dataclasses import replace
from functools import reduce

from onnxcl.compiler.convolutions import convolution, correlation
from onnxcl.compiler.long_sums import in_steps
from onnxcl.compiler.products import matmul
from onnxcl.graph.contractions import Contract
from onnxcl.graph.dims import hint, product
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, is_integer
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Cast, Concat, Constant, Conv, Copy, Correlate, Input, MatMul, Reduce
from onnxcl.graph.recurrence import Outcome, loops_of
from onnxcl.graph.tensor import Tensor, concat
from onnxcl.graph.tiles import Precision
from onnxcl.graph.updates import Write
from onnxcl.graph.views import Slice, View
from onnxcl.plan.target import Target

_CONCAT_PARTS = 16  # a kernel's arguments are limited


def lay_out(graph: Graph, target: Target) -> Graph:
    truncated = _truncated(graph)
    fractions = _grouped_fractions(graph) if target.bundles_barriers else {}
    without_half = replace(target, features=target.features._replace(has_half=False))

    def products(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        own = without_half if node in truncated else target  # since sums of halves are not exact
        if isinstance(node.op, MatMul):
            result = matmul(inputs[0], inputs[1], own)
        elif isinstance(node.op, Conv):
            result = convolution(node.op, inputs[0], inputs[1], own, is_exact=node in truncated)
        elif isinstance(node.op, Correlate):
            result = correlation(
                node.op, inputs[0], inputs[1], replace(target, grouped_fraction=fractions.get(node, 1))
            )
        else:
            return None
        return result.reshape(node.shape).cast(node.dtype)

    graph = graph.rewrite(products).rewrite(_split)
    return _own_outputs(_own_sides(graph) if target.units else graph)


def _grouped_fractions(graph: Graph) -> dict[Tensor, float]:
    """Each gradient of weights' part of their work. Only the update waits for them, so they can all run at once."""
    loops = loops_of(graph.nodes)
    grouped = [x for x in graph.nodes if isinstance(x.op, Correlate) and x not in loops]
    work = {x: hint(x.size * product(x.inputs[1].shape[:-1])) or 1 for x in grouped}
    total = sum(work.values())
    return {x: own / total for x, own in work.items()}


def _truncated(graph: Graph) -> set[Tensor]:
    return {node.inputs[0].base for node in graph.nodes if isinstance(node.op, Cast) and is_integer(node.dtype)}


def _split(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
    """What is too wide or too long for one kernel goes in steps."""
    op = node.op
    if isinstance(op, Concat):
        while len(inputs) > _CONCAT_PARTS:
            inputs = [concat(inputs[i : i + _CONCAT_PARTS], op.axis) for i in range(0, len(inputs), _CONCAT_PARTS)]
        return concat(inputs, op.axis)
    return in_steps(op, inputs[0]).reshape(node.shape).cast(node.dtype) if isinstance(op, Reduce) else None


def _operands(node: Tensor) -> Precision:
    return node.op.problem.operands if isinstance(node.op, Contract) else "fp32"


def _own_sides(graph: Graph) -> Graph:
    """What a matrix unit reads is stored rounded, for all of its readers. It gets a copy of what others need exactly:
    an output, a number that becomes an integer, or features of which the product takes only some. It also gets a copy
    of halves that it must read as tf32."""
    exact, uses = _truncated(graph) | {x.base for x in graph.outputs.values()}, graph.uses()
    halves = {side.base for x in graph.nodes if _operands(x) == "fp16" for side in x.inputs}

    def own(side: Tensor, rebuilt: Tensor, operands: Precision) -> Tensor:
        views, is_part, x = list[View](), False, side
        while isinstance(x.op, View):
            is_part |= isinstance(x.op, Slice) and x.op.axis == x.rank - 1
            x = x.inputs[0]
        is_wider = operands == "tf32" and x in halves
        if x.dtype != FLOAT32 or x.value is not None or not (x in exact or is_wider or (is_part and uses[x] > 1)):
            return rebuilt
        while isinstance(rebuilt.op, View):
            views, rebuilt = [rebuilt.op, *views], rebuilt.inputs[0]
        return reduce(lambda x, op: Tensor.make(op, x), views, Tensor.make(Copy(operands if is_wider else ""), rebuilt))

    def rewrite(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if (operands := _operands(node)) == "fp32":
            return None
        return Tensor.make(node.op, *map(own, node.inputs, inputs, [operands] * 2))

    return graph.rewrite(rewrite) if any(_operands(x) != "fp32" for x in graph.nodes) else graph


def _own_outputs(graph: Graph) -> Graph:
    """Each output is written by a kernel, into a buffer of its own.

    A float16 is rounded only there. Other readers get it as it was computed, or two could see different values.
    """
    uses = graph.uses()
    taken = {
        x for x in graph.outputs.values() if x.dtype == FLOAT16 and uses[x] > 1 and not isinstance(x.op, Concat | Write)
    }
    outputs: dict[str, Tensor] = {}
    for name, x in graph.outputs.items():
        if x in taken or isinstance(x.op, Input | Constant | Outcome):
            x = Tensor(Copy(name), (x,), x.spec, x.origin)
        taken.add(x)
        outputs[name] = x
    return Graph(outputs)
