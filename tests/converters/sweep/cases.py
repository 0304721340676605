"""Seeded cases of a row. A case is one function to export, and TensorFlow's results on several feeds."""

import contextlib
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from onnxcl.converters.check.samples import lacks_cpu_kernel
from onnxcl.converters.graphs.freezing import all_nodes
from tests.converters.sweep import values
from tests.converters.sweep.forms import definition, factors, implied_attributes
from tests.converters.sweep.rows import Data, Form, Param, Scope

FEWEST = 10  # cases of a row
_TRIES = 8  # to find a form that TensorFlow accepts with a given choice
_REJECTED = (tf.errors.OpError, ValueError, TypeError)
HALVES = ("float16", "bfloat16")


class Feed(NamedTuple):
    kind: str
    inputs: list
    answers: list  # TensorFlow's results, and for short floats also those that it gives in float32
    slack: float = 0  # a further absolute error, for what TFLite quantises


@dataclass(frozen=True)
class Case:
    form: Form
    source: object  # `Drawing.source`
    specs: list
    feeds: list
    refusal: str | None  # the description of the refused form that it has


class Cases:
    """Every choice is in a case that converts, unless TensorFlow rejects it or it is refused."""

    def __init__(self, row, seed=0):
        self._row, self._factors = row, factors(row)
        self._rng = np.random.default_rng([zlib.crc32(row.name.encode()), seed])
        self._pending = [(name, index) for name, choices in self._factors.items() for index in range(len(choices))]
        self._seen_refusals = set()
        self.rejections = Counter()  # TensorFlow's messages, which show a mistake in the row
        self.unreached = []

    def __iter__(self):
        count = 0
        for wanted in [*self._pending, *[None] * FEWEST]:
            if wanted in self._pending or (wanted is None and count < FEWEST):
                yield from self._until_one_converts(wanted, is_first=not count)
                count += 1

    def _until_one_converts(self, wanted, is_first):
        is_refused = False
        for attempt in range(_TRIES):
            picks = {name: 0 if is_first and not attempt else self._pick(name, not attempt) for name in self._factors}
            picks |= [wanted] if wanted else []
            form = Form({name: self._factors[name][index] for name, index in picks.items()})
            refusal = next((text for text, holds in self._row.refused.items() if holds(form)), None)
            is_refused |= refusal is not None
            if refusal in self._seen_refusals or not (case := self._case(form, refusal)):
                continue
            yield case
            if refusal is None:
                self._pending = [choice for choice in self._pending if choice not in picks.items()]
                return
            self._seen_refusals.add(refusal)
        if wanted:
            self._pending.remove(wanted)
            if not is_refused:
                self.unreached.append(str(Form({wanted[0]: self._factors[wanted[0]][wanted[1]]})))

    def _pick(self, name, prefers_pending):
        pending = [index for other, index in self._pending if other == name]
        if prefers_pending and pending:
            return int(self._rng.choice(pending))
        return 0 if self._rng.random() < 0.3 else int(self._rng.integers(len(self._factors[name])))

    def _case(self, form, refusal):
        draw = self._row.drawing or Drawing
        drawing, feeds = draw(self._row, form, self._rng), []
        for kind in values.KINDS:
            for _ in range(2):
                try:
                    feeds.append(drawing.feed(kind))
                    break
                except _REJECTED as error:
                    if not feeds:
                        self.rejections[" ".join(str(error).split())[:300]] += 1
                        drawing = draw(self._row, form, self._rng)
            if not feeds:
                return None
        return Case(form, drawing.source, drawing.specs, feeds, refusal)


class _Input(NamedTuple):
    """Stands among the arguments for what arrives at run time."""

    value: np.ndarray
    letters: list  # or None, for each axis


class Drawing:
    """The first feed settles the constants, and with them the sizes that they depend on."""

    def __init__(self, row, form, rng):
        self._row, self._form, self._rng = row, form, rng
        self._arguments, self._first, self._pinned, self._sizes = None, None, set(), {}
        self._call = self.function
        self.specs = []

    def feed(self, kind):
        inputs = self.inputs(kind)
        return Feed(kind, inputs, self.answers(inputs))

    def source(self):
        """What is converted, and the operations in it."""
        function = tf.function(self.function, input_signature=self.specs, autograph=False)
        return function, {node.op for node in all_nodes(function.get_concrete_function().graph.as_graph_def())}

    def inputs(self, kind):
        is_first = self._first is None
        scope = Scope(self._row, self._form, kind, self._rng, self._sizes_for(kind))
        arguments = {}
        for name, given in self._row.arguments.items():
            scope.read = set()
            is_constant = not self._form.at_run_time(name)
            if is_constant and not is_first:
                arguments[name], scope.drawn[name] = self._arguments[name], self._first.drawn[name]
                continue
            arguments[name], scope.drawn[name] = self._argument(scope, name, given, is_constant)
            scope.letters[name] = set(scope.read)
            self._pinned |= scope.read if is_constant else set()
        found = [x for x in _leaves(arguments) if isinstance(x, _Input)]
        if is_first:
            self._arguments, self._first = arguments, scope
            self.specs = [self._spec(number, x) for number, x in enumerate(found)]
        inputs = [_as_real(x.value) for x in found]
        for spec, x in zip(self.specs, inputs, strict=True):
            spec.shape.assert_is_compatible_with(x.shape)
        return inputs

    def _sizes_for(self, kind):
        """Two sets of sizes, and an empty one, since each may need a compilation."""
        if self._first is None:
            return {}
        kept = self._first.sizes
        if not self._form.is_open or kind in ("tiny", "huge"):
            return dict(kept)
        if kind == "empty":
            free = [x for x in kept if x not in self._pinned and (self._row.empty is None or x in self._row.empty)]
            return kept | ({str(self._rng.choice(free)): 0} if free else {})
        self._sizes |= {letter: size for letter, size in kept.items() if letter in self._pinned}
        return self._sizes

    def _argument(self, scope, name, given, is_constant):
        """What the call gets, and what later functions of the scope see."""
        chosen = self._form.choices.get(name, given)
        if isinstance(given, Param):
            value = np.asarray(scope.resolve(chosen))
            if self._first is not None:  # one export must serve other values too
                other = np.asarray(scope.resolve(given.alternatives[self._rng.integers(len(given.alternatives))]))
                value = other if other.shape == value.shape else value
            natural = {"f": "float32", "b": "bool"}.get(value.dtype.kind if value.size else "i", "int32")
            value = value.astype(self._dtype(name, given.dtype or natural))
            return (value if is_constant else _Input(value, [None] * value.ndim)), value
        if not any(isinstance(part, Data) for part in _leaves(chosen)):
            return (value := scope.resolve(chosen)), value
        drawn = [self._data(scope, name, part) for part in _leaves(chosen)]
        seen = [x.value for x in drawn]
        passed = seen if is_constant else drawn
        return (passed, seen) if isinstance(chosen, list) else (passed[0], seen[0])

    def _data(self, scope, name, data):
        words = scope.resolve(data.shape)
        words = words.split() if isinstance(words, str) else [str(word) for word in words]
        shape = [int(word) if word.isdigit() else getattr(scope, word) for word in words]
        dtype = self._dtype(name, data.dtype or self._form.choices.get("T", "float32"))
        if data.values:
            value = np.asarray(data.values(scope, shape)).astype(dtype)
        else:
            kind = "ordinary" if scope.kind in data.without.split() else scope.kind
            value = values.draw(self._rng, kind, shape, dtype, scope.resolve(data.low), scope.resolve(data.high))
        return _Input(value, [None if word.isdigit() else word for word in words])

    def _dtype(self, name, default):
        operation = definition(self._row)
        port = next((x for x in operation.input_arg if x.name == name.removesuffix("_")), None) if operation else None
        chosen = (port.type or self._form.choices.get(port.type_attr, default)) if port else default
        return np.dtype(tf.as_dtype(self._form.choices.get(chosen, chosen)).as_numpy_dtype)

    def _spec(self, number, x):
        closed = {"fixed": set(x.letters), "open": self._pinned, "all open": set()}[self._form.sizes]
        shape = [None if y and y not in closed else size for y, size in zip(x.letters, x.value.shape, strict=True)]
        real = _as_real(x.value)
        return tf.TensorSpec([*shape, *real.shape[x.value.ndim :]], real.dtype, f"in{number}")

    def function(self, *tensors, widen=False):
        remaining = iter(tensors)

        def fill(x):
            if isinstance(x, list):
                return [fill(part) for part in x]
            if not isinstance(x, _Input | np.ndarray):
                return x
            tensor = next(remaining) if isinstance(x, _Input) else tf.constant(x)
            if isinstance(x, _Input) and x.value.dtype.kind == "c":
                return tf.complex(*tf.unstack(tensor, axis=-1))
            return tf.cast(tensor, tf.float32) if widen and tensor.dtype.name in HALVES else tensor

        arguments = {name: fill(x) for name, x in self._arguments.items()}
        if operation := definition(self._row):
            named = {x.name for x in operation.attr} - implied_attributes(operation)
            arguments = {name: x for name, x in self._form.choices.items() if name in named} | arguments
        results = (self._row.call or getattr(tf.raw_ops, self._row.operations[0]))(**arguments)
        results = self._row.result(results, self._first) if self._row.result else results
        return [
            tf.stack([tf.math.real(x), tf.math.imag(x)]) if x.dtype.is_complex else x for x in tf.nest.flatten(results)
        ]

    def answers(self, inputs):
        tensors = [tf.constant(x) for x in inputs]
        try:
            answers = [[x.numpy() for x in self._call(*tensors)]]
        except tf.errors.OpError as error:
            if self._call != self.function or isinstance(error, tf.errors.NotFoundError) or not lacks_cpu_kernel(error):
                raise
            self._call = tf.function(self.function, jit_compile=True, autograph=False)
            return self.answers(inputs)
        # TensorFlow rounds some sums of short floats at every step, and others once.
        if any(x.dtype.name in HALVES for x in inputs):
            with contextlib.suppress(*_REJECTED):
                wide = self._call(*tensors, widen=True)
                answers.append([np.asarray(x).astype(y.dtype) for x, y in zip(wide, answers[0], strict=True)])
        return [[np.asarray(x) for x in answer] for answer in answers]


def _leaves(nest):
    if isinstance(nest, dict | list):
        return [x for part in (nest.values() if isinstance(nest, dict) else nest) for x in _leaves(part)]
    return [nest]


def _as_real(x):
    """A model's inputs cannot be complex, so the two parts come on a last axis."""
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
