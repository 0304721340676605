"""Noticing which sizes change from call to call, and giving those symbols."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxcl.graph.dims import LARGEST, Dim, Expr, Shape, hint, size_symbol
from onnxcl.graph.dtypes import Data, is_integer
from onnxcl.graph.node import SMALL
from onnxcl.graph.primitives import Spec
from onnxcl.plan.signature import Signature


class Length(NamedTuple):
    """A size that is known to vary, in step with only those of the same `label`."""

    label: str
    least: int  # that its symbol stands for


class SizeHistory:
    """The first value seen at each place, and the places where another has been seen since."""

    def __init__(self) -> None:
        self._first: dict[Hashable, int] = {}
        self._varied: set[Hashable] = set()
        self.lengths: dict[tuple[Hashable, int], Length] = {}  # by place
        self.is_pinned = False  # whether symbols have led to expressions that are too long, so no size gets one

    def expect(self, where: Hashable, positions: Iterable[int]) -> None:
        """Count these sizes as having varied."""
        self._varied.update((where, position) for position in positions)

    def inherit(self, where: Hashable, pattern: Iterable[object]) -> None:
        """Expect the sizes that are symbolic in another plan's `pattern` to vary."""
        self.expect(where, (position for position, size in enumerate(pattern) if isinstance(size, Expr)))

    def recall(self, signature: Signature) -> None:
        """Count the call that an earlier process compiled `signature` for as seen."""
        for name, spec in signature.specs.items():
            self.generalise(name, map(hint, spec.shape if spec else ()), {})
        for name, data in signature.contents.items():
            if data.dtype == object:
                self.generalise((name, "contents"), map(hint, data.flat), {})

    def generalise(self, where: Hashable, sizes: Iterable[int], symbols: dict[tuple[int | str, int], Expr]) -> Shape:
        """`sizes`, with a symbol for each that has varied.

        Sizes that have moved together share a symbol, kept in `symbols`. 0 and 1 stay as they are, since they change
        what operators mean; but a size that began at 0, as a cache does, is only passing through 1.
        """
        result: list[Dim] = []
        for position, size in enumerate(sizes):
            first = self._first.setdefault((where, position), size)
            if size != first:
                self._varied.add((where, position))
            length = self.lengths.get((where, position))
            label, least = length or (first, 1 if first == 0 else 2)
            if (length or (where, position) in self._varied) and least <= size <= LARGEST and not self.is_pinned:
                symbol = size_symbol(f"s{len(symbols)}", size, least if length else 1)
                result.append(symbols.setdefault((label, size), symbol))
            else:
                result.append(size)
        return tuple(result)


class Patterns:
    """A call's shapes, and the contents that decide shapes, as one compilation sees them."""

    def __init__(self, history: SizeHistory, specs: Mapping[str, Spec | None], *, is_exact: bool = False) -> None:
        """With `is_exact` no size gets a symbol, although `history` sees them all."""
        self._history, self._is_exact = history, is_exact
        self._symbols: dict[tuple[int | str, int], Expr] = {}
        self.names = list(specs)  # as they were given, whereas `specs` are sorted so that equal calls get equal symbols
        self.contents: dict[str, Data] = {}
        self.is_bucketed = True  # whether a GPU's plan is for about these sizes only
        self.specs = {
            name: spec and Spec(self._generalise(name, spec.shape), spec.dtype) for name, spec in sorted(specs.items())
        }

    @property
    def symbols(self) -> list[Expr]:
        return list(self._symbols.values())

    def note_contents(self, name: str, data: Data, as_sizes: bool) -> Data:
        """The plan will hold only for these contents. Those that are used `as_sizes` may become symbols."""
        if name not in self.contents:
            self.contents[name] = data.copy()
            if as_sizes and is_integer(data.dtype) and data.size <= SMALL:
                sizes = self._generalise((name, "contents"), data.flat)
                self.contents[name] = np.array(sizes, object).reshape(data.shape)
        return self.contents[name]

    def _generalise(self, where: Hashable, sizes: Iterable[Dim]) -> Shape:
        exact = tuple(map(int, sizes))
        general = self._history.generalise(where, exact, {} if self._is_exact else self._symbols)
        return exact if self._is_exact else general


def open_axes(declared: Sequence[int | str | None], rank: int) -> list[int]:
    """The axes whose sizes the model leaves open, but for the batch, which most programs keep as it is."""
    is_fixed = [len(declared) == rank and isinstance(size, int) and size > 0 for size in declared]
    return [axis for axis in range(1 if rank > 1 else 0, rank) if axis >= len(is_fixed) or not is_fixed[axis]]
