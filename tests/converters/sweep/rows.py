"""The notation of the table.

    Row("Sum Prod", input=Data("a b c"), axis=Param(0, -1, [0, 2], []))

Keywords are those of `tf.raw_ops`, and are drawn in their order. A tuple holds alternatives, and a function of the
`Scope` computes a value from what came before. Types, flags and named choices are swept without being mentioned,
since TensorFlow's definition of the operation lists them. Any other attribute must be given, so none is forgotten.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Data:
    """A tensor that takes each kind of `values.KINDS` in turn. All but the first are constants in some cases."""

    shape: str | Callable = "a b"  # numbers, and letters for sizes that are drawn and may be left open
    low: float | None = None
    high: float | None = None
    without: str = ""  # the kinds of values on which TensorFlow itself is erratic; the row's `note` says how
    values: Callable | None = None  # (scope, shape) -> array, in place of the kinds
    dtype: str | None = None  # where no definition gives it


def Index(shape, below, low=0, sort=False, unique=False, dtype=None):
    """Integers under `below`: a number, a size's letter, or a function of the scope."""

    def values(s, sizes):
        end = getattr(s, below) if isinstance(below, str) else s.resolve(below)
        count, start = int(np.prod(sizes)), s.resolve(low)
        drawn = s.rng.choice(np.arange(start, end), count, replace=not unique)
        return (np.sort(drawn) if sort else drawn).reshape(sizes)

    return Data(shape, values=values, dtype=dtype or "int32")


class Param:
    """A small tensor, such as an axis, that takes each of these values. It is a constant or arrives at run time."""

    def __init__(self, *alternatives, dtype=None, constant=False):
        self.alternatives, self.dtype, self.constant = alternatives, dtype, constant


class Row:
    """
    operations: TensorFlow's names. Each is swept alone, unless there is a `call`
    call: a function of the keywords, for what is no single operation. Its graph must hold all of `operations`
    label: tells such a row from others of the same operations
    types: replaces the types of the attribute T, or is a dict by attribute. They are float32 alone for a `call`
    vary: further alternatives by name, which functions of the scope can read and the operation does not get
    sizes: (least, most) or a function of the scope, by letter, where 1 to 5 will not do
    empty: the letters that may be 0, if not all. An image without rows may be an error
    refused: the forms that conversion must refuse, as {description: function of the `Form`}
    fallback: whether the CPU fallback may run a part, or a function of the `Form` that says so
    result: a function of the results and the scope, for those that TensorFlow leaves partly undefined
    note: what users should know, for the page
    """

    drawing = None  # a subclass of `cases.Drawing`, for a source that is no tf.function

    def __init__(
        self, operations, /, *, call=None, label="", types=None, vary=(), sizes=(), empty=None, refused=(),
        fallback=False, result=None, note="", **arguments,
    ):  # fmt: skip
        self.operations, self.call, self.label, self.arguments = operations.split(), call, label, arguments
        self.types = {"T": types} if isinstance(types, str) else dict(types or {})
        self.vary, self.sizes, self.refused = dict(vary), dict(sizes), dict(refused)
        self.empty, self.fallback, self.result, self.note = empty, fallback, result, note

    @property
    def name(self):
        return "-".join([self.operations[0], *self.label.split()])

    def each(self):
        for operations in [self.operations] if self.call else [[name] for name in self.operations]:
            single = copy.copy(self)
            single.operations = operations
            yield single


@dataclass(frozen=True)
class Form:
    """What one export fixes. `form.T` and `form.padding` read its choices; types are names, such as "int32"."""

    choices: dict

    def __getattr__(self, name):
        try:
            return self.__dict__["choices"][name]
        except KeyError:
            raise AttributeError(name) from None

    def at_run_time(self, *names):
        return any(self.choices.get(f"{name} given") == "at run time" for name in names)

    @property
    def is_open(self):
        return self.choices["sizes"] != "fixed"

    def __str__(self):
        return ", ".join(f"{name}={_shown(value)}" for name, value in self.choices.items())


def _shown(value):
    if isinstance(value, Data):
        return f"[{value.shape}]" if isinstance(value.shape, str) else "[…]"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"line {value.__code__.co_firstlineno}" if hasattr(value, "__code__") else str(value)


class Scope:
    """What a function in the table sees: `s.rng`, `s.kind`, a size `s.a`, the choices, and earlier keywords' values."""

    def __init__(self, row, form, kind, rng, sizes):
        self.kind, self.rng, self.sizes, self.drawn, self.read = kind, rng, sizes, {}, set()
        self._row, self._form = row, form
        self.letters = {}  # of each operand that has been drawn

    def __getattr__(self, name):
        if name in self.drawn:
            self.read |= self.letters.get(name, set())
            return self.drawn[name]
        if name in self._form.choices or len(name) > 1:
            return getattr(self._form, name)
        self.read.add(name)
        limits = self._row.sizes.get(name, (1, 5))
        if callable(limits):
            return limits(self)
        return self.sizes.setdefault(name, int(self.rng.integers(limits[0], limits[1] + 1)))

    def resolve(self, value):
        return value(self) if callable(value) else value
