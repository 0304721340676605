"""The recipes' command, on a small network and a slice of made-up data."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from PIL import Image

from onnxcl.data.inputs import read_inputs
from onnxcl.importer.model import Model
from onnxcl.models import recipes
from tests.support import make_model


def write_idx(path, array):
    sizes = b"".join(size.to_bytes(4) for size in array.shape)
    path.write_bytes(bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes())


@pytest.fixture
def data(tmp_path):
    """The class is the row that is white."""
    for part, count in (("train", 200), ("t10k", 20)):
        labels, images = np.arange(count) % 10, np.zeros((count, 28, 28))
        images[np.arange(count), labels] = 255
        write_idx(tmp_path / f"{part}-images-idx3-ubyte", images)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte", labels)
    return tmp_path


def linear_network(name, seed):
    nodes = [helper.make_node("Flatten", ["image"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["y"])]
    model = make_model(nodes, {}, constants={"w": np.zeros((1024, 10), np.float32)})
    model.graph.input.append(helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 32, 32, 1]))
    return model


def test_images_are_padded_with_black_and_standardised(data):
    images, labels = recipes.load_part(data, "t10k")
    expected = np.zeros((32, 32, 1))
    expected[2 + 3, 2:30] = 1
    assert (images.shape, labels[3]) == ((20, 32, 32, 1), 3)
    np.testing.assert_allclose(images[3], (expected - 0.2860) / 0.3530, rtol=1e-6)


@pytest.mark.parametrize("recipe", ["vgg16", "resnet18"])
def test_a_recipe_learns_and_leaves_its_history_plot_and_model(recipe, data, monkeypatch):
    monkeypatch.setattr(recipes, "untrained_network", linear_network)
    assert recipes.main([recipe, "--data", str(data), "--out", str(data / "out"), "--epochs", "20"]) == 0
    history = json.loads((data / f"out/{recipe}-32.history.json").read_text())
    assert (history["epoch"], history["history"]["val_accuracy"][-1]) == (list(range(20)), 1)
    assert (data / f"out/{recipe}-32.png").read_bytes().startswith(b"\x89PNG")
    images, labels = recipes.load_part(data, "t10k")
    [logits] = onnxruntime.InferenceSession(data / f"out/{recipe}-32.onnx").run(None, {"image": images})
    np.testing.assert_array_equal(logits.argmax(1), labels)
    Image.fromarray(np.uint8(images[3, 2:30, 2:30, 0] > 0) * 255).save(data / "3.png")
    (batch,) = read_inputs(Model(data / f"out/{recipe}-32.onnx"), [str(data / "3.png")], {}).batches()
    np.testing.assert_allclose(batch.feed["image"][0], images[3], rtol=1e-5)


def test_missing_data_is_named(tmp_path, capsys):
    assert recipes.main(["vgg16", "--data", str(tmp_path)]) == 2
    assert "no train-images-idx3-ubyte" in capsys.readouterr().err


def test_neither_the_recipes_nor_the_benchmark_import_tensorflow():
    program = "import sys, onnxcl.models.recipes, onnxcl.bench.suite; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
