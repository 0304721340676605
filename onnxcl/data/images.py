"""Image files as a model's input."""

import struct
from collections.abc import Sequence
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

Crop: TypeAlias = bool | float | None  # whether to crop, or the fraction to keep; None leaves it to the preprocessing

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DAMAGED = (ValueError, SyntaxError, TypeError, AttributeError, struct.error)  # what Pillow raises for bad data or tags
_PLAIN_16_BITS = {Tag.BitsPerSample: (16,), Tag.SampleFormat: (1,), Tag.PhotometricInterpretation: 1}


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
        """A file's image, framed."""
        try:
            return self.framed(_eight_bits(_read_upright(path), path))
        except Image.DecompressionBombError as error:
            raise InputError(f"'{path}' has too many pixels to read safely. Make it smaller.") from error
        except PermissionError as error:
            raise InputError(f"'{path}' cannot be read: {error.strerror}. Check its permissions.") from error
        except (OSError, *_DAMAGED) as error:
            raise InputError(
                f"'{path}' is not an image that can be read, or is cut short. Give a JPEG or PNG, or .npy, .npz or .pb."
            ) from error

    def framed(self, image: Image.Image) -> Data:
        """The image at the model's size, as bytes with the channels last. Without an alpha channel it lies on white."""
        if image.has_transparency_data and self.channels != 4:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = self.framing(image.convert(_MODES[self.channels]))
        # Where the model fixes only one side, the other keeps the picture's proportions.
        zoom = self.height / image.height if self.height else 1
        if self.width:
            zoom = self.width / image.width
        size = (self.width or max(round(image.width * zoom), 1), self.height or max(round(image.height * zoom), 1))
        return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))

    def finished(self, pixels: Data) -> Data:
        """A batch of framed images, scaled and laid out for the model."""
        dropped = tuple(n for n, axis in enumerate("NHWC") if axis not in self.axes)
        kept = [axis for axis in "NHWC" if axis in self.axes]
        batch = self.scaling(pixels.astype(np.float32)).squeeze(dropped)
        return np.ascontiguousarray(batch.transpose([kept.index(axis) for axis in self.axes]), self.dtype)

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
    channels = size.get("C") or 1
    scaling.check_channels(channels, repr(port.name))
    if port.dtype.kind in "iu" and port.dtype.itemsize == 1 and port.dtype != np.uint8:
        raise InputError(f"Input {port.name!r} has type {port.dtype}, which cannot hold pixels. Give a .npy file.")
    if port.dtype.kind in "iu" and scaling.mode not in ("raw", "bgr"):
        raise InputError(f"Input {port.name!r} takes whole numbers ({port.dtype}). Pass --preprocess raw.")
    framing = _framing(preprocessing.framing, size["H"], size["W"], crop)
    return ImageFormat("".join(size), size.get("N") or 1, size["H"], size["W"], channels, port.dtype, scaling, framing)


def image_sizes(port: Port, shape: Sequence[int | str | None] | None = None) -> dict[str, int | None]:
    """An input's sizes by the letters of its axes, in their order. A size of None is open."""
    declared = list(shape or port.shape or [])
    sizes = declared_sizes(declared)
    axes = _axes(sizes)
    if axes is None or port.dtype is None or port.dtype.kind in "Ob":
        raise InputError(
            f"Input {port.name!r} does not look like an image: it is {port.describe().type} of shape {declared}. "
            f"Give a .npy file, or fix open sizes as in --shape {port.name}=1,224,224,3."
        )
    return dict(zip(axes, sizes, strict=True))


def declared_sizes(shape: Sequence[int | str | None]) -> list[int | None]:
    """The sizes, with None for an open one. Some exporters only name the number of channels, which then is 3."""
    sizes = [3 if "channel" in str(size).lower() else size for size in shape]
    return [size if isinstance(size, int) else None for size in sizes]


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
    if len(sizes) == 4 and sizes[3] in _MODES:
        return "NHWC"
    if len(sizes) == 4 and sizes[1] in _MODES:
        return "NCHW"
    if len(sizes) == 3 and sizes[2] in _MODES:
        return "HWC"
    if len(sizes) == 3:
        return "CHW" if sizes[0] == 3 else "NHW"
    return None


def _read_upright(path: Path) -> Image.Image:
    # The content decides, since downloads are often misnamed, but only among formats that start no other program.
    known = Image.registered_extensions()
    formats = sorted({known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known})
    # Given a path, Pillow maps a plain TIFF into memory, and then scrambles one that is stored on its side.
    with path.open("rb") as file:
        image = Image.open(file, formats=formats)
        image.load()
        try:
            ImageOps.exif_transpose(image, in_place=True)
        except _DAMAGED as error:
            raise InputError(
                f"'{path}' has damaged EXIF tags, so it cannot be turned upright. Save it upright and without them."
            ) from error
    return image


def _eight_bits(image: Image.Image, path: Path) -> Image.Image:
    """Scales 16-bit grey, which `convert` alone would clip at 255. Pillow reads 16-bit colour as 8 bits itself."""
    if not image.mode.startswith(("I", "F")):
        return image
    if "transparency" in image.info:
        raise InputError(f"'{path}' is 16-bit grey with a transparent shade. Save it with 8 bits or an alpha channel.")
    tags = getattr(image, "tag_v2", {})
    if image.mode == "F" or any(tags.get(tag, plain) != plain for tag, plain in _PLAIN_16_BITS.items()):
        raise InputError(
            f"'{path}' has signed, inverted, 12-bit or 32-bit pixels, whose range is unknown. "
            "Save it as a PNG of 8 or 16 bits, or scale them and give a .npy file."
        )
    return image.convert("I").point(lambda value: value * (255 / 65535) + 0.5).convert("L")
