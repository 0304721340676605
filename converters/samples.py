"""Seeded inputs, and TensorFlow's own results on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from onnxcl.converters.failures import gist
from onnxcl.converters.tracing import Traced
from onnxcl.errors import ConversionError


@dataclass(frozen=True)
class Sample:
    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, NDArray[Any]]


@dataclass(frozen=True)
class _Recipe:
    size: int  # of each unknown dimension but the first
    integers: tuple[int, int]
    positive: bool = False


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


def draw_samples(traced: Traced) -> list[Sample]:
    """Results at two batch sizes, since an export may have baked one in."""
    errors: list[Exception] = []
    samples: list[Sample] = []
    for batch in (3, 1):
        for recipe in _RECIPES:
            try:
                sample = _run(traced, recipe, [batch] * len(traced.inputs))
            except tf.errors.OpError as error:
                errors.append(error)
                continue
            samples.append(sample)
            # NaN agrees with NaN whatever was computed, so look on for inputs that the model is defined on.
            if all(np.isfinite(value).all() for value in sample.outputs.values() if value.dtype.kind == "f"):
                break
    if not samples:
        raise ConversionError(
            f"The export cannot be checked, because TensorFlow fails on seeded inputs: {gist(errors[0])}\n"
            "If the model needs certain sizes, pin them with input_signature."
        )
    return samples


def shares_batch(traced: Traced) -> bool:
    """Whether the inputs' unknown first dimensions must be equal: a query's and a table's need not be."""
    if sum(spec.shape.as_list()[:1] == [None] for spec in traced.inputs.values()) < 2:
        return True
    for recipe in _RECIPES:
        try:
            _run(traced, recipe, range(2, 2 + len(traced.inputs)))
        except tf.errors.OpError:
            continue
        return False
    return True


def _run(traced: Traced, recipe: _Recipe, batches: Sequence[int]) -> Sample:
    rng = np.random.default_rng(batches[0])
    inputs = {
        name: _draw(rng, name, spec, recipe, batch)
        for (name, spec), batch in zip(traced.inputs.items(), batches, strict=True)
    }
    results = traced.function(*map(tf.constant, inputs.values()))
    return Sample(inputs, {name: np.asarray(value) for name, value in zip(traced.outputs, results, strict=True)})


def _draw(rng: np.random.Generator, name: str, spec: Any, recipe: _Recipe, batch: int) -> NDArray[Any]:
    shape = [(recipe.size if axis else batch) if size is None else size for axis, size in enumerate(spec.shape)]
    values: NDArray[Any]
    if spec.dtype.is_floating:
        values = rng.uniform(0.05, 0.95, shape) if recipe.positive else rng.standard_normal(shape)
    elif spec.dtype.is_integer:
        values = rng.integers(*recipe.integers, shape)
    elif spec.dtype.is_bool:
        values = rng.integers(0, 2, shape)
    else:
        raise ConversionError(
            f"Input '{name}' has type {spec.dtype.name}; only real numbers and booleans can be exported.\n"
            "Encode it before the model."
        )
    return values.astype(spec.dtype.as_numpy_dtype)
