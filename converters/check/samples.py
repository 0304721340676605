"""Seeded inputs, and TensorFlow's own results on them."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager.cancellation import CancellationManager

from onnxcl.converters.check.endless import stopped_after
from onnxcl.converters.failures import explained, gist
from onnxcl.converters.graphs.tracing import Traced
from onnxcl.errors import ConversionError, listing

Arrays = dict[str, NDArray[Any]]

_FEW = 16  # so few integers are often sizes or multiples, which must stay small for the result to fit in memory
_LARGEST_SIZES = (224, 224, 224, 36, 18, 8, 4)  # by how many sizes of one input are open, besides its batch
_SEARCH_EFFORT = 40_000  # attempts times operations
# For a loop that may not end: the seconds that a sample gets, and how many samples may use them up.
_HASTY, _PATIENT = (1.5, 8), (20.0, 1)
_NO_KERNEL = re.compile(
    r"No OpKernel|No registered '\w+' OpKernel|only supports? .*N\w?HWC|support dilation|channels in filter"
    r"|input and filter must have the same depth",  # oneDNN's, which TensorFlow uses on some CPUs
    re.I,
)


@dataclass(frozen=True)
class _Recipe:
    size: int  # of each unknown dimension but the first
    integers: tuple[int, int] | None  # None lets each input have a range of its own
    positive: bool = False
    batch: int = 3
    seed: int = 0


@dataclass(frozen=True)
class Sample:
    inputs: Arrays
    outputs: Arrays
    seconds: float = 0  # that TensorFlow took


# Nothing says which sizes and values a model accepts, so these are tried in turn, the most revealing first.
_RECIPES = (
    _Recipe(32, (-9, 10)),
    _Recipe(32, (0, 10)),
    _Recipe(32, (0, 2), positive=True),
    _Recipe(224, (0, 2)),
    _Recipe(224, (1, 2), positive=True),
    _Recipe(3, (1, 3), positive=True),
    _Recipe(1, (0, 1), positive=True),
)


def read_example(example: Any, traced: Traced) -> Arrays:
    if isinstance(example, str | os.PathLike):
        with explained(f"Cannot read '{example}'", "Write it with numpy.savez."), np.load(example) as archive:
            example = dict(archive)
    if example is not None and not (isinstance(example, Mapping) and set(example) <= set(traced.inputs)):
        raise ConversionError(f"The example must give values by input name. The inputs: {listing(traced.inputs)}.")
    arrays = {}
    for name, value in (example or {}).items():
        spec = traced.inputs[name]
        with explained(f"The example for '{name}' does not fit its type {spec.dtype.name} and shape {spec.shape}"):
            arrays[name] = np.asarray(value).astype(_plain(spec.dtype), casting="same_kind")
            spec.shape.assert_is_compatible_with(arrays[name].shape)
    return arrays


def draw_samples(traced: Traced, example: Arrays) -> list[Sample]:
    """Results at two batch sizes, since an export may have baked one in. The inputs in `example` are not drawn."""
    if len(example) == len(traced.inputs):
        oracle = _Oracle(replace(traced, may_not_end=False), example)
        samples = oracle.accepted(_RECIPES[:1], wanted=1)
    else:
        oracle = _Oracle(traced, example)
        recipes = [replace(r, positive=True) if traced.casts_to_unsigned else r for r in _RECIPES]
        if any(spec.dtype == tf.bfloat16 for spec in traced.inputs.values()):
            recipes.insert(0, _Recipe(2, (-9, 10)))  # TensorFlow's own long sums in this type are far off
        samples = [x for batch in (3, 1) for x in oracle.accepted([replace(r, batch=batch) for r in recipes], 1)]
        # Axes, sizes and crops must fit each other, which only a search can bring about.
        if not any(map(_is_revealing, samples)) or any(map(_is_few_integers, traced.inputs.values())):
            samples += oracle.accepted(_search(traced), wanted=4)
        if not samples and oracle.stops:  # the model may only be slow
            oracle = _Oracle(traced, example, is_patient=True)
            samples = oracle.accepted(recipes, wanted=1)
    if not samples:
        raise ConversionError(
            f"The export cannot be checked, because TensorFlow fails on {'the example' if example else 'seeded inputs'}"
            f": {gist(oracle.errors[0])}\nGive inputs that the model accepts with example= (--example)."
        )
    return samples


def shares_batch(traced: Traced, samples: Sequence[Sample]) -> bool:
    """Whether the inputs' unknown first dimensions must be equal: a query's and a table's need not be."""
    batched = [name for name, spec in traced.inputs.items() if spec.shape.as_list()[:1] == [None]]
    if len(batched) < 2:
        return True
    oracle = _Oracle(traced, {})
    for sample in samples:
        rows = {name: np.zeros(2 + number, int) for number, name in enumerate(batched)}
        with contextlib.suppress(tf.errors.OpError, IndexError):
            oracle.run({name: x[rows[name]] if name in rows else x for name, x in sample.inputs.items()})
            return False
    return all(len({len(sample.inputs[name]) for name in batched}) == 1 for sample in samples)


def lacks_cpu_kernel(error: Any) -> bool:
    """TensorFlow has none for many channels-first, dilated or grouped operations. Its XLA compiler does."""
    return isinstance(error, tf.errors.UnimplementedError) or bool(_NO_KERNEL.search(error.message))


class _Oracle:
    def __init__(self, traced: Traced, example: Arrays, is_patient: bool = False) -> None:
        self._traced, self._example, self._function = traced, example, traced.function
        self.errors: list[Exception] = []
        self.stops, (self._seconds, self._most_stops) = 0, _PATIENT if is_patient else _HASTY
        most_open = max((spec.shape.as_list()[1:].count(None) for spec in traced.inputs.values()), default=0)
        self._largest = _LARGEST_SIZES[min(most_open, len(_LARGEST_SIZES) - 1)]

    def accepted(self, recipes: Iterator[_Recipe] | Sequence[_Recipe], wanted: int) -> list[Sample]:
        """Samples up to the `wanted`th revealing one, with only the first few of the others."""
        revealing: list[Sample] = []
        others: list[Sample] = []
        for recipe in recipes:
            if self.stops == self._most_stops:
                break
            recipe = replace(recipe, size=min(recipe.size, self._largest))
            rng = np.random.default_rng([recipe.batch, recipe.seed])
            inputs = {name: _draw(rng, name, spec, recipe) for name, spec in self._traced.inputs.items()}
            inputs |= self._example
            start = time.monotonic()
            try:
                sample = Sample(inputs, self.run(inputs), time.monotonic() - start)
            except tf.errors.OpError as error:
                self.errors = self.errors or [error]
                continue
            if _is_revealing(sample):
                revealing.append(sample)
            elif len(others) < 2:
                others.append(sample)
            if len(revealing) == wanted:
                break
        return revealing + others

    def run(self, inputs: Arrays) -> Arrays:
        specs = self._traced.inputs
        tensors = [tf.constant(x.view(specs[name].dtype.as_numpy_dtype)) for name, x in inputs.items()]
        try:
            results = self._in_time(tensors) if self._traced.may_not_end else self._function(*tensors)
        except ValueError as error:  # XLA traces for each shape, and so finds one that does not fit earlier
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from error
        except tf.errors.OpError as error:
            if self._function is not self._traced.function or not lacks_cpu_kernel(error):
                raise
            self._function = tf.function(
                lambda *values: self._traced.function(*values), jit_compile=True, autograph=False
            )
            return self.run(inputs)
        arrays = (np.asarray(result.numpy()).view(_plain(result.dtype)) for result in results)
        return dict(zip(self._traced.outputs, arrays, strict=True))

    def _in_time(self, tensors: Sequence[Any]) -> Any:
        manager = CancellationManager()
        try:
            with stopped_after(self._seconds, manager.start_cancel):
                return manager.get_cancelable_function(self._function)(*tensors)
        except tf.errors.CancelledError as error:
            self.stops += 1
            raise tf.errors.CancelledError(None, None, f"a loop does not end within {self._seconds:g} s") from error


def _is_revealing(sample: Sample) -> bool:
    """NaN agrees with NaN, and nothing with nothing, whatever was computed."""
    values = sample.outputs.values()
    return any(x.size for x in values) and all(np.isfinite(x).all() for x in values if x.dtype != object)


def _is_few_integers(spec: Any) -> bool:
    return bool(spec.dtype.is_integer and spec.shape.is_fully_defined() and spec.shape.num_elements() <= _FEW)


def _search(traced: Traced) -> Iterator[_Recipe]:
    """Small integers, and sizes that are either arbitrary or have many divisors."""
    rng = np.random.default_rng(0)
    for seed in range(1, max(_SEARCH_EFFORT // (traced.operations + 10), 20)):
        size, batch = rng.choice([1, 2, 4, 9, 12, 36, *rng.integers(1, 33, 2)], 2).tolist()
        yield _Recipe(size, None, positive=traced.casts_to_unsigned or seed % 2 == 0, batch=batch, seed=seed)


def _plain(dtype: Any) -> np.dtype[Any]:
    """TensorFlow's quantised types are integers under other names."""
    plain: np.dtype[Any] = np.dtype(dtype.name[1:] if dtype.is_quantized else dtype.as_numpy_dtype)
    return plain


def _draw(rng: np.random.Generator, name: str, spec: Any, recipe: _Recipe) -> NDArray[Any]:
    shape = [(recipe.size if axis else recipe.batch) if size is None else size for axis, size in enumerate(spec.shape)]
    dtype = _plain(spec.dtype)
    values: Any
    if spec.dtype.is_floating:
        values = rng.uniform(0.05, 0.95, shape) if recipe.positive else rng.standard_normal(shape)
    elif dtype.kind in "iu" and dtype.itemsize == 1 and recipe.integers == _RECIPES[0].integers:
        values = rng.integers(0, 256, shape)  # pixels, or quantised values
    elif spec.dtype in (tf.qint16, tf.quint16) and recipe.integers == _RECIPES[0].integers:
        values = rng.integers(0, 2**16, shape)
    elif dtype.kind in "iu" and recipe.integers:
        low, high = recipe.integers
        values = rng.integers(low, min(high, 4) if _is_few_integers(spec) else high, shape)
    elif dtype.kind in "iu":
        low, high = sorted(rng.choice(5, 2, replace=False).tolist())
        values = np.array(rng.integers(low, high, shape))
        if values.size and dtype.kind == "i" and rng.random() < 0.25:
            values.flat[-1] = -1  # the last axis, or whatever size remains
    elif spec.dtype.is_bool:
        values = rng.integers(0, 2, shape)
    else:
        raise ConversionError(
            f"Input '{name}' has type {spec.dtype.name}; only real numbers and booleans can be exported.\n"
            "Encode it before the model."
        )
    return np.asarray(values).astype(dtype)
