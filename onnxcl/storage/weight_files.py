"""Which files a model may take its external weights from. A stranger wrote its locations, and perhaps its links."""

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
    own, *others = (path.parent.resolve() for path in link_chain(model))
    if not (file := Path(os.path.realpath(own / location))).is_file():
        raise ValueError(f"there is no file {location!r}")
    is_shared_blob = re.fullmatch("[0-9a-f]{64}", file.name) and any(
        file.parent == folder.parent.parent / "blobs" / file.name[:2] for folder in others
    )
    is_beside_model = any(file.parent == folder or file == folder / os.path.normpath(location) for folder in others)
    if not (file.is_relative_to(own) or is_beside_model or is_shared_blob):
        raise ValueError(f"{location!r} is a link that leaves the model's folder")
    return file


def link_chain(path: Path) -> list[Path]:
    """A path, and each link or file that it leads to, one link at a time."""
    chain = [path]
    while chain[-1].is_symlink() and len(chain) <= _MOST_LINKS:
        chain.append(chain[-1].parent.resolve() / chain[-1].readlink())
    return chain
