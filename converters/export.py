"""The way from a TensorFlow source to a checked ONNX model."""

import contextlib
from typing import Any

import onnx

from onnxcl.converters.description import describe_interface, record_preprocessing
from onnxcl.converters.formats import SavedSource
from onnxcl.converters.freezing import freeze
from onnxcl.converters.loading import load
from onnxcl.converters.samples import draw_samples
from onnxcl.converters.tracing import trace
from onnxcl.converters.translation import translate
from onnxcl.converters.validation import check_results, check_structure
from onnxcl.errors import ConversionError


def export(source: Any, input_signature: Any) -> onnx.ModelProto:
    if isinstance(source, SavedSource):
        source = load(source)
    traced = trace(source, input_signature)
    frozen = freeze(traced)
    samples = draw_samples(traced)

    def checked(*, optimize: bool) -> onnx.ModelProto:
        model = translate(frozen, optimize=optimize)
        describe_interface(model, traced, samples)
        record_preprocessing(model, source)
        check_structure(model)
        check_results(model, frozen, samples, locate=not optimize)
        return model

    # tf2onnx's optimiser breaks some graphs. The plain translation is then still good, or shows the true fault.
    with contextlib.suppress(ConversionError):
        return checked(optimize=True)
    return checked(optimize=False)
