"""The programs in `examples/`, each trained for five steps by onnxcl and by Keras."""

import importlib
import pkgutil

import keras
import numpy as np
import pytest

import onnxcl
from tests.training import examples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Layer .* mask", "ignore:.*input ran out")]


class Recorder(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.steps = []

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append({name: float(value) for name, value in logs.items()})


def trained(example, fit_of):
    """The logs of each step and of the epoch, and how far each variable has moved."""
    keras.utils.set_random_seed(1)
    model, data, recorder = example.build(), example.dataset(np.random.default_rng(0)), Recorder()
    history = fit_of(model)(data, verbose=0, shuffle=False, callbacks=[recorder]).history
    logs = [*recorder.steps, {name: float(value) for name, (value,) in history.items()}]
    keras.utils.set_random_seed(1)
    fresh = example.build()
    if len(fresh.weights) < len(model.weights):
        fresh(next(iter(data))[0])
    pairs = zip(model.weights, fresh.weights, strict=True)
    return logs, [after.numpy() - before.numpy() for after, before in pairs]


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(examples.__path__)])
def test_an_example_trains_as_in_keras(name):
    example = importlib.import_module(f"{examples.__name__}.{name}")
    logs, updates = trained(example, lambda model: onnxcl.Trainer(model).fit)
    expected_logs, expected = trained(example, lambda model: model.fit)
    # Other noise changes a mean over 16,384 numbers by about a hundredth.
    of_logs, of_updates = (0.03, 0.03) if getattr(example, "IS_UNSEEDED", False) else (1e-4, 1e-3)
    assert len(logs) == 6
    assert logs == [pytest.approx(step, abs=of_logs) for step in expected_logs]
    largest = max(np.abs(update).max() for update in expected)
    assert largest > 0
    for ours, theirs in zip(updates, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=of_updates * largest)
