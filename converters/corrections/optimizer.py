"""tf2onnx's optimiser, with each of its passes held to the cases in which it is right."""

import math
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from onnx import helper
from tf2onnx import optimizer
from tf2onnx.optimizer import back_to_back_optimizer, const_fold_optimizer

_MOST_ROUNDS = 100
_LARGEST_OPTIMISED_CONSTANT = 16_384  # elements; per-channel vectors stay, since Transposes move through them


def optimize(graph: Any) -> tuple[Any, dict[str, NDArray[Any]]]:
    """The new graph, and the weights that have become inputs of it."""
    passes = optimizer._get_optimizers() | {
        "optimize_transpose": _Transposes,
        "reshape_optimizer": _Reshapes,
        "merge_duplication": _Duplicates,
        "q_dq_optimizer": _Quantizers,
    }
    del passes["einsum_optimizer"]  # it knows no ellipsis or diagonal, and onnxcl makes the same kernels without it
    pairs = {("Cast",): _merge_casts, ("Reshape",): _merge_reshapes, ("Conv", "BatchNormalization"): _merge_batch_norm}
    with (
        mock.patch.dict(back_to_back_optimizer._func_map, pairs),
        mock.patch.dict(const_fold_optimizer._func_map, Reshape=_reshaped),
    ):
        graph = _WeightFolder().optimize(graph, 0)
        weights = _detach_weights(graph)
        # Some passes do not report their changes, and some undo each other's for ever, so the graph itself is watched.
        seen: set[frozenset[Any]] = set()
        while (wiring := _wiring(graph)) not in seen and len(seen) < _MOST_ROUNDS:
            for make_pass in passes.values():
                graph = make_pass().optimize(graph, len(seen))
            seen.add(wiring)
    return graph, weights


def _wiring(graph: Any) -> frozenset[Any]:
    def label(node: Any) -> str:
        """The passes make these anew, under other names."""
        return str(node and (node.type if node.type in ("Transpose", "Const") else node.name))

    nodes = graph.get_nodes()
    bodies = [body for node in nodes for body in (node.get_body_graphs() or {}).values()]
    return frozenset([*((label(node), *map(label, node.inputs)) for node in nodes), *map(_wiring, bodies)])


def _is_weight(node: Any) -> bool:
    return bool(node and node.is_const() and math.prod(node.get_attr("value").t.dims) > _LARGEST_OPTIMISED_CONSTANT)


class _WeightFolder(optimizer.ConstFoldOptimizer):  # type: ignore[misc]
    """Brings kernels into ONNX's layout while they are still constants.

    It folds nothing else, since doing so this early keeps the optimiser from simplifying Reshapes.
    """

    def _should_skip(self, node: Any) -> bool:
        return super()._should_skip(node) or not any(map(_is_weight, node.inputs))


def _detach_weights(graph: Any) -> dict[str, NDArray[Any]]:
    """Turn weights into inputs: each pass of the optimiser leaks a copy of every constant, 2 GB for ResNet50."""
    weights = {}
    for node in [node for node in graph.get_nodes() if _is_weight(node) and node.output[0] not in graph.outputs]:
        name, value = node.output[0], node.get_tensor_value(as_list=False)
        if value.dtype.kind == "f":
            weights[name] = value
            graph.remove_node(node.name)
            graph.add_graph_input(name, helper.np_dtype_to_tensor_dtype(value.dtype), list(value.shape))
    return weights


def _reshaped(node: Any, graph: Any) -> list[NDArray[Any]]:
    x, sizes = (source.get_tensor_value(as_list=False) for source in node.inputs)
    keeps_zeros = node.get_attr_value("allowzero")
    return [x.reshape([size if size or keeps_zeros else x.shape[axis] for axis, size in enumerate(sizes)])]


def _merge_casts(graph: Any, first: Any, followers: list[Any]) -> list[str]:
    """A cast that rounds or wraps must stay, unless the next does the same."""
    source, middle = graph.get_dtype(first.input[0]), first.get_attr_value("to")
    if all(x.get_attr_value("to") == middle for x in followers) or (source and _holds(middle, source)):
        return list(optimizer.BackToBackOptimizer._optimize_cast(graph, first, followers))
    return [x.output[0] for x in followers]


def _holds(wide_code: int, narrow_code: int) -> bool:
    wide, narrow = map(helper.tensor_dtype_to_np_dtype, (wide_code, narrow_code))
    # NumPy counts int64 to float64 as safe.
    return wide == narrow or (np.can_cast(narrow, wide) and wide.itemsize > narrow.itemsize and wide.kind != "O")


def _merge_reshapes(graph: Any, first: Any, followers: list[Any]) -> list[str]:
    """Without `allowzero`, a 0 copies a size of the first one's result."""
    sizes = followers[0].inputs[1]
    if followers[0].get_attr_value("allowzero") or (sizes.is_const() and 0 not in sizes.get_tensor_value()):
        return list(optimizer.BackToBackOptimizer._optimize_reshape_reshape(graph, first, followers))
    return []


def _merge_batch_norm(graph: Any, convolution: Any, followers: list[Any]) -> list[str]:
    is_merged = graph.get_node_by_name(f"{convolution.name}_bias_fused_bn")  # it cannot name a second bias
    if is_merged or followers[0].get_attr_value("training_mode"):
        return []
    return list(optimizer.BackToBackOptimizer._optimize_conv_batchnorm_fusion(graph, convolution, followers))


class _Reshapes(optimizer.ReshapeOptimizer):  # type: ignore[misc]
    """It writes a 0 for a size that is kept, so `allowzero` must go, and no size may be known to be 0."""

    def _optimize_reshape(self, node: Any, graph: Any) -> bool:
        if node.output[0] in graph.outputs:  # it may add axes, and a Squeeze that the outputs would pass by
            return False
        shapes = [graph.get_shape(name) for name in (node.input[0], node.output[0])]
        if any(shape is None or 0 in shape for shape in shapes) or not super()._optimize_reshape(node, graph):
            return False
        node.attr.pop("allowzero", None)
        return True


class _Duplicates(optimizer.MergeDuplicatedNodesOptimizer):  # type: ignore[misc]
    def _skip_node_type(self, node: Any) -> bool:
        return bool(node.type.startswith(("Random", "Multinomial")) or super()._skip_node_type(node))


class _Quantizers(optimizer.QDQOptimizer):  # type: ignore[misc]
    """It moves quantisation through whatever only moves values, and takes a scatter that adds for one."""

    def _optimize_quantize(self, quantizer: Any, graph: Any) -> bool:
        return "reduction" not in quantizer.inputs[0].attr and super()._optimize_quantize(quantizer, graph)

    def _optimize_dequantize_and_node(self, dequantizer: Any, node: Any, graph: Any) -> bool:
        return "reduction" not in node.attr and super()._optimize_dequantize_and_node(dequantizer, node, graph)


class _Transposes(optimizer.TransposeOptimizer):  # type: ignore[misc]
    """Moves each Transpose down the graph, until it meets its inverse."""

    def pre_optimize_action(self) -> None:
        graph, folder = self._g, optimizer.ConstFoldOptimizer()
        for node in [node for node in self.nodes if node.type == "Reshape"]:
            folder._fold_node(node, graph)
        graph.topological_sort(graph.get_nodes())
        self._output_names = [graph.get_node_by_output(name).name for name in graph.outputs]

    def post_optimize_action(self) -> None:
        """A Transpose that only moves axes of size 1 becomes a Reshape, whose other sizes may be 0."""
        names = [node.name for node in self.nodes if node.type == "Transpose"]
        super().post_optimize_action()
        for node in map(self._g.get_node_by_name, names):
            if node.type == "Reshape" and (not node.inputs[1].is_const() or 0 in node.inputs[1].get_tensor_value()):
                node.set_attr("allowzero", 1)

    def _nodes_has_single_consumer_node(self, nodes: list[Any]) -> bool:
        is_output = any(name in self._g.outputs for node in nodes for name in node.output)
        return not is_output and super()._nodes_has_single_consumer_node(nodes)

    def _handle_nhwc_tranpose(self, transpose: Any) -> bool:
        users = self._g.find_output_consumers(transpose.output[0])
        if any(user.graph is not self._g for user in users) or (len(users) == 1 and self._blocks(users[0], transpose)):
            return False
        return bool(super()._handle_nhwc_tranpose(transpose))

    def _blocks(self, node: Any, transpose: Any) -> bool:
        """The forms that its rules overlook."""
        if node.type in ("Add", "Sub", "Mul", "Max", "Min", "Sum", "PRelu"):  # the other operand may add axes
            ranks = [self._g.get_rank(name) for name in node.input if name != transpose.output[0]]
            return any(rank is None or rank > len(transpose.get_attr_value("perm")) for rank in ranks)
        if node.type.startswith("Reduce"):
            return len(node.input) == 1
        if node.type == "Pad":
            return len(node.input) == 4  # with axes
        return node.type == "Split" or (node.type == "Shape" and not node.attr.keys().isdisjoint(("start", "end")))

    def _add_handler(self, transpose: Any, node: Any) -> bool:
        """A constant becomes a convolution's bias only if it lies along the channels."""
        order, shape = transpose.get_attr_value("perm"), self._g.get_shape(node.input[1])
        if not (order[-1] == 1 and shape and math.prod(shape) == shape[-1]):
            return bool(self._handle_node_having_branches(transpose, node))
        self._unshare(node, 1)
        return bool(super()._add_handler(transpose, node))

    def _mul_handler(self, transpose: Any, node: Any) -> bool:
        if node.input[0] == node.input[1]:  # its rule for a square leaves the shape as it was
            shape, is_moved = self._g.get_shape(transpose.input[0]), super()._mul_handler(transpose, node)
            if is_moved and shape is not None:
                self._g.set_shape(node.output[0], shape)
            return bool(is_moved)
        if transpose.inputs[0].type == "Conv" and node.inputs[1].is_const():
            self._unshare(transpose.inputs[0], 1)
        return bool(super()._mul_handler(transpose, node))

    def _unshare(self, node: Any, index: int) -> None:
        """Before a rule changes a constant in place."""
        source = node.inputs[index]
        if source.is_const() and (source.graph is not self._g or not self._nodes_has_single_consumer_node([source])):
            self._g.replace_input(node, node.input[index], self._g.copy_const(source).output[0], index)
