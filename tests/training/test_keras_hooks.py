"""What a Keras model may override, and its logs, against Keras's own `fit` and `evaluate`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import onnxcl
from tests.training.small_models import Interrupt, points, press_control_c

X, Y = points(24)
slow = pytest.mark.slow


def build(kind=keras.Model, metrics=("accuracy",), optimizer=None):
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    model = kind(x, keras.layers.Dense(3, "softmax", name="head")(x))
    optimizer = optimizer or keras.optimizers.Adam(0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=list(metrics) or None)
    return model


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches = []

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append(dict(logs))

    on_test_batch_end = on_train_batch_end


def assert_logs_as_keras(make, callbacks=list):
    def run(fit, evaluate):
        recorder = Recorder()
        options = {"validation_data": (X[:16], Y[:16]), "callbacks": [recorder, *callbacks()], "shuffle": False}
        history = fit(X, Y, 8, 2, verbose=0, **options).history
        epochs = [{name: values[epoch] for name, values in history.items()} for epoch in range(2)]
        logs = [*epochs, evaluate(X, Y, 8), *recorder.batches]
        return [{name: float(value) for name, value in each.items()} for each in logs]

    theirs = make()
    expected = run(theirs.fit, lambda *data: theirs.evaluate(*data, verbose=0, return_dict=True))
    trainer = onnxcl.Trainer(make())
    assert run(trainer.fit, trainer.evaluate) == [pytest.approx(logs, rel=1e-4, abs=1e-6) for logs in expected]
    for ours, weight in zip(trainer.keras_model.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(ours, weight, atol=1e-4)


class MoreLogs(keras.Model):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        return {
            "loss": logs["loss"],
            "hits": logs["accuracy"],
            "perplexity": ops.exp(logs["loss"]),
            "peak": ops.max(y_pred),
            "rows": ops.shape(x)[0],
            "constant": 0.5,
            "norm": ops.sum(self.get_layer("head").kernel ** 2),  # after the update
            "rate": self.optimizer.learning_rate,
            "steps": self.optimizer.iterations,
        }


class Percent(keras.Model):
    """With the metrics' own keys, Keras shows these values after a batch, but not after an epoch."""

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        return logs | {"accuracy": 100 * logs["accuracy"]}


class Late(keras.Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.total = keras.metrics.Sum(name="total")

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        self.total.update_state(x)
        return logs | {"now": self.total.result()}


class ByName(keras.Model):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.metrics[1].update_state(y, y_pred)
        return {metric.name: metric.result() for metric in self.metrics}


class WeightsInResults(keras.Model):
    def get_metrics_result(self):
        return super().get_metrics_result() | {"bias": ops.max(self.get_layer("head").bias)}


class BareVariable(keras.Model):
    def get_metrics_result(self):
        return super().get_metrics_result() | {"steps": self.optimizer.iterations}


class OwnTracker(keras.Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tracker, self.seen = keras.metrics.Mean(name="loss"), keras.metrics.Sum(name="seen")

    @property
    def metrics(self):
        return [self.tracker]

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        warmth = ops.cast(self.optimizer.iterations, "float32") + 1
        self.tracker.update_state(loss := warmth * super().compute_loss(x, y, y_pred, sample_weight))
        self.seen.update_state(ops.ones_like(y))  # which nothing resets
        return loss

    def compute_metrics(self, x, y, y_pred, sample_weight):
        return {"loss": self.tracker.result(), "seen": self.seen.result()}


class OwnReset(keras.Model):
    def reset_metrics(self):
        self.metrics[0].reset_state()
        bias = self.get_layer("head").bias
        bias.assign(bias / 2)


@pytest.mark.parametrize(
    "kind",
    [
        MoreLogs,
        OwnTracker,
        BareVariable,
        *(pytest.param(x, marks=slow) for x in (Percent, Late, ByName, WeightsInResults, OwnReset)),
    ],
)
def test_an_overridden_hook_gives_the_logs_and_weights_of_keras(kind):
    assert_logs_as_keras(lambda: build(kind))


class OnTheHost(keras.metrics.SparseCategoricalAccuracy):
    def result(self):
        return tf.numpy_function(
            lambda a, b: np.float32(a / max(b, 1)), [self.total.value, self.count.value], "float32"
        )


class PassesOn(keras.Model):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, y_pred, sample_weight)


def test_a_result_that_is_only_passed_on_need_not_run_on_the_device():
    assert_logs_as_keras(lambda: build(PassesOn, [OnTheHost()]))


def test_each_outputs_loss_is_the_mean_over_rows_when_the_last_batch_is_short():
    x = keras.Input((4,))
    model = keras.Model(x, [keras.layers.Dense(4, name=name)(x) for name in "ab"])
    model.compile("sgd", ["mse", "mse"])
    logs = onnxcl.Trainer(model).evaluate(X, [X, X], 23)
    expected = [np.mean((np.asarray(y) - X) ** 2) for y in model(X)]
    assert [logs["a_loss"], logs["b_loss"]] == pytest.approx(expected, rel=1e-5)


class Lowest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="lowest")
        self.low = self.add_weight((), "ones")

    def update_state(self, y, predicted, sample_weight=None):
        self.low.assign(ops.minimum(self.low, ops.min(predicted)))

    def reset_state(self):
        self.low.assign(1)

    def result(self):
        return ops.copy(self.low)  # Keras would read a variable only after the validation


@slow
@pytest.mark.parametrize("kind", [keras.Model, MoreLogs, OwnTracker])
@pytest.mark.parametrize("stop", [("on_train_batch_end", 2), ("on_train_batch_end", 3), ("on_epoch_end", 1)])
def test_a_resumed_run_has_the_logs_of_keras(kind, stop, tmp_path):
    def make():
        return build(kind, ["accuracy", Lowest()])

    options = {"batch_size": 6, "epochs": 2, "validation_split": 0.25, "shuffle": False, "verbose": 0}
    expected = make().fit(X, Y, **options).history
    with pytest.raises(KeyboardInterrupt):
        interrupt = Interrupt(*stop, press_control_c)
        onnxcl.Trainer(make()).fit(X, Y, callbacks=[interrupt], checkpoint=tmp_path, **options)
    history = onnxcl.Trainer(make()).fit(X, Y, checkpoint=tmp_path, **options).history
    assert history == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}


@slow
def test_logs_may_read_a_scheduled_rate():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    assert_logs_as_keras(lambda: build(MoreLogs, optimizer=keras.optimizers.SGD(schedule)))


@slow
def test_a_result_that_only_tensorflow_can_compute_passes_through_compute_metrics():
    import tensorflow as tf

    class Bessel(keras.metrics.SparseCategoricalAccuracy):
        def result(self):
            return tf.math.bessel_i0(super().result())

    assert_logs_as_keras(lambda: build(Late, [Bessel(name="bessel")]))


@slow
def test_callbacks_may_read_and_reset_the_metrics_and_stop_a_validation():
    class Meddler(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                self.model.reset_metrics()

        def on_test_batch_end(self, batch, logs=None):
            self.model.stop_evaluating = True

        def on_epoch_end(self, epoch, logs=None):
            logs["read"] = float(self.model.metrics[0].result())

    assert_logs_as_keras(build, lambda: [Meddler()])


@slow
def test_nested_logs_are_flattened():
    kind = type("Own", (keras.Model,), {"compute_metrics": lambda self, x, *_, **__: {"x": {"peak": ops.max(x)}}})
    assert onnxcl.Trainer(build(kind, ())).evaluate(X, Y) == {"peak": X.max()}


@pytest.mark.parametrize("method", ["make_train_function", "evaluate", pytest.param("make_test_function", marks=slow)])
def test_a_hook_that_cannot_be_honoured_is_refused_by_name(method):
    model = build(type("Own", (keras.Model,), {method: lambda self, *arguments, **keywords: None}))
    with pytest.raises(onnxcl.UnsupportedError, match=f"overrides {method}"):
        onnxcl.Trainer(model).fit(X, Y, validation_split=0.5, verbose=0)


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        (lambda p: {"word": "good"}, "'word' is none"),
        (lambda p: [p], "must return a dict"),
    ],
)
def test_logs_that_are_not_numbers_are_refused_by_name(logs, message):
    kind = type("Own", (keras.Model,), {"compute_metrics": lambda self, x, y, p, sample_weight: logs(p)})
    with pytest.raises(onnxcl.UnsupportedError, match=message):
        onnxcl.Trainer(build(kind, ())).step(X, Y)
