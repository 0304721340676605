"""Finding the arrays that a TensorFlow Lite loop only fills, a row at each turn.

The converter spells `array[i] = row` as `concat(array[:i], row, array[i + 1:])`, which copies the whole array and has
sizes that depend on the turn. ONNX's loop can collect such rows itself.
"""

from typing import Any

from onnxcl.converters.lite.graph import Graph, Operator, Tensor

NO_ARRAY = -1


def find_arrays(loop: Operator) -> None:
    """The body then returns each array's row. The option `counters` says which of the loop's variables counts them."""
    condition, body = loop.options["cond_subgraph_index"], loop.options["body_subgraph_index"]
    loop.options["counters"] = counters = [NO_ARRAY] * len(body.inputs)
    writers = {x: operator for operator in body.operators for x in operator.outputs}
    for place, array in enumerate(body.inputs):
        joined = body.outputs[place]
        if _uses(condition, condition.inputs[place]) or _uses(body, array) != 2 or _uses(body, joined) != 1:
            continue
        for number, counter in enumerate(body.inputs):
            if _is_index(writers, body.outputs[number], counter, 1) and _sets_row(writers, joined, array, counter):
                counters[place], body.outputs[place] = number, writers[joined].operands[1]
                break
    body.prune()


def _uses(graph: Graph, tensor: Tensor) -> int:
    return graph.outputs.count(tensor) + sum(operator.operands.count(tensor) for operator in graph.operators)


def _sets_row(writers: dict[Tensor, Operator], joined: Tensor, array: Tensor, counter: Tensor) -> bool:
    parts = _joined_parts(writers, joined)
    if len(parts) != 3 or (parts[1].shape or [0])[0] != 1:
        return False
    head, tail = (_operands(writers, part, "SLICE") for part in parts[::2])

    def is_bound(bounds: Tensor, step: int, others: int) -> bool:
        first, *rest = _joined_parts(writers, bounds) or [bounds]
        return _is_index(writers, first, counter, step) and all(_is_filled(x, others) for x in rest)

    return (
        head[:1] == tail[:1] == [array]
        and _is_filled(head[1], 0)
        and is_bound(head[2], 0, others=-1)
        and is_bound(tail[1], 1, others=0)
        and _is_filled(tail[2], -1)
    )


def _is_index(writers: dict[Tensor, Operator], tensor: Tensor, counter: Tensor, step: int) -> bool:
    """Whether it holds `counter + step`, which is a single number."""
    if source := _operands(writers, tensor, "RESHAPE"):
        return _is_index(writers, source[0], counter, step)
    if step == 0:
        return tensor is counter and counter.shape in ([], [1])
    terms = _operands(writers, tensor, "ADD", fused_activation_function="NONE")
    return any(
        _is_index(writers, x, counter, 0) and _is_filled(y, step) and y.shape in ([], [1])
        for x, y in zip(terms, terms[::-1], strict=True)
    )


def _joined_parts(writers: dict[Tensor, Operator], tensor: Tensor) -> list[Tensor]:
    return _operands(writers, tensor, "CONCATENATION", axis=0)


def _operands(writers: dict[Tensor, Operator], tensor: Tensor, kind: str, **options: Any) -> list[Tensor]:
    """Of the operator that writes it, or none if that is of another kind."""
    writer = writers.get(tensor)
    return writer.operands if writer and writer.kind == kind and options.items() <= writer.options.items() else []


def _is_filled(tensor: Tensor, number: int) -> bool:
    return tensor.value is not None and bool((tensor.value == number).all())
