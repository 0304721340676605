"""The shapes that hold for every call of a TensorFlow Lite graph. Those in its file may be of only one."""

import contextlib

from tf2onnx.tflite_utils import op_has_scalar_output

from onnxcl.converters.lite.graph import Graph, Tensor
from onnxcl.converters.lite.interpreter import Interpreter, Rejected
from onnxcl.converters.lite.memory import COMPUTED, COPIED, check_room

_Plan = dict[Tensor, list[int] | None]


def settle_shapes(graph: Graph, interpreter: Interpreter | None) -> None:
    """Raises `Rejected` if the graph has no open input, and the interpreter cannot prepare it."""
    computed = [x for operator in graph.operators for x in operator.outputs if x.index >= 0]
    is_open = any(map(_is_open, graph.inputs))
    # Old converters, and tools that open an input's size afterwards, do not mark the sizes that vary.
    is_marked = any(_is_open(x) for operator in graph.all_operators() for x in operator.outputs) or (
        not is_open and any(x.has_rank for x in computed)
    )
    for tensor in graph.inputs:
        check_room(tensor.name, _least_sample(tensor.shape or []), COPIED)
    plans = _plans(graph, computed, interpreter) if interpreter else []
    for tensor in computed:
        seen = [shape for plan in plans if (shape := plan[tensor]) is not None]
        marked = tensor.shape or []
        check_room(tensor.name, seen[0] if seen else marked, COPIED if tensor in graph.outputs else COMPUTED)
        if seen and len(seen) == len(plans):
            seen += [[-1 if x < 0 else y for x, y in zip(marked, seen[0], strict=True)]] * (len(marked) == len(seen[0]))
            is_ranked = len(set(map(len, seen))) == 1
            tensor.shape = [x[0] if len(set(x)) == 1 else -1 for x in zip(*seen, strict=True)] if is_ranked else None
            tensor.has_rank = True
        elif not is_marked and (is_open or (interpreter and not interpreter.uses_xnnpack)):
            tensor.shape = [-1] * len(marked)
    _forget_false_scalars(graph)


def _is_open(tensor: Tensor) -> bool:
    return -1 in (tensor.shape or ())


def _least_sample(shape: list[int]) -> list[int]:
    """What the check draws first, or less."""
    return _filled(shape, 3, 32 if shape[1:].count(-1) <= 3 else 4)


def _plans(graph: Graph, tensors: list[Tensor], interpreter: Interpreter) -> list[_Plan]:
    """The shapes that the interpreter works out for inputs of several sizes."""

    def plan(inputs: dict[int, list[int]]) -> _Plan:
        return dict(zip(tensors, interpreter.shapes(inputs, [x.index for x in tensors]), strict=True))

    if not any(map(_is_open, graph.inputs)):
        return [plan({})]
    most_open = max((x.shape or [])[1:].count(-1) for x in graph.inputs)
    plans = []
    for batch, size in ((1, 32), (2, 64), (3, 224 if most_open <= 2 else 24)):
        with contextlib.suppress(Rejected):
            plans.append(plan({x.index: _filled(x.shape or [], batch, size) for x in graph.inputs}))
    return plans if len(plans) > 1 else []


def _filled(shape: list[int], batch: int, size: int) -> list[int]:
    return [known if known >= 0 else size if axis else batch for axis, known in enumerate(shape)]


def _forget_false_scalars(graph: Graph) -> None:
    """Only newer files tell a scalar from a tensor whose rank is unknown."""
    for operator in graph.operators:
        for body in operator.bodies:
            _forget_false_scalars(body)
        shapes = [x.shape for x in operator.operands]
        if all(x.shape == [] and not x.has_rank for x in operator.outputs) and any(x != [] for x in shapes):
            is_scalar = False
            with contextlib.suppress(TypeError, LookupError):  # an operand's rank is unknown
                is_scalar = op_has_scalar_output(shapes, f"TFL_{operator.kind}", operator.options)
            for tensor in operator.outputs:
                tensor.shape = [] if is_scalar else None
