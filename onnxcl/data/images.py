"""Image files as a model's input."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from onnxcl.data.preprocessing import USUAL_CROP, Framing, Preprocessing, Scaling, centre_crop
from onnxcl.engine.feeds import Port
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data, DType

Crop: TypeAlias = bool | float | None  # whether to crop, or the share to keep; None leaves it to the preprocessing

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ODD_TAG = (TypeError, AttributeError, struct.error)  # what Pillow raises for one of an unexpected type
_WHITE_IS_ZERO = 0


@dataclass(frozen=True)
class ImageFormat:
    """How an input wants its images."""

    axes: str  # such as "NHWC" or "CHW"
    batch: int  # images in one call
    height: int | None  # as the model fixes it
    width: int | None
    channels: int
    dtype: DType
    scaling: Scaling
    framing: Framing

    def read(self, paths: Sequence[Path]) -> Data:
        """One call's input. The last image fills up a batch of a fixed size."""
        images = list(map(self.pixels, paths))
        if len({image.shape for image in images}) > 1:
            raise InputError("The images of a batch differ in size, which the model leaves open. Fix it with --shape.")
        return self.finished(np.stack(images + images[-1:] * (self.batch - len(images))))

    def pixels(self, path: Path) -> Data:
        return _read(path, self.framed)

    def framed(self, image: Image.Image) -> Data:
        """As bytes, with the channels last. What is transparent lies on white, unless the model takes that channel."""
        if image.has_transparency_data and self.channels != 4:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = self.framing(image.convert(_MODES[self.channels]))
        # Where the model fixes only one side, the other keeps the picture's proportions.
        zoom = self.width / image.width if self.width else self.height / image.height if self.height else 1
        size = (self.width or max(round(image.width * zoom), 1), self.height or max(round(image.height * zoom), 1))
        return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))

    def finished(self, pixels: Data) -> Data:
        """A batch of framed images, scaled and laid out for the model."""
        order = [*map("NHWC".index, self.axes), *(n for n, axis in enumerate("NHWC") if axis not in self.axes)]
        batch = self.scaling(pixels.astype(np.float32)).transpose(order)
        return np.ascontiguousarray(batch.squeeze(tuple(range(len(self.axes), 4))), self.dtype)

    def __str__(self) -> str:
        size = str(self.framing)
        if bool(self.width) != bool(self.height):
            size = f"resized to {self.width or 'any'} x {self.height or 'any'}"
        colours = "grey" if self.channels == 1 else _MODES[self.channels]
        return f"{colours}, {size}, as {self.axes}; preprocessing {self.scaling}"


def image_format(
    port: Port, preprocessing: Preprocessing, shape: Sequence[int | str | None] | None = None, crop: Crop = None
) -> ImageFormat:
    """Read the layout off an input's declared shape, or off `shape` where that is given."""
    size, scaling = image_sizes(port, shape), preprocessing.scaling
    assert port.dtype is not None
    scaling.check_channels(channels := size.get("C") or 1, repr(port.name))
    if port.dtype.kind in "iu" and port.dtype.itemsize == 1 and port.dtype != np.uint8:
        raise InputError(f"Input {port.name!r} has type {port.dtype}, which cannot hold pixels. Give a .npy file.")
    if port.dtype.kind in "iu" and scaling.mode not in ("raw", "bgr"):
        raise InputError(f"Input {port.name!r} takes whole numbers ({port.dtype}). Pass --preprocess raw.")
    framing = _framing(preprocessing.framing, size["H"], size["W"], crop)
    return ImageFormat("".join(size), size.get("N") or 1, size["H"], size["W"], channels, port.dtype, scaling, framing)


def image_sizes(port: Port, shape: Sequence[int | str | None] | None = None) -> dict[str, int | None]:
    """By the letters of the axes, in their order. A size of None is open."""
    declared = list(shape or port.shape or [])
    axes = _axes(sizes := declared_sizes(declared))
    if axes is None or port.dtype is None or port.dtype.kind in "Ob":
        raise InputError(
            f"Input {port.name!r} does not look like an image: it is {port.describe().type} of shape {declared}. "
            f"Give a .npy file, or fix open sizes as in --shape {port.name}=1,224,224,3."
        )
    return dict(zip(axes, sizes, strict=True))


def declared_sizes(shape: Sequence[int | str | None]) -> list[int | None]:
    """Some exporters leave even the number of channels open, and only name it."""
    return [size if isinstance(size, int) else 3 if "channel" in str(size).lower() else None for size in shape]


def _framing(framing: Framing, height: int | None, width: int | None, crop: Crop) -> Framing:
    size = (height, width) if height and width else framing.size
    if crop is None or (crop is True and framing.crop) or (not crop and not framing.crop):
        return framing.fitted(size) if size else framing
    if not crop:
        return Framing(size, filter=framing.filter)
    if size is None:
        raise InputError("A crop needs a size, which the model leaves open. Give one with --shape, or --image-size.")
    return centre_crop(size, USUAL_CROP if crop is True else crop, framing.filter)


def list_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's images by name, and its other visible entries."""
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"'{folder}' cannot be read: {error.strerror}. Check its permissions.") from error
    images = dict.fromkeys(path for path in entries if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file())
    if not images:
        raise InputError(f"The folder '{folder}' has no images. Name one that holds .jpg or .png files directly.")
    return list(images), [path for path in entries if path not in images]


def _axes(sizes: Sequence[int | None]) -> str | None:
    if len(sizes) == 4:
        return "NHWC" if sizes[3] in _MODES else "NCHW" if sizes[1] in _MODES else None
    if len(sizes) == 3:
        return "HWC" if sizes[2] in _MODES else "CHW" if sizes[0] == 3 else "NHW"
    return None


def _read(path: Path, frame: Callable[[Image.Image], Data]) -> Data:
    """What `frame` makes of the picture, once that is upright."""
    # The content decides, since downloads are often misnamed, but only among formats that start no other program.
    known = Image.registered_extensions()
    formats = sorted({known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known})
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and then scrambles one that is stored on its side.
        with path.open("rb") as file, Image.open(file, formats=formats) as stored:
            stored.load()
            with suppress(SyntaxError, ValueError, *_ODD_TAG):  # it turns the image, and then rewrites the tags
                ImageOps.exif_transpose(stored, in_place=True)
            return frame(_eight_bits(stored, path))
    except Image.DecompressionBombError as error:
        raise InputError(f"'{path}' has too many pixels to read safely. Make it smaller.") from error
    except PermissionError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError, SyntaxError, *_ODD_TAG) as error:
        raise InputError(
            f"'{path}' is not an image that can be read, or is cut short. Give a JPEG or PNG, or .npy, .npz or .pb."
        ) from error


def _eight_bits(stored: Image.Image, path: Path) -> Image.Image:
    """Pillow's own conversion clips deep pixels at 255, and knows nothing of their range or their transparency."""
    if not stored.mode.startswith(("I", "F")):
        return stored
    pixels, tags = np.asarray(stored), getattr(stored, "tag_v2", {})
    bits, is_signed = tags.get(Tag.BitsPerSample, (16,))[0], tags.get(Tag.SampleFormat, (1,))[0] != 1
    if bits > 16 or is_signed or stored.mode == "F":
        raise InputError(
            f"'{path}' has signed or 32-bit pixels, whose range is unknown. Scale them, and give a .npy file."
        )
    grey = np.rint(pixels * (255 / (2**bits - 1))).astype(np.uint8)
    image = Image.fromarray(255 - grey if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO else grey)
    if "transparency" in stored.info:
        image.putalpha(Image.fromarray(pixels != stored.info["transparency"]))
    return image
