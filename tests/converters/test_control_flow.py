"""What the sweep's table cannot say about loops and branches: their cost, their gradients, and whether they end."""

import itertools

import keras
import numpy as np
import onnx.parser
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

import onnxcl
from onnxcl.converters.check import samples, validation
from onnxcl.converters.check.endless import may_not_end
from tests.converters.support import assert_close, normal, on_device, run
from tests.support import lower_whole

L = keras.layers
slow = pytest.mark.slow


def traced(function, *shapes):
    specs = [tf.TensorSpec(shape, name=name) for name, shape in zip("xyz", shapes, strict=False)]
    return tf.function(function, input_signature=specs, autograph=False)


def operators(model):
    return [node.op_type for node in model.graph.node]


def shaken(layer, *inputs, **options):
    """Built, and without the zeros that would hide a bias."""
    layer(*inputs, **options)
    rng = np.random.default_rng(0)
    layer.set_weights([rng.uniform(-0.7, 0.7, w.shape) for w in layer.get_weights()])
    return layer


def test_a_loop_that_stops_early_leaves_zeros():
    def decode(x):
        rows = tf.TensorArray(tf.float32, 4, element_shape=(3,))
        return tf.while_loop(
            lambda i, y, rows: (i < 4) & (tf.reduce_max(y) < 100),
            lambda i, y, rows: (i + 1, y * 2, rows.write(i, y)),
            (0, x, rows),
        )[2].stack()

    (result,) = on_device(traced(decode, [3]))(np.float32([1, 2, 30]))
    assert result.tolist() == [[1, 2, 30], [2, 4, 60], [0, 0, 0], [0, 0, 0]]


def fibonacci(x):
    rows = tf.TensorArray(tf.float32, 5, clear_after_read=False).write(0, x[0]).write(1, x[1])
    return tf.while_loop(
        lambda i, rows: i < 5,
        lambda i, rows: (i + 1, rows.write(i, rows.read(i - 1) * rows.read(i - 2))),
        (2, rows),
    )[1].stack()


COUNTED = {
    "map": lambda x: tf.map_fn(tf.nn.softmax, x),
    "reversed scan": lambda x: tf.scan(lambda a, b: tf.tanh(a) * b, x, reverse=True),
    "own writes": fibonacci,
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_counted_loop_needs_no_host(name):
    model, x = onnxcl.convert(traced(COUNTED[name], [None, 3])), normal(4, 3)
    assert not may_not_end(model.graph)
    assert_close(lower_whole(model, {"x": x}).evaluate({"x": x})["output"], COUNTED[name](x))


@slow
@pytest.mark.parametrize("name", COUNTED)
def test_a_counted_loop_has_tensorflows_gradient(name):
    def gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(normal(4, 3)))
            total = tf.reduce_sum(tf.sin(function(x)))
        return tf.convert_to_tensor(tape.gradient(total, x)).numpy()

    assert_close(gradient(onnxcl.tf_function(COUNTED[name], fallback="error")), gradient(COUNTED[name]))


def test_branches_may_read_variables():
    experts = [tf.Variable(normal(3, 2) + n) for n in range(3)]

    def choose(x):
        return tf.switch_case(tf.argmax(x[0], output_type=tf.int32), [lambda w=w: x @ w for w in experts])

    model = onnxcl.convert(traced(choose, [None, 3]))
    for n, expert in enumerate(experts):
        assert_close(run(model, x=np.eye(3, dtype=np.float32)[n : n + 1])["output"], expert[n : n + 1])


def test_a_branch_that_no_sample_takes_is_refused_too():
    def matrix_root(x):
        return tf.cond(x[0, 0] > 1e6, lambda: tf.linalg.sqrtm(x, name="rare"), lambda: x)

    with pytest.raises(onnxcl.ConversionError, match=r"MatrixSquareRoot.*rare"):
        onnxcl.convert(traced(matrix_root, [2, 2]))


def doubling(x):
    return tf.while_loop(lambda y: tf.reduce_min(y) < 100, lambda y: [y * 2], [x])[0]


def test_samples_on_which_a_loop_never_ends_are_left_out(monkeypatch):
    monkeypatch.setattr(samples, "_HASTY", (0.2, 8))
    model = onnxcl.convert(traced(doubling, [9]))
    assert run(model, x=np.full(9, 3, np.float32))["output"].tolist() == [192] * 9


def test_a_loop_that_ends_on_no_sample_asks_for_an_example(monkeypatch):
    monkeypatch.setattr(samples, "_HASTY", (0.05, 2))
    monkeypatch.setattr(samples, "_PATIENT", (0.1, 1))
    function = traced(lambda x: doubling(x - 50), [2])
    with pytest.raises(onnxcl.ConversionError, match=r"(?s)a loop does not end.*example="):
        onnxcl.convert(function)
    assert run(onnxcl.convert(function, example={"x": [60.0, 70.0]}), x=np.float32([99, 99]))["output"][0] == 196


def test_an_export_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(validation, "_LEAST_SECONDS", 0.1)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]> endless (bool go, float x) => (float y) {
            y = Loop("", go, x) <body = turn (int64 i, bool c, float a) => (bool d, float b) {
                d = Identity(c)
                b = Neg(a)
            }>
        }""")
    sample = samples.Sample({"go": np.array(True), "x": np.array(1, np.float32)}, {"y": np.array(1, np.float32)})
    with pytest.raises(onnxcl.ConversionError, match="does not end"):
        validation.check_results(model, [sample], validation.Tolerance(), None)


@pytest.mark.parametrize("steps", [None, pytest.param(5, marks=slow)])
def test_both_directions_of_an_lstm_are_one_operator(steps):
    x = normal(2, 5, 3)
    layer = shaken(L.Bidirectional(L.LSTM(4, return_sequences=True, return_state=True)), x)
    model = onnxcl.convert(traced(layer, [None, steps, 3]))
    assert (operators(model).count("LSTM"), operators(model).count("Loop")) == (1, 0)
    for ours, theirs in zip(run(model, x=x).values(), layer(x), strict=True):
        assert_close(ours, theirs)


def lstm(x, memory=lambda c: c, output=lambda h: h, place=lambda i: i, going=lambda c: True, turns=40):
    """Written out, with hooks for changes that gentle values do not show."""
    w, r = (tf.constant(np.abs(normal(2, 8)) * scale) for scale in (1, 0.1))
    lines = tf.TensorArray(tf.float32, 40, clear_after_read=False).unstack(x)

    def step(i, rows, h, c):
        admit, forget, candidate, gate = tf.split(lines.read(place(i)) @ w + h @ r, 4, 1)
        c = tf.sigmoid(forget) * c + tf.sigmoid(admit) * tf.tanh(candidate)
        h = tf.sigmoid(gate) * tf.tanh(c)
        return i + 1, rows.write(i, output(h)), h, memory(c)

    start = (0, tf.TensorArray(tf.float32, 40, element_shape=(1, 2)), tf.zeros((1, 2)), tf.zeros((1, 2)))
    _, rows, h, c = tf.while_loop(lambda i, rows, h, c: tf.logical_and(i < turns, going(c)), step, start)
    return rows.stack(), h, c


@pytest.mark.parametrize(
    ("change", "is_layer"),
    [
        pytest.param({}, True, marks=slow),
        pytest.param({"turns": 7}, True, marks=slow),
        ({"memory": lambda c: tf.minimum(c, 30.0)}, False),
        pytest.param({"output": lambda h: tf.minimum(h, 0.99999)}, False, marks=slow),
        pytest.param({"place": lambda i: i // 2}, False, marks=slow),
        pytest.param({"going": lambda c: c[0, 0] < 30}, False, marks=slow),
    ],
)
def test_only_a_true_lstm_becomes_the_operator(change, is_layer):
    model, x = onnxcl.convert(traced(lambda x: lstm(x, **change), [40, 1, 2])), normal(40, 1, 2) + 50
    assert ("LSTM" in operators(model)) == is_layer
    for ours, theirs in zip(run(model, x=x).values(), lstm(x, **change), strict=True):
        assert_close(ours, theirs)


OPTIONS = [
    {},
    {"return_sequences": True, "go_backwards": True, "use_bias": False},
    {"return_state": True, "activation": "relu"},
    {"return_sequences": True, "activation": "softsign", "zero_output_for_mask": True},
]
GATED = [{"recurrent_activation": "hard_sigmoid"}, {"recurrent_dropout": 0.5}, {"unroll": True}]
LAYERS = [
    *itertools.product(("LSTM", "GRU"), OPTIONS + GATED),
    *itertools.product(["SimpleRNN"], OPTIONS[:2]),
    ("GRU", {"reset_after": False}),
]


@slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
def test_recurrent_layers_keep_their_options(package, kind, options):
    """Each alone, with a mask that has gaps, from given states, and in both directions."""
    layers, x = pytest.importorskip(package).layers, normal(3, 5, 2)
    one = shaken(getattr(layers, kind)(3, **options), x)
    both = shaken(layers.Bidirectional(getattr(layers, kind)(3, **options | {"go_backwards": False})), x)

    def function(x):
        states = [tf.tile(x[:, n, :1], [1, 3]) for n in range(1 + (kind == "LSTM"))]
        return tf.nest.flatten([one(x, initial_state=states), one(x, mask=x[..., 0] < 4), both(x)])

    model = onnxcl.convert(traced(function, [None, 5 if "unroll" in options else None, 2]))
    x[0, 1:3, 0] = x[1, :, 0] = x[2, -1, 0] = 5
    for ours, theirs in zip(run(model, x=x).values(), function(tf.constant(x)), strict=True):
        assert_close(ours, theirs)
    if not options and (kind == "LSTM" or (kind, package) == ("GRU", "tf_keras")):
        assert operators(model).count("Loop") == 1  # for the mask


@slow
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("is_frozen", [True, False])
def test_recurrent_layers_of_tensorflow_1(tmp_path, monkeypatch, is_frozen):
    cells, v1 = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells"), tf.compat.v1
    path, values = tmp_path / ("model.pb" if is_frozen else "saved"), normal(4, 6, 3) * 3
    with monkeypatch.context() as patch, tf.Graph().as_default() as graph, v1.Session() as session:
        patch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
        x = v1.placeholder(tf.float32, (None, None, 3), "x")
        lengths = tf.reduce_sum(tf.cast(x[..., 0] > 0, tf.int32), 1)
        pair = (cells.LSTMCell(2, name=name) for name in ("forward", "backward"))
        y = tf.concat(v1.nn.bidirectional_dynamic_rnn(*pair, x, dtype=tf.float32)[0], 2)
        y = tf.identity(v1.nn.dynamic_rnn(cells.GRUCell(2), y, lengths, dtype=tf.float32)[0], "y")
        session.run(v1.global_variables_initializer())
        expected = session.run(y, {x: values})
        if is_frozen:
            frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
            path.write_bytes(frozen.SerializeToString())
        else:
            v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y})
    assert_close(on_device(path)(values)[0], expected)
