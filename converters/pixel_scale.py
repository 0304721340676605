"""Which pixels a model wants, judged by what its first steps do to images of one colour.

Trying the steps, rather than reading them, serves every way to spell the same arithmetic, in Keras as in ONNX.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Values: TypeAlias = NDArray[Any]

_GREY, _COLOUR = 128, (32, 64, 96, 112)
_OPEN_SIZE = 64
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])  # red, green, blue


class Affine(NamedTuple):
    """A value that is `gain * (pixel - zero)`, for each channel of the input."""

    gain: Values
    zero: Values
    is_reordered: bool

    @property
    def keeps_values(self) -> bool:
        return np.allclose(self.gain, 1, atol=0.02) and np.allclose(self.zero, 0, atol=0.02)


def probe(shape: Sequence[int | str | None], run: Callable[[Values], Sequence[Values]]) -> list[Affine | None]:
    """`run` gives the values that the first steps compute from an input. None stands for one that is not affine."""
    sizes = [size if isinstance(size, int) else _OPEN_SIZE if axis else 1 for axis, size in enumerate(shape)]
    axis = next((axis for axis in (-1, -3) if len(sizes) > 2 and sizes[axis] in (3, 4)), None)
    colour = np.array(_COLOUR[: 1 if axis is None else sizes[axis]])
    fills = (0, _GREY, colour[:, None, None] if axis == -3 else colour)
    results = [run(np.full(sizes, fill, np.float32)) for fill in fills]
    return [_affine(values, colour) for values in zip(*results, strict=False)]


def wanted_mode(steps: Iterable[Affine | None]) -> str | None:
    """The mode of preprocessing that these steps expect, if they show it."""
    known = [step for step in steps if step is not None]
    modes = set(map(_mode_of, known)) - {None}
    if len(modes) != 1:
        return None
    (mode,) = modes
    # ImageNet's means tell red from blue. Without them, a swap of the two could be either to BGR or from it.
    means = [step.zero / (255 if mode == "raw" else 1) for step in known if len(step.zero) == 3]
    if any(np.allclose(mean, _IMAGENET_MEAN[::-1], atol=0.01) for mean in means):
        return "bgr" if mode == "raw" else None
    is_rgb = any(np.allclose(mean, _IMAGENET_MEAN, atol=0.01) for mean in means)
    return mode if is_rgb or not any(step.is_reordered for step in known) else None


def _affine(values: Sequence[Values], colour: Values) -> Affine | None:
    if len({x.shape for x in values}) > 1:
        return None
    black, grey, coloured = (x.astype(np.float32).ravel() for x in values)
    with np.errstate(all="ignore"):
        live = grey != black  # and so no padding
        gain = (grey - black)[live] / _GREY
        zero, seen = -black[live] / gain, (coloured - black)[live] / gain
    channels = [np.abs(seen - level) < 2 for level in colour]  # the elements that follow each
    if not all(map(np.any, channels)) or not np.any(channels, axis=0).all():
        return None
    if not all(np.allclose(x[own], x[own][0], rtol=0.01, atol=1e-4) for x in (gain, zero) for own in channels):
        return None
    first = [int(own.argmax()) for own in channels]
    return Affine(gain[first], zero[first], first != sorted(first))


def _mode_of(step: Affine) -> str | None:
    """A step that centres its input, or takes it from one usual range to another, shows what that input's range is."""

    def within(x: Values, low: float, high: float) -> bool:
        return bool(np.all((low <= x) & (x <= high)))

    for mode, darkest, extent in (("raw", 0, 255), ("unit", 0, 1), ("tf", -1, 2)):
        span, centre = step.gain * extent, (step.zero - darkest) / extent
        gives_bytes = within(span, 250, 260)
        gives_unit, gives_signed = within(span, 0.9, 1.1), within(span, 1.9, 2.1)
        # Digits may deviate by nearly half of their range. Where photos seem to, their range is a wider one.
        standardises = within(span, 2 if len(span) == 1 else 2.8, 16)
        # A mean within about one deviation of black may as well be that of photos with negative values, as caffe's are.
        standardises = standardises and (len(span) == 1 or within(centre * span, 1.25, np.inf))
        is_usual = gives_bytes or gives_unit or gives_signed or standardises
        is_centred = mode != "tf" and within(centre, 0.1, 0.9) and is_usual
        changes_range = {"raw": gives_unit or gives_signed, "unit": gives_bytes, "tf": gives_unit or gives_bytes}[mode]
        if is_centred or (changes_range and within(centre, -0.01, 0.01)):
            return mode
    return None
