"""Rebuilds `data/`: `python -m onnxcl.models.train_demo FOLDER`, where FOLDER holds Fashion-MNIST's four .gz files.

Debian's package dataset-fashion-mnist has them.
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.typing import NDArray

from onnxcl.models import demo

_EPOCHS = 5
_BATCH = 128
_BUNDLED_IMAGES = 32


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())[header:], np.uint8)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)


def build() -> Any:
    x = image = keras.Input((28, 28, 1), name="image")
    x = layers.Rescaling(1 / 255, name="rescale")(x)
    for index, filters in enumerate((16, 32), start=1):
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False, name=f"conv{index}")(x)
        x = layers.BatchNormalization(momentum=0.9, name=f"norm{index}")(x)
        x = layers.ReLU(name=f"relu{index}")(x)
        x = layers.MaxPooling2D(name=f"pool{index}")(x)
    x = layers.Dense(64, activation="relu", name="hidden")(layers.Flatten(name="flatten")(x))
    x = layers.Dense(len(demo.CLASS_NAMES), activation="softmax", name="probabilities")(x)
    return keras.Model(image, x, name="fashion")


def main(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    images, labels = read_split(folder, "train")
    test_images, test_labels = read_split(folder, "t10k")

    model = build()
    rate = keras.optimizers.schedules.CosineDecay(3e-3, _EPOCHS * len(images) // _BATCH)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, labels, batch_size=_BATCH, epochs=_EPOCHS, verbose=2)
    print(f"test accuracy: {model.evaluate(test_images, test_labels, batch_size=500, verbose=0)[1]:.4f}")

    # A model that was never compiled is saved without the optimizer's state, which would triple the file.
    bare = build()
    bare.set_weights(model.get_weights())
    bare.save(demo.MODEL_PATH)
    # The first ones, not a flattering choice.
    np.savez_compressed(demo.IMAGES_PATH, images=test_images[:_BUNDLED_IMAGES], labels=test_labels[:_BUNDLED_IMAGES])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
