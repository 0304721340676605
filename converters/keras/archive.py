"""What onnxcl records in a .keras file: further entries in its metadata.json, which Keras passes over."""

import contextlib
import json
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from onnxcl.converters.formats import needs_conversion
from onnxcl.metadata import CLASSES, PREPROCESS

_MEMBER = "metadata.json"


def read_metadata(path: Path) -> dict[str, str]:
    """Nothing for any other file. What is wrong with a damaged one is told when it is loaded."""
    if not needs_conversion(path):
        return {}
    with contextlib.suppress(OSError, KeyError, ValueError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
        with zipfile.ZipFile(path) as archive:
            entries = json.loads(archive.read(_MEMBER))
        return {key: str(entries[key]) for key in (CLASSES, PREPROCESS) if key in entries}
    return {}


def copy_with_metadata(path: Path, file: IO[bytes], entries: Mapping[str, str]) -> None:
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as target:
        for member in source.infolist():
            with source.open(member) as old, target.open(member.filename, "w", force_zip64=True) as new:
                if member.filename == _MEMBER:
                    new.write(json.dumps({**json.load(old), **entries}).encode())
                else:
                    shutil.copyfileobj(old, new)
