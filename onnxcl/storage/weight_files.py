"""Which files a model may take its external weights from. A stranger wrote its locations, and perhaps its links."""

from __future__ import annotations

import os
import re
from pathlib import Path

_MOST_LINKS = 40  # in a chain, as in Linux


def weight_file(model: Path, location: str) -> Path:
    """The real path of a file of weights, or a ValueError that says what is wrong with the location.

    Links may lead to a file within the model's folder. Where the model is a link itself, they may also lead where it
    does: Hugging Face's cache links both into a folder of blobs, and those on into a store that all models share.
    """
    if Path(location).anchor or ".." in Path(os.path.normpath(location)).parts:
        raise ValueError(f"{location!r} is outside the model's folder")
    own, *others = _folders_on_the_way(model)
    if not (file := Path(os.path.realpath(own / location))).is_file():
        raise ValueError(f"there is no file {location!r}")
    is_shared_blob = re.fullmatch("[0-9a-f]{64}", file.name) and any(
        file.parent == folder.parent.parent / "blobs" / file.name[:2] for folder in others
    )
    is_beside_model = any(file.parent == folder or file == folder / os.path.normpath(location) for folder in others)
    if not (file.is_relative_to(own) or is_beside_model or is_shared_blob):
        raise ValueError(f"{location!r} is a link that leaves the model's folder")
    return file


def _folders_on_the_way(path: Path) -> list[Path]:
    """The real folders of a path, and of each link and file that it leads to."""
    folders = [path.parent.resolve()]
    while path.is_symlink() and len(folders) <= _MOST_LINKS:
        path = folders[-1] / path.readlink()
        folders.append(path.parent.resolve())
    return folders
