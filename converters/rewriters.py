"""The rewriters that run before operations are translated one by one. Each replaces a pattern of several.

Those of tf2onnx's that are missing here are wrong for some graphs, and gain nothing: they make a Gemm or a LeakyRelu
of what onnxcl fuses anyway, or take a dropout for the identity. `control/` replaces those for loops and branches.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from tf2onnx import rewriter, tflite_rewriters, tfonnx

from onnxcl.converters.control.directions import pair_directions
from onnxcl.converters.handlers.complex_numbers import split_complex_tensors

Rewriter = Callable[[Any, list[Any]], list[Any]]  # from a graph and its nodes to its new nodes

FOR_INFERENCE: Sequence[Rewriter] = (
    tfonnx.rewrite_constant_fold,
    rewriter.rewrite_quantize_and_dequantize,
    rewriter.rewrite_fused_ops,
    rewriter.rewrite_transpose,
    rewriter.rewrite_flatten,
    rewriter.rewrite_conv_dilations,
    rewriter.rewrite_eye,
    rewriter.rewrite_conv2d_with_pad,
    pair_directions,
    rewriter.rewrite_biasadd_with_conv2d,
    split_complex_tensors,
)
# The others would drop a stop_gradient or move a tie, and so change a gradient.
FOR_TRAINING: Sequence[Rewriter] = (
    tfonnx.rewrite_constant_fold,
    rewriter.rewrite_conv_dilations,
    rewriter.rewrite_eye,
    split_complex_tensors,
)
# Before TFLite's operators are mapped to TensorFlow's, which then get the others.
_FOR_LITE: Sequence[Rewriter] = (
    tflite_rewriters.rewrite_tfl_scan_outputs,
    tflite_rewriters.rewrite_tfl_select_zero,
)


@contextlib.contextmanager
def with_rewriters(ours: Sequence[Rewriter]) -> Iterator[None]:
    def run(graph: Any, stock: Sequence[Rewriter], is_lenient: bool) -> None:
        _rewrite(graph, _FOR_LITE if tflite_rewriters.rewrite_tfl_rfft in stock else ours)

    with mock.patch.object(tfonnx, "run_rewriters", run):
        yield


def _rewrite(graph: Any, rewriters: Sequence[Rewriter]) -> None:
    for rewrite in rewriters:
        graph.reset_nodes(rewrite(graph, graph.get_nodes()))
    for bodies in graph.contained_graphs.values():
        for body in bodies.values():
            _rewrite(body, rewriters)
