"""Finding a formula in a program.

A pattern is a name, which binds a value; a number, which matches a constant; or an operator with a pattern for each
input. "Op:name" also binds the operator's result.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from onnxcl.bench.peers.torch.program import Program

Pattern: TypeAlias = "str | float | tuple[Pattern, ...]"
Bindings: TypeAlias = dict[str, str]
_COMMUTATIVE = ("Add", "Max", "Mul")


def matches(program: Program, pattern: Pattern, value: str, bound: Bindings | None = None) -> Iterator[Bindings]:
    bound = bound or {}
    if isinstance(pattern, str):
        if bound.get(pattern, value) == value:
            yield bound | {pattern: value}
    elif not isinstance(pattern, tuple):
        if (number := scalar(program, value)) is not None and math.isclose(number, pattern, rel_tol=1e-6):
            yield bound
    else:
        op, _, name = str(pattern[0]).partition(":")
        call = program.made_by(value, op)
        if not call or len(call.inputs) != len(pattern) - 1 or bound.get(name, value) != value:
            return
        if name:
            bound = bound | {name: value}
        yield from _match_each(program, pattern[1:], call.inputs, bound)
        if op in _COMMUTATIVE:
            yield from _match_each(program, pattern[1:], call.inputs[::-1], bound)


def scalar(program: Program, name: str) -> float | None:
    """The number that fills a constant, if one does."""
    value = program.constants.get(name)
    if value is None or not value.numel():
        return None
    first = value.reshape(-1)[0]
    return float(first) if (value == first).all() else None


def _match_each(
    program: Program, patterns: Sequence[Pattern], values: Sequence[str], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for found in matches(program, patterns[0], values[0], bound):
        yield from _match_each(program, patterns[1:], values[1:], found)
