"""Rewriters that fold a convolution's neighbours into it, before anything is translated. Each is exact.

Each takes tf2onnx's graph and its nodes, and returns the nodes that the graph then has.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxcl.converters.handlers.sliding import spatial_axes
from onnxcl.converters.handlers.values import Value

_DILATABLE = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def fold_dilations(graph: Any, nodes: Sequence[Any]) -> Any:
    """TensorFlow writes a dilated convolution as a plain one between SpaceToBatchND and BatchToSpaceND."""
    for last in [node for node in nodes if node.type == "BatchToSpaceND"]:
        squeeze = last.inputs[0] if _is(last.inputs[0], "Squeeze") else None  # a 1-D convolution is a 2-D one
        conv = (squeeze or last).inputs[0]
        if not _is(conv, *_DILATABLE) or (squeeze and not _is(conv.inputs[0], "ExpandDims")):
            continue
        expand = conv.inputs[0] if squeeze else None
        first = (expand or conv).inputs[0]
        if not _is(first, "SpaceToBatchND") or not _is_plain(conv) or (table := _dilations(first, last)) is None:
            continue
        x, shape = first.input[0], last.output_shapes[0]
        if squeeze and expand:
            added, removed = _operand(expand, 1).known, squeeze.get_attr_value("squeeze_dims", [])
            if added is None or [axis := added.item() % 4] != [other % 4 for other in removed] or axis == 0:
                continue
            table = np.insert(table, axis, [1, 0, 0], 0)
            x = _copy(expand, x, _with_axis(graph.get_shape(x), axis)).output[0]
            shape = _with_axis(shape, axis)
        table = table[: len(conv.get_attr_value("strides"))]
        if not _is_spatial(conv, table != [1, 0, 0]):
            continue
        result = _copy(conv, x, shape)
        result.set_attr("dilations", table[:, 0].tolist())
        _pad(result, table[:, 1:])
        if squeeze:
            result = _copy(squeeze, result.output[0], last.output_shapes[0])
        _pass_on(last, result.output[0])
    return graph.get_nodes()


def fold_padding(graph: Any, nodes: Sequence[Any]) -> Any:
    for conv in [node for node in nodes if node.type == "Conv2D" and _is(node.inputs[0], "Pad")]:
        pad, padding = conv.inputs[0], conv.get_attr_value("padding")
        margins = _operand(pad, 1).known
        if padding != b"SAME" and len(pad.input) == 2 and margins is not None and _is_spatial(conv, margins != 0):
            own = np.reshape(conv.get_attr_value("explicit_paddings"), (4, 2)) if padding == b"EXPLICIT" else 0
            _pad(conv, margins + own)
            graph.replace_input(conv, conv.input[0], pad.input[0], 0)
    return graph.get_nodes()


def fold_biases(graph: Any, nodes: Sequence[Any]) -> Any:
    operands = {"Conv2D": 2, "Conv2DBackpropInput": 3}  # without a bias
    for add in [node for node in nodes if node.type == "BiasAdd" and _is(node.inputs[0], *operands)]:
        conv = add.inputs[0]
        is_private = graph.find_output_consumers(conv.output[0]) == [add] and conv.output[0] not in graph.outputs
        has_room = len(conv.input) == operands[conv.type]
        if conv.graph is graph and is_private and has_room and _format(conv) == _format(add):
            graph.replace_inputs(conv, [*conv.input, add.input[1]])
            _pass_on(add, conv.output[0])
    return graph.get_nodes()


def split_fused(graph: Any, nodes: Sequence[Any]) -> Any:
    """Graphs that Grappler has optimised hold products with a list of further steps, whose operands follow in order."""
    for fused in [x for x in nodes if x.type in ("_FusedConv2D", "_FusedDepthwiseConv2dNative", "_FusedMatMul")]:
        result = _copy(fused, fused.input[0], fused.output_shapes[0])
        result.type, operands = fused.type.removeprefix("_Fused"), fused.input[2:]
        graph.replace_inputs(result, fused.input[:2])
        attributes = {
            "BiasAdd": {"data_format": _format(fused)},
            "FusedBatchNorm": {
                "data_format": _format(fused),
                "epsilon": fused.get_attr_value("epsilon", 1e-4),
                "is_training": 0,
            },
            "LeakyRelu": {"alpha": fused.get_attr_value("leakyrelu_alpha", 0.2)},
        }
        for step in (name.decode() for name in fused.get_attr_value("fused_ops")):
            taken, outputs = {"BiasAdd": (1, 1), "FusedBatchNorm": (4, 5)}.get(step, (len(operands), 1))
            result = graph.make_node(
                step,
                [result.output[0], *operands[:taken]],
                attributes.get(step),
                outputs,
                skip_conversion=False,
                op_name_scope=fused.name,
                shapes=fused.output_shapes + [[-1]] * (outputs - 1),
                dtypes=fused.output_dtypes * outputs,
            )
            operands = operands[taken:]
        _pass_on(fused, result.output[0])
    return graph.get_nodes()


def _is(node: Any, *operations: str) -> bool:
    return node is not None and node.type in operations


def _operand(node: Any, number: int) -> Value:
    return Value(node.graph, node.input[number], node.name)


def _format(node: Any) -> str:
    return str(node.get_attr_value("data_format", b"NHWC").decode())


def _is_plain(conv: Any) -> bool:
    steps = [*conv.get_attr_value("strides"), *conv.get_attr_value("dilations", [])]
    return conv.get_attr_value("padding") == b"VALID" and set(steps) == {1}


def _is_spatial(conv: Any, changes: NDArray[Any]) -> bool:
    """Whether only the rows of the spatial axes have any."""
    return set(np.nonzero(changes)[0]) <= set(spatial_axes(_format(conv), len(changes)))


def _pad(conv: Any, margins: NDArray[Any]) -> None:
    if margins.any():
        conv.set_attr("padding", "EXPLICIT")
        conv.set_attr("explicit_paddings", margins.ravel().tolist())


def _copy(node: Any, source: str, shape: list[int] | None) -> Any:
    """With another first operand. The original stays for as long as something else reads it."""
    copy = node.graph.make_node(
        node.type,
        [source, *node.input[1:]],
        dict(node.attr),
        skip_conversion=False,
        op_name_scope=node.name,
        dtypes=node.output_dtypes,
        infer_shape_dtype=False,
    )
    if shape is not None:
        node.graph.set_shape(copy.output[0], shape)
    return copy


def _pass_on(node: Any, result: str) -> None:
    node.type = "Identity"
    node.attr.clear()
    node.graph.replace_inputs(node, [result])


def _with_axis(shape: list[int] | None, axis: int) -> list[int] | None:
    return None if shape is None else [*shape[:axis], 1, *shape[axis:]]


def _dilations(to_batch: Any, to_space: Any) -> NDArray[Any] | None:
    """For up to five axes, the dilation and the padding before and after, if the pair comes to that.

    Open sizes are padded to a multiple of the block, by an unknown amount. It drops out if it is also what is cropped.
    """
    block, other = _operand(to_batch, 1).known, _operand(to_space, 1).known
    if block is None or other is None or not np.array_equal(block, other) or len(block) > 4:
        return None
    table = np.array([[1, 0, 0]] * 5)
    for axis, side in np.ndindex(len(block), 2):
        (padded, unknown), (cropped, other) = (_element(_operand(x, 2), (axis, side)) for x in (to_batch, to_space))
        if unknown != other or padded < cropped:
            return None
        table[axis + 1, [0, side + 1]] = block[axis], padded - cropped
    return table


def _element(x: Value, index: tuple[int, ...]) -> tuple[int, Any]:
    """One element of a tensor, as a number plus perhaps an element of another tensor that cannot be looked into."""
    if (known := x.known) is not None:
        return int(known[index]), None
    node = x.graph.get_node_by_output(x.name)
    parts = [_operand(node, number) for number in range(len(node.input))]
    if node.type in ("Identity", "Snapshot"):
        return _element(parts[0], index)
    if node.type == "Pack" and node.get_attr_value("axis", 0) == 0:
        return _element(parts[index[0]], index[1:])
    if node.type == "ExpandDims" and parts[1].known == 0:
        return _element(parts[0], index[1:])
    if node.type == "ConcatV2" and parts[-1].known == 0:
        row = index[0]
        for part in parts[:-1]:
            if (rows := part.sizes(0, 1).known) is None:
                break
            if row < rows.item():
                return _element(part, (row, *index[1:]))
            row -= rows.item()
    if node.type == "StridedSlice" and (start := _first_row(node)) is not None:
        is_shrunk = node.get_attr_value("shrink_axis_mask")
        return _element(parts[0], (start, *index) if is_shrunk else (start + index[0], *index[1:]))
    if node.type in ("Add", "AddV2") and all(part.sizes().known is not None for part in parts):
        for constant, rest in (parts, parts[::-1]):
            if (known := constant.known) is not None and rest.shape == x.shape:
                number, unknown = _element(rest, index)
                return number + int(np.broadcast_to(known, rest.sizes().required("shape"))[index]), unknown
    return 0, (x.name, index)


def _first_row(node: Any) -> int | None:
    """Of a slice that takes one row, or several in order."""
    start, step = _operand(node, 1).known, _operand(node, 3).known
    if any(node.get_attr_value(f"{name}_mask") for name in ("begin", "ellipsis", "new_axis")):
        return None
    if start is None or step is None:
        return None
    return int(start[0]) if step.tolist() == [1] and start[0] >= 0 else None
