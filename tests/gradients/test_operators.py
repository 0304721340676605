"""Each family of operators, differentiated on the device, against finite differences of the forward pass in doubles."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxcl

TRAINING = "ai.onnx.preview.training"


def differentiated(nodes, feed, constants=None, opset=22):
    """A model that gives the gradient of sum(y * cotangent) for each float input but the cotangent."""
    xs = [name for name, x in feed.items() if x.dtype.kind == "f" and name != "cotangent"]
    zs = [name for name in feed if name not in xs]
    outputs = [f"d{name}" for name in xs]
    weighted = make_node("Mul", ["y", "cotangent"], ["weighted"])
    gradient = make_node("Gradient", [*xs, *zs], outputs, domain=TRAINING, xs=xs, zs=zs, y="weighted")
    model = make_model([*nodes, weighted, gradient], feed, outputs, constants, opset)
    model.opset_import.append(helper.make_opsetid(TRAINING, 1))
    return model, xs


def doubled(values):
    return {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in values.items()}


def check(nodes, feed, constants=None, session=None, **options):
    rng = np.random.default_rng(0)
    constants = {name: np.asarray(x) for name, x in (constants or {}).items()}
    precise = doubled(feed)
    forward = lower_whole(make_model(nodes, precise, constants=doubled(constants), opset=22), precise)
    cotangent = rng.standard_normal(forward.outputs["y"].shape).astype(np.float32)
    model, xs = differentiated(nodes, feed | {"cotangent": cotangent}, constants)
    session = session or open_session(model, **options)
    for name, gradient in zip(xs, session.run(None, feed | {"cotangent": cotangent}), strict=True):
        assert gradient.shape == feed[name].shape
        for _ in range(3):
            step = 1e-6 * rng.standard_normal(gradient.shape)
            above, below = (forward.evaluate(precise | {name: precise[name] + s})["y"] for s in (step, -step))
            expected = ((above - below) * cotangent).sum() / 2
            assert abs((gradient * step).sum() - expected) <= 1e-4 * np.linalg.norm(gradient * step) + 1e-12, name
    return session


def given(*shapes, low=None, high=None):
    rng = np.random.default_rng(1)
    draws = [rng.standard_normal(s) if low is None else rng.uniform(low, high, s) for s in shapes]
    return {f"x{n}": np.asarray(x, np.float32) for n, x in enumerate(draws)}


def one(op, feed, *constants, outputs=("y",), **attributes):
    named = {f"c{n}": x for n, x in enumerate(constants)}
    return [make_node(op, [*feed, *named], outputs, **attributes)], feed, named


SMOOTH = "Neg Abs Exp Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Reciprocal Sigmoid Softplus Softsign"
SMOOTH += " Relu LeakyRelu Elu Selu Celu Gelu HardSigmoid HardSwish Mish Softmax LogSoftmax"


def test_elementwise_functions():
    for names, feed in ((SMOOTH.split(), given((3, 7), low=-0.9, high=0.9)), (["Log", "Sqrt", "Acosh"], None)):
        feed = feed or given((3, 7), low=1.2, high=3)
        feed = {name.lower(): feed["x0"] for name in names}
        nodes = [make_node(name, [name.lower()], [name]) for name in names]
        check([*nodes, make_node("Concat", names, ["y"], axis=0)], feed)


ROWS = np.array([[2, 0], [2, -1], [1, 2]])
CASES = {
    **{op: one(op, given((2, 1, 5), (3, 5))) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    "PRelu": one("PRelu", given((2, 3, 5), (3, 1))),
    "Pow": one("Pow", given((3, 5), (5,), low=0.5, high=2)),
    "Mod": one("Mod", given((3, 5), (5,)), fmod=1),
    "Clip": one("Clip", given((4, 5)), np.float32(-0.5), np.float32(0.5)),
    **{
        op: one(op, given((3, 4, 5)), [0, 2], keepdims=0)
        for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "ReduceLogSumExp")
    },
    "ReduceProd of zeros": one("ReduceProd", {"x0": np.float32([[0, 2, 3], [0, 0, 3], [1, 2, 3]])}, [1]),
    "CumSum": one("CumSum", given((2, 70)), 1),
    "Transpose": one("Transpose", given((2, 3, 4)), perm=[2, 0, 1]),
    "Slice": one("Slice", given((7, 8)), [6, 1], [0, 8], [0, 1], [-2, 3]),
    "Pad": one("Pad", given((4, 5)), [1, -1, 2, 3]),
    "Pad by reflection": one("Pad", given((4, 5)), [1, 2, 2, 3], mode="reflect"),
    "Tile": one("Tile", given((2, 3)), [2, 3]),
    "Concat": one("Concat", given((2, 3), (2, 1), (2, 4)), axis=1),
    "DepthToSpace": one("DepthToSpace", given((1, 8, 2, 3)), blocksize=2),
    "Gather": one("Gather", given((2, 3, 4)), ROWS, axis=1),
    "Gather of many": one("Gather", given((300, 24)), np.random.default_rng(0).integers(-300, 300, (20, 30))),
    "GatherND": one("GatherND", given((3, 3, 2)), ROWS),
    "TopK": one("TopK", given((3, 9)), [4], outputs=("y", "places")),
    "Resize": (
        [make_node("Resize", ["x0", "", "", "s"], ["y"], mode="linear")],
        given((1, 2, 3, 4)),
        {"s": [1, 2, 7, 3]},
    ),
    **{
        f"ScatterND by {how}": (
            [make_node("ScatterND", ["x0", "i", "x1"], ["y"], reduction=how)],
            given((4, 3), (3, 3)),
            {"i": [[2], [0], [2]]},
        )
        for how in ("none", "add", "mul", "max", "min")
    },
    "MatMul": one("MatMul", given((2, 1, 9, 8), (3, 8, 12))),
    "MatMul of a long sum": one("MatMul", given((64, 48, 8), (8, 12))),
    "Gemm": one("Gemm", given((8, 6), (12, 8), (12,)), transA=1, transB=1, alpha=0.5),
    "Einsum": one("Einsum", given((2, 5, 4), (2, 6, 4)), equation="bik,bjk->bij"),
    "MaxPool": one("MaxPool", given((2, 4, 7, 6)), kernel_shape=[2, 2], strides=[2, 3]),
    "MaxPool with overlap": one("MaxPool", given((2, 4, 7, 6)), kernel_shape=[3, 3], strides=[2, 1], pads=[1] * 4),
    "AveragePool": one("AveragePool", given((2, 4, 9)), kernel_shape=[3], strides=[2], dilations=[2], pads=[1, 2]),
    "ConvTranspose": one("ConvTranspose", given((2, 4, 3, 3), (4, 8, 3, 2), (8,)), strides=[2, 2], pads=[1, 0, 0, 0]),
    "BatchNormalization": one(
        "BatchNormalization",
        given((6, 8, 16, 16), (8,), (8,)),
        *np.ones((2, 8), np.float32),
        outputs=("y", "mean", "variance"),
        training_mode=1,
    ),
    "LayerNormalization": one("LayerNormalization", given((3, 4, 20), (20,), (20,))),
    "LRN": one("LRN", given((2, 6, 3, 3)), size=3, alpha=0.5),
    "SoftmaxCrossEntropyLoss": one("SoftmaxCrossEntropyLoss", given((4, 5)), [1, 4, 0, 1]),
    "RNN": one("RNN", given((4, 2, 3), (1, 5, 3), (1, 5, 5), (1, 10)), hidden_size=5),
    "GRU": one("GRU", given((4, 2, 3), (1, 12, 3), (1, 12, 4), (1, 24)), outputs=("", "y"), hidden_size=4),
    "LSTM": one(
        "LSTM",
        given((5, 4, 3), (2, 16, 3), (2, 16, 4), (2, 32)),
        np.int32([5, 2, 4, 1]),
        hidden_size=4,
        direction="bidirectional",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    check(*CASES[name])


@pytest.mark.parametrize("name", ["MatMul", "MatMul of a long sum", "BatchNormalization", "LSTM"])
def test_operator_with_the_gpu_kernels(name):
    check(*CASES[name], device="pocl", backend="gpu")


@pytest.mark.parametrize("seed", range(20))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    space, groups = rng.choice([1, 2, 2, 2, 3]), int(rng.choice([1, 1, 2, 4]))
    run, columns = rng.choice([1, 3, 4, 8]), rng.choice([1, 4, 5, 8])
    kernel, strides = rng.integers(1, 4, (2, space))
    dilations = rng.choice([1, 1, 2], space)
    sizes = (kernel - 1) * dilations + rng.integers(1, 6, space)
    feed = given((rng.integers(1, 5), groups * run, *sizes), (groups * columns, run, *kernel), (groups * columns,))
    pads = rng.integers(0, 3, 2 * space)
    case = one("Conv", feed, strides=strides.tolist(), dilations=dilations.tolist(), pads=pads.tolist(), group=groups)
    check(*case, **({"device": "pocl", "backend": "gpu"} if seed % 2 else {}))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_one_plan_differentiates_a_convolution_at_any_batch_size(backend):
    session = None
    for batch in (8, 9, 11, 10):
        built = session and session.stats().kernels_built
        case = one("Conv", given((batch, 8, 16, 16), (12, 8, 3, 3)), pads=[1] * 4, strides=[1, 2])
        session = check(*case, session=session, backend=backend)
    assert session.stats().kernels_built == built


def test_a_loop_hands_gradients_to_its_first_values_and_to_what_its_body_reads():
    def value(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None)

    steps = [
        make_node("Mul", ["state", "x2"], ["scaled"]),
        make_node("Gather", ["scaled", "order"], ["mixed"]),
        make_node("Add", ["mixed", "item"], ["sum"]),
        make_node("Tanh", ["sum"], ["next"]),
        make_node("Mul", ["next", "state"], ["out"]),
    ]
    body = helper.make_graph(steps, "body", [value("state"), value("item")], [value("next"), value("out")])
    nodes = [
        make_node("Scan", ["x0", "x1"], ["last", "all"], body=body, num_scan_inputs=1),
        make_node("Add", ["last", "all"], ["y"]),
    ]
    check(nodes, given((3,), (6, 3), (3,)), {"order": [2, 2, 0]})


def gradients_at(nodes, x, cotangent=None):
    feed = {"x": np.float32(x), "cotangent": np.float32(np.ones_like(x) if cotangent is None else cotangent)}
    return run_onnxcl(differentiated(nodes, feed)[0], feed)


@pytest.mark.parametrize(
    ("op", "expected"),
    [("Relu", [0, 0, 1]), ("Softplus", [0, 0.5, 1]), ("Sigmoid", [0, 0.25, 0]), ("LeakyRelu", [0.01, 0.01, 1])],
)
def test_gradients_at_zero_and_far_out_are_tensorflows(op, expected):
    assert_close(gradients_at([make_node(op, ["x"], ["y"])], [-200, 0, 200]), [np.float32(expected)])


def test_pooling_hands_a_tie_to_the_first_value():
    pool = make_node("MaxPool", ["x"], ["y"], kernel_shape=[3], strides=[3])
    assert_close(gradients_at([pool], [[[1, 5, 5, 2, 2, 2]]], [[[3, 4]]]), [np.float32([[[0, 3, 0, 4, 0, 0]]])])


def test_a_marked_node_stops_the_gradient():
    stop = make_node("Identity", ["x"], ["fixed"])
    helper.set_metadata_props(stop, {"onnxcl.stop_gradient": "1"})
    assert_close(gradients_at([stop, make_node("Mul", ["x", "fixed"], ["y"])], [2, 3]), [np.float32([2, 3])])


def test_a_node_without_a_lowering_is_named():
    with pytest.raises(onnxcl.UnsupportedError, match="Mystery node 'odd' has no gradient"):
        gradients_at([make_node("Mystery", ["x"], ["y"], name="odd", domain=TRAINING)], [1, 2])
