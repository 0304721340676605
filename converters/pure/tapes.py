"""Gradient tapes that leave marks in a trace, where TensorFlow's would write out the backward pass.

A gradient is traced as a copy of its source, which has the right shape and lets TensorFlow run the trace.
`marks.py` puts the real one in its place.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.framework import ops

from onnxcl.converters.pure.unbinding import value_spec
from onnxcl.errors import UnsupportedError

_WITHOUT_SLOPE = ("StopGradient", "ZerosLike", "OnesLike", "Floor", "Ceil", "Round", "Rint", "FloorDiv")
# These custom gradients of TensorFlow's are the true derivative, and only save memory.
_TRUE_GRADIENTS = ("swish.", "recompute_grad.")
_MOST_ROWS = 64
_METHODS = (
    *("__enter__", "__exit__", "watch", "stop_recording", "reset", "watched_variables"),
    *("gradient", "jacobian", "batch_jacobian"),
)

Seed = tuple[Any, Any]  # a tensor, and its cotangent or None for ones


@dataclass
class Derivative:
    """One backward sweep from a scalar `target`."""

    target: Any
    path: Collection[Any]  # the operations that it goes through
    sources: list[Any] = field(default_factory=list)  # tensors, and the handles of variables
    results: list[Any] = field(default_factory=list)  # what stands for the gradient of each
    # The inputs at which the sweep ends: an operation, a position, and the source's number or None for no source.
    entries: list[tuple[Any, int, int | None]] = field(default_factory=list)


class Recording:
    """The tapes of one trace."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.derivatives: list[Derivative] = []
        self.losses: list[Any] = []  # the targets whose gradients were asked for variables
        self.by_result: dict[Any, Derivative] = {}

    def inputs(self, operation: Any) -> Sequence[Any]:
        """What an operation's results depend on differentiably. A gradient depends on all that its target does."""
        if operation in self.by_result:
            return [self.by_result[operation].target]
        return [] if operation.type in _WITHOUT_SLOPE else [x for x in operation.inputs if carries_gradient(x)]


@contextlib.contextmanager
def recorded_tapes() -> Iterator[Recording]:
    """For the tapes that are used in the graph that is being traced. Any other tape stays TensorFlow's."""
    recording = Recording(tf.compat.v1.get_default_graph())
    tapes: dict[Any, _Tape] = {}

    def redirected(name: str) -> Callable[..., Any]:
        original = getattr(tf.GradientTape, name)

        def method(tape: Any, *arguments: Any, **keywords: Any) -> Any:
            is_here = not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is recording.graph
            if tape not in tapes and is_here and name == "__enter__":
                tapes[tape] = _Tape(recording, tape)
            if tape not in tapes:
                return original(tape, *arguments, **keywords)
            if not is_here:
                raise UnsupportedError("A GradientTape is used in a loop or a branch that began after it. Move it out.")
            return getattr(tapes[tape], name)(*arguments, **keywords)

        return method

    methods: dict[str, Any] = {name: redirected(name) for name in _METHODS}
    with mock.patch.multiple(tf.GradientTape, **methods):
        yield recording


def carries_gradient(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype in (tf.resource, tf.variant))


def is_custom_rule(name: str) -> bool:
    """Whether the gradient that is registered under this name may differ from the true derivative."""
    rule = ops.gradient_registry.lookup(name)
    for wrapper in ("tape_grad_fn", "grad_fn"):
        rule = inspect.getclosurevars(rule).nonlocals.get(wrapper, rule) if inspect.isfunction(rule) else rule
    module, qualified = getattr(rule, "__module__", ""), getattr(rule, "__qualname__", "")
    return not (module.startswith("tensorflow.") and qualified.startswith(_TRUE_GRADIENTS))


class _Tape:
    """Has the methods of `tf.GradientTape`. Time is counted in operations that have been traced."""

    def __init__(self, recording: Recording, tape: Any) -> None:
        self._recording, self._graph, self._tape = recording, recording.graph, tape
        self._spans: list[range] = []  # in which it has recorded
        self._since: int | None = None
        self._watched: dict[str, int] = {}  # by name, since when
        self._is_spent = False

    def __enter__(self) -> Any:
        if self._since is not None:
            raise ValueError("The tape is already recording.")
        if self._is_spent:
            self.reset()
        self._since = self._now()
        return self._tape

    def __exit__(self, *exception: object) -> None:
        self._spans, self._since = self._all_spans(), None

    @contextlib.contextmanager
    def stop_recording(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def reset(self) -> None:
        self._spans, self._watched, self._is_spent = [], {}, False
        self._since = None if self._since is None else self._now()

    def watch(self, tensor: Any) -> None:
        for leaf in tf.nest.flatten(tensor):
            self._watched.setdefault(self._in_graph(leaf).name, self._now())

    def watched_variables(self) -> tuple[Any, ...]:
        watched = self._watch_times()
        variables = {name: x for x in self._graph._watched_variables if (name := self._in_graph(x).name) in watched}
        read = dict.fromkeys(x.name for operation in self._recorded() for x in operation.inputs)
        return tuple(variables[name] for name in read if name in variables)

    def jacobian(self, target: Any, sources: Any, unconnected_gradients: Any = "none", *_: Any, **__: Any) -> Any:
        def joined(source: Any, *rows: Any) -> Any:
            return None if rows[0] is None else tf.reshape(rows, tf.concat([tf.shape(target), tf.shape(source)], 0))

        return tf.nest.map_structure(joined, sources, *self._rows(target, 0, sources, unconnected_gradients))

    def batch_jacobian(self, target: Any, source: Any, unconnected_gradients: Any = "none", *_: Any, **__: Any) -> Any:
        rows = tf.stack(self._rows(target, 1, source, "zero"), 1)
        return tf.reshape(rows, tf.concat([tf.shape(target), tf.shape(source)[1:]], 0))

    def _rows(self, target: Any, first_axis: int, sources: Any, unconnected: Any) -> list[Any]:
        """A gradient for each of the target's elements from that axis on."""
        shape = target.shape[first_axis:]
        if not 0 < (count := shape.num_elements() or 0) <= _MOST_ROWS:
            raise UnsupportedError(
                f"A Jacobian takes a sweep for each element of {shape}, so it needs fixed sizes and at most "
                f"{_MOST_ROWS} elements. Differentiate a sum or a slice instead."
            )
        self._spend()
        seeds = (tf.reshape(tf.one_hot(row, count, dtype=target.dtype), shape) for row in range(count))
        return [self._gradient(target, sources, seed, unconnected) for seed in seeds]

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: Any = "none"
    ) -> Any:
        self._spend()
        return self._gradient(target, sources, output_gradients, unconnected_gradients)

    def _spend(self) -> None:
        if self._is_spent:
            raise RuntimeError("A tape gives only one set of gradients, unless it is made with persistent=True.")
        if not self._tape._persistent:
            self.__exit__()
            self._is_spent = True

    def _gradient(self, target: Any, sources: Any, output_gradients: Any, unconnected_gradients: Any) -> Any:
        leaves = tf.nest.flatten(sources)
        wanted = [self._in_graph(x) for x in leaves]
        targets = [tf.convert_to_tensor(x) for x in tf.nest.flatten(target)]
        given = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
        seeds = [(x, seed) for x, seed in zip(targets, given, strict=True) if x.dtype.is_floating]
        recorded = self._recorded()
        if any(x.dtype == tf.resource for x in wanted):
            self._recording.losses += [x for x, _ in seeds]
        watched, inside = self._watch_times(), set(recorded)
        known = [x for x in wanted if x.name in watched or x.op in inside]
        seeds = self._through_custom_gradients(recorded, seeds, known)
        swept = self._sweep([x for x in recorded if not _is_custom(x)], seeds, known)
        by_name = {x.name: gradient for x, gradient in zip(known, swept, strict=True)}
        found = [by_name.get(x.name) for x in wanted]
        if tf.UnconnectedGradients(unconnected_gradients) == tf.UnconnectedGradients.ZERO:
            found = [tf.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]
        return tf.nest.pack_sequence_as(sources, found)

    def _now(self) -> int:
        return len(self._graph.get_operations())

    def _all_spans(self) -> list[range]:
        return self._spans if self._since is None else [*self._spans, range(self._since, self._now())]

    def _in_graph(self, value: Any) -> Any:
        """A tensor, or a variable's handle."""
        value = value.value if isinstance(value, keras.Variable) else value
        if not isinstance(value, tf.Tensor | tf.Variable):
            raise ValueError(f"A tape watches tensors and variables, not a {type(value).__name__}.")
        if isinstance(value, tf.Variable):
            self._graph.watch_variable(value)  # so that the function lists it, even if nothing reads it
            return self._graph.capture(value.handle)
        return self._graph.capture(value)

    def _watch_times(self) -> dict[str, int]:
        trainable = [x for x in self._graph._watched_variables if x.trainable and self._tape._watch_accessed_variables]
        return self._watched | {self._in_graph(x).name: 0 for x in trainable}

    def _recorded(self) -> list[Any]:
        """As TensorFlow's, it records an operation that reads what it watches, or a result of one that it recorded."""
        watched, operations = self._watch_times(), self._graph.get_operations()
        recorded: dict[Any, None] = {}
        seen = {operations[time] for span in self._all_spans() for time in span}
        for time in (time for span in self._all_spans() for time in span):
            operation = operations[time]
            if operation in self._recording.by_result and not seen.issuperset(
                self._recording.by_result[operation].path
            ):
                raise UnsupportedError(
                    "A GradientTape records another's gradient without having recorded all that the other did. "
                    "Open the outer tape before the inner one, or take that gradient outside it."
                )
            inputs = self._recording.inputs(operation) if operation in self._recording.by_result else operation.inputs
            if any(carries_gradient(x) and (x.op in recorded or watched.get(x.name, time + 1) <= time) for x in inputs):
                recorded[operation] = None
        return list(recorded)

    def _through_custom_gradients(
        self, recorded: Sequence[Any], seeds: list[Seed], wanted: Sequence[Any]
    ) -> list[Seed]:
        """The seeds, with those that each custom rule gives for its inputs. The last in the trace comes first."""
        if not any(map(_is_custom, recorded)):
            return seeds
        plain = [x for x in recorded if not _is_custom(x)]
        for operation in filter(_is_custom, reversed(self._path(recorded, [x for x, _ in seeds], wanted))):
            cotangents = self._sweep(plain, seeds, operation.outputs)
            if any(g is not None for g in cotangents):
                filled = [
                    tf.zeros_like(x) if g is None else g for x, g in zip(operation.outputs, cotangents, strict=True)
                ]
                pulled = zip(operation.inputs, ops.get_gradient_function(operation)(operation, *filled), strict=True)
                seeds = [*seeds, *((x, g) for x, g in pulled if g is not None and x.dtype.is_floating)]
        return seeds

    def _sweep(self, recorded: Sequence[Any], seeds: Sequence[Seed], wanted: Sequence[Any]) -> list[Any]:
        """The gradient for each of `wanted`, or None."""
        if not seeds:
            return [None] * len(wanted)
        fixed = [seed if seed is None else tf.identity(tf.cast(seed, x.dtype)) for x, seed in seeds]  # so not recorded
        start = self._now()
        sums = [tf.reduce_sum(x if seed is None else x * seed) for (x, _), seed in zip(seeds, fixed, strict=True)]
        total = sum((tf.cast(x, sums[0].dtype) for x in sums[1:]), sums[0])
        recorded = [*recorded, *self._graph.get_operations()[start:]]
        # A sweep ends at its sources, so one that may have been computed from another has a sweep of its own.
        distinct, inside = {x.name: x for x in wanted if carries_gradient(x)}.values(), set(recorded)
        groups = [[x for x in distinct if x.op not in inside], *([x] for x in distinct if x.op in inside)]
        found: dict[str, Any] = {}
        for group in groups:
            if path := self._path(recorded, [total], group):
                derivative = self._derivative(total, path, group)
                found |= {x.name: g for x, g in zip(derivative.sources, derivative.results, strict=True)}
        return [found.get(x.name) for x in wanted]

    def _path(self, recorded: Sequence[Any], targets: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """The recorded operations between the sources and the targets, in order."""
        names, after = {x.name for x in sources}, dict[Any, None]()
        for operation in recorded:
            if _has_gradient(operation) and any(
                x.name in names or x.op in after for x in self._recording.inputs(operation)
            ):
                after[operation] = None
        before = {x.op for x in targets}
        for operation in reversed(after):
            if operation in before:
                before.update(x.op for x in self._recording.inputs(operation))
        return [operation for operation in after if operation in before]

    def _derivative(self, total: Any, path: Sequence[Any], sources: Sequence[Any]) -> Derivative:
        recording, inside = self._recording, set(path)
        operations = self._graph.get_operations()
        inner = {
            step
            for operation in path
            if operation in recording.by_result
            for step in recording.by_result[operation].path
        }
        leaked = set(inside)  # what depends on the sources, also by ways that the tape has not recorded
        for operation in operations[operations.index(path[0]) :]:
            if any(x.op in leaked for x in self._recording.inputs(operation)):
                leaked.add(operation)
        derivative, names, numbers = Derivative(total, inside), {x.name for x in sources}, dict[str, int]()
        for operation in (x for x in operations if (x in inside or x in inner) and x not in recording.by_result):
            for position, x in enumerate(operation.inputs):
                if x.name in names and operation in inside:
                    derivative.entries.append((operation, position, numbers.setdefault(x.name, len(numbers))))
                elif x.op in leaked and x.op not in inside and x.dtype.is_floating:
                    derivative.entries.append((operation, position, None))
        for x in sorted((x for x in sources if x.name in numbers), key=lambda x: numbers[x.name]):
            is_handle = x.dtype == tf.resource
            read = tf.raw_ops.ReadVariableOp(resource=x, dtype=value_spec(x).dtype) if is_handle else tf.identity(x)
            derivative.entries.append((read.op, 0, numbers[x.name]))
            derivative.sources.append(x)
            derivative.results.append(tf.raw_ops.Identity(input=read, name="gradient"))
            recording.by_result[derivative.results[-1].op] = derivative
        recording.derivatives.append(derivative)
        return derivative


def _has_gradient(operation: Any) -> bool:
    """An operation for which TensorFlow has no rule at all is left to ours."""
    with contextlib.suppress(LookupError):
        return ops.gradient_registry.lookup(operation.type) is not None
    return True


def _is_custom(operation: Any) -> bool:
    """Whether it is what `tf.custom_gradient` leaves."""
    if operation.type != "IdentityN" or "_gradient_op_type" not in operation.node_def.attr:
        return False
    return is_custom_rule(operation.get_attr("_gradient_op_type").decode())
