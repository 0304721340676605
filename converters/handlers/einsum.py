"""Einsum as diagonals, sums and one matrix product.

ONNX's own operator lacks some of TensorFlow's equations, and onnxruntime dies in it on an empty operand.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnxcl.converters.handlers.values import Value, translates


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis: a letter, or a negative number for an axis under the ellipsis."""

    x: Value
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Value]:
        return [self.x.size(self.labels.index(label)) for label in labels]

    def summed(self, axes: list[int]) -> _Term:
        if not axes:
            return self
        labels = [label for axis, label in enumerate(self.labels) if axis not in axes]
        return _Term(self.x.apply("ReduceSum", axes, keepdims=0), labels)

    def keeping(self, labels: Collection[str]) -> _Term:
        return self.summed([axis for axis, label in enumerate(self.labels) if label not in labels])

    def arranged(self, labels: Sequence[str]) -> Value:
        """The tensor with its axes in this order. A repeat, or a label that it lacks, has size 1."""
        order = [self.labels.index(label) for label in dict.fromkeys(labels) if label in self.labels]
        x = self.x if order == sorted(order) else self.x.transpose(*order)
        new = [axis for axis, label in enumerate(labels) if label not in self.labels or label in labels[:axis]]
        return x.unsqueeze(*new) if new else x

    def matrices(self, leading: list[str], rows: list[str], columns: list[str]) -> Value:
        x = self.arranged([*leading, *rows, *columns])
        if len(rows) == len(columns) == 1:
            return x
        height, width = (x.vector(1, *self.sizes(group)).product() for group in (rows, columns))
        return x.reshape(*self.sizes(leading), height, width)


@translates("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    left, right = equation.split("->")
    texts = list(zip(operands, left.split(","), strict=True))
    if any("..." in text and not x.has_rank for x, text in texts):
        return operands[0].apply("Einsum", *operands[1:], equation=equation)
    hidden = [x.rank - len(text.replace("...", "")) if "..." in text else 0 for x, text in texts]
    terms = [_diagonal(_Term(x, _labels(text, count))) for (x, text), count in zip(texts, hidden, strict=True)]
    output = _labels(right, max(hidden))
    result = terms[0].keeping(output) if len(terms) == 1 else _contracted(terms[0], terms[1], output)
    return _zero_off_diagonals(result.arranged(output), output)


def _labels(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *(map(str, range(-hidden, 0)) if ellipsis else ()), *after]


def _repeats(labels: list[str]) -> list[int]:
    return [axis for axis, label in enumerate(labels) if label in labels[:axis]]


def _diagonal(term: _Term) -> _Term:
    return _Term(_zero_off_diagonals(term.x, term.labels), term.labels).summed(_repeats(term.labels))


def _zero_off_diagonals(x: Value, labels: list[str]) -> Value:
    """The axis of a repeated label may have size 1, and then grows."""
    for repeat in _repeats(labels):
        first = labels.index(labels[repeat])
        size = x.size(first)
        one, other = (size.count_up().reshape(size, *[1] * (len(labels) - 1 - axis)) for axis in (first, repeat))
        x = one.equal(other).where(x, 0)
    return x


def _contracted(a: _Term, b: _Term, output: list[str]) -> _Term:
    a, b = a.keeping([*output, *b.labels]), b.keeping([*output, *a.labels])
    batch = [label for label in a.labels if label in b.labels and label in output]
    inner = [label for label in a.labels if label not in output]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    # MatMul multiplies any number of leading axes by a single matrix.
    leading, rows = (batch, rows) if batch else (rows[:-1], rows[-1:])
    product = a.matrices(leading, rows, inner).apply("MatMul", b.matrices(batch, inner, columns))
    if len(rows) != 1 or len(columns) != 1:
        product = product.reshape(product.sizes(0, len(leading)), *a.sizes(rows), *b.sizes(columns))
    return _Term(product, labels)
