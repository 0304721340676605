"""`fit` on Keras models, against Keras's own."""

import copy
import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import onnxcl
from onnxcl.models.demo import load_images
from onnxcl.training.keras.files import save_model
from tests.training.small_models import Interrupt, fail, new_trainer, points, press_control_c

X, Y = points(48)
QUIET = {"shuffle": False, "verbose": 0}


def compiled(model, rate=0.02):
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def network(dropout=0.0):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(dropout), keras.layers.Dense(3, "softmax")]
    return compiled(keras.Sequential([keras.Input((4,)), *layers]))


def assert_alike(model, other, tolerance=2e-5):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


class Watcher(keras.callbacks.Callback):
    """Reads the weights through a reference of its own, and changes the rate at each batch."""

    def __init__(self, model):
        super().__init__()
        self.own, self.seen = model, []

    def on_batch_end(self, batch, logs=None):
        self.seen.append((batch, float(logs["loss"]), float(self.own.get_weights()[0][0, 0])))
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * 0.99


def test_keras_callbacks_do_what_they_do_in_keras(tmp_path):
    def run(name, fit_of):
        model = network()
        callbacks = [
            watcher := Watcher(model),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(min_delta=0.1, patience=1, factor=0.5),
            keras.callbacks.EarlyStopping("val_accuracy", min_delta=1, patience=3, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras", save_best_only=True),
            keras.callbacks.CSVLogger(tmp_path / f"{name}.csv"),
            keras.callbacks.TerminateOnNaN(),
        ]
        options = {"validation_split": 0.25, "class_weight": {0: 2.0}, "callbacks": callbacks}
        history = fit_of(model)(X, Y, batch_size=12, epochs=9, **options, **QUIET)
        rows = list(csv.reader((tmp_path / f"{name}.csv").read_text().splitlines()))
        return model, history, watcher.seen, rows, keras.saving.load_model(tmp_path / f"{name}.keras")

    ours, theirs = run("ours", lambda model: onnxcl.Trainer(model).fit), run("theirs", lambda model: model.fit)
    assert ours[1].epoch == theirs[1].epoch == [0, 1, 2, 3]
    assert ours[1].history == {name: pytest.approx(x, rel=1e-4) for name, x in theirs[1].history.items()}
    np.testing.assert_allclose(ours[2], theirs[2], atol=1e-4)
    assert ours[3][0] == theirs[3][0]
    np.testing.assert_allclose(np.float64(ours[3][1:]), np.float64(theirs[3][1:]), rtol=1e-4)
    assert_alike(ours[0], theirs[0])
    assert_alike(ours[4], theirs[4])


@pytest.mark.parametrize("seed", [0, 1, 2, 5])
def test_our_callbacks_decide_as_those_of_keras_do(seed):
    rng = np.random.default_rng(seed)
    scores = (rng.integers(0, 6, 30) - np.arange(30) // 3).tolist()
    shared = {"monitor": "score", "mode": "min", "min_delta": seed % 2}
    stopping = {"patience": 3 + seed, "baseline": [None, 1][seed > 3], "start_from_epoch": seed % 3}
    plateau = {"patience": 1 + seed % 2, "cooldown": seed % 3, "factor": 0.5, "min_lr": 0.002}

    class Scoring(onnxcl.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["score"] = scores[epoch]

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    model.stop_training, expected = False, []
    theirs = [
        keras.callbacks.ReduceLROnPlateau(**shared, **plateau),
        keras.callbacks.EarlyStopping(**shared, **stopping),
    ]
    listed = keras.callbacks.CallbackList(theirs, model=model)
    listed.on_train_begin()
    while len(expected) < 30 and not model.stop_training:
        expected.append(float(model.optimizer.learning_rate))
        listed.on_epoch_end(len(expected) - 1, {"score": scores[len(expected) - 1]})
    ours = [Scoring(), onnxcl.ReduceLROnPlateau(**shared, **plateau), onnxcl.EarlyStopping(**shared, **stopping)]
    history = new_trainer().fit(X, Y, 48, epochs=30, callbacks=ours, **QUIET)
    assert history.history["learning_rate"] == pytest.approx(expected)


def test_whatever_the_user_does_to_the_model_between_steps_counts():
    def story(model, step, finish):
        first = model.get_weights()
        step(X, Y)
        model.layers[0].set_weights(first[:2])  # the other layer keeps its step
        step(X, Y)
        model.optimizer.learning_rate = 0.05
        step(X, Y)
        model.layers[0].trainable = False
        compiled(model, 0.01)
        step(X, Y)
        finish()
        model.train_on_batch(X, Y)
        step(X, Y)
        finish()
        return copy.deepcopy(model)

    ours, theirs = network(), network()
    trainer = onnxcl.Trainer(ours)
    assert_alike(story(ours, trainer.step, trainer.write_back), story(theirs, theirs.train_on_batch, lambda: None))
    trainer.step(X, Y)
    exported = onnxcl.InferenceSession(trainer.export(), fallback="error")
    theirs.train_on_batch(X, Y)
    np.testing.assert_allclose(exported.run(None, {exported.get_inputs()[0].name: X})[0], theirs(X), atol=1e-5)
    np.testing.assert_allclose(trainer.predict(X), theirs(X), atol=1e-5)


class Rows(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.x, self.y = X, Y

    def __len__(self):
        return 4

    def __getitem__(self, n):
        return self.x[n * 12 : n * 12 + 12], self.y[n * 12 : n * 12 + 12]

    def on_epoch_end(self):
        self.x, self.y = np.roll(self.x, 5, 0), np.roll(self.y, 5)


def test_tf_data_and_python_datasets_are_read_batch_by_batch():
    ours, theirs = network(), network()
    trainer, data = onnxcl.Trainer(ours), tf.data.Dataset.from_tensor_slices((X, Y)).batch(12)
    history = trainer.fit(Rows(workers=2), epochs=2, validation_data=data, **QUIET)
    for shift in (0, 5):
        theirs.fit(np.roll(X, shift, 0), np.roll(Y, shift), 12, **QUIET)
    assert history.history["val_loss"][-1] == pytest.approx(theirs.evaluate(data, verbose=0)[0], rel=1e-4)
    with pytest.raises(onnxcl.InputError, match=r"never ends.*steps_per_epoch"):
        trainer.fit(data.repeat())
    trainer.fit(data.repeat(), steps_per_epoch=2, epochs=2, **QUIET)
    theirs.fit(data, **QUIET)
    assert_alike(ours, theirs)


@pytest.mark.slow
def test_a_model_that_is_built_again_resumes_with_its_callbacks_and_its_dropout(tmp_path):
    def run(checkpoint, *more):
        model = network(dropout=0.3)
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.EarlyStopping(min_delta=9, patience=3, restore_best_weights=True),
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
            *more,
        ]
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(48, seed=1).batch(12)
        options = {"validation_data": (X[:12], Y[:12]), "callbacks": callbacks, "checkpoint": checkpoint}
        history = onnxcl.Trainer(model, seed=3).fit(data, epochs=9, verbose=0, **options).history
        return model, history, (tmp_path / "log.csv").read_text(), model.optimizer.variables[-1].numpy().tolist()

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", Interrupt("on_train_batch_end", 10, press_control_c))
    resumed, whole = run(tmp_path / "run"), run(None)
    assert_alike(resumed[0], whole[0], tolerance=0)
    assert resumed[1:] == whole[1:]


def test_a_divergence_never_reaches_the_model():
    model, bad = network(), np.where(np.arange(48)[:, None] == 30, np.nan, X)
    trainer = onnxcl.Trainer(model)
    with pytest.raises(onnxcl.TrainingError, match="step 3 of epoch 1"):
        trainer.fit(bad, Y, 12, **QUIET)
    with pytest.warns(UserWarning, match="diverged"):
        trainer.fit(bad, Y, 12, callbacks=[keras.callbacks.TerminateOnNaN()], **QUIET)
    assert_alike(model, network(), tolerance=0)


def test_callbacks_that_cannot_work_are_refused_by_name(tmp_path):
    with pytest.raises(onnxcl.UnsupportedError, match=r"BackupAndRestore.*checkpoint="):
        onnxcl.Trainer(network()).fit(X, Y, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    with pytest.raises(onnxcl.UnsupportedError, match=r"Use onnxcl\.EarlyStopping"):
        new_trainer().fit(X, Y, callbacks=[keras.callbacks.EarlyStopping()])


@pytest.mark.parametrize("name", ["model.keras", pytest.param("model.h5", marks=pytest.mark.slow)])
def test_a_file_trains_as_it_was_compiled(tmp_path, name):
    model = network()
    if name.endswith(".keras"):  # only this format keeps the optimizer's state
        model.train_on_batch(X, Y)
    model.save(tmp_path / name)
    trainer = onnxcl.Trainer(tmp_path / name)
    trainer.step(X, Y)
    model.train_on_batch(X, Y)
    assert_alike(trainer.keras_model, model)


@pytest.mark.slow
def test_mobilenet_learns_from_a_folder_of_photos_first_frozen_and_then_partly_unfrozen(tmp_path):
    for n, image in enumerate(load_images()[0]):
        for name, tint in (("red", (1, 0.2, 0.2)), ("blue", (0.2, 0.2, 1))):
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(np.uint8((64 + 0.75 * image) * tint)).save(tmp_path / name / f"{n}.jpg")
    keras.utils.set_random_seed(0)
    options = {"image_size": (32, 32), "batch_size": 16, "validation_split": 0.25, "subset": "both", "seed": 1}
    training, validation = keras.utils.image_dataset_from_directory(tmp_path, **options)
    base = keras.applications.MobileNetV2((32, 32, 3), alpha=0.35, include_top=False, weights=None)
    # In place of pretraining. Without statistics of its own, an untrained MobileNet's features vanish; with them they
    # are chaotic, in Keras too, unless its activations mostly stay in their linear range.
    norms = [layer for layer in base.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in norms:
        layer.momentum = 0.0
        layer.beta.assign(np.full(layer.beta.shape, 3.0))
    base(np.concatenate([x for x, _ in training]) / 127.5 - 1, training=True)
    base.trainable = False
    x = inputs = keras.Input((32, 32, 3))
    for layer in (
        keras.layers.RandomFlip("horizontal"),
        keras.layers.RandomRotation(0.02),
        keras.layers.RandomZoom(0.05),
    ):
        x = layer(x)
    x = base(keras.applications.mobilenet_v2.preprocess_input(x), training=False)
    x = keras.layers.Dropout(0.2)(keras.layers.GlobalAveragePooling2D()(x))
    model = compiled(keras.Model(inputs, keras.layers.Dense(2, "softmax")(x - 3)), 0.003)
    trainer, first = onnxcl.Trainer(model, seed=0), base.get_weights()
    stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    frozen = trainer.fit(training, validation_data=validation, epochs=15, callbacks=[stopping], verbose=0)
    assert all(map(np.array_equal, base.get_weights(), first))
    assert frozen.history["loss"][-1] < frozen.history["loss"][0] / 2

    base.trainable = True
    for layer in [*base.layers[:-20], *norms]:
        layer.trainable = False
    compiled(model, 1e-4)
    start = frozen.epoch[-1] + 1
    options = {"validation_data": validation, "callbacks": [stopping], "verbose": 0}
    tuned = trainer.fit(training, initial_epoch=start, epochs=start + 5, **options)
    moved = {w.path for w, before in zip(base.weights, first, strict=True) if not np.array_equal(w.numpy(), before)}
    assert moved == {weight.path for weight in base.trainable_weights} != set()
    loss, accuracy = model.evaluate(validation, verbose=0)
    assert loss == pytest.approx(min(tuned.history["val_loss"]), rel=1e-2, abs=1e-4)
    assert accuracy >= 0.8


def test_a_save_that_fails_leaves_the_earlier_keras_file(tmp_path, monkeypatch):
    model, path = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), tmp_path / "model.keras"
    save_model(model, path)
    monkeypatch.setattr(keras.layers.Dense, "save_own_variables", lambda *_: fail())
    with pytest.raises(RuntimeError):
        save_model(model, path)
    np.testing.assert_array_equal(keras.saving.load_model(path).get_weights()[0], model.get_weights()[0])
