"""Hue, saturation and value. Red, green and blue are the last axis, and may have any range."""

from onnxcl.converters.handlers.arithmetic import divide_where
from onnxcl.converters.handlers.values import Value, translates


@translates("RGBToHSV")
def rgb_to_hsv(images: Value) -> Value:
    value, chroma = _value_and_chroma(images)
    return (_hue(images, value, chroma) / 6).apply("Concat", _ratio(chroma, value), value, axis=-1)


@translates("HSVToRGB")
def hsv_to_rgb(images: Value) -> Value:
    hue, saturation, value = images.split(3, axis=-1)
    return (1 - saturation + saturation * _pure_colour(hue * 6)) * value


@translates("AdjustHue")
def adjust_hue(images: Value, delta: Value) -> Value:
    value, chroma = _value_and_chroma(images)
    hue = _hue(images, value, chroma) + delta.cast(images.dtype) * 6
    return value - chroma * (1 - _pure_colour(hue - (hue / 6).apply("Floor") * 6))


@translates("AdjustSaturation")
def adjust_saturation(images: Value, factor: Value) -> Value:
    value, chroma = _value_and_chroma(images)
    saturation = (_ratio(chroma, value) * factor.cast(images.dtype)).apply("Clip", 0, 1)
    return value - _ratio(value - images, chroma) * (saturation * value)


def _value_and_chroma(images: Value) -> tuple[Value, Value]:
    red, *others = images.split(3, axis=-1)
    value = red.apply("Max", *others)
    return value, value - red.apply("Min", *others)


def _ratio(part: Value, whole: Value) -> Value:
    return divide_where(whole > 0, part, whole)


def _hue(images: Value, value: Value, chroma: Value) -> Value:
    """In sixths of the circle: red is 0, green 2 and blue 4."""
    red, green, blue = images.split(3, axis=-1)
    not_red = green.equal(value).where(_ratio(blue - red, chroma) + 2, _ratio(red - green, chroma) + 4)
    hue = red.equal(value).where(_ratio(green - blue, chroma), not_red)
    return (hue < 0).where(hue + 6, hue)


def _pure_colour(hue: Value) -> Value:
    """Red grows with the distance from cyan. Green and blue fade with that from themselves."""
    centre, sign, start = (hue.constant(row, hue.dtype) for row in ([3, 2, 4], [1, -1, -1], [-1, 2, 2]))
    return (abs(hue - centre) * sign + start).apply("Clip", 0, 1)
