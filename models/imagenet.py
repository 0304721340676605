"""ResNet50 (v1.5) and MobileNetV2 for 224 × 224 images, as Keras models that give logits.

Unlike Keras's applications they pad evenly, as torchvision's do, so that PyTorch needs no padded copies.
"""

from typing import Any

import keras
from keras import initializers, layers

_CLASSES = 1000
# A deep stack of centred ReLUs and full-sized branches is chaotic: the losses of correct runtimes would drift apart.
_SHIFT, _BRANCH_GAIN = 1.0, 0.25
# Each stage's expansion, channels, blocks and first stride.
_MOBILE_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def resnet50() -> Any:
    image = keras.Input((224, 224, 3), name="image")
    x = layers.ReLU(name="stem_relu")(_conv_norm(image, 64, 7, 2, "stem"))
    x = layers.MaxPooling2D(3, 2, name="stem_pool")(layers.ZeroPadding2D(1, name="stem_pool_pad")(x))
    for stage, (filters, depth) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), start=1):
        for block in range(1, depth + 1):
            x = _bottleneck(x, filters, 2 if stage > 1 and block == 1 else 1, f"s{stage}b{block}")
    return _classifier(image, x, "resnet50")


def mobilenetv2() -> Any:
    image = keras.Input((224, 224, 3), name="image")
    x = layers.ReLU(6, name="stem_relu")(_conv_norm(image, 32, 3, 2, "stem"))
    for stage, (expansion, filters, depth, stride) in enumerate(_MOBILE_STAGES, start=1):
        for block in range(1, depth + 1):
            x = _inverted_residual(x, expansion, filters, stride if block == 1 else 1, f"s{stage}b{block}")
    return _classifier(image, layers.ReLU(6, name="top_relu")(_conv_norm(x, 1280, 1, 1, "top")), "mobilenetv2")


def _bottleneck(x: Any, filters: int, stride: int, name: str) -> Any:
    shortcut = x if x.shape[-1] == 4 * filters else _conv_norm(x, 4 * filters, 1, stride, f"{name}_0", shift=0)
    x = layers.ReLU(name=f"{name}_1_relu")(_conv_norm(x, filters, 1, 1, f"{name}_1"))
    x = layers.ReLU(name=f"{name}_2_relu")(_conv_norm(x, filters, 3, stride, f"{name}_2"))
    x = _conv_norm(x, 4 * filters, 1, 1, f"{name}_3", _BRANCH_GAIN, shift=0)
    return layers.ReLU(name=f"{name}_relu")(layers.Add(name=f"{name}_add")([x, shortcut]))


def _inverted_residual(x: Any, expansion: int, filters: int, stride: int, name: str) -> Any:
    shortcut, channels = x, x.shape[-1]
    if expansion > 1:
        x = layers.ReLU(6, name=f"{name}_1_relu")(_conv_norm(x, expansion * channels, 1, 1, f"{name}_1"))
    x = layers.ReLU(6, name=f"{name}_2_relu")(_conv_norm(x, None, 3, stride, f"{name}_2"))
    if channels != filters:
        return _conv_norm(x, filters, 1, 1, f"{name}_3", shift=0)
    return layers.Add(name=f"{name}_add")([_conv_norm(x, filters, 1, 1, f"{name}_3", _BRANCH_GAIN, shift=0), shortcut])


def _classifier(image: Any, x: Any, name: str) -> Any:
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return keras.Model(image, layers.Dense(_CLASSES, name="logits")(x), name=name)


def _conv_norm(
    x: Any, filters: int | None, size: int, stride: int, name: str, gain: float = 1, shift: float = _SHIFT
) -> Any:
    """Without `filters`, the convolution is depthwise."""
    is_padded = stride > 1 and size > 1  # "same" would pad the far ends more
    if is_padded:
        x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
    options = {"strides": stride, "padding": "valid" if is_padded else "same", "use_bias": False, "name": name}
    if filters is None:
        x = layers.DepthwiseConv2D(size, depthwise_initializer="he_normal", **options)(x)
    else:
        x = layers.Conv2D(filters, size, kernel_initializer="he_normal", **options)(x)
    starts = {"gamma_initializer": initializers.Constant(gain), "beta_initializer": initializers.Constant(shift)}
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}_norm", **starts)(x)
