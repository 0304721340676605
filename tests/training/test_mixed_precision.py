"""Training in fp16 and bf16: what is rounded, what is not, and the scale of the loss."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_empty_tensor_value_info, make_graph, make_node

import onnxcl
from onnxcl.plan.target import Options
from onnxcl.training import loss_scale
from tests.support import assert_close, make_model
from tests.training.small_models import Interrupt, assert_same_weights, classifier, fail
from tests.training.test_data_parallel import data_parallel

RANDOM = np.random.default_rng(0)
X, LABELS, TARGETS = RANDOM.standard_normal((16, 8), np.float32), RANDOM.integers(0, 3, 16), np.ones((16, 3), "f")
TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
slow = pytest.mark.slow


def trainer_in(precision, optimizer=None, loss="squared_error", model=None, **options):
    optimizer = optimizer or onnxcl.SGD(1.0)
    return onnxcl.Trainer(model or classifier((8,)), "cpu", precision, 0, loss=loss, optimizer=optimizer, **options)


def scale_of(trainer):
    return float(trainer._sync.state.progress().slots["loss_scale", ""])


def changes(trainer, *batch):
    before = trainer.weights()
    trainer.step(*batch)
    return {name: before[name] - after for name, after in trainer.weights().items()}


def launches(trainer):
    (plans,) = trainer._sync.state._plans.values()
    return plans.variants.compiled[0].plan.launches


@pytest.mark.parametrize("precision", TYPES)
def test_a_step_rounds_operands_results_and_cotangents_but_no_weight_or_gradient(precision):
    def rounded(x):
        return x.astype(np.float32).astype(TYPES[precision]).astype(np.float64)

    trainer, scale = trainer_in(precision), 2**15 if precision == "fp16" else 1
    w1, w2, x = (rounded(x) for x in (trainer.weights()["w1"], trainer.weights()["w2"], X))
    hidden = np.maximum(rounded(x @ w1), 0)
    outer = rounded(2 * (rounded(hidden @ w2) - TARGETS) / TARGETS.size * scale)
    inner = rounded(outer @ w2.T * (hidden > 0))
    expected = {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ outer, "b2": outer.sum(0)}
    found = changes(trainer, X, TARGETS)
    assert_close([found[name] for name in expected], [np.float32(x / scale) for x in expected.values()], 2e-6)


def test_gradients_far_below_a_halfs_range_are_kept():
    weights = np.full(len(X), 1e-7, np.float32)
    exact, mixed = (changes(trainer_in(name, onnxcl.SGD(1e7)), X, TARGETS, weights) for name in ("fp32", "fp16"))
    assert_close(mixed.values(), exact.values(), 3e-3)


def test_a_step_that_overflows_changes_only_the_scale():
    trainer = trainer_in("fp16", onnxcl.Adam())
    before = trainer._sync.state.progress()
    assert np.isfinite(float(trainer.step(X, TARGETS * 100)))
    after = trainer._sync.state.progress()
    assert_same_weights(before.variables, after.variables)
    assert scale_of(trainer) == 2**14 and not any(x.any() for (_, name), x in after.slots.items() if name)
    assert any(changes(trainer, X, TARGETS * 100)["w1"].any() for _ in range(3))


def test_the_scale_doubles_after_many_good_steps(monkeypatch):
    monkeypatch.setattr(loss_scale, "_GROWTH_STEPS", 3)
    trainer, scales = trainer_in("fp16", onnxcl.SGD(0.01)), []
    for _ in range(6):
        trainer.step(X, TARGETS)
        scales.append(scale_of(trainer) / 2**15)
    assert scales == [1, 1, 2, 2, 2, 4]


def test_a_gradient_that_no_scale_makes_finite_ends_the_run():
    """The root of zero has an infinite slope, and a finite loss."""
    nodes = [make_node("MatMul", ["x", "w"], ["sum"]), make_node("Sqrt", ["sum"], ["y"])]
    model = make_model(nodes, {"x": X}, constants={"w": np.zeros((8, 3), np.float32)})
    with pytest.raises(onnxcl.TrainingError, match='precision="bf16"'):
        trainer_in("fp16", model=model, trainable="w").fit(X, TARGETS, 16, epochs=40, verbose=0)


def test_a_resumed_run_has_the_same_scale_and_weights(tmp_path):
    def fit(*callbacks, folder=tmp_path):
        trainer = trainer_in("fp16", onnxcl.Adam())
        trainer.fit(X, TARGETS * 200, 16, epochs=6, verbose=0, checkpoint=folder, callbacks=callbacks)
        return trainer

    with pytest.raises(RuntimeError):
        fit(Interrupt("on_epoch_begin", 2, fail))
    resumed, whole = fit(), fit(folder=None)
    assert_same_weights(resumed, whole)
    assert scale_of(resumed) == scale_of(whole) < 2**14 and whole.weights()["b2"].all()


@slow
def test_workers_share_a_scaled_step():
    setup = {"precision": "fp16", "loss": "squared_error", "optimizer": onnxcl.SGD(0.001, momentum=0.5), "seed": 0}
    single, (shared, workers) = onnxcl.Trainer(classifier((8,)), **setup), data_parallel(classifier((8,)), **setup)
    for _ in range(4):
        assert float(shared.step(X, TARGETS * 100)) == pytest.approx(float(single.step(X, TARGETS * 100)), rel=1e-4)
    assert_close(shared.weights().values(), single.weights().values(), 1e-4)
    assert workers.has_gradients and scale_of(shared) == scale_of(single) < 2**15 and shared.weights()["b2"].all()


def test_positions_keep_their_digits_in_a_short_product():
    """As in a rotary embedding, where bfloat16 would take 1001 for 1000."""
    nodes = [make_node("MatMul", ["x", "w"], ["angle"]), make_node("Sin", ["angle"], ["y"])]
    x = np.float32([[1001], [1003]])
    model = make_model(nodes, {"x": x}, constants={"w": np.float32([[1, 0.1, 0.01]])})
    assert_close([trainer_in("bf16", model=model, trainable="w").predict(x)], [np.sin(x * np.float32([1, 0.1, 0.01]))])


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=slow)])
def test_a_mask_that_is_added_to_a_product_stays_finite(precision):
    """As in a contrastive loss, which hides each row's likeness to itself."""
    nodes = [
        make_node("MatMul", ["x", "w"], ["scores"]),
        make_node("Add", ["scores", "mask"], ["masked"]),
        make_node("Mul", ["masked", "kept"], ["y"]),
    ]
    constants = {"w": X[:8, :3], "mask": np.float32([0, 0, np.finfo("f").min]), "kept": np.float32([1, 1, 0])}
    model = make_model(nodes, {"x": X}, constants=constants)
    trainer = trainer_in(precision, model=model, trainable="w", frozen=["mask", "kept"])
    assert_close([trainer.predict(X)], [X @ constants["w"] * constants["kept"]], 2e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [pytest.param("fp16", 3e-3, marks=slow), ("bf16", 3e-2)])
def test_what_a_loop_keeps_for_its_gradient_may_be_rounded(precision, tolerance):
    body = [
        make_node("Concat", ["state", "now"], ["both"], axis=1),
        make_node("MatMul", ["both", "w"], ["sum"]),
        make_node("Tanh", ["sum"], ["next"]),
    ]
    state, now, after = map(make_empty_tensor_value_info, ("state", "now", "next"))
    graph = make_graph(body, "body", [state, now], [after])
    nodes = [
        make_node("ReduceMean", ["x", "time"], ["first"], keepdims=0),
        make_node("Scan", ["first", "x"], ["y"], body=graph, num_scan_inputs=1, scan_input_axes=[1]),
    ]
    x = np.random.default_rng(0).standard_normal((16, 24, 8), np.float32)
    model = make_model(nodes, {"x": x}, constants={"w": X / 4, "time": [1]})
    exact, mixed = (changes(trainer_in(name, model=model, trainable="w"), x, X) for name in ("fp32", precision))
    assert_close(mixed.values(), exact.values(), tolerance)


def convolutional():
    """Batch norm, a residual, and a pool whose gradient must find the maximum again after rounding."""
    random = np.random.default_rng(0)
    shapes = {"w1": (16, 8, 3, 3), "w2": (16, 16, 1, 1), "w3": (64, 4)}
    weights = {name: random.standard_normal(shape, np.float32) / 6 for name, shape in shapes.items()}
    weights |= {name: np.full(16, x, np.float32) for name, x in zip("gbmv", (1.1, 0.1, 0, 1), strict=True)}
    nodes = [
        make_node("Conv", ["x", "w1"], ["c1"], pads=[1] * 4),
        make_node("BatchNormalization", ["c1", *"gbmv"], ["normal"]),
        make_node("Tanh", ["normal"], ["a1"]),
        make_node("MaxPool", ["a1"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Conv", ["pooled", "w2"], ["c2"]),
        make_node("Add", ["c2", "pooled"], ["sum"]),
        make_node("Flatten", ["sum"], ["flat"]),
        make_node("MatMul", ["flat", "w3"], ["y"]),
    ]
    batch = random.standard_normal((8, 8, 4, 4), np.float32), random.integers(0, 4, 8)
    return make_model(nodes, {"x": batch[0]}, constants=weights), batch


@pytest.mark.parametrize(
    ("precision", "unit", "arithmetic"),
    [
        ("bf16", "emulated wmma", {"bf16"}),
        pytest.param("fp16", "emulated wmma", {"fp16"}, marks=slow),
        pytest.param("bf16", "emulated dpas8", {"bf16"}, marks=slow),
        pytest.param("fp16", "emulated mfma", {"fp16"}, marks=slow),
        pytest.param("fp16", "emulated", {"fp16", "tf32"}, marks=slow),
        pytest.param("bf16", "emulated", {"tf32"}, marks=slow),
        pytest.param("fp16", "fma", {"fp32"}, marks=slow),
        pytest.param("bf16", "fma", {"fp32"}, marks=slow),
        pytest.param("bf16", "direct", {"fp32"}, marks=slow),
    ],
)
def test_every_product_of_a_step_is_on_matrix_hardware_and_equals_the_cpus(precision, unit, arithmetic):
    model, batch = convolutional()
    options = Options(backend="gpu", winograd=False, bundles=False, units=frozenset({unit}))
    on_gpu = trainer_in(precision, loss="cross_entropy", model=model, _options=options)
    expected = changes(trainer_in(precision, loss="cross_entropy", model=model), *batch)
    assert_close(changes(on_gpu, *batch).values(), expected.values(), 1e-3)
    assert [x.arithmetic in arithmetic for x in launches(on_gpu) if x.tiling] == [True] * 8


@pytest.mark.parametrize(("precision", "tolerance"), [pytest.param("fp16", 3e-3, marks=slow), ("bf16", 8e-2)])
def test_a_convolutional_network_moves_as_in_float32(precision, tolerance):
    model, batch = convolutional()
    exact, mixed = (changes(trainer_in(x, loss="cross_entropy", model=model), *batch) for x in ("fp32", precision))
    for name in ("w1", "w2", "w3", "g", "b"):
        assert 0 < np.linalg.norm(mixed[name] - exact[name]) < tolerance * np.linalg.norm(exact[name])
