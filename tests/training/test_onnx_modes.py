"""A file that was exported for training must still predict, evaluate and export for inference."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, run_onnxruntime

RNG = np.random.default_rng(0)
X, W, GAIN, SHIFT, MEAN = (RNG.standard_normal(shape, np.float32) for shape in ((64, 3), (3, 3), 3, 3, 3))
CONSTANTS = {"w": W, "gain": GAIN, "shift": SHIFT, "mean": MEAN, "variance": MEAN**2, "half": np.float32(0.5)}
CONSTANTS["zero"] = np.float32(0)
PRODUCT = make_node("MatMul", ["x", "w"], ["t"])
SPELLED_OUT = [
    make_node("RandomUniformLike", ["t"], ["drawn"]),
    make_node("Less", ["drawn", "half"], ["kept"]),
    make_node("Cast", ["kept"], ["coin"], to=TensorProto.FLOAT),
]
NORMAL = make_node("RandomNormalLike", ["t"], ["drawn"])
SHOWS_TRAINING = make_node("Dropout", ["noisy", "zero", "on"], ["y"])


def trainer_of(nodes, feed=(), outputs=("y",), opset=18, **constants):
    model = make_model([PRODUCT, *nodes], {"x": X, **dict(feed)}, outputs, CONSTANTS | constants, opset)
    model = onnx.shape_inference.infer_shapes(model)
    return onnxcl.Trainer(model, loss="squared_error", optimizer=onnxcl.SGD(0.0), seed=0)


def assert_infers(trainer, expected):
    onnx.shape_inference.infer_shapes(trainer.export(), check_type=True, strict_mode=True)
    assert_close([trainer.predict(X), *run_onnxruntime(trainer.export(), {"x": X})], [expected] * 2, 1e-4)
    assert trainer.evaluate(X, X)["loss"] == pytest.approx(np.mean((expected - X) ** 2), rel=1e-4)


@pytest.mark.parametrize(
    ("opset", "outputs", "mode"),
    [(18, ["y", "m", "v"], {"training_mode": 1}), (13, ["y", "m", "v", "saved_m", "saved_v"], {})],
)
def test_a_batch_norm_uses_the_batch_in_a_step_and_its_moving_statistics_after_it(opset, outputs, mode):
    norm = make_node("BatchNormalization", ["t", "gain", "shift", "mean", "variance"], outputs, momentum=0.5, **mode)
    trainer, t = trainer_of([norm], outputs=outputs, opset=opset), X @ W

    def normalised(mean, variance):
        return (t - mean) / np.sqrt(variance + 1e-5) * GAIN + SHIFT

    assert float(trainer.step(X, X)) == pytest.approx(np.mean((normalised(t.mean(0), t.var(0)) - X) ** 2), rel=1e-4)
    assert_infers(trainer, normalised((MEAN + t.mean(0)) / 2, (MEAN**2 + t.var(0)) / 2))


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        ([make_node("Dropout", ["t", "half", "on"], ["y"])], {"on": np.True_}),
        ([make_node("Dropout", ["t", "half", "on"], ["y"])], {"feed": {"on": np.array(True)}}),
        ([*SPELLED_OUT, make_node("Div", ["coin", "half"], ["scale"]), make_node("Mul", ["t", "scale"], ["y"])], {}),
    ],
    ids=["a constant mode", "the mode as an input", "spelled out"],
)
def test_dropout_acts_in_a_step_alone(nodes, options):
    trainer = trainer_of(nodes, **options)
    # Each number is doubled or dropped, and so off by itself either way.
    assert float(trainer.step(X, X @ W)) == pytest.approx(np.mean((X @ W) ** 2), rel=1e-4)
    assert_infers(trainer, X @ W)


def test_noise_that_does_not_show_its_form_in_inference_is_refused():
    with pytest.raises(onnxcl.ModelError, match=r"random numbers for 'drawn'.*module\.eval\(\)"):
        trainer_of([*SPELLED_OUT, make_node("Mul", ["t", "coin"], ["y"])])


def test_dropout_that_selects_acts_in_a_step_alone():
    doubled = [make_node("Constant", [], ["two"], value_float=2.0), make_node("Mul", ["t", "two"], ["doubled"])]
    trainer = trainer_of([*SPELLED_OUT[:2], *doubled, make_node("Where", ["kept", "doubled", "zero"], ["y"])])
    assert float(trainer.step(X, X @ W)) == pytest.approx(np.mean((X @ W) ** 2), rel=1e-4)
    assert_infers(trainer, X @ W)


@pytest.mark.parametrize(
    "nodes",
    [
        [NORMAL, make_node("Mul", ["drawn", "half"], ["noise"]), make_node("Add", ["t", "noise"], ["noisy"])],
        [NORMAL, make_node("Mul", ["drawn", "t"], ["noise"]), make_node("Add", ["t", "noise"], ["noisy"])],
        [
            make_node("RandomUniformLike", ["t"], ["drawn"], low=0.5, high=1.5),
            make_node("Mul", ["t", "drawn"], ["noisy"]),
        ],
    ],
    ids=["added", "relative", "a factor"],
)
def test_noise_acts_in_a_step_alone_and_is_refused_where_the_file_shows_no_mode(nodes):
    trainer = trainer_of([*nodes, SHOWS_TRAINING], on=np.True_)
    assert float(trainer.step(X, X @ W)) > 0.05
    assert_infers(trainer, X @ W)
    with pytest.raises(onnxcl.ModelError, match=r"adds the noise 'drawn'.*make it an input"):
        trainer_of([*nodes, make_node("Identity", ["noisy"], ["y"])])


def test_an_autoencoder_beside_dropout_keeps_its_draw():
    spread = [make_node("Sigmoid", ["t"], ["deviation"]), make_node("Mul", ["drawn", "deviation"], ["noise"])]
    trainer = trainer_of([NORMAL, *spread, make_node("Add", ["t", "noise"], ["noisy"]), SHOWS_TRAINING], on=np.True_)
    trainer.step(X, X)
    assert np.std((trainer.predict(X) - X @ W) * (1 + np.exp(-X @ W))) == pytest.approx(1, abs=0.25)


@pytest.mark.slow
def test_tensorflows_dropout_is_left_behind_and_its_batch_norm_in_training_mode_is_refused():
    import keras
    import tensorflow as tf
    import tf2onnx

    dense, norm = keras.layers.Dense(3, use_bias=False), keras.layers.BatchNormalization(name="norm")
    norm(dense(X))
    dense.set_weights([W])

    def converted(function):
        model, _ = tf2onnx.convert.from_function(tf.function(function), [tf.TensorSpec((None, 3), name="x")], opset=17)
        return onnxcl.Trainer(model, loss="squared_error", optimizer=onnxcl.SGD(0.0))

    trainer = converted(lambda x: tf.nn.dropout(dense(x), 0.5))
    assert float(trainer.step(X, X @ W)) == pytest.approx(np.mean((X @ W) ** 2), rel=1e-4)
    assert_infers(trainer, X @ W)
    with pytest.raises(onnxcl.ModelError, match=r"'norm' was exported with training=True.*Train the Keras model"):
        converted(lambda x: norm(dense(x), training=True))
