"""Images as training data. They reach the model exactly as `onnxcl run` will later bring them to it."""

import os
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from PIL import Image

from onnxcl.data.images import IMAGE_SUFFIXES, ImageFormat
from onnxcl.errors import InputError, abridged
from onnxcl.graph.dtypes import Data
from onnxcl.training.batches import THREADS, Lazy, prefetched

_KEPT_BYTES = 2**30  # a folder's pixels stay in memory up to this size, and are decoded in each epoch beyond it
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def subfolders(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if path.is_dir() and _is_visible(path.name)), key=lambda p: p.name)


def list_classes(folder: Path, notices: list[str]) -> dict[str, list[Path]]:
    """The images at any depth under each subfolder. The classes are in the order of their names, as in Keras."""
    classes: dict[str, list[Path]] = {}
    strays = [path for path in sorted(folder.iterdir()) if not path.is_dir() and _is_visible(path.name)]
    for top in subfolders(folder):
        files = list(_files_under(top, {folder.resolve()}))
        images = dict.fromkeys(path for path in files if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file())
        strays += [path for path in files if path not in images]
        if images:
            classes[top.name] = list(images)
        elif not files:
            strays.append(top)
    if not classes:
        raise InputError(
            f"'{folder}' has no folders of images. Make one for each class, as in {folder / 'cats/1.jpg'}."
        )
    _note_skipped("what is not an image of a class", strays, folder, notices)
    return classes


def read_files(paths: Sequence[Path], form: ImageFormat, folder: Path, notices: list[str]) -> tuple[Lazy, Data]:
    """The images that can be read, and which those are. All are tried now, so that none ends a run hours later."""
    assert form.framing.size is not None
    shape = (len(paths), *form.framing.size, form.channels)
    kept = np.empty(shape, np.uint8) if np.prod(shape) <= _KEPT_BYTES else None

    def is_readable(n: int) -> bool:
        try:
            pixels = form.pixels(paths[n])
        except InputError:
            return False
        if kept is not None:
            kept[n] = pixels
        return True

    def make(rows: Data) -> Data:
        return form.finished(np.stack([form.pixels(paths[n]) for n in rows]) if kept is None else kept[rows])

    good = np.array(list(prefetched(is_readable, range(len(paths)), THREADS)))
    if not good.any():
        raise InputError(f"None of the images in '{folder}' can be read. Check that they open in a viewer.")
    _note_skipped("images that cannot be read", list(compress(paths, ~good)), folder, notices)
    return Lazy(make, np.flatnonzero(good)), good


def from_bytes(pixels: Data, form: ImageFormat) -> Lazy:
    """`pixels` is NHWC, with 1, 3 or 4 channels."""

    def framed(image: Data) -> Data:
        return form.framed(Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image))

    first = framed(pixels[0])
    fits = first.shape == pixels.shape[1:] and form.framing.crop is None
    if not fits and len(pixels) * first.size <= _KEPT_BYTES:
        pixels, fits = np.stack([framed(image) for image in pixels]), True

    def make(rows: Data) -> Data:
        return form.finished(pixels[rows] if fits else np.stack([framed(pixels[n]) for n in rows]))

    return Lazy(make, np.arange(len(pixels)))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _files_under(top: Path, seen: set[Path]) -> Iterator[Path]:
    """Links to folders are followed, but into none that has been `seen`."""
    for parent, folders, names in os.walk(top, onerror=_raise, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(_is_visible, names)))


def _raise(error: OSError) -> None:
    raise error


def _note_skipped(what: str, paths: Sequence[Path], folder: Path, notices: list[str]) -> None:
    if paths:
        notices.append(f"Skipped {what} in '{folder}': {abridged([str(x.relative_to(folder)) for x in paths])}.")
