"""Which of an ONNX file's tensors are trained, in the forms that exporters write."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, run_onnxruntime

RNG = np.random.default_rng(0)
X, W, V, B = (RNG.standard_normal(shape, np.float32) for shape in ((8, 3), (3, 3), (3, 3), (3,)))
ZEROS = np.zeros(3, np.float32)


def trainer_of(nodes, **constants):
    model = make_model(nodes, {"x": X}, constants=constants)
    return onnxcl.Trainer(model, loss="squared_error", optimizer=onnxcl.SGD(0.1))


@pytest.mark.parametrize(("second", "expected"), [("w", {"w", "b"}), ("v", {"w", "v", "b", "b.1"})])
def test_a_zero_bias_stays_shared_only_where_its_kernel_is(second, expected):
    nodes = [
        make_node("Identity", ["b"], ["merged"]),
        make_node("MatMul", ["x", "w"], ["t0"]),
        make_node("Add", ["t0", "b"], ["t1"]),
        make_node("MatMul", ["t1", second], ["t2"]),
        make_node("Add", ["t2", "merged"], ["y"]),
    ]
    assert trainer_of(nodes, w=W, v=V, b=ZEROS).gradients(X, X).keys() == expected


@pytest.mark.parametrize(("features", "expected"), [(1, {"w", "number"}), (3, {"w"})])
def test_a_single_number_is_a_bias_only_of_a_single_feature(features, expected):
    nodes = [make_node("MatMul", ["x", "w"], ["t"]), make_node("Add", ["t", "number"], ["y"])]
    assert trainer_of(nodes, w=W[:, :features], number=np.float32([3])).weights().keys() == expected


def test_two_branches_from_one_kernel_get_a_bias_each():
    branches = [make_node("Add", ["t", "b"], [name]) for name in "pq"]
    nodes = [make_node("MatMul", ["x", "w"], ["t"]), *branches, make_node("Mul", ["p", "q"], ["y"])]
    assert trainer_of(nodes, w=W, b=ZEROS).weights().keys() == {"w", "b", "b.1"}


def test_a_shared_batch_norm_moves_its_statistics_at_each_use():
    nodes = [
        make_node("Identity", ["gain"], ["tied"]),
        make_node("BatchNormalization", ["x", "gain", "b", "mean", "variance"], ["t"], momentum=0.5),
        make_node("BatchNormalization", ["t", "tied", "b", "mean", "variance"], ["y"], momentum=0.5),
    ]
    trainer = trainer_of(nodes, gain=W[0], b=B, mean=V[0], variance=V[1] ** 2)
    trainer.step(X, X)
    after = trainer.weights()
    expected = [V[0] / 4 + X.mean(0) / 4 + B / 2, V[1] ** 2 / 4 + X.var(0) / 4 + W[0] ** 2 / 2]
    assert_close([after["mean"], after["variance"]], expected, 1e-4)


def test_a_kernel_is_trained_through_what_is_computed_from_it():
    nodes = [
        make_node("ReduceL2", ["w"], ["norm"]),
        make_node("Div", ["w", "norm"], ["unit"]),
        make_node("Gemm", ["x", "unit", "b"], ["y"]),
    ]
    unit = W / np.linalg.norm(W)
    gradient = X.T @ (X @ unit + B - X) * 2 / X.size
    expected = (gradient - unit * (gradient * unit).sum()) / np.linalg.norm(W)
    assert_close([trainer_of(nodes, w=W, b=B).gradients(X, X)["w"]], [expected], 1e-4)


def test_a_file_without_initializers_has_its_weights_in_constant_nodes():
    kernel = make_node("Constant", [], ["w"], value=numpy_helper.from_array(W))
    trainer = trainer_of([kernel, make_node("MatMul", ["x", "w"], ["y"])])
    trainer.step(X, X)
    assert_close(run_onnxruntime(trainer.export(), {"x": X}), [X @ (W - 0.2 * X.T @ (X @ W - X) / X.size)])


def test_the_classes_of_a_map_are_found_or_asked_for_and_never_guessed():
    x, labels = RNG.standard_normal((2, 3, 5), np.float32), RNG.integers(0, 3, (2, 5))
    dense, logits = np.eye(3)[labels].transpose(0, 2, 1), W @ x
    expected = np.mean(np.log(np.exp(logits).sum(1)) - (logits * dense).sum(1))
    scores = [make_node("Conv", ["x", "w"], ["y"])]
    chances = [
        make_node("Transpose", ["y"], ["last"], perm=[0, 2, 1]),
        make_node("Softmax", ["last"], ["soft"]),
        make_node("Transpose", ["soft"], ["p"], perm=[0, 2, 1]),
    ]
    bare, ended = (
        onnxcl.Trainer(make_model(nodes, {"x": x}, nodes[-1].output, {"w": W[..., None]}), loss="cross_entropy")
        for nodes in (scores, scores + chances)
    )
    for trainer, y in ((bare, labels), (bare, labels[:, None]), (ended, dense)):
        assert trainer.evaluate(x, y)["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(onnxcl.InputError, match="second axis or the last"):
        bare.evaluate(x, dense)
