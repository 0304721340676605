"""Einsum, as diagonals, sums and a matrix product for each pair of operands."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, product, same
from onnxcl.graph.primitives import broadcast_shapes, common_dtype
from onnxcl.graph.tensor import Tensor, iota
from onnxcl.operators.registry import operator

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True)
class Term:
    """A tensor with a label for each axis: a letter, or a number for the axes under an ellipsis."""

    tensor: Tensor
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with one axis for each group of labels. A label that it lacks has size 1."""
        sizes = dict(zip(self.labels, self.tensor.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group if label in sizes]
        return self.tensor.permute(order).reshape(product(sizes.get(label, 1) for label in group) for group in groups)

    def summed(self, keep: Iterable[str]) -> Term:
        kept = set(keep)
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Term(self.tensor.sum(axes), [label for label in self.labels if label in kept])


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    dtype = common_dtype(*(x.spec for x in inputs))
    labels, output = _parse(equation, inputs)
    # With more than two operands the partial products are stored, and must not round to 16 bits.
    terms = [_diagonal(Term(x.widen() if len(inputs) > 2 else x, own)) for x, own in zip(inputs, labels, strict=True)]
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
    result, *rest = (_without_broadcast_axes(term, sizes) for term in terms)
    while rest:
        # An operand with no label in common would make an outer product, so it waits.
        partner = next((term for term in rest if set(term.labels) & set(result.labels)), rest[0])
        rest.remove(partner)
        result = _contract(result, partner, {*output, *(label for term in rest for label in term.labels)}, sizes)
    return result.summed(output).arranged(*([label] for label in output)).cast(dtype)


def _parse(equation: str, inputs: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input, and those of the output."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(inputs) or not all(re.fullmatch(_TERM, text) for text in [*texts, right]):
        raise ModelError(f"{equation!r} is not an equation for {len(inputs)} operand(s)")
    hidden = [x.rank - len(text.replace("...", "")) for text, x in zip(texts, inputs, strict=True)]
    for text, x, count in zip(texts, inputs, hidden, strict=True):
        if count < 0 or (count and "..." not in text):
            raise ModelError(f"the term {text!r} does not fit shape {x.shape}")
    letters = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(letter for letter, count in letters.items() if count == 1))
    if any(letter not in letters or right.count(letter) > 1 for letter in filter(str.isalpha, right)):
        raise ModelError(f"the output of {equation!r} repeats a letter, or has one that no operand has")
    return list(map(_labels, texts, hidden)), _labels(right, max(hidden))


def _labels(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    numbered = [str(axis) for axis in range(-hidden, 0)] if ellipsis else []
    return [*before, *numbered, *after]


def _diagonal(term: Term) -> Term:
    """The term with one axis for each label that it repeats."""
    for label in [label for label, count in Counter(term.labels).items() if count > 1]:
        x = term.tensor
        repeated = [axis for axis, own in enumerate(term.labels) if own == label]
        others = [axis for axis in range(x.rank) if axis not in repeated]
        size = x.shape[repeated[0]]
        if any(x.shape[axis] != size for axis in repeated):
            raise ModelError(f"the axes labelled {label!r} in shape {x.shape} differ in size")
        picked = x.permute([*others, *repeated]).gather(len(others), *[iota(size)] * len(repeated))
        term = Term(picked, [*(term.labels[axis] for axis in others), label])
    return term


def _without_broadcast_axes(term: Term, sizes: Mapping[str, Dim]) -> Term:
    """Dropping the axes of size 1 leaves every label with one size in all terms."""
    axes = zip(term.labels, term.tensor.shape, strict=True)
    kept = [label for label, size in axes if not same(size, 1) and size == sizes[label]]
    return Term(term.tensor.reshape(sizes[label] for label in kept), kept)


def _contract(a: Term, b: Term, keep: set[str], sizes: Mapping[str, Dim]) -> Term:
    a, b = a.summed([*keep, *b.labels]), b.summed([*keep, *a.labels])
    batch = [label for label in a.labels if label in b.labels and label in keep]
    inner = [label for label in a.labels if label not in keep]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        axes = [[label] for label in labels]
        return Term(a.arranged(*axes) * b.arranged(*axes), labels)
    leading = [[label] for label in batch]
    y = a.arranged(*leading, rows, inner) @ b.arranged(*leading, inner, columns)
    return Term(y.reshape(sizes[label] for label in labels), labels)
