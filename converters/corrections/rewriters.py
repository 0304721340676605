"""The rewriters that run before operations are translated one by one. Each replaces a pattern of several.

Those of tf2onnx's that are missing here are wrong for some graphs, and gain nothing: they make a Gemm or a LeakyRelu
of what onnxcl fuses anyway, or take a dropout for the identity. `control/` replaces those for loops and branches.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from onnx import TensorProto
from tf2onnx import tflite_rewriters, tfonnx

from onnxcl.converters.control.directions import pair_directions
from onnxcl.converters.corrections import conv_fusion
from onnxcl.converters.handlers.complex_numbers import split_complex_tensors
from onnxcl.converters.handlers.shapes import find_flattening

Rewriter = Callable[[Any, list[Any]], list[Any]]  # from a graph and its nodes to its new nodes


def _fold_constants(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx folds with NumPy, which sorts a difference of lists and counts floats in another way."""
    nodes, integers = list(nodes), (TensorProto.INT32, TensorProto.INT64)
    kept = {x for x in nodes if x.type == "ListDiff" or (x.type == "Range" and x.output_dtypes[0] not in integers)}
    folded = iter(tfonnx.rewrite_constant_fold(graph, [x for x in nodes if x not in kept]))
    return [x if x in kept else next(folded) for x in nodes]


FOR_INFERENCE: Sequence[Rewriter] = (
    _fold_constants,
    conv_fusion.split_fused,
    conv_fusion.fold_dilations,
    conv_fusion.fold_padding,
    pair_directions,
    conv_fusion.fold_biases,
    split_complex_tensors,
    find_flattening,
)
# The others would drop a stop_gradient or move a tie, and so change a gradient.
FOR_TRAINING: Sequence[Rewriter] = (
    _fold_constants,
    conv_fusion.fold_dilations,
    split_complex_tensors,
)


@contextlib.contextmanager
def with_rewriters(ours: Sequence[Rewriter]) -> Iterator[None]:
    def run(graph: Any, stock: Sequence[Rewriter], is_lenient: bool) -> None:
        if tflite_rewriters.rewrite_tfl_rfft not in stock:  # TFLite's operators wait until they are TensorFlow's
            _rewrite(graph, ours)

    with mock.patch.object(tfonnx, "run_rewriters", run):
        yield


def _rewrite(graph: Any, rewriters: Sequence[Rewriter]) -> None:
    for rewrite in rewriters:
        graph.reset_nodes(rewrite(graph, graph.get_nodes()))
    for bodies in graph.contained_graphs.values():
        for body in bodies.values():
            _rewrite(body, rewriters)
