"""Rebuilds `data/`: `python -m onnxcl.models.train_demo FOLDER`, where FOLDER holds Fashion-MNIST's four .gz files.

Debian's package dataset-fashion-mnist has them.
"""

import argparse
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from onnxcl.data.idx import read_pair
from onnxcl.models import demo

_EPOCHS = 5
_BATCH = 128
_BUNDLED_IMAGES = 32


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
    images, labels = read_pair(folder / "train-images-idx3-ubyte.gz")
    test_images, test_labels = read_pair(folder / "t10k-images-idx3-ubyte.gz")
    images, test_images = images[..., None], test_images[..., None]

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
