"""VGG16 and ResNet18 in their usual forms for 32 × 32 images, as Keras models that give logits."""

from typing import Any

import keras
from keras import layers


def vgg16(channels: int = 3, classes: int = 10) -> Any:
    """Thirteen convolutions with batch norm, and one dense layer on the single pixel that is left."""
    x = image = keras.Input((32, 32, channels), name="image")
    for stage, (filters, depth) in enumerate(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), start=1):
        for index in range(1, depth + 1):
            name = f"stage{stage}_{index}"
            x = layers.ReLU(name=f"{name}_relu")(_conv_norm(x, filters, 3, 1, name))
        x = layers.MaxPooling2D(name=f"stage{stage}_pool")(x)
    x = layers.Flatten(name="flatten")(x)
    return keras.Model(image, layers.Dense(classes, name="logits")(x), name="vgg16_32")


def resnet18(channels: int = 3, classes: int = 10) -> Any:
    """The stem is one 3 × 3 convolution without pooling, since the image is small already."""
    image = keras.Input((32, 32, channels), name="image")
    x = layers.ReLU(name="stem_relu")(_conv_norm(image, 64, 3, 1, "stem"))
    for stage, filters in enumerate((64, 128, 256, 512), start=1):
        x = _basic_block(x, filters, 1 if stage == 1 else 2, f"stage{stage}_block1")
        x = _basic_block(x, filters, 1, f"stage{stage}_block2")
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return keras.Model(image, layers.Dense(classes, name="logits")(x), name="resnet18_32")


def _basic_block(x: Any, filters: int, stride: int, name: str) -> Any:
    shortcut = x if stride == 1 else _conv_norm(x, filters, 1, stride, f"{name}_shortcut")
    x = layers.ReLU(name=f"{name}_1_relu")(_conv_norm(x, filters, 3, stride, f"{name}_1"))
    x = _conv_norm(x, filters, 3, 1, f"{name}_2")
    return layers.ReLU(name=f"{name}_relu")(layers.Add(name=f"{name}_add")([x, shortcut]))


def _conv_norm(x: Any, filters: int, size: int, stride: int, name: str) -> Any:
    x = layers.Conv2D(
        filters, size, stride, padding="same", use_bias=False, kernel_initializer="he_normal", name=f"{name}_conv"
    )(x)
    # Keras's default of 0.99 leaves the statistics far behind the weights in a short run.
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}_norm")(x)
