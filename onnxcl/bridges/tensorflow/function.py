"""A function that TensorFlow traces and differentiates through, and that a device runs."""

import functools
import random
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from onnxcl.bridges.tensorflow.program import Program
from onnxcl.converters.pure.export import export_pure, with_gradient
from onnxcl.converters.pure.generator import Generator
from onnxcl.converters.pure.tapes import Recording
from onnxcl.converters.pure.tracing import pure_tracing
from onnxcl.converters.pure.unbinding import value_spec
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data


class DeviceFunction:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._programs: dict[Any, Program] = {}
        recordings: dict[Any, Recording] = {}
        generator = Generator(lambda: random.getrandbits(31))

        # One list of arguments, so that they reach the trace in the order in which they are flattened here.
        def traced(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
            with pure_tracing(generator, keeps_branches=True) as recording:
                recordings[recording.graph] = recording
                return function(*arguments, **keywords)

        self._traced, self._recordings = tf.function(traced), recordings

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_onnxcl_{owner.__name__}_{name}"

    def __get__(self, instance: Any, owner: type | None = None) -> "DeviceFunction":
        """Each object has its own traces of a method, and may make its variables in the first."""
        if instance is None:
            return self
        name = getattr(self, "_attribute", f"_onnxcl_{id(self)}")
        if name not in vars(instance):
            vars(instance)[name] = DeviceFunction(types.MethodType(self._function, instance), self._options)
        bound: DeviceFunction = vars(instance)[name]
        return bound

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = tf.nest.map_structure(_as_argument, (arguments, dict(sorted(keywords.items()))))
        function = self._traced.get_concrete_function(*given)
        sources = _sources(function, tf.nest.flatten(given))
        if function not in self._programs:
            self._programs[function] = self._export(function, sources)
        program = self._programs[function]
        results = _call(program, [tf.convert_to_tensor(source) for source in sources])
        count = len(program.pure.outputs)
        for name, value in zip(program.pure.updates, results[count:], strict=True):
            sources[program.pure.inputs.index(name)].assign(value)
        remaining = iter(results[:count])
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else next(remaining), function.structured_outputs, expand_composites=True
        )

    def _export(self, function: Any, sources: Sequence[Any]) -> Program:
        recording = self._recordings[function.graph]
        with tf.init_scope(), quiet_tensorflow():
            pure = export_pure(function, [f"input.{index}" for index in range(len(sources))], recording.derivatives)
        reached = with_gradient(function, recording)
        gradient_inputs = [
            index
            for index, source in enumerate(sources)
            if reached[index] and source.dtype.is_floating and getattr(source, "trainable", True)
        ]
        float_outputs = [index for index, output in enumerate(function.outputs) if output.dtype.is_floating]
        return Program(pure, gradient_inputs, float_outputs, self._options)


def _as_argument(value: Any) -> Any:
    if isinstance(value, keras.Variable):
        return value.value
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices):
        raise InputError(f"A function on the device takes dense tensors, not a {type(value).__name__}.")
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray | np.generic) else value


def _sources(function: Any, leaves: Sequence[Any]) -> list[Any]:
    """The tensor or the variable behind each of a trace's inputs: first its arguments, then what it captured."""
    sources: list[Any] = []
    for leaf in leaves:  # a variable that is passed twice is one input
        if isinstance(leaf, tf.Tensor) or (isinstance(leaf, tf.Variable) and not any(leaf is x for x in sources)):
            sources.append(leaf)
    if not function.captured_inputs:
        return sources
    variables = {id(variable.handle): variable for variable in function.variables}
    for tensor in function.captured_inputs:
        if tensor.dtype == tf.resource and id(tensor) not in variables:
            raise UnsupportedError("The function reads a lookup table. Do the lookup outside, and pass its result.")
        sources.append(variables.get(id(tensor), tensor))
    return sources


def _call(program: Program, inputs: Sequence[Any]) -> list[Any]:
    function, pure = program.pure.function, program.pure
    specs = [value_spec(tensor) for tensor in function.outputs]
    specs += [value_spec(function.inputs[pure.inputs.index(name)]) for name in pure.updates]
    if not program.gradient_inputs:
        return _on_host(program.forward, inputs, specs)

    def forward(*watched: Any) -> Any:
        def backward(*cotangents: Any) -> list[Any]:
            dense = [tf.convert_to_tensor(cotangents[index]) for index in program.float_outputs]
            return _differentiated_once(program.backward, [*inputs, *dense], [value_spec(x) for x in watched])

        return _on_host(program.forward, inputs, specs), backward

    results = tf.custom_gradient(forward)(*(inputs[index] for index in program.gradient_inputs))
    return list(results)


def _differentiated_once(run: Callable[..., list[Data]], inputs: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """A tape would otherwise take a gradient for a constant, and quietly leave its own gradient out."""

    def refuse(*cotangents: Data) -> list[Data]:
        # TensorFlow prepares second derivatives that nobody asked for, and feeds them zeros.
        if any(cotangent.any() for cotangent in cotangents):
            raise UnsupportedError("A function on the device has first derivatives only.")
        return [np.zeros((), np.float32)]

    def gradients(*values: Any) -> Any:
        def second(*cotangents: Any) -> list[Any]:
            (zero,) = _on_host(refuse, cotangents, [tf.TensorSpec(())])
            return [tf.zeros_like(x) + tf.cast(zero, x.dtype) if x.dtype.is_floating else None for x in values]

        return _on_host(run, values, specs), second

    return list(tf.custom_gradient(gradients)(*inputs))


def _on_host(run: Callable[..., list[Data]], inputs: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    if tf.executing_eagerly():  # directly, so that an error keeps its class
        return [tf.constant(result) for result in run(*(np.asarray(x) for x in inputs))]
    results = tf.numpy_function(
        lambda *values: run(*map(np.asarray, values)), list(inputs), [spec.dtype for spec in specs], name="onnxcl"
    )
    results = tf.nest.flatten(results) if specs else []
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)
