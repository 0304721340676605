"""Choosing among the plans of one graph by a call's sizes, and compiling another where none fits."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from onnxcl.engine.symbols import Patterns, SizeHistory
from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dims import Expr, Shape, TooLong, assume, hint, product, recording
from onnxcl.graph.dtypes import Data, DType
from onnxcl.graph.primitives import Spec
from onnxcl.plan.signature import Signature
from onnxcl.plan.target import Target
from onnxcl.runtime.array import Array

T = TypeVar("T")
Compiled = TypeVar("Compiled")  # what is kept for a signature
Prepared = TypeVar("Prepared")  # and for one combination of its sizes

_CALLS = 1024  # combinations of sizes that are remembered
_LAUNCHES = 2**18  # in those together, since their loops are unrolled
_BUCKET = 8  # a GPU's tiles suit sizes within this factor of those that they were chosen for
_TENSORS = (np.ndarray, Array, Spec)


@dataclass(eq=False)
class _Entry(Generic[Compiled]):
    signature: Signature
    compiled: Compiled
    last_used: int = 0


class Variants(Generic[Compiled, Prepared]):
    """Threads that share it must lock around `find` and `add`."""

    def __init__(
        self, prepare: Callable[[Compiled, dict[str, int]], tuple[Prepared, int]], most: int, exact: int = 0
    ) -> None:
        """`prepare` gives what a call with these sizes needs, and its number of launches.

        The first `exact` plans have no symbols, and stay. Of the others, the one unused for longest makes room.
        """
        self._prepare, self._most, self._exact = prepare, most, exact
        self.history = SizeHistory()
        self.deciding: list[str] = []  # the values whose contents decide shapes
        self._entries: list[_Entry[Compiled]] = []
        self._calls: dict[Hashable, tuple[_Entry[Compiled], Prepared, int]] = {}
        self._launches = self._clock = 0

    @property
    def compiled(self) -> list[Compiled]:
        return [entry.compiled for entry in self._entries]

    def find(self, values: Mapping[str, Any], contents: Mapping[str, Data]) -> Prepared | None:
        specs = {name: (x.shape, x.dtype) if isinstance(x, _TENSORS) else None for name, x in values.items()}
        key = (*specs, *specs.values(), *map(np.ndarray.tobytes, contents.values()))
        if (call := self._calls.get(key) or self._match(key, specs, contents)) is None:
            return None
        entry, prepared, _ = call
        entry.last_used = self._clock = self._clock + 1
        return prepared

    def add(self, signature: Signature, compiled: Compiled) -> Compiled | None:
        """Gives the plan that made room for it, if one did."""
        evicted = None
        if len(self._entries) >= self._most:
            self._entries.remove(evicted := min(self._entries[self._exact :], key=lambda entry: entry.last_used))
            self._calls, self._launches = {}, 0
        self._entries.append(_Entry(signature, compiled))
        return evicted.compiled if evicted else None

    def clear(self) -> None:
        self._entries, self._calls, self._launches = [], {}, 0

    def compile(
        self, specs: Mapping[str, Spec | None], target: Target, build: Callable[[Patterns], T]
    ) -> tuple[Signature, T]:
        """With a symbol for each size that has varied, unless that fails."""
        patterns = Patterns(self.history, specs, is_exact=len(self._entries) < self._exact)
        try:
            return _with_signature(patterns, target, build)
        except TooLong:
            self.history.is_pinned = True
        except (InputError, ModelError):
            if not patterns.symbols:
                raise
        # Where that was an error, this is one too, with the call's own numbers in its message.
        return _with_signature(Patterns(self.history, specs, is_exact=True), target, build)

    def _match(
        self, key: Hashable, specs: Mapping[str, tuple[Shape, DType] | None], contents: Mapping[str, Data]
    ) -> tuple[_Entry[Compiled], Prepared, int] | None:
        for entry in self._entries:
            if entry.signature.specs.keys() == specs.keys():
                sizes = entry.signature.match(specs, contents)
                if sizes is not None:
                    break
        else:
            return None
        while len(self._calls) >= _CALLS or self._launches > _LAUNCHES:
            _, _, forgotten = self._calls.pop(next(iter(self._calls)))
            self._launches -= forgotten
        prepared, launches = self._prepare(entry.compiled, sizes)
        self._calls[key] = call = entry, prepared, launches
        self._launches += launches
        return call


def specs_of(values: Mapping[str, Any]) -> dict[str, Spec | None]:
    return {name: Spec(x.shape, x.dtype) if isinstance(x, _TENSORS) else None for name, x in values.items()}


def guard_bucket(target: Target, symbols: Sequence[Expr]) -> None:
    """Keep a GPU's plan to calls with about as much work as the one that it was compiled for."""
    if target.backend != "gpu":
        return
    work, low = product(symbols), 1
    while low * _BUCKET <= hint(work):
        low *= _BUCKET
    assume(work - low)
    assume(low * _BUCKET - 1 - work)


def _with_signature(patterns: Patterns, target: Target, build: Callable[[Patterns], T]) -> tuple[Signature, T]:
    with recording() as guards:
        compiled = build(patterns)
        if patterns.is_bucketed:
            guard_bucket(target, patterns.symbols)
    return Signature(patterns.specs, patterns.contents, tuple(guards)), compiled
