"""The seeded networks as onnxruntime's static quantiser writes them."""

import hashlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.models.networks import load_network
from onnxcl.storage import cache, origins

_CALIBRATION_IMAGES = 8


def quantised_network(name: str) -> onnx.ModelProto:
    return quantised(load_network(name))


def quantised(model: onnx.ModelProto) -> onnx.ModelProto:
    """QDQ pairs, with int8 weights by channel, and uint8 activations calibrated on standard-normal inputs."""
    import onnxruntime

    origins.claim_for_a_week(owner := hashlib.sha256(model.SerializeToString()).hexdigest())
    key = f"{onnxruntime.__version__} {Path(__file__).read_text(encoding='utf-8')}"
    if (content := cache.load("exports", key, owner)) is None:
        cache.store("exports", key, content := _quantise(model), owner)
    return onnx.load_from_string(content)


def _quantise(model: onnx.ModelProto) -> bytes:
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as folder:
        plain, folded, result = (Path(folder, f"{stage}.onnx") for stage in ("plain", "folded", "result"))
        onnx.save(model, plain)
        # As its manual asks. A batch norm that was not folded first would stay between the integer convolutions.
        quantization.quant_pre_process(plain, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            result,
            SimpleNamespace(get_next=partial(next, _calibration_feeds(model), None)),
            quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return result.read_bytes()


def _calibration_feeds(model: onnx.ModelProto) -> Iterator[dict[str, Data]]:
    [image], rng = model.graph.input, np.random.default_rng(1)
    shape = [axis.dim_value or 1 for axis in image.type.tensor_type.shape.dim]
    return ({image.name: rng.standard_normal(shape, np.float32)} for _ in range(_CALIBRATION_IMAGES))
