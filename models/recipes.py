"""The reference recipes on Fashion-MNIST: `python -m onnxcl.models.recipes vgg16`, or `resnet18`."""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from onnxcl.data.idx import find_idx, read_pair
from onnxcl.data.preprocessing import Framing, Preprocessing, Scaling
from onnxcl.errors import Error, InputError
from onnxcl.graph.dtypes import Data
from onnxcl.graph.tiles import Precision
from onnxcl.models.demo import CLASS_NAMES
from onnxcl.models.untrained import untrained_network
from onnxcl.storage.writing import check_destination
from onnxcl.training.fit.callbacks import Callback, Logs
from onnxcl.training.fit.display import describe
from onnxcl.training.fit.history import History
from onnxcl.training.optimizers import SGD, Adam
from onnxcl.training.trainer import Trainer


@dataclass(frozen=True)
class TrainingRecipe:
    network: str
    optimizer: SGD | Adam
    batch: int
    epochs: int


RECIPES = {
    "vgg16": TrainingRecipe("vgg16-32", SGD(0.01, momentum=0.9), batch=64, epochs=10),
    "resnet18": TrainingRecipe("resnet18-32", Adam(0.0001), batch=32, epochs=20),
}
MEAN, DEVIATION = 0.2860, 0.3530  # of the training images, whose pixels run from 0 to 1
_PREPROCESSING = Preprocessing(Scaling(255, (MEAN,), (DEVIATION,)), Framing((28, 28), crop=(32, 32)))
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
_TEST_BATCH = 500


def load_part(folder: Path, part: str) -> tuple[Data, Data]:
    """The "train" or "t10k" images, padded with black to 32 × 32 and standardised, and their labels."""
    files = find_idx(folder) if folder.is_dir() else {}
    if f"{part}-" not in files:
        raise InputError(
            f"There is no {part}-images-idx3-ubyte in '{folder}'. Give --data a folder with Fashion-MNIST's four IDX "
            "files, or install Debian's dataset-fashion-mnist."
        )
    images, labels = read_pair(files[f"{part}-"])
    if images.dtype != np.uint8 or images.shape != (len(labels), 28, 28):
        raise InputError(f"'{files[f'{part}-']}' does not hold a 28 × 28 image of bytes for each label.")
    pixels = np.pad(images, ((0, 0), (2, 2), (2, 2)))[..., None].astype(np.float32)
    pixels *= 1 / 255 / DEVIATION
    pixels -= MEAN / DEVIATION
    return pixels, labels.astype(np.int32)


def train(recipe: TrainingRecipe, data: Path, out: Path, device: str | None, precision: str, seed: int) -> History:
    """Leaves NETWORK.history.json, NETWORK.png and NETWORK.onnx in `out`."""
    stem = out / recipe.network
    (x, y), test = load_part(data, "train"), load_part(data, "t10k")
    check_destination(record := stem.with_suffix(".history.json"), make_folder=True)
    whole = len(x) // recipe.batch * recipe.batch or len(x)  # a short last batch would need kernels of its own
    steps, peak = math.ceil(whole / recipe.batch) * recipe.epochs, recipe.optimizer.learning_rate
    assert isinstance(peak, float)
    # At a constant rate, the test accuracy swings by a few points from one epoch to the next.
    optimizer = replace(recipe.optimizer, learning_rate=lambda step: peak * (1 + math.cos(math.pi * step / steps)) / 2)
    model = untrained_network(recipe.network, seed)
    trainer = Trainer(model, device, precision, seed, loss="cross_entropy", optimizer=optimizer)
    print(f"Training {recipe.network} on {trainer.device.name} in {precision}.", file=sys.stderr)
    history = trainer.fit(
        x[:whole],
        y[:whole],
        recipe.batch,
        recipe.epochs,
        callbacks=[_Record(record)],
        validation_data=test,
        validation_batch_size=_TEST_BATCH,
    )
    history.save(record)
    history.plot(stem.with_suffix(".png"), f"{recipe.network} on Fashion-MNIST")
    trainer.export(stem.with_suffix(".onnx"), classes=CLASS_NAMES, preprocess=_PREPROCESSING.text)
    return history


class _Record(Callback):
    """So that a run that is cut short leaves its history."""

    def __init__(self, path: Path) -> None:
        self._path, self._history, self._began = path, History(), 0.0

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._began = time.monotonic()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._history.epoch.append(epoch)
        self._history.logs.append(dict(logs))
        self._history.seconds.append(time.monotonic() - self._began)
        self._history.save(self._path)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m onnxcl.models.recipes", description="Train on Fashion-MNIST.")
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--data", type=Path, default=_DEBIAN, help="the folder of IDX files (%(default)s)")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the history, the plot and the model")
    parser.add_argument("--device", help="as for onnxcl run")
    parser.add_argument("--precision", choices=get_args(Precision), default="fp32")
    parser.add_argument("--epochs", type=int, help="else the recipe's; the rate decays to zero over them")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(arguments)
    if given.seed < 0 or (given.epochs is not None and given.epochs < 1):
        parser.error("--epochs must be at least 1, and --seed at least 0")
    recipe = RECIPES[given.recipe]
    recipe = replace(recipe, epochs=given.epochs or recipe.epochs)
    try:
        history = train(recipe, given.data, given.out, given.device, given.precision, given.seed)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{describe(history.logs[-1])}\nTrained for {sum(history.seconds):.1f} s, and wrote to '{given.out}'.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
