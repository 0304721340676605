"""The files that the manual's examples take for granted, made in the current folder."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info
from PIL import Image

from tests.docs.manual import ROOT
from tests.generation.tiny import make_folder
from tests.support import make_model
from tests.training.small_models import classifier

APP = """
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("decoder.onnx")
assert session.run(None, {"x": np.ones((1, 4), np.float32)})[0].shape == (1, 3)
assert session.stats().launches
"""
LAYERS = """
import keras

class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""


def make_plain_files():
    random = np.random.default_rng(0)
    for name in ("photo.jpg", "photos/a.png", *(f"photos/{kind}/{n}.png" for kind in "abc" for n in range(5))):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (12, 12, 3), np.uint8)).save(name)
    Path("classes.txt").write_text("cat\ndog\nfish\n")
    Path("app.py").write_text(APP)
    make_folder("SmolLM2-135M-Instruct")
    onnx.save(classifier(), "decoder.onnx")
    onnx.save(classifier((8, 8, 3)), "resnet.onnx")

    model = make_model([make_node("MatMul", ["image", "w"], ["y"])], {}, constants={"w": np.ones((3, 16), "f")})
    model.graph.input.append(make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", "height", "width", 3]))
    onnx.save(model, "model.onnx")

    ids = np.int64([[3, 1, 2]])
    np.save("ids.npy", ids)
    np.save("mask.npy", np.ones_like(ids))
    nodes = [make_node("Mul", ["input_ids", "attention_mask"], ["y"])]
    onnx.save(make_model(nodes, {"input_ids": ids, "attention_mask": ids}), "bert.onnx")


def make_tensorflow_files():
    import keras
    import tensorflow as tf

    keras_classifier((8, 8, 3)).save("model.keras")
    shutil.copytree(ROOT / "models/data", "models/data")

    Path("layers.py").write_text(LAYERS)
    exec(LAYERS, custom := {"__name__": "layers"})
    keras.Sequential([keras.Input((4,)), custom["Double"]()]).save("net.keras")

    module = tf.Module()
    module.table = tf.Variable(tf.ones((5, 2)))
    encode = tf.function(lambda ids: tf.gather(module.table, ids))
    signature = encode.get_concrete_function(tf.TensorSpec((None, None), tf.int64, name="ids"))
    tf.saved_model.save(module, "saved", {"encode": signature})

    with tf.Graph().as_default() as graph:
        tf.nn.softmax(tf.reduce_mean(tf.compat.v1.placeholder(tf.float32, name="input"), [1, 2], name="logits"))
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())


def keras_classifier(shape):
    import keras

    layers = [keras.layers.Flatten(), keras.layers.Dense(8, "relu", name="base"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input(shape), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
