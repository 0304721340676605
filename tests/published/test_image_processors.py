"""An image reaches a model as it would through transformers' own processor for the same configuration."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from onnxcl.data.inputs import read_inputs
from onnxcl.data.processor_config import _CLASSES
from onnxcl.importer.model import Model
from tests.published.hub import fetch

pytestmark = pytest.mark.slow

PUBLISHED = {
    "microsoft/resnet-50": "ConvNext",
    "google/vit-base-patch16-224": "ViT",
    "facebook/dinov2-small": "Bit",
    "facebook/detr-resnet-50": "Detr",
}
SHAPES = ((333, 500, 3), (641, 427, 3), (100, 301, 3))
# A process of its own, because transformers imports a package `kernels`, which this repository's folder would hide.
PROCESS = """
import pathlib, sys, numpy, PIL.Image, transformers
for folder, kind in (word.split("=") for word in sys.argv[1:]):
    name = f"{kind}ImageProcessor"
    make = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    if folder == kind:
        make().save_pretrained(folder)
    processor = make.from_pretrained(folder)
    for path in pathlib.Path().glob("*.bmp"):
        numpy.save(f"{folder}/{path.stem}", processor(PIL.Image.open(path), return_tensors="np")["pixel_values"])
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Photos, and a folder for each configuration with what transformers makes of them."""
    root = tmp_path_factory.mktemp("processors")
    for n, shape in enumerate(SHAPES):
        Image.fromarray(np.random.default_rng(n).integers(0, 256, shape, np.uint8)).save(root / f"{n}.bmp")
    for repository in PUBLISHED:
        (root / repository).mkdir(parents=True)
        shutil.copy(fetch(repository, "preprocessor_config.json"), root / repository)
    words = [f"{folder}={PUBLISHED.get(folder, folder)}" for folder in (*_CLASSES, *PUBLISHED)]
    subprocess.run([sys.executable, "-c", PROCESS, *words], cwd=root, check=True)
    return root


@pytest.mark.parametrize("folder", [*_CLASSES, *PUBLISHED])
def test_a_configuration_is_followed(root, folder):
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, "height", "width"])
    model = Model(onnx.helper.make_model(onnx.helper.make_graph([], "g", [value], [value])))
    for n in range(len(SHAPES)):
        (batch,) = read_inputs(model, [str(root / f"{n}.bmp")], {}, path=root / folder / "model.onnx").batches()
        np.testing.assert_allclose(batch.feed["x"], np.load(root / folder / f"{n}.npy"), atol=1e-6)
