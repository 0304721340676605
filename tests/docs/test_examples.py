"""Every Python block in the manual runs. A page's blocks share their names, after those that it takes for granted."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

import onnxcl
from tests.docs.manual import PAGES, blocks
from tests.docs.scenes import keras_classifier, make_plain_files
from tests.generation.tiny import continuation, make_folder
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime
from tests.training.small_models import classifier, points

# The number of blocks in each page, so that a new one is not overlooked.
RUN_HERE = {
    "README.md": 1,
    "docs/architecture.md": 1,
    "docs/onnxruntime-programs.md": 1,
    "docs/python.md": 1,
    "docs/tensorflow.md": 3,
    "docs/text.md": 1,
    "docs/training.md": 5,
}
RUN_ELSEWHERE = {
    "docs/getting-started.md": 2,  # tests/docs/test_getting_started.py
    "docs/ray.md": 2,  # tests/bridges/ray_cluster.py
    "docs/production.md": 5,  # tests/inference/test_service.py
    "docs/serving.md": 1,  # tests/bridges/test_serve.py
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page, number, names):
    exec(compile(blocks(page, "python")[number], f"block {number} of {page}", "exec"), names)
    return names


def test_no_block_is_overlooked():
    assert {page: count for page in PAGES if (count := len(blocks(page, "python")))} == RUN_HERE | RUN_ELSEWHERE


def test_the_readme():
    names = run("README.md", 0, {})
    model = names["load_network"]("resnet18-32")
    assert_close([names["logits"]], run_onnxruntime(model, {"image": np.zeros((8, 32, 32, 3), np.float32)}), 1e-4)


def test_a_session():
    onnx.save(classifier(), "model.onnx")
    outputs = run("docs/python.md", 0, {})["outputs"]
    assert_close(outputs, run_onnxruntime(classifier(), {"x": np.ones((2, 4), np.float32)}))


def test_generating_text(capsys):
    make_folder("SmolLM2-135M-Instruct")
    assert run("docs/text.md", 0, {})["text"] == continuation("Once upon a time", 100)
    assert capsys.readouterr().out


def test_adding_an_operator(monkeypatch):
    from onnxcl.graph.tensor import Tensor
    from onnxcl.operators.registry import LOWERINGS, operator

    monkeypatch.setitem(LOWERINGS, "HardSigmoid", [])
    run("docs/architecture.md", 0, {"operator": operator, "Tensor": Tensor})
    feed = {"x": np.linspace(-5, 5, 20, dtype=np.float32)}
    model = make_model([make_node("HardSigmoid", ["x"], ["y"], beta=0.4)], feed)
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed))


@pytest.mark.slow
def test_patching_onnxruntime(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxruntime.InferenceSession)
    monkeypatch.setattr("onnxcl.bridges.onnxruntime.patch._patch", None)  # the example asks for a GPU
    run("docs/onnxruntime-programs.md", 0, {})
    assert issubclass(onnxruntime.InferenceSession, onnxcl.InferenceSession)


@pytest.mark.slow
def test_tensorflow(monkeypatch):
    import tensorflow as tf

    from onnxcl.converters.handlers import HANDLERS
    from onnxcl.converters.handlers.values import Value, translates

    page, (x, _) = "docs/tensorflow.md", points()
    (model := keras_classifier((4,))).save("model.keras")
    name = run(page, 0, {"onnxcl": onnxcl})["model"].graph.input[0].name
    assert_close(run_onnxcl("model.onnx", {name: x}), [model(x).numpy()])

    monkeypatch.delitem(HANDLERS, "Bucketize")
    run(page, 1, {"translates": translates, "Value": Value, "Sequence": Sequence, "np": np})
    buckets = tf.function(lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[-1, 0.5]))
    exported = onnxcl.convert(buckets, input_signature=[tf.TensorSpec(x.shape, name="x")])
    assert_close(run_onnxcl(exported, {"x": x}), [np.digitize(x, [-1, 0.5]).astype(np.int32)])

    names = run(page, 2, {})
    is_active = names["kernel"].numpy().sum(0) > 0
    assert_close([names["gradient"].numpy()], [np.full((8, 4), 2, np.float32) * is_active])
    assert names["model"](np.ones((2, 8), np.float32)).shape == (2, 1)


@pytest.mark.slow
def test_training():
    import keras

    make_plain_files()
    onnx.save(classifier(), "model.onnx")
    page, (x, y), (xv, yv) = "docs/training.md", points(200), points(seed=1)
    names = {"onnxcl": onnxcl, "keras": keras, "math": math, "x": x, "y": y, "xv": xv, "yv": yv}
    run(page, 0, names | {"model": keras_classifier((4,))})
    assert keras.saving.load_model("trained.keras").optimizer.iterations == 30
    assert (run_onnxruntime(onnx.load("trained.onnx"), {"x": xv})[0].argmax(1) == yv).mean() > 0.7

    schedule = eval(blocks(page, "python")[1], names | {"total": 4})
    trainer = onnxcl.Trainer("model.onnx", loss="cross_entropy", optimizer=schedule)
    trainer.fit(x, y, batch_size=100)
    assert trainer.learning_rate == pytest.approx(0.05)

    model = keras_classifier((4,))
    base = model.get_layer("base")
    base.trainable, before = False, base.kernel.numpy()
    model.compile("adam", model.loss)
    given = {"model": model, "base": base, "loss": model.loss, "trainer": onnxcl.Trainer(model), "data": [(x, y)]}
    run(page, 2, names | given)
    assert not np.array_equal(base.kernel.numpy(), before)

    callback = run(page, 3, dict(names))["StopWhenGood"]()
    trainer = onnxcl.Trainer("model.onnx", loss="cross_entropy", optimizer=onnxcl.Adam(0.05), seed=0)
    history = trainer.fit(x, y, epochs=100, validation_data=(x, y), callbacks=[callback])
    assert sum(accuracy > 0.95 for accuracy in history.history["val_accuracy"]) == 3

    run(page, 4, names | {"trainer": onnxcl.Trainer("resnet.onnx", loss="cross_entropy", optimizer=onnxcl.Adam())})
    assert '["a", "b", "c"]' in [entry.value for entry in onnx.load("trained.onnx").metadata_props]
