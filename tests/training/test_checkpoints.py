import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from onnx import numpy_helper

import onnxcl
from onnxcl.training.checkpoint import Checkpoint
from onnxcl.training.state import TrainingState
from tests.training import killed_run
from tests.training.small_models import (
    Interrupt,
    assert_same_weights,
    classifier,
    fail,
    new_trainer,
    points,
    press_control_c,
)

X, Y = points(48)
FILE = "checkpoint.safetensors"


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(tmp_path):
    command = [sys.executable, "-m", killed_run.__name__, tmp_path / "run", tmp_path / "weights.npz"]
    chance, reached = random.Random(0), []
    for _ in range(20):
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
            for _ in range(chance.randrange(2, 6)):
                child.stdout.readline()
            time.sleep(chance.random() * 0.004)
            child.kill()
        reached.append(Checkpoint.read(tmp_path / "run" / FILE, "").progress.steps)
    assert 0 < reached[0] < reached[-1]
    resumed, history = killed_run.run(tmp_path / "run")
    whole, expected = killed_run.run(None)
    assert_same_weights(resumed, whole)
    assert history.history == expected.history
    assert len(set(history.history["learning_rate"])) > 2


@pytest.mark.slow
def test_batches_of_many_sizes_resume_to_the_same_bits(tmp_path):
    """The first two sizes of a process get exact plans, and the others one that sums in another order."""
    x, y = points(4096)

    def run(checkpoint, *callbacks):
        trainer, data = new_trainer(), [(x[:size], y[:size]) for size in (5, 7, 100, 4096, 2048)]
        trainer.fit(data, epochs=2, verbose=0, callbacks=callbacks, checkpoint=checkpoint)
        return trainer

    with pytest.raises(RuntimeError):
        run(tmp_path, Interrupt("on_train_batch_end", 3, fail))
    assert_same_weights(run(tmp_path), run(None))


class Reshuffling:
    """As tf.data does, it gives another order each time it is read."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return ((X[rows], Y[rows]) for rows in self.rng.permutation(48).reshape(4, 12))


def fit(checkpoint, *callbacks, data=lambda: {"x": X, "y": Y, "batch_size": 12}):
    trainer = new_trainer(dropout=0.3, seed=1 if checkpoint is None or callbacks else None)
    options = {"epochs": 3, "validation_data": (X[:12], Y[:12]), "verbose": 0}
    return trainer, trainer.fit(**data(), **options, callbacks=callbacks, checkpoint=checkpoint)


@pytest.mark.parametrize(
    ("event", "count", "act", "steps"),
    [
        ("on_train_batch_begin", 6, press_control_c, 6),
        ("on_train_batch_end", 8, press_control_c, 8),
        ("on_test_batch_begin", 2, press_control_c, 8),
        ("on_epoch_begin", 2, press_control_c, 5),
        ("on_train_batch_end", 7, fail, 7),
        ("on_epoch_end", 2, fail, 8),
    ],
)
def test_an_interruption_loses_no_step(tmp_path, event, count, act, steps):
    with pytest.raises(KeyboardInterrupt if act is press_control_c else RuntimeError):
        fit(tmp_path, Interrupt(event, count, act))
    assert Checkpoint.read(tmp_path / FILE, "").progress.steps == steps
    (resumed, history), (whole, expected) = fit(tmp_path), fit(None)
    assert_same_weights(resumed, whole)
    assert history.history == expected.history


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_an_iterable_is_read_again_up_to_where_the_run_was(tmp_path, steps_per_epoch):
    def data():
        return {"x": Reshuffling(), "steps_per_epoch": steps_per_epoch}

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, Interrupt("on_train_batch_end", 6, press_control_c), data=data)
    assert_same_weights(fit(tmp_path, data=data)[0], fit(None, data=data)[0])


@pytest.mark.slow
def test_a_resumed_run_with_batches_of_many_sizes_rounds_as_it_would_have(tmp_path, monkeypatch):
    def data():
        return {"x": [(X[-size:], Y[-size:]) for size in (12, 13, 4, 7)], "steps_per_epoch": 40}

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, Interrupt("on_train_batch_end", 6, press_control_c), data=data)
    sizes, train = [], TrainingState.train
    monkeypatch.setattr(TrainingState, "train", lambda self, batch: sizes.append(len(batch.x)) or train(self, batch))
    (resumed, history), (whole, expected) = fit(tmp_path, data=data), fit(None, data=data)
    assert sizes[:5] == [12, 13, 4, 7, 4]  # the plans are chosen in the first order, though it goes on at the third
    assert_same_weights(resumed, whole)
    assert history.history == expected.history


def test_a_run_that_has_ended_stays_ended_unless_it_is_given_more_to_do(tmp_path):
    def run(epochs, *callbacks):
        trainer = new_trainer()
        trainer.fit(X, Y, 48, epochs, verbose=0, callbacks=callbacks, checkpoint=tmp_path)
        return trainer.steps

    assert [run(2), run(2), run(3)] == [2, 2, 3]
    assert [run(9, onnxcl.EarlyStopping("loss", min_delta=9)) for _ in range(2)] == [5, 5]
    assert run(9) == 9


def test_a_saved_checkpoint_carries_the_optimizer_the_rate_and_the_generator(tmp_path):
    first, second = new_trainer(dropout=0.3), new_trainer(dropout=0.3, seed=7)
    first.step(X, Y)
    first.learning_rate = 0.05
    first.save_checkpoint(tmp_path / "one.safetensors")
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "one.safetensors")["variables/w1"], first.weights()["w1"]
    )
    second.load_checkpoint(tmp_path / "one.safetensors")
    assert float(first.step(X, Y)) == float(second.step(X, Y))
    assert_same_weights(first, second)


def fit_model(model, checkpoint, epochs=2, loss="cross_entropy"):
    trainer = onnxcl.Trainer(model, loss=loss, optimizer=onnxcl.SGD(0.1))
    trainer.fit(X, Y, 48, epochs, verbose=0, checkpoint=checkpoint)
    return trainer


@pytest.mark.parametrize("change", ["kernel", "constant", "operator", "loss"])
def test_a_checkpoint_of_another_model_of_the_same_shapes_is_not_resumed(tmp_path, change):
    first, other = fit_model(classifier(dropout=0.1), tmp_path, 1), classifier(dropout=0.1)
    if change == "kernel":
        other.graph.initializer[0].CopyFrom(numpy_helper.from_array(X[:8].T, "w1"))
    elif change == "constant":
        other = classifier(dropout=0.2)
    elif change == "operator":
        other.graph.node[2].op_type = "Tanh"
    loss = "cross_entropy_of_probabilities" if change == "loss" else "cross_entropy"
    with pytest.raises(onnxcl.InputError, match=r"of another model.*load_checkpoint"):
        fit_model(other, tmp_path, loss=loss)
    trainer = onnxcl.Trainer(other, loss=loss, optimizer=onnxcl.SGD(0.1))
    trainer.load_checkpoint(tmp_path)
    assert_same_weights(trainer, first)


def test_a_run_goes_on_from_its_own_export_and_from_its_model_exported_again(tmp_path):
    trained, again = fit_model(classifier(), tmp_path, 1).export(), classifier()
    again.doc_string = again.graph.node[0].name = "exported on another day"
    runs = [fit_model(model, tmp_path, epochs) for model, epochs in ((trained, 2), (trained, 3), (again, 4))]
    assert [trainer.steps for trainer in runs] == [2, 3, 4]


@pytest.mark.parametrize("way", ["set_weights", "load_checkpoint"])
def test_weights_that_were_given_before_fit_are_not_replaced_by_another_runs(tmp_path, way):
    fit_model(classifier(), tmp_path / "other", 2)

    def run(place, epochs):
        trainer = onnxcl.Trainer(classifier(), loss="cross_entropy", optimizer=onnxcl.SGD(0.1))
        if way == "set_weights":
            trainer.set_weights({"w1": X[:8].T})
        else:
            trainer.load_checkpoint(tmp_path / "other")
        return trainer.fit(X, Y, 48, epochs, verbose=0, checkpoint=tmp_path / place)

    assert run("own", 1).logs[0] == run("own", 2).logs[0]
    fit_model(classifier(), tmp_path / "plain", 1)
    with pytest.raises(onnxcl.InputError, match="of another model"):
        run("plain", 2)


def keras_program(change=None):
    """Unseeded, so its weights and the names of its layers are new each time."""
    import keras
    from keras import layers

    class Own(layers.Layer):
        def build(self, _):
            self.bias = self.add_weight((4,), "random_normal", name="bias")

        def call(self, x):
            return x * factor + self.bias

    factor, x = 3 if change == "code" else 2, keras.Input((4,))
    table = layers.Embedding(4, 4, weights=[X[4:8] if change == "table" else X[:4]], trainable=False)
    h = table(keras.ops.argsort(x))
    h = layers.LSTM(4, bias_initializer="random_normal", unroll=True)(layers.MultiHeadAttention(2, 2)(h, h))
    penalty = keras.regularizers.L2(1.0 if change == "regulariser" else 0.01)
    h = layers.Dense(4, "tanh" if change == "activation" else "relu", kernel_regularizer=penalty, trainable=False)(h)
    h = Own()(keras.ops.sin(h) if change == "operation" else keras.ops.tanh(h))
    h = layers.Lambda(lambda x: x * 2)(h + (h if change == "wiring" else x))
    model = keras.Model(x, layers.Dense(1, bias_initializer="random_normal")(h))
    model.compile("sgd", keras.losses.Huber(10.0 if change == "loss" else 0.01))
    return model


@pytest.mark.slow
def test_a_keras_model_is_known_by_its_layers_and_by_the_weights_that_it_was_given(tmp_path):
    def run(trainer, place, epochs):
        return trainer.fit(X, X[:, :1], 48, epochs, verbose=0, checkpoint=tmp_path / place)

    first = run(onnxcl.Trainer(keras_program()), "program", 1)
    assert run(onnxcl.Trainer(keras_program()), "program", 1).logs == first.logs
    changes = ("table", "activation", "operation", "wiring", "regulariser", "loss", "code")
    others = [onnxcl.Trainer(keras_program(change)) for change in (*changes, None)]
    others[-1].keras_model.layers[-1].kernel.assign(X[:4, :1])
    (loaded := keras_program()).layers[-1].kernel.assign(X[:4, :1])
    for trainer in (*others, onnxcl.Trainer(loaded)):
        with pytest.raises(onnxcl.InputError, match="of another model"):
            run(trainer, "program", 2)


@pytest.mark.slow
def test_a_keras_file_is_known_by_all_its_weights(tmp_path):
    import keras

    def save():
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]).save(tmp_path / "model.keras")

    def run(epochs):
        trainer = onnxcl.Trainer(tmp_path / "model.keras", loss="cross_entropy", optimizer=onnxcl.SGD(0.1))
        return trainer.fit(X, Y, 48, epochs, verbose=0, checkpoint=tmp_path / "run")

    save()
    assert run(1).logs[0] == run(2).logs[0]
    save()
    with pytest.raises(onnxcl.InputError, match="of another model"):
        run(3)


def newer(content, path):
    with safetensors.safe_open(path, "np") as file:
        return safetensors.numpy.save({}, file.metadata() | {"version": "4"})


@pytest.mark.parametrize(
    ("setup", "arguments", "change", "message"),
    [
        ({"hidden": 9}, {}, None, r"another model: w1 is float32\[4, 8\] there, but float32\[4, 9\] here"),
        ({"frozen": "?1"}, {}, None, "w1 is trained there, but frozen here"),
        ({"optimizer": onnxcl.SGD()}, {}, None, "Adam there, but SGD here"),
        ({"optimizer": onnxcl.Adam(beta_1=0.5)}, {}, None, "beta_1 is 0.9 there"),
        ({}, {"x": X[:40], "y": Y[:40]}, None, "samples is 48 there, but 40 here"),
        ({}, {"x": X / 255}, None, "data with other values"),
        ({}, {"batch_size": 12}, None, "batches is 1 there, but 4 here"),
        ({}, {}, lambda content, path: content[:-10], "cut short"),
        ({}, {}, lambda content, path: b"", "cut short"),
        ({}, {}, lambda content, path: content[:-10] + b"0123456789", "damaged"),
        ({}, {}, lambda content, path: safetensors.numpy.save({"w1": X}), "not a checkpoint of onnxcl's"),
        ({}, {}, newer, "format 4.*Upgrade"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left_alone(tmp_path, setup, arguments, change, message):
    usual, path = {"x": X, "y": Y, "batch_size": 48, "verbose": 0, "checkpoint": tmp_path}, tmp_path / FILE
    new_trainer().fit(**usual)
    if change:
        path.write_bytes(change(path.read_bytes(), path))
    before, trainer = path.read_bytes(), new_trainer(**setup)
    with pytest.raises(onnxcl.InputError, match=message):
        trainer.fit(**usual | arguments, epochs=2)
    assert path.read_bytes() == before
    assert_same_weights(trainer, new_trainer(**setup))


def test_a_divergence_leaves_the_last_good_checkpoint_and_the_run_can_go_on_from_it(tmp_path):
    x, good, trainer = X.copy(), new_trainer(), new_trainer()
    good.fit(X, Y, 12, epochs=2, verbose=0)
    spoil = Interrupt("on_epoch_begin", 3, lambda: x.fill(np.inf))
    with pytest.raises(onnxcl.TrainingError, match="loss is nan at step 1 of epoch 3"):
        trainer.fit(x, Y, 12, epochs=4, verbose=0, callbacks=[spoil], checkpoint=tmp_path)
    assert_same_weights(trainer, good)
    assert_same_weights(Checkpoint.read(tmp_path / FILE, "").progress.variables, good)
    gentler = new_trainer(onnxcl.Adam(0.001))
    assert gentler.fit(X, Y, 12, epochs=4, verbose=0, checkpoint=tmp_path).epoch == [0, 1, 2, 3]
    assert gentler.learning_rate == 0.001


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    trainer = new_trainer(onnxcl.SGD(1e38))
    with pytest.raises(onnxcl.TrainingError, match="is not finite after step 1"):
        trainer.fit(X * 1e3, Y, 48, verbose=0, checkpoint=tmp_path)
    trainer.step(X * 1e3, Y)
    with pytest.raises(onnxcl.TrainingError):
        trainer.save_checkpoint(tmp_path)
    assert not list(tmp_path.iterdir())
