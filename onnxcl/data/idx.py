"""IDX, the format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.graph.node import MOST_AXES

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_IMAGES = re.compile(r"(.*)images[-._]idx\d.*", re.IGNORECASE)


def find_idx(folder: Path) -> dict[str, Path]:
    """A folder's files of images, by what their names begin with, such as "train-"."""
    files = sorted((path for path in folder.iterdir() if path.is_file() and path.name[0] != "."), reverse=True)
    return {match[1]: path for path in files if (match := _IMAGES.fullmatch(path.name))}


def read_pair(images: Path) -> tuple[Data, Data]:
    """A file of images, and the labels in the file beside it."""
    match = _IMAGES.fullmatch(images.name)
    if match is None:
        raise InputError(
            f"'{images}' is not data that onnxcl reads. Give a .npz file, a folder with a folder of images for each "
            "class, or IDX files named like train-images-idx3-ubyte.gz."
        )
    pattern = re.compile(rf"{re.escape(match[1])}labels[-._]idx\d.*", re.IGNORECASE)
    labels = min((path for path in images.parent.iterdir() if pattern.fullmatch(path.name)), default=None)
    if labels is None:
        raise InputError(f"'{images}' has no labels. Put them beside it, as '{match[1]}labels-idx1-ubyte'.")
    return read_idx(images), read_idx(labels)


def read_idx(path: Path) -> Data:
    damaged = InputError(f"'{path}' is no IDX file, or is cut short. Fetch it again.")
    content = path.read_bytes()
    try:
        if content.startswith(_GZIP_MAGIC):  # browsers unpack a download and keep its name, so that cannot decide
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise damaged from error
    # The header is two zeros, the type and the rank, and then four bytes for each size.
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or not 0 < content[3] <= MOST_AXES:
        raise damaged
    dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if not all(shape) or len(content) != start + math.prod(shape) * dtype.itemsize:
        raise damaged
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
