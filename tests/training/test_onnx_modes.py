"""A file that was exported for training must still predict, evaluate and export for inference."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, run_onnxruntime

RNG = np.random.default_rng(0)
X, W, GAIN, SHIFT, MEAN = (RNG.standard_normal(shape, np.float32) for shape in ((64, 3), (3, 3), 3, 3, 3))
CONSTANTS = {"w": W, "gain": GAIN, "shift": SHIFT, "mean": MEAN, "variance": MEAN**2, "half": np.float32(0.5)}
PRODUCT = make_node("MatMul", ["x", "w"], ["t"])
SPELLED_OUT = [
    make_node("RandomUniformLike", ["t"], ["drawn"]),
    make_node("Less", ["drawn", "half"], ["kept"]),
    make_node("Cast", ["kept"], ["coin"], to=TensorProto.FLOAT),
]


def trainer_of(nodes, feed=(), outputs=("y",), opset=18, **constants):
    model = make_model([PRODUCT, *nodes], {"x": X, **dict(feed)}, outputs, CONSTANTS | constants, opset)
    return onnxcl.Trainer(model, loss="squared_error", optimizer=onnxcl.SGD(0.0), seed=0)


def assert_infers(trainer, expected):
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
