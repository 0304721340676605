"""Steps that workers share, against one process and Keras. The workers are in this process, behind a pickle."""

import pickle

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops
from onnx.helper import make_node

import onnxcl
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.training.data_parallel import ShardRunner
from tests.support import assert_close, make_model
from tests.training.small_models import classifier, points

pytestmark = pytest.mark.filterwarnings("error:.*combines the rows", "ignore:Layer .* mask")
slow = pytest.mark.slow
X, Y = points(10)


class LocalWorkers:
    def __init__(self, size, local_batch_norm):
        self.size, self.local_batch_norm = size, local_batch_norm
        self.runner, self.rounds, self.has_gradients = ShardRunner(choose_device(None)), 0, False

    def run(self, program, common, shards):
        self.rounds += 1
        self.has_gradients |= len(shards) > 1 and bool(program.weighed)
        return [self.runner.run(program, lambda: pickle.loads(pickle.dumps(program)), common, x) for x in shards]


def data_parallel(model, size=2, local_batch_norm=False, **options):
    trainer = onnxcl.Trainer(model, **options)
    workers = trainer._sync.state.workers = LocalWorkers(size, local_batch_norm)
    return trainer, workers


def assert_fits_as_keras(make, x, y, **options):
    def seeded():
        keras.utils.set_random_seed(0)
        return make()

    ours, theirs, options = seeded(), seeded(), {"batch_size": 5, "shuffle": False, "verbose": 0, **options}
    trainer, workers = data_parallel(ours)
    history, expected = trainer.fit(x, y, **options).history, theirs.fit(x, y, **options).history
    assert history == {name: pytest.approx(values, rel=1e-4, abs=1e-6) for name, values in expected.items()}
    for mine, reference in zip(ours.variables, theirs.variables, strict=True):
        np.testing.assert_allclose(mine.numpy(), reference.numpy(), 1e-4, 1e-5, err_msg=reference.path)
    return workers


def network(shape, *body, loss="sparse_categorical_crossentropy", dtype="float32", kind=keras.Model, **options):
    x = y = keras.Input(shape, dtype=dtype)
    for layer in body:
        y = layer(y)
    model = kind(x, y)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss, **options)
    return model


def test_a_mean_loss_takes_one_round_a_step_and_dropout_drops_as_in_one_process():
    setup = {"loss": "cross_entropy", "optimizer": onnxcl.AdamW(0.01, global_clipnorm=0.1), "seed": 1}
    single = onnxcl.Trainer(classifier(dropout=0.5), **setup)
    trainer, workers = data_parallel(classifier(dropout=0.5), **setup)
    for _ in range(3):
        batch = X[:5], Y[:5], np.float32([0, 1, 2, 3, 9])
        assert float(trainer.step(*batch)) == pytest.approx(float(single.step(*batch)), rel=1e-5)
    assert_close(trainer.weights().values(), single.weights().values())
    assert workers.has_gradients and workers.rounds == 3


@slow
def test_batches_may_have_any_size():
    setup = {"loss": "cross_entropy", "optimizer": onnxcl.SGD(0.1), "seed": 1}
    single = onnxcl.Trainer(classifier(dropout=0.5), **setup)
    trainer, _ = data_parallel(classifier(dropout=0.5), 3, **setup)
    for rows in (6, 4, 10, 9, 1, 2, 7, 3, 8):
        losses = [float(each.step(X[:rows], Y[:rows])) for each in (trainer, single)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_close(trainer.weights().values(), single.weights().values())


@pytest.mark.parametrize(
    ("reduction", "gradient"),
    [
        ("ReduceSum", lambda y: np.ones_like(y)),
        ("ReduceMax", lambda y: y == y.max()),
        pytest.param("ReduceL2", lambda y: y / np.linalg.norm(y), marks=slow),
    ],
)
def test_a_graph_may_reduce_its_loss_in_any_way(reduction, gradient):
    w = np.float32(np.random.default_rng(0).normal(size=(4, 2)))
    nodes = [make_node("MatMul", ["x", "w"], ["y"]), make_node(reduction, ["y"], ["loss"], keepdims=0)]
    model = make_model(nodes, {"x": X}, ["loss"], {"w": w})
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    trainer, workers = data_parallel(model, loss="loss", optimizer=onnxcl.SGD(1.0))
    trainer.step(X)
    assert_close([trainer.weights()["w"]], [w - X.T @ gradient(X @ w)])
    assert workers.has_gradients


class Peak(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="peak")
        self.peak = self.add_weight((), keras.initializers.Constant(-9))

    def update_state(self, y, predicted, sample_weight=None):
        self.peak.assign(ops.maximum(self.peak, ops.max(predicted)))

    def result(self):
        return self.peak


def test_a_summed_loss_class_weights_and_a_metric_that_keeps_a_maximum_are_as_in_keras():
    def make():
        loss = keras.losses.SparseCategoricalCrossentropy(reduction="sum")
        head = layers.Dense(3, "softmax", kernel_regularizer="l2")
        return network((4,), layers.Dropout(0.3), head, loss=loss, metrics=[Peak()], weighted_metrics=["accuracy"])

    assert assert_fits_as_keras(make, X, Y, class_weight={0: 3.0, 1: 0.5, 2: 1.0}).has_gradients


def sentences():
    tokens = np.random.default_rng(0).integers(1, 11, (10, 6))
    for row, length in enumerate([1, 1, 6, 6, 5, 2, 3, 6, 4, 6]):
        tokens[row, length:] = 0
    return tokens


class Attention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking, self.inner = True, layers.MultiHeadAttention(2, 3, dropout=0.2)

    def call(self, x):
        return self.inner(x, x, use_causal_mask=True)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(list, id="plain"),
        pytest.param(lambda: [layers.Bidirectional(layers.LSTM(3, return_sequences=True))], id="lstm", marks=slow),
        pytest.param(lambda: [Attention(), layers.LayerNormalization()], id="attention", marks=slow),
    ],
)
def test_a_masked_loss_is_averaged_over_the_whole_batch(body):
    def make():
        embedding = layers.Embedding(11, 4, mask_zero=True)
        return network((6,), embedding, *body(), layers.Dense(3, "softmax"), dtype="int32")

    assert assert_fits_as_keras(make, sentences(), sentences() % 3).has_gradients


@slow
def test_a_loss_may_compare_the_rows_and_logs_may_read_the_weights():
    class Model(keras.Model):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            logs = super().compute_metrics(x, y, y_pred, sample_weight)
            return logs | {"again": ops.mean(self(x)), "steps": self.optimizer.iterations}

    def contrastive(y, embedded):
        return ops.logsumexp(embedded @ ops.transpose(embedded), -1) - ops.sum(embedded * embedded, -1)

    def make():
        return network((4,), layers.Dense(16, "tanh"), layers.Dense(2), loss=contrastive, kind=Model)

    assert assert_fits_as_keras(make, X, Y).has_gradients


@slow
def test_a_stateful_layer_keeps_each_rows_state():
    def make():
        model = keras.Sequential([keras.Input((2, 2), batch_size=5), layers.GRU(3, stateful=True)])
        model.compile("sgd", "mse")
        return model

    assert assert_fits_as_keras(make, X.reshape(10, 2, 2), X[:, :3]).has_gradients


@slow
def test_augmentation_draws_what_keras_draws():
    def make():
        body = [layers.RandomFlip(), layers.RandomRotation(0.2), layers.Conv2D(4, 3, padding="same")]
        return network((6, 6, 2), *body, layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3, "softmax"))

    images = np.float32(np.random.default_rng(0).normal(size=(10, 6, 6, 2)))
    assert assert_fits_as_keras(make, images, Y).has_gradients


@slow
def test_batch_norm_sees_the_whole_batch():
    def make(first, last):
        return network((4,), layers.Dense(first), layers.BatchNormalization(), layers.Dense(last, "softmax"))

    assert assert_fits_as_keras(lambda: make(8, 3), X, Y).has_gradients
    with pytest.warns(UserWarning, match="without the workers. local_batch_norm=True"):
        assert not assert_fits_as_keras(lambda: make(8, 9), X, Y).rounds


@slow
@pytest.mark.parametrize(("synchronized", "rows", "shards"), [(False, 10, 2), (False, 3, 1), (True, 10, 1)])
def test_a_local_batch_norm_normalises_each_shard_unless_it_is_synchronized(synchronized, rows, shards):
    norm = layers.BatchNormalization(momentum=0, synchronized=synchronized)
    trainer, _ = data_parallel(network((4,), norm, loss="mse"), local_batch_norm=True)
    parts = X[:rows].reshape(shards, -1, 4)
    normalised = (parts - parts.mean(1, keepdims=True)) / np.sqrt(parts.var(1, keepdims=True) + norm.epsilon)
    error = normalised.reshape(rows, 4) - X[:rows]
    assert float(trainer.step(X[:rows], X[:rows])) == pytest.approx((error**2).mean(), rel=1e-4)
    trainer.write_back()
    gamma = 1 - 0.1 * 2 * (error * normalised.reshape(rows, 4)).sum(0) / error.size
    expected = [gamma, X[:rows].mean(0), parts.var(1).mean(0)]
    assert_close([x.numpy() for x in (norm.gamma, norm.moving_mean, norm.moving_variance)], expected, 1e-4)
