"""Keras 2's activations that Keras 3 has changed, under names that it will not take for its own when they are saved."""

from typing import Any

import keras


def keras2_hard_sigmoid(x: Any) -> Any:
    """Keras 3's slope is a sixth."""
    return keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)
