"""An image reaches a model as it would through transformers' own processor for the same configuration."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from onnxcl.inference.inputs import read_inputs
from onnxcl.inference.processor_config import _CLASSES
from onnxcl.operators.model import Model
from tests.published.hub import fetch

pytestmark = pytest.mark.slow


def processor_class(kind):
    import transformers

    return getattr(transformers, f"{kind}ImageProcessorPil", None) or getattr(transformers, f"{kind}ImageProcessor")


def assert_alike(processor, folder, scratch):
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, "height", "width"])
    model = Model(onnx.helper.make_model(onnx.helper.make_graph([], "g", [value], [value])))
    for shape in ((333, 500, 3), (641, 427, 3), (100, 301, 3)):
        photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        photo.save(scratch / "a.bmp")
        (batch,) = read_inputs(model, [str(scratch / "a.bmp")], {}, path=folder / "model.onnx").batches()
        np.testing.assert_allclose(batch.feed["x"], processor(photo, return_tensors="np")["pixel_values"], atol=1e-6)


@pytest.mark.parametrize("kind", _CLASSES)
def test_each_known_processor_is_followed(kind, tmp_path):
    (processor := processor_class(kind)()).save_pretrained(tmp_path)
    assert_alike(processor, tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("repository", "kind"),
    [
        ("microsoft/resnet-50", "ConvNext"),
        ("google/vit-base-patch16-224", "ViT"),
        ("facebook/dinov2-small", "Bit"),
        ("facebook/detr-resnet-50", "Detr"),
    ],
)
def test_a_published_configuration_is_followed(repository, kind, tmp_path):
    folder = Path(fetch(repository, "preprocessor_config.json")).parent
    assert_alike(processor_class(kind).from_pretrained(folder), folder, tmp_path)
