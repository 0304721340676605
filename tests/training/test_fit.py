import json
import re
import sys
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
from PIL import Image

import onnxcl
from onnxcl.training.batches import batches_of
from tests.support import run_onnxruntime
from tests.training.small_models import assert_same_weights, classifier, new_trainer, points

X, Y = points()


def stepped(batches):
    trainer = new_trainer()
    for batch in batches:
        trainer.step(*batch)
    return trainer


def slices(*arrays, size=16):
    return [tuple(array[at : at + size] for array in arrays) for at in range(0, len(arrays[0]), size)]


def reference_logs(model, x, y):
    (logits,) = run_onnxruntime(model, {"x": x})
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y]
    return {"loss": losses.mean(), "accuracy": (logits.argmax(1) == y).mean()}


def test_epochs_in_order_are_steps_on_slices_with_a_short_last_one():
    trainer = new_trainer()
    history = trainer.fit(X, Y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(trainer, stepped(slices(X, Y) * 2))
    assert (trainer.steps, history.epoch, list(history.history)) == (8, [0, 1], ["loss", "accuracy"])


def test_evaluation_weighs_a_short_batch_by_its_size_and_agrees_with_the_export():
    trainer = new_trainer()
    history = trainer.fit(X, Y, batch_size=16, epochs=3, validation_split=0.2, verbose=0)
    model = trainer.export()
    assert trainer.evaluate(X, Y, batch_size=16) == pytest.approx(reference_logs(model, X, Y), rel=1e-5)
    held_out = {name: history.history[f"val_{name}"][-1] for name in ("loss", "accuracy")}
    assert held_out == pytest.approx(reference_logs(model, X[40:], Y[40:]), rel=1e-5)
    np.testing.assert_allclose(trainer.predict(X, 16), run_onnxruntime(model, {"x": X})[0], atol=1e-5)


def test_a_seed_decides_the_order_and_the_dropout():
    whole, halves, other = new_trainer(dropout=0.3), new_trainer(dropout=0.3), new_trainer(dropout=0.3, seed=2)
    for trainer, epochs in ((whole, 2), (halves, 1), (halves, 1), (other, 2)):
        trainer.fit(X, Y, batch_size=25, epochs=epochs, verbose=0)
    assert_same_weights(whole, halves)
    assert not np.array_equal(whole.weights()["w1"], other.weights()["w1"])


def test_a_shuffle_keeps_the_rows_of_a_nest_together_and_takes_each_once():
    rows = np.arange(10)
    lap = list(batches_of({"a": rows, "b": [rows * 2, rows * 3]}, list(range(10)), batch_size=4).lap(order=[1]))
    taken = np.concatenate([batch.y for batch in lap])
    assert sorted(taken) == list(rows) != list(taken)
    assert all((b.x["a"] == b.y).all() and (b.x["b"][1] == 3 * b.y).all() for b in lap)


def test_class_weights_are_sample_weights():
    trainer = new_trainer()
    trainer.fit(X, Y, batch_size=16, shuffle=False, class_weight={0: 3, 2: 0.5}, verbose=0)
    assert_same_weights(trainer, stepped(slices(X, Y, np.float32([3, 1, 0.5])[Y])))


def test_epochs_of_so_many_steps_run_on_through_the_data():
    trainer, batches = new_trainer(), slices(X, Y)
    history = trainer.fit(batches, epochs=4, initial_epoch=1, steps_per_epoch=3, verbose=0)
    assert history.epoch == [1, 2, 3]
    assert_same_weights(trainer, stepped((batches * 3)[:9]))


def test_a_generator_that_runs_dry_is_an_error_that_keeps_its_steps():
    trainer = new_trainer()
    with pytest.raises(onnxcl.InputError, match="only once"):
        trainer.fit(iter(slices(X, Y)), epochs=2, verbose=0)
    assert_same_weights(trainer, stepped(slices(X, Y)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X, "y": Y[:40]}, "x has 50, y has 40"),
        ({"x": X[:0], "y": Y[:0]}, "no samples"),
        ({"x": None}, "no data"),
        ({"x": "data.npz"}, "load_dataset"),
        ({"x": X, "y": Y, "batch_size": 0}, "batch_size"),
        ({"x": X, "y": Y, "epochs": 1.5}, "epochs"),
        ({"x": X, "y": Y, "validation_split": 20}, "fraction"),
        ({"x": X, "y": Y, "validation_data": (X, Y, None, None)}, "4 parts"),
        ({"x": X, "y": Y, "class_weight": [1, 2]}, "map class numbers"),
        ({"x": X, "y": Y, "class_weight": {0: 2}, "sample_weight": Y}, "Both"),
        ({"x": X, "y": Y, "callbacks": [onnxcl.EarlyStopping]}, "not a callback"),
        ({"x": X, "y": Y, "callbacks": [onnxcl.EarlyStopping()]}, "no validation data"),
        ({"x": slices(X, Y), "validation_split": 0.2}, "needs arrays"),
        ({"x": iter(slices(X)), "y": Y}, "hold the targets"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, message):
    trainer = new_trainer()
    with pytest.raises(onnxcl.InputError, match=message):
        trainer.fit(**arguments, verbose=0)
    assert trainer.steps == 0


def test_a_label_out_of_range_is_an_error_that_leaves_no_trace_in_the_weights():
    trainer = new_trainer()
    with pytest.raises(onnxcl.InputError, match=r"Step 1 of epoch 1 .* out of range"):
        trainer.fit(X, Y + 1, batch_size=16, verbose=0)
    with pytest.raises(onnxcl.InputError, match="out of range"):
        trainer.evaluate(X, Y + 1, batch_size=10)
    assert_same_weights(trainer, new_trainer())


def test_progress_goes_to_stderr(capsys):
    history = new_trainer().fit(X, Y, batch_size=25, epochs=2)
    out, err = capsys.readouterr()
    assert not out
    assert [line.split()[:2] for line in err.splitlines()] == [["Epoch", "1/2"], ["Epoch", "2/2"]]
    assert f"loss {history.history['loss'][1]:.4g}" in err


@pytest.mark.parametrize(("verbose", "has_bar"), [(1, True), (2, False)])
def test_a_terminal_gets_a_bar_that_gives_way_to_each_epochs_line(capsys, monkeypatch, verbose, has_bar):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    new_trainer().fit(X, Y, batch_size=10, epochs=2, verbose=verbose)
    out, err = capsys.readouterr()
    assert not out
    assert bool(re.search(r"Epoch 2/2 .* 1/5  loss \d", err)) == has_bar
    erase_line = "\x1b[2K"
    assert re.fullmatch(r"Epoch 2/2  [\d.]+ s  loss .*", err.splitlines()[-1].rpartition(erase_line)[2])


def test_a_long_epoch_logs_its_progress_where_there_is_no_terminal(capsys, monkeypatch):
    monkeypatch.setattr("onnxcl.training.fit.display._LOG_SECONDS", 0)
    new_trainer().fit(X, Y, batch_size=25)
    first, second, _ = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"Epoch 1/1 1/2  loss [\d.]+", first)
    assert re.fullmatch(r"Epoch 1/1 2/2  loss [\d.]+  0.0 s left  \S+ m?s/step", second)


def test_the_history_is_saved_and_drawn_with_the_epochs_that_were_validated(tmp_path):
    history = new_trainer().fit(X, Y, 25, epochs=4, validation_data=(X, Y), validation_freq=2, verbose=0)
    history.save(tmp_path / "history.json")
    stored, (second, fourth) = json.loads((tmp_path / "history.json").read_text()), history.history["val_loss"]
    assert (stored["version"], stored["epoch"]) == (1, [0, 1, 2, 3])
    assert stored["history"]["val_loss"] == [None, second, None, fourth]
    history.plot(tmp_path / "curves.svg", "<A & B>")
    drawing = ElementTree.parse(tmp_path / "curves.svg").getroot()
    assert len(drawing.findall(".//{*}g[@clip-path]/{*}use")) == 2 * (4 + 2)  # the dots
    assert {"<A & B>", "loss", "accuracy"} <= {text.text for text in drawing.findall(".//{*}text")}
    history.plot(tmp_path / "curves.png")
    assert len(Image.open(tmp_path / "curves.png").getcolors(2**24)) > 3


class Scripted(onnxcl.Callback):
    """Gives later callbacks a made-up score, and notes the weights of each epoch."""

    def __init__(self, scores):
        self.scores, self.weights = scores, []

    def on_epoch_end(self, epoch, logs):
        logs["score"] = self.scores[epoch]
        self.weights.append(self.trainer.weights())


def test_the_best_weights_are_saved_and_restored(tmp_path):
    trainer, script = new_trainer(), Scripted([1, 3, 2, 3, 9])
    callbacks = [
        script,
        onnxcl.EarlyStopping("score", patience=2, restore_best_weights=True),
        onnxcl.ModelCheckpoint(tmp_path / "{epoch}.onnx", "score", save_best_only=True),
    ]
    assert trainer.fit(X, Y, 25, epochs=5, callbacks=callbacks, verbose=0).epoch == [0, 1, 2, 3]
    assert_same_weights(trainer, script.weights[1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.onnx", "2.onnx"]
    assert_same_weights(onnxcl.Trainer(tmp_path / "2.onnx"), script.weights[1])


def test_a_plateau_cannot_lower_a_schedule():
    trainer = onnxcl.Trainer(classifier(), loss="cross_entropy", optimizer=onnxcl.SGD(lambda step: 0.1))
    with pytest.raises(onnxcl.InputError, match="schedule"):
        trainer.fit(X, Y, callbacks=[onnxcl.ReduceLROnPlateau("loss")], verbose=0)
