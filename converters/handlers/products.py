"""Matrix products, and their relatives."""

import string
from typing import Any

import numpy as np

from onnxcl.converters.handlers.transcendental import widened
from onnxcl.converters.handlers.values import Value, translates


@translates("MatMul")
def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value | None:
    return batch_matmul(a, b, adj_x=transpose_a, adj_y=transpose_b, result_dtype=a.dtype)


@translates("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, result_dtype: np.dtype[Any]
) -> Value | None:
    """tf2onnx transposes neither integers nor a tensor of unknown rank, and knows one mixture of types."""
    if not adj_x and not adj_y and a.dtype == b.dtype == result_dtype:
        return None
    a, b = _transposed(a) if adj_x else a, _transposed(b) if adj_y else b
    if a.dtype.itemsize == b.dtype.itemsize == 1 and result_dtype == np.int32:
        return a.apply("MatMulInteger", b)
    return a.cast(result_dtype).apply("MatMul", b.cast(result_dtype))


def _transposed(x: Value) -> Value:
    if x.graph.get_shape(x.name) is None:
        return x.apply("Einsum", equation="...ij->...ji")
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2)


@translates("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """TensorFlow allows more than ONNX: any label, ellipses of different lengths, and repeats in the result."""
    labels = dict.fromkeys(label for label in equation if label not in ".,->")
    letters = dict(zip(labels, string.ascii_letters, strict=False))
    left, output = "".join(letters.get(label, label) for label in equation).split("->")
    terms = left.split(",")
    first, *rest = _with_equal_ellipses(operands, terms)
    if rest and _is_by_matrix(terms[0], terms[1], output):
        return first.apply("MatMul", rest[0] if terms[1][1] == output[-1] else rest[0].transpose(1, 0))
    distinct = "".join(label for place, label in enumerate(output) if label == "." or label not in output[:place])
    result = first.apply("Einsum", *rest, equation=f"{left}->{distinct}")
    return result if distinct == output else _on_diagonals(result, distinct, output)


def _is_by_matrix(rows: str, matrix: str, output: str) -> bool:
    """Whether the last axis of `rows` is multiplied by a matrix, as in a dense layer."""
    if len(rows) < 2 or len(matrix) != 2 or len(set(rows + matrix)) != len(rows) + 1 or rows[-1] not in matrix:
        return False
    return output == rows[:-1] + matrix.replace(rows[-1], "") and len(set(rows)) == len(rows)


def _with_equal_ellipses(operands: tuple[Value, ...], terms: list[str]) -> list[Value]:
    if sum("..." in term for term in terms) < 2 or any(x.graph.get_shape(x.name) is None for x in operands):
        return list(operands)
    lengths = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    padded = []
    for x, term, length in zip(operands, terms, lengths, strict=True):
        axes = [term.index("...") + offset for offset in range(max(lengths) - length)]
        padded.append(x.apply("Unsqueeze", axes) if axes else x)
    return padded


def _on_diagonals(x: Value, labels: str, output: str) -> Value:
    """Each repeat of a label is a new axis, with zeros wherever its position differs from that in the first."""
    hidden = "." * (x.rank - len(labels.replace("...", "")))
    labels, output = labels.replace("...", hidden), output.replace("...", hidden)
    repeats = [axis for axis, label in enumerate(output) if label != "." and label in output[:axis]]
    result = x.apply("Unsqueeze", repeats)
    for repeat in repeats:
        source = labels.index(output[repeat])
        size = x.sizes(source, source + 1)
        axes = (output.index(output[repeat]), repeat)
        one, other = (size.count_up().reshape(size, *[1] * (len(output) - 1 - axis)) for axis in axes)
        result = one.equal(other).where(result, 0)
    return result


@translates("Cross")
def cross(a: Value, b: Value) -> Value:
    def turned(x: Value, steps: int) -> Value:
        return x.apply("Gather", [(axis + steps) % 3 for axis in range(3)], axis=-1)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@translates("L2Loss")
def l2_loss(x: Value) -> Value:
    wide = widened(x)
    return ((wide * wide).apply("ReduceSum", keepdims=0) * 0.5).cast(x.dtype)
