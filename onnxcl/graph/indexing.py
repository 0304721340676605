"""Moving between a position in a row-major tensor and its offset, on symbolic indices."""

from collections.abc import Callable

from onnxcl.graph.dims import Atom, Call, Dim, Expr, Shape, Symbol, divide, hint, product, same, substitute, terms

MOST_SPREAD = 32  # the product of `spread` over the reshapes that one index goes through


def flatten(index: Shape, shape: Shape) -> Dim:
    """The offset of `index`. It undoes `unflatten`, so a chain of reshapes costs no division."""
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset + position if same(size, 1) else _recombine(offset * size + position)
    return offset


def unflatten(offset: Dim, shape: Shape) -> Shape:
    """The index at `offset`, which lies inside the tensor."""
    index: list[Dim] = []
    for axis in reversed(range(len(shape))):
        if all(same(size, 1) for size in shape[:axis]):
            return (*[0] * axis, offset, *reversed(index))
        offset, position = divide(offset, shape[axis])
        index.append(position)
    return ()


def reindex(index: Shape, shape: Shape, new_shape: Shape) -> Shape:
    """Where the element at `index` stands after a reshape."""
    result: list[Dim] = [0] * len(new_shape)
    for old, new in axis_groups(shape, new_shape):
        offset = flatten(tuple(index[a] for a in old), tuple(shape[a] for a in old))
        for axis, position in zip(new, unflatten(offset, tuple(new_shape[a] for a in new)), strict=True):
            result[axis] = position
    return tuple(result)


def spread(shape: Shape, new_shape: Shape) -> int:
    """How many times longer `reindex` can make an index: each axis that an offset is divided among spells it out."""
    return max([1, *(len(new) for _, new in axis_groups(shape, new_shape))])


def axis_groups(a: Shape, b: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape from `a` to `b` maps onto each other, leaving out axes of size 1."""
    left = [axis for axis, size in enumerate(a) if not same(size, 1)]
    right = [axis for axis, size in enumerate(b) if not same(size, 1)]
    groups: list[tuple[list[int], list[int]]] = []
    size_a: Dim = 1
    size_b: Dim = 1
    while left or right:
        if same(size_a, size_b):
            groups.append(([], []))
            size_a = size_b = 1
        if left and (not right or hint(size_a) <= hint(size_b)):
            size_a = size_a * a[left[0]]
            groups[-1][0].append(left.pop(0))
        else:
            size_b = size_b * b[right[0]]
            groups[-1][1].append(right.pop(0))
    return groups


def reach(value: Dim, size: Callable[[Dim], Dim] = lambda x: x) -> Dim:
    """A bound, free of indices, on the magnitude of `value` and its partial sums. `size` is applied to each size."""

    def top(atom: Atom) -> Dim:
        if not atom.has_size:
            return max(-atom.low, atom.high)
        if not atom.has_index and atom.low >= 0:
            return size(Expr({(atom,): 1}))
        if isinstance(atom, Symbol):
            assert atom.limit is not None
            return reach(atom.limit, size)
        assert isinstance(atom, Call)
        if atom.operation == "%":
            return reach(atom.b, size)
        if atom.operation == "//":
            return divide(reach(atom.a, size), size(atom.b))[0] + 1
        return reach(atom.a, size) + reach(atom.b, size)

    return sum(product(map(top, monomial)) * abs(factor) for monomial, factor in terms(value).items())


def _recombine(value: Dim) -> Dim:
    """Fold `x // n * n + x % n` back into `x`.

    With other factors than `n` that would save a division too, but is not done if the numbers would grow much larger.
    """
    for remainder in [call for call in _calls(value) if call.operation == "%"]:
        spelled = remainder.a - divide(remainder.a, remainder.b)[0] * remainder.b
        candidate = substitute(value, {remainder: spelled}.get)  # type: ignore[arg-type]
        if _weight(candidate) < _weight(value) and reach(candidate, hint) <= 2 * reach(value, hint):
            return _recombine(candidate)
    return value


def _calls(value: Dim) -> list[Call]:
    return list(dict.fromkeys(atom for monomial in terms(value) for atom in monomial if isinstance(atom, Call)))


def _weight(value: Dim) -> int:
    return sum(1 + _weight(call.a) for call in _calls(value)) if isinstance(value, Expr) else 0
