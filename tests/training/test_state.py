"""Training ONNX files, against formulas in NumPy."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.training.onnx.source import OnnxSource
from onnxcl.training.optimizers import SGD, Adam
from onnxcl.training.source import Batch
from onnxcl.training.state import TrainingState
from tests.support import assert_close, make_model, run_onnxruntime

RNG = np.random.default_rng(0)
X, W, B = (RNG.standard_normal(shape).astype(np.float32) for shape in ((12, 6), (4, 6), (4,)))
LABELS = RNG.integers(0, 4, 12)
ONE_HOT = np.eye(4, dtype=np.float32)[LABELS]
LOGITS = X.astype(np.float64) @ W.T + B
SOFTMAX, SIGMOID = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True), 1 / (1 + np.exp(-LOGITS))


def linear(*last):
    nodes = [make_node("Gemm", ["x", "w", "b"], ["t0"], transB=1)]
    nodes += [make_node(op, [f"t{n}"], [f"t{n + 1}"], name=op.lower()) for n, op in enumerate(last)]
    return make_model(nodes, {"x": X}, [f"t{len(last)}"], {"w": W, "b": B})


def state_of(model, loss, optimizer=None, seed=0, **options):
    return TrainingState(OnnxSource(model, loss, optimizer or SGD(0.1), **options), seed=seed)


ENTROPY = -np.log(SOFTMAX[np.arange(12), LABELS]), SOFTMAX - ONE_HOT
BINARY = -np.log(np.where(ONE_HOT, SIGMOID, 1 - SIGMOID)).mean(1), (SIGMOID - ONE_HOT) / 4


@pytest.mark.parametrize(
    ("last", "loss", "y", "expected"),
    [
        ((), "cross_entropy", LABELS, ENTROPY),
        (("Softmax",), "cross_entropy", ONE_HOT, ENTROPY),
        (("LogSoftmax",), "cross_entropy", LABELS[:, None].astype(np.float64), ENTROPY),
        (("Softmax", "Abs"), "cross_entropy_of_probabilities", LABELS.astype(np.uint8), ENTROPY),
        ((), "binary_cross_entropy", ONE_HOT, BINARY),
        (("Sigmoid",), "binary_cross_entropy", ONE_HOT.astype(bool), BINARY),
        (("Sigmoid", "Abs"), "binary_cross_entropy_of_probabilities", ONE_HOT, BINARY),
        ((), "squared_error", ONE_HOT, (((LOGITS - ONE_HOT) ** 2).mean(1), (LOGITS - ONE_HOT) / 2)),
        ((), "absolute_error", ONE_HOT, (abs(LOGITS - ONE_HOT).mean(1), np.sign(LOGITS - ONE_HOT) / 4)),
    ],
)
def test_a_step_descends_the_weighted_loss(last, loss, y, expected):
    weights = np.linspace(0, 2, 12)
    state, gradient = state_of(linear(*last), loss), expected[1] * weights[:, None] / 12
    assert float(state.train(Batch(X, y, weights))) == pytest.approx((expected[0] * weights).mean(), rel=1e-4)
    after = state.weights()
    assert_close([after["w"], after["b"]], map(np.float32, [W - 0.1 * gradient.T @ X, B - 0.1 * gradient.sum(0)]), 1e-4)


def test_steps_of_any_size_follow_adam_and_its_schedule():
    state = state_of(linear(), "squared_error", Adam(lambda step: 0.1 / (step + 1)), frozen=["b"])
    w, m, v = W.astype(np.float64), 0, 0
    for step, rows in enumerate([12, 12, 5, 12, 12, 12, 7, 1, 12], 1):
        state.train(Batch(X[:rows], ONE_HOT[:rows]))
        g = (X[:rows] @ w.T + B - ONE_HOT[:rows]).T @ X[:rows] / (2 * rows)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - 0.1 / step * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (np.sqrt(v) + 1e-7)
    assert_close(state.weights().values(), [np.float32(w), B], 1e-4)
    assert_close(state.predict(Batch(X)), run_onnxruntime(state.export(), {"x": X}))


def test_metrics_weigh_each_batch_by_its_size_and_gradients_change_nothing():
    state = state_of(linear(), "cross_entropy")
    assert_close([state.gradients(Batch(X, LABELS))["w"]], [np.float32(ENTROPY[1].T @ X / 12)])
    for part in (slice(8), slice(8, 12)):
        state.test(Batch(X[part], LABELS[part]))
    expected = {"loss": ENTROPY[0].mean(), "accuracy": (LOGITS.argmax(1) == LABELS).mean()}
    assert state.metrics("evaluate") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("opset", [9, 18])
def test_batch_norm_and_dropout_are_switched_to_training(opset):
    nodes = [
        make_node("BatchNormalization", ["x", "ones", "zeros", "zeros", "ones"], ["normal"], momentum=0.5),
        make_node("Dropout", ["normal"], ["y"]),
    ]
    x = (3 + 2 * RNG.standard_normal((4000, 2))).astype(np.float32)
    model = make_model(nodes, {"x": x}, constants={"ones": np.ones(2, "f"), "zeros": np.zeros(2, "f")}, opset=opset)
    runs = [state_of(model, "squared_error", SGD(0.0), seed=seed) for seed in (1, 1, 2)]
    losses = [[float(state.train(Batch(x, 0 * x))) for _ in range(2)] for state in runs]
    assert losses[0] == losses[1] != losses[2] and losses[0][0] != losses[0][1]
    assert losses[0] == pytest.approx([2, 2], rel=0.1)  # half of the unit variance, doubled and squared
    after = runs[0].weights()
    assert_close([after["zeros.1"], after["ones.1"]], [0.75 * x.mean(0), 0.25 + 0.75 * x.var(0)], 1e-4)
    assert runs[0].source.trainable == ["ones", "zeros"]


def test_a_graph_may_compute_its_own_loss():
    nodes = [
        make_node("Gemm", ["x", "w", "b"], ["y"], transB=1),
        make_node("SoftmaxCrossEntropyLoss", ["y", "t"], ["l"]),
    ]
    state = state_of(make_model(nodes, {"x": X, "t": LABELS}, ["y", "l"], {"w": W, "b": B}), "l")
    assert_close(state.predict(Batch(X)), [np.float32(LOGITS)])
    assert float(state.train(Batch(X, LABELS))) == pytest.approx(ENTROPY[0].mean(), rel=1e-5)
    assert_close([state.weights()["b"]], [np.float32(B - 0.1 * ENTROPY[1].mean(0))])


@pytest.mark.parametrize("label", [4, -1, 0.5, np.nan])
def test_a_label_that_is_no_class_is_reported_even_if_the_loss_is_never_read(label):
    state = state_of(linear(), "cross_entropy")
    state.train(Batch(X, np.where(np.arange(12) == 3, label, LABELS)))
    with pytest.raises(onnxcl.InputError, match="Check the labels"):
        state.weights()


def test_a_node_without_a_gradient_is_named():
    with pytest.raises(onnxcl.UnsupportedError, match="Round node 'round' has no gradient, so the weights"):
        state_of(linear("Round"), "squared_error").train(Batch(X, ONE_HOT))


def test_targets_of_the_wrong_shape_are_refused_rather_than_broadcast():
    with pytest.raises(onnxcl.InputError, match=r"Targets of shape \(12, 1\) do not fit"):
        state_of(linear(), "squared_error").train(Batch(X, ONE_HOT[:, :1]))
