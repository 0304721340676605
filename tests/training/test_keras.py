"""Training a Keras model, against Keras's own steps on a copy of it."""

import inspect

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers, optimizers

import onnxcl
from onnxcl.training.keras.source import KerasSource
from onnxcl.training.source import Batch
from onnxcl.training.state import TrainingState

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def labels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 3, shape)


def images(seed):
    return Batch(normal(8, 8, 8, 3, seed=seed), labels(8, seed=seed))


def rows(seed):
    return Batch(normal(8, 5, seed=seed), labels(8, seed=seed))


def sentences(seed):
    tokens = np.random.default_rng(seed).integers(1, 11, (8, 6))
    tokens[::2, 4:] = 0
    return Batch(tokens, labels(8, seed=seed))


def classifier(shape, *body, optimizer=None, dtype="float32", metrics=("accuracy",)):
    model = keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *body, layers.Dense(3, "softmax", name="p")])
    model.compile(optimizer or optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy", None, [*metrics])
    return model


def equal_pair(make):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        models.append(make())
    return models


def assert_trained_alike(ours, theirs, start):
    changes = [variable.numpy() - first for variable, first in zip(theirs.variables, start, strict=True)]
    largest = max(np.abs(change).max() for change in changes if change.dtype.kind == "f")
    for mine, reference, change in zip(ours.variables, theirs.variables, changes, strict=True):
        if change.dtype.kind != "f":
            np.testing.assert_array_equal(mine.numpy(), reference.numpy(), reference.path)
        else:  # a weight whose gradient is only noise is held to the scale of the others
            scale = max(np.abs(change).max(), 1e-3 * largest)
            np.testing.assert_allclose(mine.numpy(), reference.numpy(), 0, 1e-3 * scale, err_msg=reference.path)


def about(logs):
    """Before 3.14, Keras gives arrays."""
    return pytest.approx({name: float(x) for name, x in logs.items()}, abs=1e-4)


def assert_steps_match(make, data, steps=5):
    ours, theirs = equal_pair(make)
    start = [variable.numpy() for variable in theirs.variables]
    state = TrainingState(KerasSource(ours))
    for batch in map(data, range(steps)):
        theirs.reset_metrics()
        state.set_metric_state("train", {})
        expected = theirs.train_on_batch(*batch, return_dict=True)
        assert float(state.train(batch)) == pytest.approx(expected["loss"], abs=1e-4)
        assert state.metrics() == about(expected)
    state.source.write_back(state.progress())
    assert_trained_alike(ours, theirs, start)
    return state, theirs


def convolutional():
    return classifier(
        (8, 8, 3),
        layers.Conv2D(4, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Flatten(),
    )


def test_a_convolutional_network_steps_tests_predicts_and_exports_as_keras_does():
    state, theirs = assert_steps_match(convolutional, images)
    batch = images(9)
    theirs.reset_metrics()
    state.test(batch)
    assert state.metrics("evaluate") == about(theirs.test_on_batch(*batch, return_dict=True))
    exported = onnxruntime.InferenceSession(state.export().SerializeToString())
    for predicted in (
        state.source.structured(state.predict(batch)),
        exported.run(["p"], {"x": batch.x})[0],
        state.source.keras_model(batch.x),
    ):
        np.testing.assert_allclose(predicted, theirs(batch.x), atol=1e-4)


def test_a_transformer_block_steps_as_keras_does():
    def make():
        tokens = keras.Input((6,), dtype="int32")
        x = layers.Embedding(11, 8, mask_zero=True)(tokens)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
        x = x + layers.Dense(8, "silu")(layers.Dense(12, "gelu")(x))
        model = keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
        model.compile(optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    assert_steps_match(make, sentences)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda: [layers.LSTM(4)], id="lstm"),
        pytest.param(
            lambda: [layers.Bidirectional(layers.GRU(3, return_sequences=True, dropout=0.2)), layers.SimpleRNN(3)],
            id="stacked",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: [layers.LSTM(4, dropout=0.2, recurrent_dropout=0.3)], id="dropout", marks=pytest.mark.slow
        ),
    ],
)
def test_masked_recurrent_layers_step_as_keras_does(body):
    def make():
        return classifier((6,), layers.Embedding(11, 4, mask_zero=True), *body(), dtype="int32")

    assert_steps_match(make, sentences)


@pytest.mark.slow
def test_lengths_and_batch_sizes_may_change():
    def make():
        return classifier((None, 2), layers.LSTM(3))

    state, _ = assert_steps_match(make, lambda n: Batch(normal(8 - n, 3 + n, 2, seed=n), labels(8 - n, seed=n)))
    short, long = (state.source.pass_for("train", Batch(normal(2, n, 2), labels(2))) for n in (2, 30))
    assert short is long


@pytest.mark.slow
def test_a_stateful_layer_carries_its_state_from_batch_to_batch():
    def make():
        model = keras.Sequential([keras.Input((3, 2), batch_size=10), layers.GRU(3, stateful=True)])
        model.compile("sgd", "mse")
        return model

    assert_steps_match(make, lambda n: Batch(normal(10, 3, 2, seed=n), normal(10, 3)))


def without_bias_decay():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.5, global_clipnorm=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.2, 6), momentum=0.8, nesterov=True, clipvalue=0.05),
        lambda: optimizers.Adam(0.01, beta_2=0.5, amsgrad=True, clipnorm=0.1),
        without_bias_decay,
        lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True, weight_decay=0.1),
    ],
    ids=["sgd", "adam", "adamw", "rmsprop"],
)
def test_an_optimizer_takes_over_from_keras_and_hands_back(optimizer):
    ours, theirs = equal_pair(lambda: classifier((5,), optimizer=optimizer(), metrics=()))
    start = [variable.numpy() for variable in theirs.variables]
    for step in range(6):
        theirs.train_on_batch(*rows(step))
    ours.train_on_batch(*rows(0))
    state = TrainingState(KerasSource(ours))
    for step in range(1, 5):
        state.train(rows(step))
    state.source.write_back(state.progress())
    ours.train_on_batch(*rows(5))
    assert_trained_alike(ours, theirs, start)


def test_the_learning_rate_travels_both_ways():
    model = classifier((5,), optimizer=optimizers.Adam(0.01))
    state = TrainingState(source := KerasSource(model))
    state.learning_rate = 0.25
    state.source.write_back(state.progress())
    assert model.optimizer.learning_rate == 0.25
    model.optimizer.learning_rate = 0.003
    source.read()
    assert source.optimizer.learning_rate == 0.003


def test_dropout_drops_what_keras_drops():
    assert_steps_match(lambda: classifier((5,), layers.Dense(7), layers.Dropout(0.4)), rows)


@pytest.mark.slow
def test_augmentation_draws_what_keras_draws():
    def make():
        return classifier(
            (8, 8, 3),
            layers.RandomFlip(),
            layers.RandomRotation(0.2),
            layers.RandomZoom(0.3, fill_mode="constant"),
            layers.RandomTranslation(0.2, 0.2, fill_mode="wrap"),
            layers.RandomCrop(6, 6),
            layers.RandomBrightness(0.2, value_range=(-3, 3)),
            layers.RandomContrast(0.3, value_range=(-3, 3)),
            layers.GaussianNoise(0.1),
            layers.Conv2D(4, 3),
            layers.SpatialDropout2D(0.3),
            layers.Flatten(),
            optimizer=optimizers.SGD(0.01),
        )

    assert_steps_match(make, images)


def test_a_seed_decides_the_generators_and_keeps_those_seeded_alike_in_step():
    def states(seed):
        body = [layers.Dropout(0.5), layers.Dropout(0.5, seed=1), layers.Dropout(0.5, seed=1)]
        variables = KerasSource(classifier((5,), *body), seed=seed).read().variables
        return [value.tolist() for name, value in variables.items() if "seed" in name]

    alone, first, second = states(3)
    assert alone != first == second
    assert states(3) == [alone, first, second] != states(4)


@pytest.mark.slow
def test_outputs_weights_regularisers_and_frozen_layers_count_as_in_keras():
    def make():
        left, right = keras.Input((5,), name="left"), keras.Input((2,), name="right")
        x = layers.Normalization(mean=1.0, variance=2.0)(left)
        x = layers.BatchNormalization(trainable=False)(layers.Dense(4, trainable=False, kernel_regularizer="l2")(x))
        x = layers.Dense(6, "tanh", kernel_regularizer="l1", activity_regularizer="l2")(layers.concatenate([x, right]))
        outputs = {
            "kind": layers.Dense(3, "softmax")(x),
            "flag": layers.Dense(1, "sigmoid")(x),
            "size": layers.Dense(2)(keras.ops.stop_gradient(x) * x),
        }
        model = keras.Model({"left": left, "right": right}, outputs)
        model.compile(
            optimizers.SGD(0.1),
            loss={
                "kind": keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
                "flag": "binary_crossentropy",
                "size": lambda y, p: keras.ops.mean(keras.ops.abs(y - p) ** 1.5, -1),
            },
            loss_weights={"kind": 1.0, "flag": 0.5, "size": 2.0},
            metrics={"kind": [keras.metrics.TopKCategoricalAccuracy(2)], "size": ["mae"]},
            weighted_metrics={"flag": ["accuracy"]},
        )
        return model

    def data(seed):
        x = {"right": normal(8, 2, seed=seed), "left": normal(8, 5, seed=seed).astype(np.float64)}
        y = {"kind": np.eye(3)[labels(8, seed=seed)], "flag": labels(8, 1) % 2, "size": normal(8, 2)}
        return Batch(x, y, np.arange(8) / 4)

    state, theirs = assert_steps_match(make, data, steps=3)
    predicted, expected = state.source.structured(state.predict(data(7))), theirs(data(7).x)
    for name in expected:
        np.testing.assert_allclose(predicted[name], expected[name], atol=1e-4)


@pytest.mark.slow
def test_confusion_metrics_count_as_in_keras():
    def make():
        model = keras.Sequential([keras.Input((5,)), layers.Dense(1, "sigmoid")])
        metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="p"), keras.metrics.Recall(name="r")]
        model.compile("sgd", "binary_crossentropy", metrics=metrics)
        return model

    assert_steps_match(make, lambda seed: Batch(rows(seed).x, rows(seed).y % 2))


def test_adam_sees_the_whole_gradient_of_a_token_that_repeats():
    class DenseEmbedding(layers.Embedding):
        def call(self, tokens):
            return tf.one_hot(tokens, self.input_dim) @ self.embeddings

    kinds = iter([layers.Embedding, DenseEmbedding])

    def make():
        optimizer = optimizers.Adam(0.01, clipnorm=0.01)
        return classifier((6,), next(kinds)(11, 4), layers.Flatten(), optimizer=optimizer, dtype="int32")

    assert_steps_match(make, sentences, steps=3)


def test_hinge_losses_take_labels_with_zeros_or_with_signs():
    def make():
        model = keras.Sequential([keras.Input((5,)), layers.Dense(3)])
        model.compile("sgd", "squared_hinge", metrics=["hinge"])
        return model

    assert_steps_match(make, lambda n: Batch(rows(n).x, np.where(labels(8, 3, seed=n), 1.0, -n)), steps=2)


@pytest.mark.parametrize("label", [3, -1])
@pytest.mark.parametrize("good_steps", [0, 1])
def test_a_label_out_of_range_is_an_error(label, good_steps):
    state = TrainingState(KerasSource(classifier((5,), metrics=())))
    for step in range(good_steps):
        state.train(rows(step))
    with pytest.raises(onnxcl.InputError, match="range"):
        float(state.train(Batch(rows(0).x, np.full(8, label))))


def test_a_new_compile_or_a_frozen_layer_makes_the_source_stale():
    model = classifier((5,), layers.Dense(2))
    source = KerasSource(model)
    assert not source.is_stale()
    model.layers[0].trainable = False
    assert source.is_stale()
    source = KerasSource(model)
    assert [name.split("/", 1)[1] for name in source.trainable] == ["p/kernel", "p/bias"]
    model.compile(model.optimizer, "mse")
    assert source.is_stale()


def eager():
    model = classifier((5,))
    model.run_eagerly = True
    return model


def applying(function):
    return classifier((5,), layers.Dense(2), layers.Lambda(function, output_shape=(2,)))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (eager, "run_eagerly"),
        (lambda: applying(lambda x: tf.map_fn(tf.grad_pass_through(tf.round), x)), "custom_gradient"),
        (lambda: applying(lambda x: x + tf.quantization.fake_quant_with_min_max_args(x)), "fake quantisation"),
        (lambda: applying(lambda x: tf.map_fn(lambda row: row + tf.random.normal((2,)), x)), "hidden generator"),
        (lambda: keras.Sequential([keras.Input((5,)), layers.Dense(3)]), "compile"),
        (lambda: classifier((4,)), r"shape \(8, 5\), but the model wants \(None, 4\)"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, named):
    model = make()
    with pytest.raises(onnxcl.Error, match=named):
        KerasSource(model).pass_for("train", rows(0))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_an_optimizer_takes_its_arguments_in_the_order_of_keras(name):
    ours, theirs = (inspect.signature(getattr(home, name)).parameters.values() for home in (onnxcl, optimizers))
    positional = [(x.name, x.default) for x in ours if x.kind is x.POSITIONAL_OR_KEYWORD]
    assert positional == [(x.name, x.default) for x in theirs][: len(positional)]
