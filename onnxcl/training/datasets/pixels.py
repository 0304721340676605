"""Bringing a data set's images and arrays to a model's input, and noting what was done to them."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from onnxcl.data.images import Crop, ImageFormat, image_format, image_sizes
from onnxcl.data.preprocessing import Framing, Preprocessing, Scaling, Size
from onnxcl.data.preprocessing_hints import OWN_SCALING, Choice, PreprocessingHints
from onnxcl.engine.feeds import Port
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.metadata import UNKNOWN
from onnxcl.training.batches import Lazy
from onnxcl.training.datasets import pictures

_BRIGHT = 16  # beyond any value of a usual mode that stays positive, and so the sign of pixels that are not scaled yet
_CHANNELS = (1, 3, 4)


class Pixels:
    def __init__(
        self, hints: PreprocessingHints, asked: str | None, crop: Crop, size: Size | None, notices: list[str]
    ) -> None:
        if asked is not None:
            Preprocessing.parse(asked)
        self._hints, self._asked, self._crop, self._size, self._notices = hints, asked, crop, size, notices
        self.done: str | None = None  # the text of what inference must do alike

    def format(self, port: Port) -> ImageFormat:
        fixed = image_sizes(port)
        if "N" not in fixed:
            raise InputError(f"Input {port.name!r} has no batch axis. Export the model with one.")
        sizes = dict(fixed)
        if self._size is not None:
            sizes["H"], sizes["W"] = height, width = self._size
            if (fixed["H"] and fixed["H"] != height) or (fixed["W"] and fixed["W"] != width):
                raise InputError(f"The model fixes its images at {fixed['H']} by {fixed['W']}. Leave out the size.")
        chosen, why = self._hints.choose(port, self._asked)
        form = image_format(port, chosen, list(sizes.values()), self._crop)
        self._notices.append(f"Images for {port.name!r}: {form}, {why}.")
        goes_without_saying = form.framing == Framing(form.framing.resize) and fixed["H"] and fixed["W"]
        self.done = Preprocessing(form.scaling, Framing() if goes_without_saying else form.framing).text
        return form

    def fitted(self, arrays: list[Data], ports: list[Port]) -> list[Any]:
        """The arrays as the inputs take them. If one has the axes of images, the flat ones are not taken for pixels."""
        has_images = any(x.ndim > 2 for x in arrays)
        pairs = zip(arrays, ports, strict=True)
        return [self._fitted(x, port) if x.ndim > 2 or not has_images else _reshaped(x, port) for x, port in pairs]

    def _fitted(self, x: Data, port: Port) -> Any:
        """Bytes that look like images are treated as images. Other arrays are at most reshaped and scaled."""
        axes = len(port.shape or x.shape)
        is_pixels = x.dtype == np.uint8 and x.ndim > 2 and port.dtype is not None
        if is_pixels and (axes == 4 or (axes == x.ndim == 3 and self._asked and x.shape[2] not in _CHANNELS)):
            if x.ndim == 3 or (x.ndim == 4 and x.shape[3] in _CHANNELS):
                return pictures.from_bytes(x.reshape(*x.shape[:3], -1), self.format(port))
            if x.ndim == 4 and x.shape[1] in _CHANNELS:
                return pictures.from_bytes(x.transpose(0, 2, 3, 1), self.format(port))
        x = _reshaped(x, port)
        if port.dtype is None or port.dtype.kind != "f" or x.dtype.kind not in "biuf":
            return x
        choice = self._hints.choose(port, self._asked) if self._asked or is_pixels else self._unasked(x, port)
        if choice is not None:
            return self._scaled(x, port, choice)
        stated = None
        with suppress(InputError):  # nothing here needs it
            stated = self._hints.stated(port) if x.ndim == 4 and x.size else None
        if stated and stated.reason != OWN_SCALING and not _could_give(stated.preprocessing.scaling, x):
            self._notices.append(f"{port.name!r} gets otherwise scaled data, so the model forgets its preprocessing.")
            self.done = UNKNOWN
        return x

    def _unasked(self, x: Data, port: Port) -> Choice | None:
        """Other types than bytes get the preprocessing that the model states, unless they have had it."""
        brightest = x.max(initial=0)
        if x.min(initial=0) < 0 or not 0 < brightest <= 255:
            return None
        choice = self._hints.stated(port) if x.ndim == 4 else self._hints.recorded()
        if choice is None or brightest > _BRIGHT:
            return choice if choice and choice.reason != OWN_SCALING else None
        scaling = choice.preprocessing.scaling
        if x.ndim == 4 and brightest <= 1 and 255 / scaling.divisor / max(scaling.deviation) > _BRIGHT:
            raise InputError(
                f"The data for {port.name!r} lies between 0 and 1, but its preprocessing is {scaling}, "
                f"{choice.reason}. Store the pixels from 0 to 255, or feed them as they are with --preprocess raw."
            )
        return None

    def _scaled(self, x: Data, port: Port, choice: Choice) -> Lazy:
        scaling, dtype = choice.preprocessing.scaling, port.dtype
        if self._crop:
            raise InputError(f"A crop needs images of bytes, but {port.name!r} gets {x.dtype} {x.shape}. Leave it out.")
        axis = 1 if x.ndim == 4 and x.shape[1] == 3 and x.shape[3] != 3 else -1
        scaling.check_channels(x.shape[axis], f"data of shape {x.shape}")
        if scaling.mode != "raw" and x.dtype.kind == "f" and x.max() <= 1:
            raise InputError("The data is already scaled: it has no value above 1. Leave out the preprocessing.")
        self._notices.append(f"Data for {port.name!r}: preprocessing {scaling}, {choice.reason}.")
        is_scaled_already = scaling.mode == "raw" and x.dtype.kind == "f" and (x.min() < 0 or x.max() <= 1)
        self.done = UNKNOWN if is_scaled_already else choice.preprocessing.text

        def make(rows: Data) -> Data:
            scaled = scaling(np.moveaxis(x[rows], axis, -1).astype(np.float32))
            return np.ascontiguousarray(np.moveaxis(scaled, -1, axis), dtype)

        return Lazy(make, np.arange(len(x)))


def _could_give(scaling: Scaling, x: Data) -> bool:
    """Whether images that were scaled so would have the range of `x`."""
    ends = scaling(np.array([[0], [255]], np.float32))
    low, high = ends.min(), ends.max()
    slack = (high - low) / 100
    return bool(low - slack <= x.min() and x.max() <= high + slack and (x.min() < -slack) == (low < 0))


def _reshaped(x: Data, port: Port) -> Data:
    """`x` in the input's shape, if they differ only by flattening or by axes of one element."""
    wanted = tuple(port.shape or x.shape)[1:]
    is_flat = x.ndim > 2 and wanted == (math.prod(x.shape[1:]),)
    if is_flat or [n for n in wanted if n != 1] == [n for n in x.shape[1:] if n != 1]:
        return x.reshape(len(x), *wanted)
    return x
