"""The demo's model and images: a small Keras network trained on Fashion-MNIST. `data/README.md` has the credit."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MODEL_PATH = Path(__file__).parent / "data" / "fashion.keras"
IMAGES_PATH = MODEL_PATH.with_name("fashion-images.npz")
CLASS_NAMES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def load_images() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Test images as the model takes them, (count, 28, 28, 1) from 0 to 255, and their indices into `CLASS_NAMES`."""
    with np.load(IMAGES_PATH) as stored:
        return stored["images"].astype(np.float32), stored["labels"].astype(np.int64)
