"""What is done to an image on its way into a model, and the text in which a model stores that."""

import json
import math
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np
from PIL import Image

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data

Size: TypeAlias = tuple[int, int]  # height and width

USUAL_CROP = 224 / 256
FILTERS = {kind.name.lower(): kind for kind in Image.Resampling}
_LONGEST_SIDE = 2**14


@dataclass(frozen=True)
class Scaling:
    """`(pixels / divisor - mean) / deviation`, with a mean and a deviation for all channels or for each."""

    divisor: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    bgr: bool = False  # the channels are reversed first

    def __post_init__(self) -> None:
        numbers = (self.divisor, *self.mean, *self.deviation)
        is_complete = self.mean and self.deviation
        if not is_complete or not all(map(math.isfinite, numbers)) or 0 in (self.divisor, *self.deviation):
            raise ValueError("a scale, a mean or a deviation is out of range")

    @property
    def mode(self) -> str | None:
        return next((name for name, (scaling, _) in MODES.items() if scaling == self), None)

    def __call__(self, pixels: Data) -> Data:
        """Scales pixels of float32, whose channels are last."""
        mean, deviation = np.array(self.mean, np.float32), np.array(self.deviation, np.float32)
        return ((pixels[..., ::-1] if self.bgr else pixels) / self.divisor - mean) / deviation

    def check_channels(self, count: int, what: str) -> None:
        needed = {len(self.mean), len(self.deviation), 3 if self.bgr else 1} - {1, count}
        if needed:
            raise InputError(
                f"Preprocessing {self} needs {max(needed)} channels, but {what} has {count}. Use raw, unit or tf."
            )

    def __str__(self) -> str:
        if self.mode:
            return f"{self.mode} ({MODES[self.mode][1]})"
        mean, deviation = (" ".join(f"{x:g}" for x in numbers) for numbers in (self.mean, self.deviation))
        return f"({'BGR ' if self.bgr else ''}pixels over {self.divisor:g}, less {mean}, over {deviation})"


MODES = {
    "raw": (Scaling(), "pixels from 0 to 255"),
    "unit": (Scaling(255), "pixels from 0 to 1"),
    "tf": (Scaling(127.5, (1,)), "pixels from -1 to 1"),
    "caffe": (Scaling(1, (103.939, 116.779, 123.68), bgr=True), "BGR, less ImageNet's mean"),
    "torch": (Scaling(255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "0 to 1, then ImageNet's mean and deviation"),
    "bgr": (Scaling(bgr=True), "BGR from 0 to 255"),
}


@dataclass(frozen=True)
class Framing:
    """A resize, and then a centre crop, which pads with black where the image is too small."""

    resize: Size | None = None
    keep_proportions: bool = False  # the image then covers `resize`, and overhangs it on one side
    longest: int | None = None  # and shrinks until no side is longer than this
    crop: Size | None = None
    round_margin: bool = False  # an odd margin is halved as torchvision does it, and not rounded down
    filter: str = "bilinear"

    def __post_init__(self) -> None:
        sides = (*(self.resize or ()), *(self.crop or ()), self.longest or 1)
        if not all(type(side) is int and 0 < side <= _LONGEST_SIDE for side in sides):
            raise ValueError(f"a size is no whole number from 1 to {_LONGEST_SIDE}")
        if any(size is not None and len(size) != 2 for size in (self.resize, self.crop)) or self.filter not in FILTERS:
            raise ValueError("a size or the filter is unknown")

    @property
    def size(self) -> Size | None:
        """The size of every result, unless that depends on the image."""
        return self.crop or (None if self.keep_proportions else self.resize)

    def fitted(self, size: Size) -> "Framing":
        """This framing for a model that takes `size`. A crop keeps the same fraction of the image."""
        if self.crop is None:
            return Framing(size, filter=self.filter)
        if self.resize is None:
            return replace(self, crop=size)
        height, width = (side * new // old for side, new, old in zip(self.resize, size, self.crop, strict=True))
        return replace(self, resize=(max(height, 1), max(width, 1)), crop=size)

    def __call__(self, image: Image.Image) -> Image.Image:
        if self.resize is not None:
            height, width = self._covering(image, *self.resize) if self.keep_proportions else self.resize
            if height * width > _LONGEST_SIDE**2:
                raise Image.DecompressionBombError
            image = image.resize((width, height), FILTERS[self.filter])
        if self.crop is None:
            return image
        height, width = self.crop
        whole = round if self.round_margin else math.floor
        top, left = whole((image.height - height) / 2), whole((image.width - width) / 2)
        return image.crop((left, top, left + width, top + height))

    def __str__(self) -> str:
        steps = ["at their own size"]
        if self.resize is not None:
            cover = "cover " if self.keep_proportions else ""
            limit = f", with no side over {self.longest}" if self.longest else ""
            steps = [f"resized to {cover}{self.resize[1]} x {self.resize[0]}{limit} ({self.filter})"]
        if self.crop is not None:
            steps.append(f"cropped to the central {self.crop[1]} x {self.crop[0]}")
        return ", ".join(steps)

    def _covering(self, image: Image.Image, height: float, width: float) -> Size:
        if height * image.width >= width * image.height:
            height = min(height, (self.longest or math.inf) * image.height / max(image.size))
            return max(round(height), 1), max(int(height * image.width / image.height), 1)
        width = min(width, (self.longest or math.inf) * image.width / max(image.size))
        return max(int(width * image.height / image.width), 1), max(round(width), 1)


@dataclass(frozen=True)
class Preprocessing:
    scaling: Scaling
    framing: Framing = Framing()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a mode's name, or the JSON that the property `text` gives."""

        def built(kind: Any, fields: Any) -> Any:
            return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in dict(fields).items()})

        try:
            fields = {"scaling": text} if text in MODES else dict(json.loads(text))
            given = fields.pop("scaling")
            return cls(MODES[given][0] if isinstance(given, str) else built(Scaling, given), built(Framing, fields))
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
            raise InputError(f"There is no preprocessing {text!r}. Choose among {', '.join(MODES)}.") from None

    @property
    def text(self) -> str:
        framing = {key: x for key, x in asdict(self.framing).items() if x != getattr(Framing(), key)}
        if self.scaling.mode and not framing:
            return self.scaling.mode
        return json.dumps({"scaling": self.scaling.mode or asdict(self.scaling), **framing})


def centre_crop(size: Size, fraction: float, filter: str) -> Framing:
    """The framing of torchvision's Resize and CenterCrop, which keeps `fraction` of the shorter side."""
    if not isinstance(fraction, Real) or not 0.1 <= fraction <= 1:
        raise InputError(f"A crop is the share of the image to keep, from 0.1 to 1, such as 0.875, not {fraction!r}.")
    resize = int(size[0] / fraction), int(size[1] / fraction)
    return Framing(resize, keep_proportions=True, crop=size, round_margin=True, filter=filter)
