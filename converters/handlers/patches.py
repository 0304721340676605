"""Cutting images and volumes into patches."""

from collections.abc import Sequence

from onnxcl.converters.handlers.sliding import Slide, Windows
from onnxcl.converters.handlers.values import Value, translates


@translates("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(
    x: Value, *, ksizes: Sequence[int], strides: Sequence[int], padding: str, rates: Sequence[int] = (1,) * 5
) -> Value:
    rank = len(ksizes)
    slides = [
        Slide(axis, ksizes[axis], strides[axis], rates[axis], padding, is_centred=rank == 5)
        for axis in range(1, rank - 1)
    ]
    windows = Windows(x, rank, slides)
    starts = [axis - 1 for axis in windows.taps]
    patches = windows.masked(windows.of(x), 0).transpose(0, *starts, *windows.taps, windows.taps[-1] + 1)
    depth = x.vector(*ksizes, x.size(rank - 1)).product()
    return patches.reshape(x.size(0), *(slide.count(x) for slide in slides), depth)
