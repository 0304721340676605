"""TensorFlow's unseeded random numbers, drawn by its stateless functions from a variable that a pure export can see."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager import wrap_function
from tensorflow.python.ops import gen_random_ops

from onnxcl.graph.graph import in_order


class Generator:
    def __init__(self, seed: Callable[[], int]) -> None:
        """`seed` is called when the first number is drawn."""
        self._seed = seed
        self.state: Any = None  # the seed, and the number of calls that have drawn from it

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """For the graph that is being traced. In a loop's body they would be the same in each iteration."""
        graph, numbers, states = tf.compat.v1.get_default_graph(), itertools.count(), list[Any]()

        def redirected(name: str) -> Callable[..., Any]:
            original = getattr(gen_random_ops, name)

            def draw(*arguments: Any, seed: Any = None, seed2: Any = None, **keywords: Any) -> Any:
                if tf.executing_eagerly() or tf.compat.v1.get_default_graph() is not graph:
                    return original(*arguments, seed=seed, seed2=seed2, **keywords)
                if not states:
                    states.append(self._advanced())
                # Operations that are seeded alike draw alike, as in TensorFlow.
                stream = zlib.crc32(repr((seed, seed2) if seed or seed2 else next(numbers)).encode())
                keywords.pop("name", None)
                return _DRAWS[name](states[0] + [stream << 31, 0], *arguments, **keywords)

            return draw

        def create(make: Callable[..., Any], **settings: Any) -> Any:
            """TensorFlow computes a first value outside the function, where the generator's state is out of reach."""
            value = settings["initial_value"]
            value = value() if callable(value) and not tf.executing_eagerly() else value
            if states and tf.is_symbolic_tensor(value) and states[0].op in in_order([value.op], _operands):
                with tf.init_scope():
                    whole = wrap_function.WrappedFunction(graph, wrap_function.VariableHolder())
                    value = whole.prune(states[0], value)(tf.convert_to_tensor(self.state))
            return make(**settings | {"initial_value": value})

        functions: dict[str, Any] = {name: redirected(name) for name in _DRAWS}
        with mock.patch.multiple(gen_random_ops, **functions), tf.variable_creator_scope(create):
            yield

    def _advanced(self) -> Any:
        if self.state is None:
            with tf.init_scope():
                self.state = tf.Variable([self._seed() % 2**31, 0], False, name="generator", dtype=tf.int64)
        return tf.convert_to_tensor(self.state.assign_add([0, 1]))


def _operands(operation: Any) -> list[Any]:
    return [x.op for x in operation.inputs]


def _uniform(seed: Any, shape: Any, dtype: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed, dtype=dtype)


def _integers(seed: Any, shape: Any, minval: Any, maxval: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed, minval, maxval, tf.convert_to_tensor(minval).dtype)


def _normal(seed: Any, shape: Any, dtype: Any) -> Any:
    return tf.random.stateless_normal(shape, seed, dtype=dtype)


def _truncated_normal(seed: Any, shape: Any, dtype: Any) -> Any:
    return tf.random.stateless_truncated_normal(shape, seed, dtype=dtype)


def _shuffled(seed: Any, value: Any) -> Any:
    return tf.gather(value, tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], seed)))


def _categorical(seed: Any, logits: Any, num_samples: Any, output_dtype: Any = None) -> Any:
    return tf.random.stateless_categorical(logits, num_samples, seed, output_dtype)


def _gamma(seed: Any, shape: Any, alpha: Any) -> Any:
    return tf.random.stateless_gamma(tf.concat([shape, tf.shape(alpha)], 0), seed, alpha, dtype=alpha.dtype)


def _poisson(seed: Any, shape: Any, rate: Any, dtype: Any) -> Any:
    return tf.random.stateless_poisson(tf.concat([shape, tf.shape(rate)], 0), seed, rate, dtype)


_DRAWS: dict[str, Callable[..., Any]] = {
    "random_uniform": _uniform,
    "random_uniform_int": _integers,
    "random_standard_normal": _normal,
    "truncated_normal": _truncated_normal,
    "random_shuffle": _shuffled,
    "multinomial": _categorical,
    "random_gamma": _gamma,
    "random_poisson_v2": _poisson,
}
