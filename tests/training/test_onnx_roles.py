"""Weights, masks and constants in files that no exporter has labelled."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import onnxcl
from onnxcl.training.checkpoint import Checkpoint
from onnxcl.training.source import Progress
from tests.support import assert_close, run_onnxruntime

RNG = np.random.default_rng(0)
X, W, V, B = (RNG.standard_normal(shape, np.float32) for shape in ((4, 4, 4), (4, 4), (4, 4), (4,)))
CAUSAL = np.tril(np.ones((4, 4)))
ANGLES = np.arange(4)[:, None] / [1, 100]
POSITIONS = np.hstack([np.sin(ANGLES), np.cos(ANGLES)])


def trainer_of(text, constants, **options):
    """`text` goes on from h, the result of a layer with the kernel w."""
    head = '<ir_version: 10, opset_import: ["": 21]> g(float[N,4,4] x) => (float[N,4,4] y)'
    model = onnx.parser.parse_model(f"{head} {{h = MatMul(x, w) {text}}}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array(x, np.float32), name) for name, x in {"w": W, **constants}.items()
    )
    return onnxcl.Trainer(model, loss="squared_error", optimizer=onnxcl.SGD(0.1), **options)


@pytest.mark.parametrize(
    ("text", "c"),
    [
        ("y = Mul(h, c)", CAUSAL),
        ("y = Mul(h, c)", [1, 1, 0, 1]),
        ("s = Add(h, c) y = Softmax(s)", np.where(CAUSAL, 0, -np.inf)),
        ("s = Add(h, c) y = Softmax(s)", (CAUSAL - 1) * 30),
        ("s = Add(h, c) y = Softmax(s)", [0, 0, -1000, 0]),
        ("t = Trilu<upper=0>(c) y = MatMul(t, h)", np.ones((4, 4))),
        ("y = Add(h, c)", POSITIONS),
        ("s = Sub(x, c) y = Add(s, h)", B),
        ("s = MatMul(h, x) y = Div(s, c)", 8**0.5),
        ("q = Mul(h, c) y = MatMul(q, x)", 32**-0.25),
        ("e = Erf(h) s = Mul(e, h) y = Mul(s, c)", 0.5),
        ("s = Mul(h, c) y = Max(s, h)", 0.2),
        ("s = Sigmoid(h) y = Sub(c, s)", 1),
        ("s = Mul(h, h) e = Add(s, c) y = Sqrt(e)", 1e-5),
        ("s = Add(h, c) y = Softmax(s)", -0.3 * abs(np.arange(4)[:, None] - np.arange(4))),
    ],
)
def test_masks_position_codes_and_the_numbers_of_formulas_are_no_weights_even_for_a_wildcard(text, c):
    for options in ({}, {"trainable": "*"}):
        assert trainer_of(text, {"c": c}, **options).weights().keys() == {"w"}


@pytest.mark.parametrize("bias", [[180_000, 5, -20_000, 0], [-3e9, 2e9, 1, 4], [1, 0, 0, 1]])
def test_a_bias_is_a_weight_however_large(bias):
    assert trainer_of("y = Add(h, c)", {"c": bias}).weights().keys() == {"w", "c"}


@pytest.mark.parametrize(
    ("text", "c"),
    [
        ("y = Add(h, c)", V),
        ("y = Mul(h, c)", 1.5),
        ("r = Relu(h) y = Mul(r, c)", [1]),
        ("n = LpNormalization(h) y = Mul(n, c)", 10),
        ("s = MatMul(h, x) y = Div(s, c)", 0.1),
        ("r = Relu(h) g = Mul(r, c) y = Add(g, x)", [0]),
        ("r = Relu(h) g = Sigmoid(c) y = Mul(r, g)", 0),
        ("y = Add(h, c)", [0, 0, -30, -30]),
        ("n = LpNormalization(h) y = Mul(n, c)", [0, 2, 2, 0]),
        ("e = Exp(c) y = Mul(h, e)", 2.66),
        ("y = MatMul(c, h)", CAUSAL),
        ("y = MatMul(h, c)", CAUSAL / CAUSAL.sum(0)),
    ],
)
def test_what_may_be_either_is_asked_for(text, c):
    with pytest.raises(onnxcl.InputError, match=r"weights or constants: c\. .*trainable=.*frozen="):
        trainer_of(text, {"c": c})


def test_a_product_with_a_scalar_is_reported_as_an_invalid_node():
    with pytest.raises(onnxcl.ModelError, match="MatMul node 'p'"):
        trainer_of("p = MatMul(h, c) y = Add(p, b)", {"c": 2, "b": 0.3}).step(X, X)


def test_a_layer_that_predicts_a_mask_is_trained_whatever_it_is_called():
    constants = {"W_mask": V, "b_mask": B, "soft_mask": V}
    trainer = trainer_of("p = MatMul(h, W_mask) s = Add(p, b_mask) y = Mul(s, soft_mask)", constants)
    assert trainer.weights().keys() == {"w", "W_mask", "b_mask"}


def test_a_masked_kernel_takes_its_step_and_the_model_stays_causal():
    trainer = trainer_of("k = Mul(v, c) y = MatMul(k, h)", {"v": V, "c": CAUSAL}, frozen="w")
    trainer.step(X, X)
    gradient = CAUSAL * np.einsum("nik,njk->ij", (V * CAUSAL) @ X @ W - X, X @ W) * 2 / X.size
    expected = ((V - 0.1 * gradient) * CAUSAL) @ X @ W
    assert_close(run_onnxruntime(trainer.export(), {"x": X}), [expected.astype(np.float32)], 1e-4)


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"trainable": "scale"}, {"w", "scale"}),
        ({"frozen": ["scale", "codes"]}, {"w"}),
        ({"trainable": "*", "frozen": "codes"}, {"w", "scale"}),
        ({"trainable": "w"}, {"w"}),
    ],
)
def test_patterns_decide_what_is_open(options, trained):
    trainer = trainer_of("s = Mul(h, scale) y = Add(s, codes)", {"scale": 1.5, "codes": V}, **options)
    error = (X @ W * 1.5 + V - X) * 2 / X.size
    expected = {"w": np.einsum("nij,nik->jk", X, error) * 1.5, "scale": np.asarray((error * (X @ W)).sum())}
    gradients = trainer.gradients(X, X)
    assert gradients.keys() == trained
    assert_close(gradients.values(), [expected[name] for name in gradients], 1e-4)


@pytest.mark.parametrize(("trainable", "message"), [("head.*", r"No weights match 'head\.\*'"), (3, "takes patterns")])
def test_a_pattern_that_names_nothing_is_refused(trainable, message):
    with pytest.raises(onnxcl.InputError, match=message):
        trainer_of("y = Relu(h)", {}, trainable=trainable)


def test_a_checkpoint_of_version_1_opens_although_it_lacks_a_scalar_or_has_trained_a_mask(tmp_path):
    text, constants = "s = Mul(h, scale) y = Mul(s, c)", {"scale": 1.5, "c": CAUSAL}
    trainer, path = trainer_of(text, constants, trainable="scale"), tmp_path / "old.safetensors"
    trainer.save_checkpoint(path)
    settings = Checkpoint.read(path, "").optimizer
    Checkpoint(Progress({"w": V, "c": W}), 0, 0.1, settings, ["w"]).write(path)
    trainer.load_checkpoint(path)
    assert {name: x.tolist() for name, x in trainer.weights().items()} == {"w": V.tolist(), "scale": 1.5}

    Checkpoint(Progress({"w": V, "c": W}), 0, 0.1, settings, ["w", "c"]).write(path)
    with pytest.raises(onnxcl.InputError, match=r"c is trained there, but frozen here.*trainable="):
        trainer.load_checkpoint(path)
    trainer = trainer_of(text, constants, trainable=["scale", "c"])
    trainer.load_checkpoint(path)
    assert_close([trainer.predict(X)], [X @ V * 1.5 * W])


@pytest.mark.slow
def test_a_converted_keras_model_has_its_layers_trained_unless_its_batch_norm_was_folded(tmp_path):
    import keras

    def converted(layer, norm):
        layers = [keras.layers.Rescaling(1 / 255), layer, norm, keras.layers.ReLU(), keras.layers.Dense(4)]
        model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
        model.set_weights([RNG.uniform(0.5, 1, x.shape) for x in model.weights])
        model.save(tmp_path / f"{norm.name}.keras")
        onnxcl.convert(tmp_path / f"{norm.name}.keras", path := tmp_path / f"{norm.name}.onnx")
        return model, path

    model, path = converted(keras.layers.Dense(5), keras.layers.LayerNormalization())
    weights = onnxcl.Trainer(path, loss="squared_error").weights().values()
    assert sorted(x.tobytes() for x in weights) == sorted(x.tobytes() for x in model.get_weights())
    for layer in (keras.layers.Dense(5), keras.layers.Conv2D(5, 3, use_bias=False)):
        with pytest.raises(onnxcl.ModelError, match=r"batch norm has been folded.*Train the Keras model"):
            onnxcl.Trainer(converted(layer, keras.layers.BatchNormalization())[1], loss="squared_error")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((4, 4), lambda ops, x, w: x @ w),
        ((4, 4), lambda ops, x, w: ops.sin(ops.matmul(x, w))),
        ((), lambda ops, x, w: x * ops.exp(w)),
        ((), lambda ops, x, w: x / w),
    ],
)
def test_tf2onnx_does_not_say_whether_a_custom_layer_is_trained(shape, function):
    import keras

    class Own(keras.layers.Layer):
        def build(self, _):
            self.w = self.add_weight(shape, "random_normal")

        def call(self, x):
            return function(keras.ops, x, self.w)

    x = keras.Input((4,))
    h = keras.layers.Dense(4, "gelu", use_bias=False, name="first")(keras.layers.Lambda(lambda x: x @ V)(x))
    model = keras.Model(x, Own(name="own")(keras.layers.Average()([h, keras.layers.Dense(4, use_bias=False)(h)])))
    converted = onnxcl.convert(model)
    with pytest.raises(onnxcl.InputError, match=r"weights or constants: \S+\. Name") as caught:
        onnxcl.Trainer(converted, loss="squared_error")
    listed = str(caught.value).split("constants: ")[1].split(". Name")[0]
    gradients = onnxcl.Trainer(converted, loss="squared_error", frozen=listed).gradients(W, V)
    assert sorted(name.split("/")[1][:5] for name in gradients) == ["dense", "first"]


def test_a_file_with_fused_operators_is_refused_until_its_weights_are_named_and_then_all_have_gradients():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> g(int32[N,4] tokens) => (float[N,4,4] y) {
            e, lengths = com.microsoft.EmbedLayerNormalization(tokens, "", words, positions, "", gain, shift)
            a = com.microsoft.Attention<num_heads=2>(e, qkv, qkv_bias)
            s = com.microsoft.SkipLayerNormalization(a, e, gamma, beta, skip_bias)
            h = com.microsoft.FusedMatMul<alpha=0.5, transB=1>(s, kernel)
            y = com.microsoft.BiasGelu(h, bias)
        }"""
    )
    shapes = dict.fromkeys(("gain", "shift", "gamma", "beta", "skip_bias", "bias"), 4)
    shapes |= dict.fromkeys(("words", "positions", "kernel"), (4, 4)) | {"qkv": (4, 12), "qkv_bias": 12}
    rng = np.random.default_rng(1)
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    tokens = rng.integers(4, size=(4, 4), dtype=np.int32)

    def holding(values):
        del model.graph.initializer[:]
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in values.items())
        return model

    def loss(values):
        return np.mean((run_onnxruntime(holding(values), {"tokens": tokens})[0] - np.float64(X)) ** 2)

    with pytest.raises(onnxcl.ModelError, match="onnxruntime's Attention, BiasGelu"):
        onnxcl.Trainer(holding(weights), loss="squared_error")
    gradients = onnxcl.Trainer(model, loss="squared_error", trainable="*").gradients(tokens, X)
    assert gradients.keys() == weights.keys()
    for name, gradient in gradients.items():
        length = np.linalg.norm(gradient)
        above, below = (loss(weights | {name: weights[name] + gradient / length * size}) for size in (0.01, -0.01))
        assert (above - below) / 0.02 == pytest.approx(length, rel=0.01), name
