"""Split long reductions into steps, for accuracy and to give every core some work."""

from collections.abc import Sequence

from onnxcl.graph.dims import assume, hint, multiple_of, product, same
from onnxcl.graph.dtypes import is_float, widened
from onnxcl.graph.graph import in_order
from onnxcl.graph.primitives import Map, Reduce
from onnxcl.graph.tensor import Tensor

_LONG_SUM = 16384  # elements; a longer sum loses accuracy in one accumulator
_LONG_COLUMN = 2048  # elements; where channels are innermost, they alone are too few to share out
_FEW_COLUMNS = 32768
_SMALL_GROUP, _MANY_PLACES = 64, 64
_PART = 256  # elements that each step of a long sum folds


def in_steps(op: Reduce, x: Tensor) -> Tensor:
    """The reduction's elements, in some shape and in a type that may be wider."""
    axes = list(op.axes)
    if _is_by_group(x, axes):
        sums = in_steps(Reduce(op.function, tuple(axes[:-1])), x)
        by_channel = sums.reshape(1 if axis in axes[:-1] else size for axis, size in enumerate(x.shape))
        return by_channel.reduce(op.function, axes[-1], keepdims=True)
    kept = product(size for axis, size in enumerate(x.shape) if axis not in axes)
    by_column = not same(product(x.shape[axes[-1] + 1 :]), 1) and hint(kept) < _FEW_COLUMNS
    longest = _LONG_COLUMN if by_column else _LONG_SUM
    while hint(terms := product(x.shape[axis] for axis in axes)) > longest:
        axis, piece = _cut(x, axes)
        inner = [a + 1 for a in axes if a >= axis]
        if op.function == "add" and multiple_of(x.shape[axis], piece) and (found := _deviations(x, axes)):
            x = _squares_by_part(_parts(found[0], axis, piece), _parts(found[1], axis, 1), inner)
        else:
            padded = x.widen().pad_to_multiple(axis, piece, op.from_nothing(widened(x.dtype)))
            x = _parts(padded, axis, piece).reduce(op.function, inner)
        axes, longest = [a for a in axes if a <= axis], 4 * _PART
    if op.function == "add":
        assume(4 * _LONG_SUM - terms)  # the steps decide its accuracy too, so a far longer sum is planned again
    return x.reduce(op.function, axes, keepdims=True)


def _is_by_group(x: Tensor, axes: Sequence[int]) -> bool:
    """Whether it folds an image's places and groups of its channels. Each channel then goes first, in whole vectors."""
    if len(axes) < 2 or axes[-1] != x.rank - 1 or x.rank - 2 in axes or same(x.shape[-2], 1):
        return False
    return hint(x.shape[-1]) <= _SMALL_GROUP and hint(product(x.shape[axis] for axis in axes[:-1])) >= _MANY_PLACES


def _cut(x: Tensor, axes: Sequence[int]) -> tuple[int, int]:
    """A part is whole axes from the inside out, and then this piece of this axis."""
    inner = 1
    for axis in reversed(axes):
        if inner * hint(x.shape[axis]) > _PART:
            break
        inner *= hint(x.shape[axis])
    return axis, 2 ** ((_PART // inner).bit_length() - 1)


def _parts(x: Tensor, axis: int, piece: int) -> Tensor:
    return x.reshape((*x.shape[:axis], x.shape[axis] // piece, piece, *x.shape[axis + 1 :]))


def _deviations(squares: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor] | None:
    """`x` and `centre`, if `squares` is (x - centre)² with one centre for each sum, which is computed from `x`.

    Any other centre is not waited for, and there an infinite `x` must give infinity, where parts would give NaN.
    """
    if squares.op != Map("mul") or squares.inputs[0] is not squares.inputs[1] or squares.inputs[0].op != Map("sub"):
        return None
    x, centre = squares.inputs[0].inputs
    if not is_float(x.dtype) or x.dtype != widened(x.dtype) or centre.rank != x.rank:
        return None
    if not same(x.shape, squares.shape) or not all(same(centre.shape[a], 1) for a in axes):
        return None
    return (x, centre) if x.base in in_order([centre], lambda node: () if node is x.base else node.inputs) else None


def _squares_by_part(x: Tensor, centre: Tensor, inner: Sequence[int]) -> Tensor:
    """Each part's squares about its own mean, and then that mean's: a variance need not wait for the whole mean."""
    count = product(x.shape[axis] for axis in inner)
    total = x.sum(inner, keepdims=True)
    centred = x - total / count
    shift = total.sum(inner) / count - centre.sum(inner)
    return (centred * centred).sum(inner) + shift * shift * count
