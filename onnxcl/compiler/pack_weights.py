"""Give quantised weights to the kernels that read them packed. Those that no such kernel takes become floats.

A matrix has one layout for a device, whatever the number of rows, so that a decoder's plans and its lookup share it.
"""

import numpy as np

from onnxcl.codegen.contraction import find_run
from onnxcl.codegen.packed import FEW_ROWS, STEP_BYTES, matrix_vector_fits, piece_of
from onnxcl.compiler.integer_products import integer_product
from onnxcl.compiler.match_norm import match_rms_norm
from onnxcl.compiler.matrices import Matrix, float_matrix, quantized_matrix
from onnxcl.compiler.products import is_shallow
from onnxcl.graph.contractions import MatrixVector, PanelProduct
from onnxcl.graph.dims import product, same
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, Data, fits_float16, is_float, widened
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import apply
from onnxcl.graph.primitives import Conv, Copy, Gather, Map, MatMul
from onnxcl.graph.quantized import Dequantize
from onnxcl.graph.tensor import Tensor, constant, iota, where
from onnxcl.graph.views import Reshape
from onnxcl.plan.target import Target

_LARGE = 2**14  # floats: a smaller matrix gains nothing by being shared, or by a kernel of its own
_FLOATS = (FLOAT16, FLOAT32)  # that the matrix-vector kernel reads
_BYTE_FIELDS = 4
_TINY = 2.0**-120  # 127 over a smaller peak overflows
_STEPS = (Map("floor"), Map("ceil"), Map("round"))  # whose results are exact again


def pack_weights(graph: Graph, target: Target) -> Graph:
    has_packed = any(isinstance(x.op, Dequantize) for x in graph.nodes)
    shares_floats = target.keeps_cache and target.backend == "gpu"
    if not (has_packed or shares_floats or has_integer_products(graph)):
        return graph
    kept: set[Tensor] = set()  # packed weights that a GPU's ordinary product unpacks as it loads them
    inexact: set[Tensor] = set()  # what follows, element by element, from a product that stands for one of floats
    uses = graph.uses()
    # Only these may lose their last bit: a floor or a cast would turn 41 / 41 into 0.
    only_rounded = {x.inputs[0] for x in graph.nodes if x.op == Map("round") and uses[x.inputs[0]] == 1}

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if isinstance(node.op, MatMul | Conv) and (result := integer_product(node, inputs, target)):
            inexact.update([node] if is_float(node.dtype) else [])
            return result
        if isinstance(node.op, Map | Reshape) and node.op not in _STEPS and not inexact.isdisjoint(node.inputs):
            inexact.add(node)
            if node.op == Map("div") and node in only_rounded and _is_plain_scale(inputs[1]):
                return _scaled(inputs[0], 1 / inputs[1])  # as a quotient, it would have to be exact, and slow
        if isinstance(node.op, Gather) and node.op.axis == 0 and len(inputs) == 2:
            table = quantized_matrix(inputs[0], is_transposed=False)
            return table and _look_up(table, inputs[1], target).reshape(node.shape).cast(node.dtype)
        if isinstance(node.op, MatMul) and (matrix := _matrix(inputs[0], inputs[1], target)):
            left = inputs[0].reshape((product(inputs[0].shape[:-1]), inputs[0].shape[-1]))
            result = _on_cpu(left, matrix, target) if target.backend == "cpu" else _on_gpu(left, matrix, target, kept)
            return result.reshape(node.shape).cast(node.dtype)
        return None

    def unpack(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if not isinstance(node.op, Dequantize) or node in kept or any(x.value is None for x in inputs):
            return None
        return constant(apply(node.op, (x.numpy() for x in inputs), FLOAT32))

    return graph.rewrite(rule).rewrite(unpack)


def has_integer_products(graph: Graph) -> bool:
    return any(isinstance(x.op, MatMul | Conv) and x.dtype == np.int32 for x in graph.nodes)


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    """The factor joins the scales and the bias before it, so that layers that differ only in those share a kernel."""
    if x.op == Map("add") and x.inputs[1].value is not None:
        return _scaled(x.inputs[0], factor) + x.inputs[1] * factor
    if x.op == Map("mul") and x.inputs[1].value is not None:
        return x.inputs[0] * (x.inputs[1] * factor)
    return x * factor


def _is_plain_scale(x: Tensor) -> bool:
    return x.dtype == FLOAT32 and x.value is not None and x.value.size == 1 and 2**-100 < abs(x.value.item()) < 2**100


def _matrix(left: Tensor, right: Tensor, target: Target) -> Matrix | None:
    if not same(product(right.shape[:-2]), 1) or widened(right.dtype) != FLOAT32:
        return None
    if right.value is None:
        return quantized_matrix(right, is_transposed=True)
    if not target.keeps_cache or target.backend == "cpu" or right.value.size < _LARGE or right.dtype not in _FLOATS:
        return None
    precision, values = target.options.precision, right.value.reshape(right.value.shape[-2:])
    if precision != "fp32" and not _has_few_rows(left, target):
        return None  # the matrix hardware that was asked for has a layout of its own
    dtype = FLOAT16 if precision == "fp16" and (right.dtype == FLOAT16 or fits_float16(values)) else right.dtype
    return float_matrix(_transposed(values.astype(dtype, copy=False)))


def _transposed(x: Data) -> Data:
    """A band at a time, which stays in the cache. NumPy's own way is several times slower."""
    if x.T.flags.c_contiguous:
        return x.T
    result = np.empty(x.shape[::-1], x.dtype)
    for top in range(0, len(x), 64):
        result[:, top : top + 64] = x[top : top + 64].T
    return result


def _has_few_rows(left: Tensor, target: Target) -> bool:
    rows = product(left.shape[:-1])
    return isinstance(rows, int) and rows <= FEW_ROWS and matrix_vector_fits(target)


def _laid_out(matrix: Matrix, target: Target) -> Matrix:
    if target.backend == "cpu":
        return matrix.padded(piece_of(matrix.op)).in_fields(_BYTE_FIELDS)
    return matrix.padded(8 * STEP_BYTES // matrix.op.bits)


def _look_up(table: Matrix, indices: Tensor, target: Target) -> Tensor:
    matrix, count = _laid_out(table, target), len(table.words)
    if target.backend == "cpu":
        width, places = 2 * target.lanes, iota(count).gather(0, indices)  # which checks them, and wraps negative ones
        places = places.reshape((*places.shape, 1))
        panel, column = places.map("shift_right", width.bit_length() - 1), places & width - 1
        rows = [x.gather(0, panel, iota(x.shape[1]), column) if x.rank else x for x in matrix.panels(width)]
    else:
        rows = [x.gather(0, indices) if x.rank else x for x in matrix.tensors()]
    return Tensor.make(matrix.op, *rows).slice(-1, 0, table.op.length)


def _on_gpu(left: Tensor, matrix: Matrix, target: Target, kept: set[Tensor]) -> Tensor:
    laid_out, length = _laid_out(matrix, target), matrix.op.length
    if not _has_few_rows(left, target):
        kept.add(weights := Tensor.make(laid_out.op, *laid_out.tensors()))
        return left.widen() @ weights.slice(1, 0, length).permute((1, 0))

    def by_quads(x: Tensor) -> Tensor:
        terms = 8 * STEP_BYTES // matrix.op.bits
        x = x.widen().pad(1, 0, laid_out.op.length - length)
        x = x.reshape((x.shape[0], laid_out.op.length // terms, terms // 4, 4)).permute((0, 2, 1, 3))
        # With many terms in a step, neighbouring work-items would otherwise read far apart.
        return Tensor.make(Copy(), x) if matrix.op.bits <= 8 else x

    if target.options.fuse and (norm := match_rms_norm(left)):
        op = MatrixVector(laid_out.op, length, norm.epsilon)
        return Tensor.make(op, by_quads(norm.x), *laid_out.tensors(), by_quads(norm.gain))
    return Tensor.make(MatrixVector(laid_out.op), by_quads(left), *laid_out.tensors())


def _on_cpu(left: Tensor, matrix: Matrix, target: Target) -> Tensor:
    laid_out, dot = _laid_out(matrix, target), target.dot
    op, piece = PanelProduct(laid_out.op, len(matrix.words)), piece_of(laid_out.op)
    weights, left = laid_out.panels(2 * target.lanes), left.widen().pad(1, 0, laid_out.op.length - matrix.op.length)
    takes_codes = dot is not None and (dot.left == "uint8" or (dot.for_codes is not None and matrix.op.bits <= 4))
    if not (matrix.op.may_round and takes_codes):
        return Tensor.make(op, _in_memory(left), *weights)
    pieces = left.reshape((left.shape[0], laid_out.op.length // piece, piece))
    peaks = abs(pieces).max(2, keepdims=True)
    steps = (pieces * where(peaks < _TINY, 0, 127 / peaks)).map("round")
    scales = peaks * (1 / 127)
    parts = (steps.cast(np.int8), scales, steps.sum(2, keepdims=True) * scales)
    codes, *others = (x.reshape((left.shape[0], product(x.shape[1:]))) for x in parts)
    return Tensor.make(op, codes, *weights, *others)


def _in_memory(x: Tensor) -> Tensor:
    """With each row's elements side by side."""
    run = find_run(x.reshape((1, x.shape[0], 1, x.shape[1]))) if is_shallow(x) else None
    return x if run is not None and run.stride == 1 and not run.conditions else Tensor.make(Copy(), x)
