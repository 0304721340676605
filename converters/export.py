"""The way from a TensorFlow source to a checked ONNX model."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from onnxcl.converters.check.endless import may_not_end
from onnxcl.converters.check.samples import Sample, draw_samples, read_example
from onnxcl.converters.check.validation import (
    Tolerance,
    check_results,
    check_structure,
    first_difference,
    tolerance_of,
)
from onnxcl.converters.description import describe_interface, record_metadata
from onnxcl.converters.formats import SavedSource
from onnxcl.converters.graphs.freezing import casts_to_unsigned, freeze
from onnxcl.converters.graphs.tracing import Traced, choose_signature, trace
from onnxcl.converters.keras.archive import read_metadata
from onnxcl.converters.lite.model import LiteModel
from onnxcl.converters.loading import load
from onnxcl.converters.settings import Settings
from onnxcl.converters.translation import translate
from onnxcl.errors import ConversionError


def export(source: Any, settings: Settings) -> onnx.ModelProto:
    if isinstance(source, SavedSource) and source.format == "tflite":
        lite = LiteModel(source.path, settings.signature, bool(settings.stream))
        if settings.example is None:
            settings = replace(settings, example=lite.example())
        traced = lite.traced()
        model = _checked(traced, settings, lite.translate, lite.tolerance)
        lite.describe_state(model, lambda: draw_samples(traced, read_example(settings.example, traced)))
        return model
    stored = read_metadata(source.path) if isinstance(source, SavedSource) else {}
    # A SavedModel's variables live only as long as the loaded object, so `source` keeps it.
    source = load(source, settings) if isinstance(source, SavedSource) else source
    callee = source
    if settings.signature is not None:
        callee = source.signatures[choose_signature(source.signatures, settings.signature)]
    traced = trace(callee, settings.input_signature)
    frozen = freeze(traced)
    traced = replace(traced, casts_to_unsigned=casts_to_unsigned(frozen))
    model = _checked(
        traced, settings, partial(translate, frozen), lambda _: tolerance_of(frozen), partial(first_difference, frozen)
    )
    record_metadata(model, source, stored)
    return model


def _checked(
    traced: Traced,
    settings: Settings,
    translated: Callable[..., onnx.ModelProto],
    tolerance_for: Callable[[Sequence[Sample]], Tolerance],
    locate: Callable[..., str] | None = None,
) -> onnx.ModelProto:
    """The translation comes first, so that whatever it refuses is refused before the model has run."""
    # tf2onnx's optimiser breaks some graphs. The plain translation is then still good, or shows the true fault.
    try:
        model, is_optimized = translated(optimize=True), True
    except ConversionError:
        model, is_optimized = translated(optimize=False), False
    traced = replace(traced, may_not_end=may_not_end(model.graph))
    samples = draw_samples(traced, read_example(settings.example, traced))
    tolerance = tolerance_for(samples)

    def verified(model: onnx.ModelProto, locate: Callable[..., str] | None) -> onnx.ModelProto:
        describe_interface(model, traced, samples)
        check_structure(model)
        check_results(model, samples, tolerance, locate)
        return model

    if is_optimized:
        with contextlib.suppress(ConversionError):
            return verified(model, None)
        model = translated(optimize=False)
    return verified(model, locate)
