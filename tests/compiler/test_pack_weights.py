"""Dequantised weights stay packed, and a GPU's product with a few rows takes in its neighbours."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node, make_opsetid

from tests.backends import on_backends
from tests.operators.packing import normal, run_reference
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

INT2, INT4, UINT4 = ml_dtypes.int2, ml_dtypes.int4, ml_dtypes.uint4


class Builder:
    def __init__(self):
        self.nodes, self.feed, self.constants, self.outputs = [], {}, {}, []

    def given(self, x):
        self.feed[name := f"x{len(self.feed)}"] = x
        return name

    def known(self, x):
        self.constants[name := f"w{len(self.constants)}"] = x
        return name

    def __call__(self, op, *inputs, **attributes):
        self.nodes.append(make_node(op, inputs, [name := f"t{len(self.nodes)}"], **attributes))
        return name

    def weights(self, dtype, shape, axis=None, block=0, *, has_zeros=True, floats=np.float32):
        random, limits = np.random.default_rng(len(self.nodes)), ml_dtypes.iinfo(dtype)
        each = () if axis is None else (shape[axis],)
        if block:
            each = tuple(-(-size // block) if n == axis else size for n, size in enumerate(shape))
        codes, zeros = (np.asarray(random.integers(limits.min, limits.max + 1, x)).astype(dtype) for x in (shape, each))
        parts = [codes, (normal(*each) / limits.max).astype(floats), zeros][: 2 + has_zeros]
        return self("DequantizeLinear", *map(self.known, parts), axis=axis or 0, block_size=block)

    def model(self, *outputs, opset=21):
        return make_model(self.nodes, self.feed, outputs, self.constants, opset), self.feed


def uses(rows):
    """Each way of quantising, with each way of using the weights."""
    b, terms, columns = Builder(), 200, 70
    x, ids = b.given(normal(rows, terms)), b.given(np.arange(rows) * 7 % columns - 3)
    return b.model(
        b("MatMul", x, b.weights(np.int8, (terms, columns))),
        b("MatMul", x, b.weights(np.uint8, (terms, columns), 1)),
        b("MatMul", x, b.weights(INT4, (terms, columns), 0, 32, has_zeros=False)),
        b("MatMul", x, b.weights(UINT4, (1, terms, columns), 1, 16)),
        b("Gemm", x, b.weights(UINT4, (columns, terms), 1, 64), b.known(normal(columns)), transB=1, alpha=0.5),
        b("MatMul", x, b("Transpose", b.weights(INT4, (columns, terms), 0))),
        b("Gather", b.weights(np.int8, (columns, terms), 0), ids),
        b("Gather", b.weights(INT4, (columns, 2, 100)), ids),
    )


def awkward_uses():
    b = Builder()
    x, ids, image = b.given(normal(2, 48)), b.given(np.array([[3], [-1]])), b.given(normal(1, 8, 5, 5))
    return b.model(
        b("MatMul", x, b.weights(np.int8, (48, 20), 0)),  # a scale for each term
        b("MatMul", x, b.weights(INT4, (48, 20), 1, 8)),  # blocks of columns
        b("MatMul", x, b.weights(INT4, (48, 20), 0, 24)),
        b("MatMul", x, b.weights(INT4, (48, 20), 0, 2)),
        b("MatMul", x, b.weights(INT4, (48, 20), 0, 64)),
        b("MatMul", x, b.weights(INT2, (48, 20), 0, 16)),
        b("MatMul", x, b.weights(np.uint8, (3, 48, 20), 2)),
        b("MatMul", b.weights(np.uint8, (20, 48), 0), b("Transpose", x)),
        b("MatMul", x, b("Reshape", b.weights(INT4, (20, 48), 1, 16), b.known(np.array([48, 20])))),
        b("Gather", b.weights(UINT4, (20, 48), 1, 16), ids, axis=1),
        b("Gather", b.weights(UINT4, (20, 48), 1, 16), b.known(np.array([1, 5]))),
        b("Conv", image, b.weights(np.int8, (6, 8, 3, 3), 0)),
        b("Conv", image, b.weights(INT4, (6, 8, 3, 3), 1, 4), pads=[1] * 4),
        b.weights(INT4, (20, 48), 1, 16),
        opset=25,
    )


def file_bytes(model):
    return sum(len(x.raw_data) for x in model.graph.initializer)


@pytest.mark.slow
@on_backends()
@pytest.mark.parametrize("rows", [1, 20])
def test_dequantised_weights_agree_and_stay_packed(options, rows):
    model, feed = uses(rows)
    session = open_session(model, **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.explain(feed).weight_bytes < 1.8 * file_bytes(model)  # these sizes need much padding


@pytest.mark.slow
@on_backends(slow=["cpu", "gpu"])
def test_weights_that_no_kernel_takes_packed_agree(options):
    model, feed = awkward_uses()
    assert_close(run_onnxcl(model, feed, **options), run_reference(model, feed))


@on_backends("cpu", "gpu")
def test_a_tied_table_is_on_the_device_once(options):
    b = Builder()
    table = b.weights(INT4, (256, 128), 1, 32, has_zeros=False)
    model, feed = b.model(b("Gemm", b("Gather", table, b.given(np.array([-5]))), table, transB=1))
    session = open_session(model, **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.explain(feed).weight_bytes <= 1.15 * file_bytes(model)


@pytest.mark.slow
@on_backends(slow=["cpu", "gpu"])
def test_gradients_pass_through_packed_weights(options):
    b = Builder()
    x, w = b.given(normal(3, 64)), b.weights(UINT4, (64, 20), 0, 32)
    total = b("ReduceSum", b("MatMul", x, w), keepdims=0)
    (weights,) = run_onnxruntime(*b.model(w))
    model, feed = b.model(b("Gradient", x, domain="ai.onnx.preview.training", xs=[x], y=total))
    model.opset_import.append(make_opsetid("ai.onnx.preview.training", 1))
    assert_close(run_onnxcl(model, feed, **options), [np.tile(weights.sum(1), (3, 1))])


def rms_norm(b, x, width, spelling):
    gain = b.known(normal(width))
    if spelling == "operator":
        return b("SimplifiedLayerNormalization", x, gain, epsilon=0.5)
    mean = b("ReduceMean", b("Pow", x, b.known(np.float32(2))), b.known(np.array([-1])))
    root = b("Sqrt", b("Add", mean, b.known(np.float32(0.5))))
    if spelling == "quotient":
        return b("Mul", gain, b("Div", x, root))
    return b("Mul", b("Mul", x, b("Reciprocal", root)), gain)


@on_backends("gpu", slow=["pocl gpu", "joined"])
@pytest.mark.parametrize(
    ("spelling", "rows"),
    [
        ("operator", 1),
        pytest.param("quotient", 4, marks=pytest.mark.slow),
        pytest.param("inverse", 2, marks=pytest.mark.slow),
    ],
)
def test_a_norm_and_a_gated_unit_share_a_kernel(options, spelling, rows):
    b = Builder()
    x = rms_norm(b, b.given(normal(1, rows, 200)), 200, spelling)
    gate, up = (b("MatMul", x, b.weights(UINT4, (200, 37), 0, 32, has_zeros=zeros)) for zeros in (True, False))
    model, feed = b.model(b("Mul", b("Sigmoid", gate), up))
    session = open_session(model, **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats().launches <= 2  # the other one reorders the rows
    (source,) = (x for x in session._latest[0].variant.executable.plan.kernels.values() if "total1" in x)
    assert "sqrt(squares" in source


@pytest.mark.slow
@on_backends(slow=["gpu"])
def test_what_is_nearly_a_norm_is_not_taken_for_one(options):
    b = Builder()
    x, other, gain, half = b.given(normal(2, 32)), b.given(normal(2, 32, seed=1)), normal(32), b.known(np.float32(0.5))

    def root(a, c, axis=-1):
        return b("Sqrt", b("Add", b("ReduceMean", b("Mul", a, c), b.known(np.array([axis]))), half))

    rows = [
        b("Mul", b("Div", x, root(other, other)), b.known(gain)),
        b("Mul", b("Div", x, root(x, x, 0)), b.known(gain)),
        b("Mul", b("Div", x, root(x, x)), other),
    ]
    model, feed = b.model(*(b("MatMul", y, b.weights(UINT4, (32, 9), 0, 16)) for y in rows))
    assert_close(run_onnxcl(model, feed, **options), run_onnxruntime(model, feed))


@on_backends("gpu", slow=["pocl gpu"])
@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.slow), np.float16, ml_dtypes.bfloat16])
def test_a_decoders_float_weights_are_read_in_their_own_type(options, dtype):
    b, w = Builder(), normal(130, 140, dtype=dtype)
    x, past = b.given(normal(1, 1, 130, dtype=dtype)), b.given(normal(1, 3, 140, dtype=dtype))
    model, feed = b.model(b("Concat", past, b("MatMul", x, b.known(w)), axis=1))
    (result,) = open_session(model, **options).execute(feed, donate=[past]).values()
    expected = np.concatenate([feed[past], (feed[x].astype(float) @ w.astype(float)).astype(dtype)], 1)
    assert_close([result.numpy()], [expected], max(1e-5, float(ml_dtypes.finfo(dtype).eps)))
