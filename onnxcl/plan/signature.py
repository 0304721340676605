"""The calls that a plan may serve."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from onnxcl.graph.dims import Dim, Expr, Guard, Shape
from onnxcl.graph.dtypes import Data, DType
from onnxcl.graph.evaluator import Evaluator, evaluator
from onnxcl.graph.primitives import Spec


@dataclass(frozen=True)
class Signature:
    """Patterns in which a size is either fixed or a lone symbol, and what the compiler assumed of the symbols."""

    specs: dict[str, Spec | None]  # None for a value that is no tensor
    contents: dict[str, Data]  # of the values that decide shapes; an object array holds symbols
    guards: tuple[Guard, ...]

    def match(
        self, specs: Mapping[str, tuple[Shape, DType] | None], contents: Mapping[str, Data]
    ) -> dict[str, int] | None:
        """The value of each symbol, or None if the call does not fit."""
        sizes: dict[str, int] = {}
        for pattern, names in self._alike:
            given = list(map(specs.__getitem__, names))
            if given.count(spec := given[0]) < len(given):
                return None
            if pattern is None or spec is None:
                if pattern is not spec:
                    return None
            elif (
                pattern.dtype != spec[1]
                or len(pattern.shape) != len(spec[0])
                or not _bind(pattern.shape, map(int, spec[0]), sizes)
            ):
                return None
        for name, known in self.contents.items():
            data = contents[name]
            if data.shape != known.shape:
                return None
            if known.dtype != object:
                if data.tobytes() != known.tobytes():
                    return None
            elif not _bind(known.flat, map(int, data.flat), sizes):
                return None
        try:
            return sizes if all(map(Guard.accepts, self.guards, self._guarded(sizes))) else None
        except ZeroDivisionError:  # the guard that protects this division does not hold
            return None

    @cached_property
    def _alike(self) -> list[tuple[Spec | None, list[str]]]:
        """The names that have each pattern. A decoder's many caches are then matched as one."""
        names: dict[str, list[str]] = {}
        for name, pattern in self.specs.items():
            names.setdefault(str(pattern), []).append(name)
        return [(self.specs[some[0]], some) for some in names.values()]

    @cached_property
    def _guarded(self) -> Evaluator:
        return evaluator(guard.value for guard in self.guards)


def _bind(pattern: Iterable[Dim], given: Iterable[int], sizes: dict[str, int]) -> bool:
    for expected, size in zip(pattern, given, strict=True):
        if isinstance(expected, Expr):
            low, high = expected.bounds
            if not low <= size <= high or sizes.setdefault(expected.key, size) != size:
                return False
        elif expected != size:
            return False
    return True
