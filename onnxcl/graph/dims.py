"""Integer expressions over symbols: the sizes that change between calls, and the indices inside kernels.

An expression is a polynomial whose atoms are symbols and the few operations that do not distribute. Python's
comparisons, `bool` and `int` work on it: where bounds cannot settle the question, the size seen in this call does, and
the answer is recorded as a guard. So plain code is always right. `same` and `proven` ask without adding a guard.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, reduce
from numbers import Integral
from typing import TypeAlias

LARGEST = 2**48
# Limits on `Atom.length`, which can double with each node. Sorting the six levels of a detector needs 1,400.
_LONGEST_SIZE, _LONGEST_INDEX = 2**13, 2**17
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "bits": lambda a, _: max(a, 0).bit_length(),
}


class TooLong(Exception):
    """An expression over sizes has outgrown what is worth following. Compile again, with numbers for the symbols."""


class Atom:
    """A factor of a term. `key` is its canonical text, which orders and identifies it."""

    key: str
    low: int
    high: int
    names: frozenset[str]
    has_size: bool  # whether it, or its limit, depends on a size. If not, its bounds say all that is known of it
    has_index: bool
    length: int  # about how many factors it has in C, whose macros for the operations repeat their arguments

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key


class Symbol(Atom):
    """A size, with the value seen while compiling as its `hint`; or an index, which stays below its `limit`."""

    def __init__(self, name: str, low: int, high: int, hint: int | None = None, limit: Dim | None = None) -> None:
        self.key, self.low, self.high, self.names = name, low, high, frozenset([name])
        self.hint, self.limit, self.has_size = hint, limit, not isinstance(limit, int)
        self.has_index, self.length = limit is not None, 1


class Call(Atom):
    """`a // b`, `a % b` (both for a positive `b`), `min(a, b)`, `max(a, b)` or `bit_length(a)`."""

    def __init__(self, operation: str, a: Dim, b: Dim) -> None:
        self.operation, self.a, self.b, self.names = operation, a, b, names(a) | names(b)
        atoms = _atoms(a) + _atoms(b)
        self.has_size, self.has_index = any(x.has_size for x in atoms), any(x.has_index for x in atoms)
        self.length = 1 + (3 if operation == "%" else 2) * sum(x.length for x in atoms)
        _check_length(self.length, atoms)
        (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
        if operation not in ("//", "%"):  # the others grow with their arguments
            self.key = f"{operation}({a}, {b})"
            self.low, self.high = _OPERATIONS[operation](a_low, b_low), _OPERATIONS[operation](a_high, b_high)
            return
        self.key = f"({_bracketed(a)} {operation} {_bracketed(b)})"
        corners = [x // max(y, 1) for x in (a_low, a_high) for y in (b_low, b_high)]
        self.low, self.high = (min(corners), max(corners)) if operation == "//" else (0, b_high - 1)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of terms, at least one of them symbolic. Arithmetic gives a plain `int` when the symbols cancel."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=_order, reverse=True)) if len(terms) > 1 else terms
        # Every node asks the same of its sizes, such as whether they are 0.
        self._answers: dict[tuple[str, int], tuple[bool, Guard | None]] = {}

    @classmethod
    def in_order(cls, terms: dict[Monomial, int]) -> Expr:
        """From terms that are sorted already."""
        result = cls({})
        result.terms = terms
        return result

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset().union(*(atom.names for monomial in self.terms for atom in monomial))

    @cached_property
    def is_proven(self) -> bool:
        if self.bounds[0] >= 0 or not any(atom.has_size for monomial in self.terms for atom in monomial):
            return self.bounds[0] >= 0
        return bounds(_ceiling(-self))[1] <= 0

    @cached_property
    def key(self) -> str:
        return polynomial_text(self, lambda atom: atom.key)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for monomial, factor in self.terms.items():
            ends = [factor]
            for atom in monomial:
                ends = [end * bound for end in (min(ends), max(ends)) for bound in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def __repr__(self) -> str:
        return self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        if type(other) is int:
            if other == 0:
                return self
            summed = {**self.terms, (): self.terms.get((), 0) + other}  # the number comes last
            return Expr.in_order(summed if summed[()] else dict(list(summed.items())[:-1]))
        return _collect([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        if type(other) is int and other != 0:
            return self if other == 1 else Expr.in_order({term: factor * other for term, factor in self.terms.items()})
        ours, theirs = _atoms(self), _atoms(other)
        length = sum(x.length for x in ours) * len(terms(other)) + sum(x.length for x in theirs) * len(self.terms)
        _check_length(length, ours + theirs)
        return _collect(
            (tuple(sorted(left + right, key=lambda atom: atom.key)), a * b)
            for left, a in self.terms.items()
            for right, b in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return divide(self, other)[0] if other > 0 else divide(-self, -other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return divide(other, self)[0] if self > 0 else divide(-other, -self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return divide(self, other)[1] if other > 0 else -divide(-self, -other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return divide(other, self)[1] if self > 0 else -divide(-other, -self)[1]

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __ge__(self, other: Dim) -> bool:
        return self._compare(">=", other)

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        if not _is_dim(other):
            return NotImplemented
        return same(self, other) or self._compare("==", other)  # type: ignore[arg-type]

    def _compare(self, relation: str, other: Dim) -> bool:
        if isinstance(other, Expr):
            holds, guard = _decide(self - other, relation)
        elif (relation, other) in self._answers:
            holds, guard = self._answers[relation, other]
        else:
            holds, guard = self._answers[relation, other] = _decide(self - other, relation)
        if guard is not None:
            _record(guard)
        return holds

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The size seen in this call. The plan then serves that size alone."""
        _record(Guard(self - hint(self), "=="))
        return hint(self)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True)
class Guard:
    """Something that a plan assumed: `value` stands in `relation` to zero."""

    value: Dim
    relation: str

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return self.accepts(evaluate(self.value, sizes))

    def accepts(self, value: int) -> bool:
        if self.relation == ">=":
            return value >= 0
        return value == 0 if self.relation == "==" else value != 0


_guards: ContextVar[dict[Guard, None]] = ContextVar("guards")


@contextmanager
def recording() -> Iterator[dict[Guard, None]]:
    """Collect guards in the order they arise, which is the order to test them in: one may protect a later division."""
    guards: dict[Guard, None] = {}
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def assume(value: Dim) -> None:
    """Confine the plan to calls in which `value >= 0`, as it is in this one."""
    if not proven(value):
        _record(Guard(value, ">="))


def _decide(gap: Dim, relation: str) -> tuple[bool, Guard | None]:
    """Whether `gap` stands in `relation` to zero, and the guard that this answer needs."""
    if relation == ">=":
        if proven(gap) or proven(-gap - 1):
            return proven(gap), None
        holds = hint(gap) >= 0
        return holds, Guard(gap if holds else -gap - 1, ">=")
    if isinstance(gap, int):
        return gap == 0, None
    if proven(gap - 1) or proven(-gap - 1):
        return False, None
    holds = hint(gap) == 0
    return holds, Guard(gap, "==" if holds else "!=")


def _record(guard: Guard) -> None:
    _guards.get()[guard] = None


def size_symbol(name: str, seen: int, least: int = 1) -> Expr:
    """A size that is `seen` now and may differ in the next call."""
    return Expr({(Symbol(name, least, LARGEST, hint=seen),): 1})


def index_symbol(name: str, limit: Dim) -> Dim:
    """A variable that runs from 0 to `limit - 1`."""
    return 0 if same(limit, 1) else Expr({(Symbol(name, 0, bounds(limit)[1] - 1, limit=limit),): 1})


def terms(value: Dim) -> dict[Monomial, int]:
    return value.terms if isinstance(value, Expr) else {(): int(value)}


def bounds(value: Dim) -> tuple[int, int]:
    return value.bounds if isinstance(value, Expr) else (value, value)


def names(value: Dim) -> frozenset[str]:
    """The symbols that `value` depends on."""
    return value.names if isinstance(value, Expr) else frozenset()


def same(a: Dim | Shape, b: Dim | Shape) -> bool:
    """Whether two sizes, or two shapes, are equal in every call."""
    if a is b:
        return True
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Expr) or isinstance(b, Expr):
        return isinstance(a, Expr) and isinstance(b, Expr) and a.key == b.key
    return a == b


def proven(value: Dim) -> bool:
    """Whether `value >= 0` in every call."""
    return value.is_proven if isinstance(value, Expr) else value >= 0


def multiple_of(value: Dim, factor: int) -> bool:
    """Whether `factor` divides `value` in every call."""
    return all(coefficient % factor == 0 for coefficient in terms(value).values())


def product(values: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, values, 1)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return divide(a + b - 1, b)[0]


def smaller(a: Dim, b: Dim) -> Dim:
    """`min` without a guard."""
    if proven(b - a):
        return a
    return b if proven(a - b) else _call("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    """`max` without a guard."""
    if proven(b - a):
        return b
    return a if proven(a - b) else _call("max", a, b)


def bit_length(a: Dim) -> Dim:
    """`int.bit_length` without a guard. It is 0 for a negative `a`."""
    low, high = (_OPERATIONS["bits"](end, 0) for end in bounds(a))
    return low if low == high else _call("bits", a, 0)


def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """The floor quotient and the remainder, for a `b` that the caller knows to be positive."""
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return divmod(a, b)
    if same(b, 1):
        return a, 0
    quotient, rest = _long_division(a, b)
    low, high = bounds(rest)
    if isinstance(b, int) and low // b == high // b:
        return quotient + low // b, rest - low // b * b
    if same(rest, 0) or _below(rest, b):
        return quotient, rest
    if len(terms(b)) > 1:
        quotient, rest = 0, a
    # (16 * v + lane) // 64 is v // 4. This is what shows a kernel that its lanes lie side by side.
    content = math.gcd(*terms(b).values())
    for step in sorted({math.gcd(content, factor) for factor in terms(rest).values()} - {1}, reverse=True):
        coarse, fine = _long_division(rest, step)
        if _below(fine, step):
            whole, part = divide(coarse, _long_division(b, step)[0])
            return quotient + whole, part * step + fine
    return quotient + _floor_division(rest, b), _call("%", rest, b)


def _floor_division(a: Dim, b: Dim) -> Dim:
    """`a // b` as one call: `(x // m + c) // b` becomes `(x + c * m) // (m * b)`."""
    offset = terms(a).get((), 0)
    match [(*monomial, factor) for monomial, factor in terms(a).items() if monomial]:
        case [(Call(operation="//") as inner, 1)]:
            return divide(inner.a + offset * inner.b, inner.b * b)[0]
    return _call("//", a, b)


def substitute(value: Dim, replace: Callable[[Atom], Dim | None]) -> Dim:
    """`value` with each atom that `replace` knows put in, simplified."""
    changes: dict[Atom, Dim | None] = {}  # None for an atom that stays

    def changed(atom: Atom) -> Dim | None:
        if (found := replace(atom)) is not None or not isinstance(atom, Call):
            return found
        a, b = visit(atom.a), visit(atom.b)
        if a is atom.a and b is atom.b:
            return None
        if atom.operation == "bits":
            return bit_length(a)
        if atom.operation in ("min", "max"):
            return smaller(a, b) if atom.operation == "min" else larger(a, b)
        quotient, remainder = divide(a, b)
        return quotient if atom.operation == "//" else remainder

    def factor(atom: Atom) -> Dim:
        change = changes[atom]
        return Expr({(atom,): 1}) if change is None else change

    def visit(part: Dim) -> Dim:
        atoms = _atoms(part)
        changes.update({atom: changed(atom) for atom in atoms if atom not in changes})
        if all(changes[atom] is None for atom in atoms):
            return part
        return sum(product(map(factor, monomial)) * number for monomial, number in terms(part).items())

    return visit(value)


def evaluate(value: Dim, sizes: Mapping[str, int] | None) -> int:
    """The value for the given sizes; for those seen while compiling when `sizes` is None."""
    if not isinstance(value, Expr):
        return value
    total = 0
    for monomial, term in value.terms.items():
        for atom in monomial:
            if isinstance(atom, Call):
                term *= _OPERATIONS[atom.operation](evaluate(atom.a, sizes), evaluate(atom.b, sizes))
            elif sizes is not None:
                term *= sizes[atom.key]
            else:
                assert isinstance(atom, Symbol) and atom.hint is not None, f"the index {atom.key} has no single value"
                term *= atom.hint
        total += term
    return total


def hint(value: Dim) -> int:
    """The value seen while compiling, with no guard: for choices that affect speed alone."""
    return evaluate(value, None) if isinstance(value, Expr) else value


def polynomial_text(value: Dim, name: Callable[[Atom], str]) -> str:
    """`value` written out, with `name` spelling each atom."""
    text = ""
    for monomial, factor in terms(value).items():
        factors = [name(atom) for atom in monomial]
        if abs(factor) != 1 or not monomial:
            factors.append(str(abs(factor)))
        text += (" - " if factor < 0 else " + ") + " * ".join(factors)
    return text.removeprefix(" + ") if text.startswith(" + ") else "-" + text.removeprefix(" - ")


def _atoms(value: Dim) -> list[Atom]:
    return [atom for monomial in terms(value) for atom in monomial]


def _check_length(length: int, atoms: list[Atom]) -> None:
    if length <= _LONGEST_SIZE or _guards.get(None) is None:  # only compiling can start again
        return
    if any(x.has_size for x in atoms) and (length > _LONGEST_INDEX or not any(x.has_index for x in atoms)):
        raise TooLong


def _is_dim(value: object) -> bool:
    return isinstance(value, int | Expr | Integral)


def _bracketed(value: Dim) -> str:
    return f"({value})" if " " in str(value) else str(value)


def _call(operation: str, a: Dim, b: Dim) -> Expr:
    return Expr({(Call(operation, a, b),): 1})


def _order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.key for atom in term[0]]


def _collect(items: Iterable[tuple[Monomial, int]]) -> Dim:
    summed: dict[Monomial, int] = {}
    for monomial, factor in items:
        summed[monomial] = summed.get(monomial, 0) + factor
    summed = {monomial: factor for monomial, factor in summed.items() if factor}
    return summed.get((), 0) if summed.keys() <= {()} else Expr(summed)


def _below(value: Dim, limit: Dim) -> bool:
    return proven(value) and proven(limit - 1 - value)


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Some `(q, r)` with `a == q * b + r`, where no term of `r` is a multiple of the leading term of `b`."""
    if isinstance(b, int):
        whole = {m: factor // b for m, factor in terms(a).items() if factor % b == 0 or not m}
        return _collect(whole.items()), _collect((m, factor - whole.get(m, 0) * b) for m, factor in terms(a).items())
    leading, scale = next(iter(terms(b).items()))
    quotient: Dim = 0
    rest: Dim = 0
    while not same(a, 0):
        monomial, factor = next(iter(terms(a).items()))
        remaining = list(monomial)
        for atom in leading:
            if atom in remaining:
                remaining.remove(atom)
        divisible = len(remaining) + len(leading) == len(monomial) and (factor % scale == 0 or not monomial)
        if divisible and factor // scale:
            part = _collect([(tuple(remaining), factor // scale)])
            quotient, a = quotient + part, a - part * b
        else:
            part = _collect([(monomial, factor)])
            rest, a = rest + part, a - part
    return quotient, rest


def _ceiling(value: Dim) -> Dim:
    """An upper bound in which indices are replaced by their limits, so that it can cancel against a size."""

    def top(atom: Atom) -> Dim:
        if isinstance(atom, Symbol) and atom.limit is not None:
            return atom.limit - 1
        if isinstance(atom, Call) and atom.operation == "%":
            return atom.b - 1
        if isinstance(atom, Call) and atom.operation == "//" and isinstance(atom.b, int):
            quotient, rest = _long_division(_ceiling(atom.a), atom.b)
            if isinstance(rest, int):
                return quotient
        return Expr({(atom,): 1})

    return sum(
        product(map(top, monomial)) * factor
        if factor > 0 and all(atom.low >= 0 for atom in monomial)
        else _collect([(monomial, factor)])
        for monomial, factor in terms(value).items()
    )
