"""Tests on a local cluster. `test_ray.py` runs them, in an environment that keeps Ray from the network."""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, run_onnxruntime
from tests.training.small_models import Interrupt, assert_same_weights, classifier, points

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/ray.md").read_text(), re.DOTALL)
SETUP = {"loss": "cross_entropy", "optimizer": onnxcl.Adam(0.01), "seed": 1}
X, Y = points(49)  # in batches of 16, the last has a row for only one worker


@pytest.fixture(scope="module", autouse=True)
def ray():
    switches = [os.environ.get(name) for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")]
    assert switches == ["0", "0"] and (Path.home() / "ray_bootstrap_config.yaml").exists(), "run: make test-ray"
    import ray

    ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200_000_000)
    yield ray
    ray.shutdown()


def run_example(number, folder, monkeypatch):
    monkeypatch.chdir(folder)
    onnx.save(classifier(), folder / "model.onnx")
    names = {"x": X, "y": Y, "model_path": str(folder / "model.onnx")}
    exec(EXAMPLES[number], names)
    return names


def assert_scored(rows, column):
    rows = sorted(rows, key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(len(X)))
    assert_close([np.stack([row[column] for row in rows])], run_onnxruntime(classifier(), {"x": X}))


def assert_same_run(ours, theirs, *data, **arguments):
    histories = [trainer.fit(*data, verbose=0, **arguments).history for trainer in (ours, theirs)]
    assert histories[0] == {name: pytest.approx(values, rel=1e-4) for name, values in histories[1].items()}
    assert_close(ours.weights().values(), theirs.weights().values(), 1e-4)


def kill(ray, actor):
    os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)


def test_the_example_of_inference_gives_onnxruntimes_rows(tmp_path, monkeypatch):
    assert_scored(run_example(0, tmp_path, monkeypatch)["scored"], "scores")


def test_a_killed_predictor_loses_no_row(ray, tmp_path):
    class Doomed(onnxcl.RayPredictor):
        def __call__(self, batch):
            if 20 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    rows = ray.data.from_items([{"id": n, "x": row} for n, row in enumerate(X)], override_num_blocks=7)
    scored = rows.map_batches(
        Doomed,
        fn_constructor_args=[classifier().SerializeToString()],
        fn_constructor_kwargs={"devices": [0], "fallback": "error"},
        batch_size=7,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=0.5,
    )
    assert_scored(scored.take_all(), "y")
    assert (tmp_path / "killed").exists()


def test_actors_share_out_the_devices_and_a_replacement_gets_the_free_one(ray):
    def platform(actor):
        return ray.get(actor.__ray_call__.remote(lambda predictor: predictor.session.device.platform))

    platforms = ([*{device.platform for device in onnxcl.devices() if device.kind != "emulator"}] * 2)[:2]
    predictor = ray.remote(onnxcl.RayPredictor).options(max_restarts=1, max_task_retries=-1)
    actors = [predictor.remote(classifier().SerializeToString(), devices=platforms) for _ in range(2)]
    before = list(map(platform, actors))
    assert sorted(before) == sorted(platforms)
    kill(ray, actors[before.index(platforms[1])])
    assert list(map(platform, actors)) == before


def test_the_example_of_training_gives_a_single_trainers_model(tmp_path, monkeypatch):
    history = run_example(1, tmp_path, monkeypatch)["history"]
    single = onnxcl.Trainer(classifier(), **SETUP)
    assert history.history["loss"] == pytest.approx(single.fit(X, Y, 16, 3).history["loss"], rel=1e-4)
    assert_close(run_onnxruntime(onnx.load("trained.onnx"), {"x": X}), [single.predict(X)], 1e-4)


def test_uneven_shards_clipping_frozen_weights_and_bad_batches_are_as_in_one_process():
    setup = SETUP | {"optimizer": onnxcl.SGD(0.3, momentum=0.9, global_clipnorm=0.5), "frozen": "b1"}
    single, weights = onnxcl.Trainer(classifier(), **setup), np.linspace(0, 2, len(X))
    with onnxcl.RayTrainer(classifier(), workers=2, **setup) as trainer:
        assert_same_run(trainer, single, X, Y, batch_size=3, sample_weight=weights, validation_split=0.2)
        before = trainer.weights()
        with pytest.raises(onnxcl.InputError, match="out of range"):
            trainer.step(X[:3], np.array([0, 1, 7]))
        assert_same_weights(trainer, before)
        for each in (trainer, single):
            each.set_weights({"b1": np.ones(8, np.float32)})
        assert_same_run(trainer, single, X, Y, batch_size=3)


def test_training_outlives_a_worker_and_then_resumes_from_its_checkpoint(ray, tmp_path):
    single = onnxcl.Trainer(classifier(), **SETUP)
    single.fit(X, Y, 16, 4, verbose=0)
    with onnxcl.RayTrainer(classifier(), workers=2, actor_options={"max_restarts": 1}, **SETUP) as trainer:
        kills = [Interrupt("on_train_batch_end", step, lambda: kill(ray, trainer._pool._actors[1])) for step in (2, 10)]
        with pytest.raises(onnxcl.DeviceError, match="goes on from its checkpoint"):
            trainer.fit(X, Y, 16, 4, verbose=0, callbacks=kills, checkpoint=tmp_path)
        assert trainer.steps == 10
    with onnxcl.RayTrainer(classifier(), workers=2, **SETUP) as trainer:
        epochs = Interrupt("on_epoch_begin", 3, lambda: pytest.fail("It started again."))
        history = trainer.fit(X, Y, 16, 4, verbose=0, callbacks=[epochs], checkpoint=tmp_path)
    assert history.epoch == [0, 1, 2, 3]
    assert_close(trainer.weights().values(), single.weights().values(), 1e-4)


def test_more_workers_than_the_cluster_holds_are_refused():
    with pytest.raises(onnxcl.InputError, match="3 workers with num_cpus=1 do not fit"):
        onnxcl.RayTrainer(classifier(), workers=3, **SETUP).step(X, Y)


def test_a_keras_convolution_learns_and_measures_as_in_keras(ray):
    import keras

    def build():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Conv2D(3, 2, kernel_regularizer="l2"), keras.layers.Flatten()]
        model = keras.Sequential([keras.Input((4, 4, 2)), *layers, keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy", "precision"])
        return model

    x = np.random.default_rng(0).normal(size=(15, 4, 4, 2)).astype(np.float32)
    y, ours, theirs = np.float32(x[:, 0, 0, :1] > 0), build(), build()
    expected = theirs.fit(x, y, 5, 2, verbose=0, shuffle=False).history
    with onnxcl.RayTrainer(ours, workers=2) as trainer:
        history = trainer.fit(x, y, 5, 2, verbose=0, shuffle=False).history
        assert not ray.get(trainer._pool._actors[0].__ray_call__.remote(lambda _: "tensorflow" in sys.modules))
    assert history == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)


def test_a_summed_and_masked_loss_dropout_and_a_metric_that_keeps_a_maximum_are_as_in_keras():
    import keras

    from tests.training.test_data_parallel import Peak, network, sentences

    def build():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(11, 4, mask_zero=True), keras.layers.GRU(3, return_sequences=True)]
        return network((6,), *layers, keras.layers.Dropout(0.3), keras.layers.Dense(3, "softmax"), dtype="int32")

    ours, theirs, x = build(), build(), sentences()
    options = {"batch_size": 5, "sample_weight": np.linspace(0, 2, 10)[:, None], "shuffle": False, "verbose": 0}
    with onnxcl.RayTrainer(ours, workers=2) as trainer:
        for reduction in ("sum", "mean_with_sample_weight"):
            for model in (ours, theirs):
                model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(reduction=reduction), metrics=[Peak()])
            history, expected = (each.fit(x, x % 3, **options).history for each in (trainer, theirs))
            assert history == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}
            assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)
            assert len(trainer._pool._actors) == 2
            trainer.close()  # so the model that is compiled again must start them anew


def test_a_pytorch_module_learns_as_in_pytorch(ray):
    import torch

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))

    ours, theirs, x, y = build(), build(), torch.tensor(X[:16]), torch.tensor(Y[:16])
    with onnxcl.RayTrainer(ours, workers=2, loss="cross_entropy", optimizer=onnxcl.SGD(0.1)) as trainer:
        trainer.fit(x, y, 16, 2, verbose=0)
        assert not ray.get(trainer._pool._actors[0].__ray_call__.remote(lambda _: "torch" in sys.modules))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(theirs(x), y).backward()
        optimizer.step()
    assert_close(*([x.numpy() for x in module.state_dict().values()] for module in (ours, theirs)), 1e-4)


def test_a_keras_step_of_the_users_own_is_shared_or_refused_by_name():
    import keras
    import tensorflow as tf

    from tests.training.test_keras_steps import Adversarial

    class Noisy(keras.Sequential):
        def train_step(self, x):
            noise = keras.random.truncated_normal(tf.shape(x), seed=1) * keras.random.beta((), 2, 2, seed=2)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x + noise) - x) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"error": loss}

    def build():
        keras.utils.set_random_seed(0)
        model = Noisy([keras.Input((4,)), keras.layers.Dense(4, "tanh")])
        model.compile(keras.optimizers.Nadam(0.1))
        return model

    ours, theirs, options = build(), build(), {"batch_size": 7, "shuffle": False, "verbose": 0}
    with onnxcl.RayTrainer(ours, workers=2) as trainer:
        history, expected = (each.fit(X, **options).history for each in (trainer, theirs))
        assert len(trainer._pool._actors) == 2
    assert history["error"] == pytest.approx(np.float64(expected["error"]), rel=1e-4)
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)
    with pytest.raises(onnxcl.UnsupportedError, match="Workers share a train_step with one gradient"):
        onnxcl.RayTrainer(Adversarial(), workers=2).step(X)


@pytest.mark.parametrize("local", [False, True])
def test_batch_norm_is_the_whole_batchs_unless_it_is_local(local):
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("BatchNormalization", ["h", "gain", "bias", "mean", "variance"], ["y"], momentum=0.0),
    ]
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    weights = {"w": np.eye(4, dtype=np.float32), "gain": ones, "bias": zeros, "mean": zeros + 1, "variance": ones * 2}
    model = make_model(nodes, {"x": X}, constants=weights)
    with onnxcl.RayTrainer(
        model, workers=2, loss="squared_error", local_batch_norm=local, optimizer=onnxcl.SGD()
    ) as trainer:
        trainer.step(X[:8], X[:8])
        found = trainer.weights()
    variance = X[:8].reshape(2 if local else 1, -1, 4).var(1).mean(0)
    assert_close([found["mean"], found["variance"]], [X[:8].mean(0), variance])
