"""Steps, optimizers and layers that only a trace of the whole step can train, against Keras."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers
from ml_dtypes import bfloat16

import onnxcl
from tests.support import assert_close
from tests.training.small_models import Interrupt, assert_same_weights, points, press_control_c
from tests.training.test_data_parallel import assert_fits_as_keras, data_parallel
from tests.training.test_keras import assert_steps_match, classifier, equal_pair, rows

slow = pytest.mark.slow
X, Y = points(16)
QUIET = {"batch_size": 4, "shuffle": False, "verbose": 0}


def assert_fit_matches(make, x, y, tolerance=1e-5, callbacks=list, **options):
    def run(fit_of):
        keras.utils.set_random_seed(0)
        model = make()
        return model, fit_of(model)(x, y, epochs=2, callbacks=callbacks(), **options, **QUIET).history

    (ours, history), (theirs, expected) = run(lambda model: onnxcl.Trainer(model).fit), run(lambda model: model.fit)
    assert history == {name: pytest.approx(np.float64(x), abs=10 * tolerance) for name, x in expected.items()}
    for mine, reference in zip(ours.weights, theirs.weights, strict=True):
        np.testing.assert_allclose(mine.numpy(), reference.numpy(), 0, tolerance, err_msg=reference.path)
    return ours, theirs


class Adversarial(keras.Model):
    """It has no `call`, and its layers get their weights in the first step."""

    def __init__(self, noise=None):
        super().__init__()
        self.maker, self.judge, self.noise = layers.Dense(4), layers.Dense(1), noise
        self.score = keras.metrics.Mean(name="score")
        self.rivals = [optimizers.Adam(0.05), optimizers.SGD(0.05, momentum=0.5)]
        self.compile()

    @property
    def metrics(self):
        return [self.score]

    def train_step(self, x):
        with tf.GradientTape(persistent=True) as tape:
            made = self.maker(x if self.noise is None else x + self.noise(tf.shape(x)))
            score = ops.mean(self.judge(made) ** 2)
            losses = [-score, score]
        for optimizer, layer, loss in zip(self.rivals, (self.maker, self.judge), losses, strict=True):
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        self.score.update_state(score)
        return {"score": self.score.result()}

    def test_step(self, x):
        self.score.update_state(self.judge(x))
        return {"score": self.score.result()}


def test_steps_of_the_users_own_fit_and_validate_as_in_keras():
    ours, theirs = assert_fit_matches(Adversarial, X, None, validation_data=(X[:4],))
    for mine, reference in zip(ours.rivals, theirs.rivals, strict=True):
        for a, b in zip(mine.variables, reference.variables, strict=True):
            np.testing.assert_allclose(a.numpy(), b.numpy(), 1e-4, 1e-6)


@slow
@pytest.mark.parametrize("noise", [tf.random.normal, keras.random.normal, lambda shape: tf.random.gamma(shape, 0.5)])
def test_such_a_run_resumes_to_the_same_bits_with_its_unseeded_noise(noise, tmp_path):
    def run(checkpoint, *callbacks):
        keras.utils.set_random_seed(0)
        model = Adversarial(noise)
        history = onnxcl.Trainer(model, seed=2).fit(X, None, 4, 3, 0, list(callbacks), checkpoint=checkpoint).history
        return history, [x.numpy().tobytes() for x in (*model.weights, *model.rivals[0].variables)]

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, Interrupt("on_train_batch_end", 6, press_control_c))
    assert run(tmp_path) == run(None)


@slow
def test_what_an_optimizer_assigns_as_it_is_built_is_assigned_once():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    def make():
        model = Own([keras.Input((4,)), layers.Dense(1)])
        model.compile(Anchored(0.1), "mse")
        return model

    class Anchored(optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.anchor = self.add_variable_from_reference(variables[0], "anchor")
            self.anchor.assign(variables[0])

    model = make()
    start = model.get_weights()[0]
    onnxcl.Trainer(model).fit(X, X[:, :1], **QUIET)
    np.testing.assert_array_equal(model.optimizer.anchor.numpy(), start)


@slow
def test_a_loaded_checkpoint_reaches_optimizers_that_have_not_been_built(tmp_path):
    first, second = equal_pair(Adversarial)
    (trainer := onnxcl.Trainer(first)).fit(X, **QUIET)
    trainer.save_checkpoint(tmp_path)
    second.maker.build(X.shape)
    second.judge.build(X.shape)
    onnxcl.Trainer(second).load_checkpoint(tmp_path)
    for ours, theirs in zip(second.rivals, first.rivals, strict=True):
        assert [x.numpy().tolist() for x in ours.variables] == [x.numpy().tolist() for x in theirs.variables]


@pytest.mark.parametrize(
    ("version", "is_ours"), [(2, False), pytest.param(2, True, marks=slow), pytest.param(3, False, marks=slow)]
)
def test_a_stored_checkpoint_resumes_in_the_traced_optimizer(version, is_ours, tmp_path):
    """It is what one epoch of this left."""

    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.25), layers.Dense(2)])
        model.compile(optimizers.Adam(0.1, amsgrad=True), "mse")
        return model

    keras.utils.set_random_seed(0)
    ours = make()
    keras.utils.set_random_seed(0)
    theirs, x = make(), np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
    path = shutil.copy(Path(__file__).parents[1] / f"faults/stored/keras-checkpoint-{version}.safetensors", tmp_path)
    trainer = onnxcl.Trainer(ours, optimizer=onnxcl.Adam(0.1, amsgrad=True) if is_ours else None)
    history = trainer.fit(x, x[:, :2] ** 2, epochs=3, checkpoint=path, **QUIET).history
    assert history["loss"] == pytest.approx(theirs.fit(x, x[:, :2] ** 2, epochs=3, **QUIET).history["loss"], 1e-4)


@slow
def test_a_log_with_a_number_for_each_row_is_reported_as_their_mean():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data) | {"first": data[0][:, 0]}

    model = Own([keras.Input((4,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    assert onnxcl.Trainer(model).fit(X, X[:, :1], **QUIET).history["first"] == [pytest.approx(X[-4:, 0].mean())]


@slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("MixUp", "CutMix", "RandomPerspective", "Equalization")),
        ("RandomElasticTransform", {"scale": (0.9, 1.0)}),
        (
            "RandomElasticTransform",
            {"interpolation": "nearest", "fill_mode": "constant", "data_format": "channels_first"},
        ),
        ("AugMix", {"num_chains": 1, "chain_depth": 1}),
    ],
)
def test_augmentation_in_a_step_draws_what_keras_draws(kind, options):
    shape = (1, 24, 50) if "data_format" in options else (24, 50, 1) if "Elastic" in kind else (8, 8, 3)

    class Augmented(keras.Sequential):
        def train_step(self, data):
            changed = self.augment({"images": data[0], "labels": data[1]}, training=True)
            return super().train_step((changed["images"] / 255, changed["labels"]))

    def make():
        model = Augmented([keras.Input(shape), layers.Flatten(), layers.Dense(4)])
        vars(model)["augment"] = getattr(layers, kind)(**options)  # Sequential would take it for its next layer
        model.compile(optimizers.SGD(0.001), "mse")
        return model

    assert_fit_matches(make, np.float32(np.random.default_rng(0).integers(0, 256, (4, *shape))), X[:4])


@pytest.mark.parametrize("rank", [2, pytest.param(1, marks=slow), pytest.param(3, marks=slow)])
def test_grouped_convolutions_train_though_only_xla_runs_them_in_tensorflow(rank):
    def make():
        convolution = getattr(layers, f"Conv{rank}D")(4, 3, groups=2)
        model = keras.Sequential([keras.Input(x.shape[1:]), convolution, layers.Flatten(), layers.Dense(1)])
        model.compile(optimizers.SGD(0.05), "mse")
        return model

    x = np.random.default_rng(0).standard_normal((16, *[4] * rank, 4), np.float32)
    assert_fit_matches(make, x, X[:, :1])


class Guarded(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((3, 1))

    def call(self, x):
        def both():
            return tf.gather(self.table, x) + tf.gather_nd(2 * self.table, x[:, None])

        return ops.cond(ops.max(x) < 3, both, lambda: tf.gather(self.table, x % 3))


def test_a_side_that_is_not_taken_may_have_indices_out_of_range():
    def make():
        model = keras.Sequential([keras.Input((), dtype="int32"), Guarded()])
        model.compile(optimizers.SGD(0.05), "mse")
        return model

    assert_fit_matches(make, np.int32([0, 1, 2, 1, 0, 8, 2, 1]), X[:8, :1])


def test_workers_refuse_a_step_with_several_gradients():
    with pytest.raises(onnxcl.UnsupportedError, match="Workers share a train_step with one gradient"):
        data_parallel(Adversarial())[0].step(X)


@slow
def test_workers_share_a_step_of_the_users_own_with_any_optimizer():
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = ops.mean(self(data[0]) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"energy": loss}

    def make():
        model = Own([keras.Input((4,)), layers.Dense(3, "tanh")])
        model.compile(optimizers.Nadam(0.1, gradient_accumulation_steps=2))
        return model

    assert assert_fits_as_keras(make, X[:15], Y[:15]).has_gradients


BUILT_IN = sorted(
    name
    for name, kind in vars(optimizers).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer", "OptimizerMap")
)


@slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_optimizer_steps_as_in_keras(name):
    def make():
        model = classifier((5,), layers.Dense(4), optimizer=getattr(optimizers, name)(0.05), metrics=())
        model.optimizer.build(model.trainable_weights)  # or Keras would repeat in each step what that assigns
        return model

    assert_steps_match(make, rows)


def test_accumulation_averages_constraints_and_loss_scaling_are_as_in_keras():
    def make():
        inner = optimizers.SGD(0.5, gradient_accumulation_steps=2, use_ema=True, ema_overwrite_frequency=3)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, kernel_constraint="non_neg")])
        model.compile(optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=3), "mae")
        return model

    ours, theirs = assert_fit_matches(make, X, X[:, :1])
    assert ours.optimizer.dynamic_scale.numpy() == theirs.optimizer.dynamic_scale.numpy() == 2**17


@slow
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_averaged_weights_are_swapped_in_for_validation(swap_on_epoch):
    def make():
        return classifier((4,), optimizer=optimizers.SGD(0.5, use_ema=True, ema_momentum=0.7))

    assert_fit_matches(
        make, X, Y, callbacks=lambda: [keras.callbacks.SwapEMAWeights(swap_on_epoch)], validation_split=0.25
    )


@slow
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 2e-3), ("mixed_bfloat16", 2e-2)])
def test_a_mixed_policy_trains_float32_weights_as_in_keras(policy, tolerance):
    def make():
        keras.mixed_precision.set_global_policy(policy)
        try:
            body = [
                layers.Reshape((2, 2, 1)),
                layers.Conv2D(4, 2, padding="same", use_bias=False),
                layers.BatchNormalization(),
                layers.Activation("tanh"),
                layers.Flatten(),
                layers.Dropout(0.2),
            ]
            model = keras.Sequential([keras.Input((4,)), *body, layers.Dense(3), layers.Softmax(dtype="float32")])
            # At the default scale TensorFlow overflows and skips steps, in gradients of weights, which we never round.
            model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(0.05), 256.0), "sparse_categorical_crossentropy")
        finally:
            keras.mixed_precision.set_global_policy("float32")
        return model

    ours, _ = assert_fit_matches(make, X, Y, tolerance)
    assert {weight.dtype for weight in ours.weights} == {"float32"}


@slow
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 2e-3), ("mixed_bfloat16", 2e-2)])
def test_a_mixed_policy_trains_recurrent_layers_and_sigmoids(policy, tolerance):
    def make():
        body = [layers.LSTM(8, dtype=policy), layers.Dense(8, "sigmoid", dtype=policy), layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,)), layers.RepeatVector(5), *body])
        model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(0.5), 256.0), "sparse_categorical_crossentropy")
        return model

    assert_fit_matches(make, X, Y, tolerance)


@slow
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 2e-3), ("mixed_bfloat16", 2e-2)])
def test_the_last_layer_may_have_a_mixed_policy_too(policy, tolerance):
    def make():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(4, dtype=policy)])
        model.compile(optimizers.SGD(0.1), "mse", metrics=["mae"], auto_scale_loss=False)
        return model

    ours, theirs = assert_fit_matches(make, X, X, tolerance)
    found, expected = onnxcl.Trainer(ours).predict(X), theirs.predict(X, verbose=0)
    np.testing.assert_allclose(np.float32(found), np.float32(expected), 0, 5 * tolerance)


@slow
def test_only_the_layers_with_a_mixed_policy_round():
    def trainer(*policies, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((16,)), *(layers.Dense(16, dtype=policy) for policy in policies)])
        model.compile("sgd", "mse")
        return onnxcl.Trainer(model, **options)

    x = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    mixed = trainer("mixed_bfloat16", "float32")
    first, _, second, _ = mixed.weights().values()
    hidden = (np.float32(x.astype(bfloat16)) @ np.float32(first.astype(bfloat16))).astype(bfloat16)
    np.testing.assert_allclose(mixed.predict(x), np.float32(hidden) @ second, 0, 1e-5)
    with pytest.raises(onnxcl.InputError, match="mixed_bfloat16, so it cannot train in fp16"):
        trainer("mixed_bfloat16", precision="fp16")


@slow
def test_a_step_with_two_optimizers_gets_a_loss_scale_and_skips_both_updates(tmp_path):
    def start(precision):
        keras.utils.set_random_seed(0)
        model = Adversarial()
        model.maker, model.rivals[1].learning_rate = layers.Dense(8), 1e-7
        return onnxcl.Trainer(model, precision=precision)

    x = np.tile(X, 2) * 300
    mixed, exact = start("fp16"), start("fp32")
    losses = [float(mixed.step(x)) for _ in range(12)]
    taken = int(mixed.keras_model.rivals[0].iterations.numpy())
    assert 0 < taken < 12 and losses[0] == losses[1] and mixed.keras_model.rivals[1].iterations.numpy() == taken
    mixed.save_checkpoint(tmp_path)
    (resumed := start("fp16")).step(x)
    resumed.load_checkpoint(tmp_path)
    assert float(resumed.step(x)) == float(mixed.step(x))
    assert_same_weights(resumed, mixed)
    first = exact.gradients(x)
    assert_close(start("fp16").gradients(x).values(), first.values(), 3e-3)


@slow
def test_a_step_whose_gradients_overflow_is_skipped_and_halves_the_scale():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, dtype="mixed_float16")])
    model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(0.1), initial_scale=2.0**126), "mse")
    start, trainer = model.get_weights(), onnxcl.Trainer(model)
    assert np.isfinite(float(trainer.step(X, X[:, :1] + 99)))
    assert all(map(np.array_equal, trainer.keras_model.get_weights(), start))
    assert model.optimizer.dynamic_scale.numpy() == 2.0**125


def test_gradients_come_without_the_scale_of_the_loss():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    model.compile(optimizers.SGD(loss_scale_factor=8.0), "mse")
    (gradient,) = onnxcl.Trainer(model).gradients(X, X[:, :1]).values()
    np.testing.assert_allclose(gradient, 2 * X.T @ (X @ model.get_weights()[0] - X[:, :1]) / len(X), 1e-4, 1e-6)


def test_our_optimizer_replaces_the_models_own_and_may_follow_any_schedule():
    ours, theirs = equal_pair(lambda: classifier((4,), optimizer=optimizers.SGD(1.0, momentum=0.5), metrics=()))
    trainer = onnxcl.Trainer(ours, optimizer=onnxcl.SGD(lambda step: 0.5 if step else 0.25, momentum=0.5))
    for rate in (0.25, 0.5):
        theirs.optimizer.learning_rate = rate
        theirs.train_on_batch(X, Y)
        trainer.step(X, Y)
    np.testing.assert_allclose(trainer.keras_model.get_weights()[0], theirs.get_weights()[0], atol=1e-6)
    assert not ours.optimizer.built
    with pytest.raises(onnxcl.InputError, match=r"does not use self\.optimizer"):
        onnxcl.Trainer(Adversarial(), optimizer=onnxcl.SGD()).step(X)


def test_strings_are_looked_up_on_the_host_in_every_mode():
    def make():
        lookup = layers.StringLookup(vocabulary=["a", "bb"], output_mode="one_hot")
        return classifier((1,), lookup, dtype="string", metrics=())

    words = np.array([["a"], ["bb"], ["ccc"], ["a"]])
    ours, theirs = equal_pair(make)
    trainer = onnxcl.Trainer(ours)
    history = trainer.fit(words, Y[:4], validation_data=(words, Y[:4]), **QUIET).history
    loss = theirs.train_on_batch(tf.constant(words), Y[:4])
    theirs.reset_metrics()  # which Keras 3.10 leaves to the caller
    assert history == {
        "loss": [pytest.approx(loss)],
        "val_loss": [pytest.approx(theirs.test_on_batch(tf.constant(words), Y[:4]), 1e-5)],
    }
    np.testing.assert_allclose(trainer.predict(words), theirs(tf.constant(words)), atol=1e-6)


def test_a_lookup_of_what_weights_compute_is_refused():
    lookup = layers.IntegerLookup(vocabulary=[1, 2], output_mode="one_hot")
    model = classifier((4,), layers.Dense(1), layers.Lambda(lambda x: ops.cast(x, "int64")), lookup)
    with pytest.raises(onnxcl.UnsupportedError, match="only at the start of a model"):
        onnxcl.Trainer(model).step(X, Y)
