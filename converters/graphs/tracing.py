"""Every kind of source becomes one thing: a concrete function from flat tensors to flat tensors, with their names."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from onnxcl.converters.failures import explained
from onnxcl.converters.graphs.frozen_files import GraphFile, plain_name
from onnxcl.converters.settings import Spec
from onnxcl.errors import ConversionError, listing

_EXAMPLE = 'input_signature=[tf.TensorSpec((None, 28, 28, 1), tf.float32, name="image")] (--spec image=?,28,28,1)'


@dataclass(frozen=True)
class Traced:
    name: str
    function: Any
    inputs: dict[str, Any]  # tf.TensorSpec by name, in the function's order
    outputs: list[str]
    operations: int = 0  # about how many, as a measure of what a call costs
    may_not_end: bool = False  # whether the values of inputs decide how long a loop runs
    casts_to_unsigned: bool = False  # from floats, which is undefined for negative ones


@dataclass(frozen=True)
class _Callee:
    name: str
    call: Callable[..., Any]
    arguments: list[Any]  # a nest of tf.TensorSpec for each positional argument
    argument_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


def trace(source: Any, input_signature: Any) -> Traced:
    arguments = _as_arguments(input_signature)
    if keras_of(source):
        return _trace(_keras_callee(source, arguments))
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return _trace(_concrete_callee(source, arguments))
    if isinstance(source, tf.types.experimental.PolymorphicFunction):
        return _trace(_function_callee(source, arguments))
    if isinstance(source, GraphFile):
        specs = _replaced(list(source.inputs.values()), arguments)
        return _trace(_Callee(source.name, source, specs, (), list(map(plain_name, source.outputs))))
    if hasattr(source, "signatures"):
        return _trace(_concrete_callee(source.signatures[choose_signature(source.signatures, None)], arguments))
    raise ConversionError(
        f"Cannot convert an object of type {type(source).__name__}. "
        "Give a Keras model, a tf.function, or the path of a .keras, .h5, .pb or .tflite file or of a SavedModel."
    )


def keras_of(layer: Any) -> Any:
    """The package whose layer or model this is, if any: keras, or tf_keras, which is Keras 2."""
    packages = (keras, sys.modules.get("tf_keras"))
    return next((package for package in packages if package and isinstance(layer, package.layers.Layer)), None)


def _as_arguments(input_signature: Any) -> list[Any] | None:
    if input_signature is None:
        return None
    if isinstance(input_signature, list) and all(isinstance(spec, Spec) for spec in input_signature):
        input_signature = [tf.TensorSpec(*spec) for spec in input_signature]
    specs = tf.nest.flatten(input_signature)
    if not specs or not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        raise ConversionError(f"input_signature must hold tf.TensorSpec objects, as in {_EXAMPLE}.")
    return list(input_signature) if isinstance(input_signature, list | tuple) else [input_signature]


def _keras_callee(model: Any, arguments: list[Any] | None) -> _Callee:
    if keras_of(model).backend.backend() != "tensorflow":
        raise ConversionError(f"Keras is using {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow to convert.")
    parameters = inspect.signature(model.call).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty] or ["input"]
    declared = _declared_inputs(model)
    output_names = [_layer_name(tensor) for tensor in model.outputs] if declared is not None else []
    known = [declared] if declared is not None else _built_inputs(model, names)
    if arguments is None and known is None:
        raise ConversionError(f"The model '{model.name}' does not declare its inputs. Pass {_EXAMPLE}.")
    if arguments is not None and len(arguments) != len(names):
        arguments = [arguments]  # most Keras models take all of their inputs as one argument
    inputs = known if arguments is None else _named_like(arguments, known)

    def call(*tensors: Any) -> Any:
        with mock.patch.object(keras.layers.TimeDistributed, "call", _over_all_steps), keras2_inference():
            return model(*tensors, training=False)

    return _Callee(model.name, call, list(inputs or ()), names, output_names)


@contextlib.contextmanager
def keras2_inference() -> Iterator[None]:
    """Unlike Keras 3, it keeps a `training=True` with which a layer was wired, and updates metrics in every call.

    A batch norm that is wired so uses the batch's statistics, as in pix2pix, and that stays. Dropout and noise go.
    """
    if sys.modules.get("tf_keras") is None:
        yield
        return
    from tf_keras.layers import BatchNormalization, Layer, LayerNormalization
    from tf_keras.src.engine.node import Node

    map_arguments = Node.map_arguments

    def not_training(node: Any, tensors: Any) -> Any:
        arguments, keywords = map_arguments(node, tensors)
        has_norm = any(isinstance(layer, BatchNormalization) for layer in (node.layer, *node.layer.submodules))
        is_overruled = keywords.get("training") is True and not has_norm
        return arguments, {**keywords, "training": False} if is_overruled else keywords

    with (
        mock.patch.object(Node, "map_arguments", not_training),
        mock.patch.object(Layer, "add_metric"),
        mock.patch.object(Layer, "add_update"),
        # The fused form is a batch norm in training mode between reshapes, which costs more than the plain one.
        mock.patch.object(LayerNormalization, "_fused", mock.PropertyMock(return_value=False), create=True),
    ):
        yield


def _over_all_steps(wrapper: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """TimeDistributed as one call. Keras makes one for each step, and miscounts them where their number is open."""

    def merged(x: Any) -> Any:
        return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])

    layer = wrapper.layer
    keywords = {"training": training} if layer._call_has_training_arg else {}
    if layer._call_has_mask_arg and mask is not None:
        keywords["mask"] = merged(mask)
    result = layer.call(merged(inputs), **keywords)
    return tf.reshape(result, [*keras.ops.shape(inputs)[:2], *keras.ops.shape(result)[1:]])


def _built_inputs(model: Any, names: list[str]) -> list[Any] | None:
    """A subclassed model remembers the shapes of its first call, but not the types."""
    config = model.get_build_config() or {}
    shapes = config.get("shapes_dict") or {f"{names[0]}_shape": config.get("input_shape")}

    def specs(shape: Any) -> Any:
        if isinstance(shape, dict):
            return {key: specs(item) for key, item in shape.items()}
        if all(size is None or isinstance(size, int) for size in shape):
            return tf.TensorSpec([None, *shape[1:]] if len(shape) else [], model.variable_dtype)
        return [specs(item) for item in shape]

    found = [shapes.get(f"{name}_shape") for name in names]
    return None if None in found else list(map(specs, found))


def _declared_inputs(model: Any) -> Any:
    if not getattr(model, "inputs", None):
        return None
    tensors = model.inputs[0] if isinstance(model, keras_of(model).Sequential) else model.input

    def spec(path: tuple[Any, ...], tensor: Any) -> Any:
        # Callers know a dict's entries by their keys, whatever the Input layers are called.
        return tf.TensorSpec(tensor.shape, tensor.dtype, None if _is_keyed(path) else _layer_name(tensor))

    return tf.nest.pack_sequence_as(tensors, [spec(path, tensor) for path, tensor in _leaves(tensors)])


def _layer_name(tensor: Any) -> str:
    """Keras 2 allowed slashes, as in "conv1/bn". Such a layer has the same name here as when it is trained."""
    return str(tensor._keras_history[0].name).replace("/", "_")


def _named_like(specs: Any, declared: Any) -> Any:
    """Pinning a size must not cost an input its name, or its place in a list or a dict."""
    given, known = tf.nest.flatten(specs), _leaves(declared)
    if declared is None or len(given) != len(known):
        return specs
    labels = [spec.name or path[-1] for path, spec in known]
    by_label = {spec.name or path[-1]: spec for path, spec in _leaves(specs)}
    if set(by_label) == set(labels) and len(by_label) == len(known):
        given, specs = [by_label[label] for label in labels], declared
    named = [tf.TensorSpec(a.shape, a.dtype, a.name or b.name) for a, (_, b) in zip(given, known, strict=True)]
    return tf.nest.pack_sequence_as(specs, named)


def _replaced(declared: list[Any], arguments: list[Any] | None) -> list[Any]:
    """The specs of a source whose inputs are fixed in number. Those given may stand for some of them, by name."""
    specs = tf.nest.flatten(arguments or [])
    by_name = {spec.name: spec for spec in specs}
    if len(by_name) == len(specs) and set(by_name) <= {spec.name for spec in declared}:
        return [by_name.get(spec.name, spec) for spec in declared]
    if len(specs) != len(declared):
        wanted = ", ".join(str(spec.name) for spec in declared)
        raise ConversionError(f"input_signature has {len(specs)} entries. Give one for each of: {wanted}.")
    return list(_named_like(specs, declared))


def _function_callee(function: Any, arguments: list[Any] | None) -> _Callee:
    name = getattr(function, "__name__", "function")
    arguments = arguments or _as_arguments(function.input_signature)
    if arguments is None:
        raise ConversionError(f"The function '{name}' has no input signature. Pass {_EXAMPLE}.")
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return _Callee(name, function, arguments, names)


def choose_signature(names: Collection[str], wanted: str | None) -> str:
    if wanted is None and len(names) == 1:
        return next(iter(names))
    if (name := wanted or "serving_default") in names:
        return name
    if not names:
        raise ConversionError("The model has no signature. Save it with tf.saved_model.save(…, signatures=…).")
    raise ConversionError(
        f"The model has no signature '{name}'. Choose among {listing(sorted(names))} with signature= (--signature)."
    )


def _concrete_callee(function: Any, arguments: list[Any] | None) -> _Callee:
    structure = function.structured_input_signature
    leaves = tf.nest.flatten(structure)
    # A loaded signature has the user's spelling only in its keywords: the specs' own names are in lower case.
    declared = [
        tf.TensorSpec(leaf.shape, leaf.dtype, path[1] if len(path) == 2 and _is_keyed(path) else leaf.name)
        for path, leaf in _leaves(structure)
        if isinstance(leaf, tf.TensorSpec)
    ]

    def call(*tensors: Any) -> Any:
        # The other leaves are Python values, which the function was specialised on.
        remaining = iter(tensors)
        values = [next(remaining) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
        positional, keywords = tf.nest.pack_sequence_as(structure, values)
        return function(*positional, **keywords)

    return _Callee("model", call, _replaced(declared, arguments))


def _trace(callee: _Callee) -> Traced:
    results: list[tuple[tuple[Any, ...], Any]] = []

    def flat(*tensors: Any) -> list[Any]:
        returned = callee.call(*tf.nest.pack_sequence_as(callee.arguments, tensors))
        results[:] = [(path, value) for path, value in _leaves(returned) if value is not None]
        return [tf.identity(value) for _, value in results]

    leaves = _leaves(callee.arguments)
    # TensorFlow restricts and mangles names, so the user's are only applied to the ONNX graph.
    specs = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{index}") for index, (_, spec) in enumerate(leaves)]
    with explained(f"TensorFlow cannot trace '{callee.name}'", "Check that the input signature fits the model."):
        function = tf.function(flat).get_concrete_function(*specs)
    if not results:
        raise ConversionError(f"'{callee.name}' returns no tensor, so there is nothing to export.")

    taken: set[str] = set()
    inputs = {unique(spec.name or _input_name(callee, path), taken): spec for path, spec in leaves}
    for name, spec in inputs.items():
        if spec.shape.rank is None:
            raise ConversionError(f"Input '{name}' has an unknown rank. Give it a shape, as in {_EXAMPLE}.")
    outputs = [unique(name, taken) for name in _output_names(callee, [path for path, _ in results])]
    graph = function.graph
    operations = len(graph.get_operations()) + sum(len(f.cached_definition.node_def) for f in graph._functions.values())
    return Traced(callee.name, function, inputs, outputs, operations)


def _leaves(nest: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return list(zip(tf.__internal__.nest.yield_flat_paths(nest), tf.nest.flatten(nest), strict=True))


def _is_keyed(path: tuple[Any, ...]) -> bool:
    return any(isinstance(step, str) for step in path)


def _path_name(stem: str, path: tuple[Any, ...]) -> str:
    return "_".join(str(step) for step in (path if _is_keyed(path) else (stem, *path)))


def _input_name(callee: _Callee, path: tuple[Any, ...]) -> str:
    position = path[0]
    stem = callee.argument_names[position] if position < len(callee.argument_names) else f"input_{position}"
    return _path_name(stem, path[1:])


def _output_names(callee: _Callee, paths: list[tuple[Any, ...]]) -> list[str]:
    if len(callee.output_names) == len(paths) and not any(map(_is_keyed, paths)):
        return list(callee.output_names)
    return [_path_name("output", path) for path in paths]


def unique(name: str, taken: set[str]) -> str:
    """ONNX has one namespace for inputs and outputs."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    taken.add(candidate)
    return candidate
