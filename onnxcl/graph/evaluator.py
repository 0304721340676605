"""Many sizes as one straight-line Python function, since walking their expressions costs more than a small call."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from onnxcl.graph.dims import Atom, Call, Dim, Expr, polynomial_text

Evaluator: TypeAlias = Callable[[Mapping[str, int]], list[int]]
_SPELLINGS = {
    "//": "{} // {}",
    "%": "{} % {}",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "bits": "max({}, {}).bit_length()",
}


def evaluator(values: Iterable[Dim]) -> Evaluator:
    """A function from the symbols' values to those of `values`. Common subexpressions are computed once.

    The sizes may come from a file, so none of their text is run: the source holds only our own words and integers.
    """
    symbols: list[str] = []
    variables: dict[str, str] = {}  # by the text that computes each
    atoms: dict[Atom, str] = {}

    def variable(text: str) -> str:
        return variables.setdefault(text, f"v{len(variables)}")

    def factor(atom: Atom) -> str:
        if atom not in atoms:
            if isinstance(atom, Call):
                atoms[atom] = variable(_SPELLINGS[atom.operation].format(size(atom.a), size(atom.b)))
            else:
                atoms[atom] = variable(f"sizes[symbols[{len(symbols)}]]")
                symbols.append(atom.key)
        return atoms[atom]

    def size(value: Dim) -> str:
        if not isinstance(value, Expr):
            return f"({operator.index(value):d})"
        checked = Expr({monomial: operator.index(number) for monomial, number in value.terms.items()})
        return variable(polynomial_text(checked, factor))

    results = ", ".join(map(size, values))
    lines = ["def evaluate(sizes):", *(f"{name} = {text}" for text, name in variables.items()), f"return [{results}]"]
    scope: dict[str, Any] = {"__builtins__": {"min": min, "max": max}, "symbols": symbols}
    exec("\n    ".join(lines), scope)
    function: Evaluator = scope["evaluate"]
    return function
