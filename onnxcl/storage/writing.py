"""The one way in which onnxcl writes a file: whole or not at all, whatever happens to the process or the disk."""

import contextlib
import glob
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxcl.errors import Error, InputError
from onnxcl.storage import sharing

if sys.platform != "win32":
    import fcntl


def check_destination(path: Path, failure: type[Error] = InputError, *, make_folder: bool = False) -> None:
    """Refuse a hopeless destination before the work, and not after it."""
    with _reported(path, failure):
        if make_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise failure(f"Cannot write '{path}': it is a folder. Name a file in it.")
        if not path.parent.is_dir():
            raise failure(f"Cannot write '{path}': the folder '{path.parent}' does not exist. Create it first.")
        if not _is_special(path) and not os.access(_followed(path).parent, os.W_OK):
            raise failure(f"Cannot write '{path}': its folder is read-only. Choose another place.")
        if sys.platform == "win32" and not _is_special(path) and not _mode(path) & stat.S_IWRITE:
            raise failure(f"Cannot write '{path}': it is read-only. Clear that attribute, or choose another place.")


def write_file(path: Path, content: bytes, failure: type[Error] = InputError, *, make_folder: bool = False) -> None:
    with writing(path, failure, make_folder=make_folder) as file:
        file.write(content)


@contextlib.contextmanager
def writing(path: Path, failure: type[Error] = InputError, *, make_folder: bool = False) -> Iterator[BinaryIO]:
    """A file of the user's. It survives a power cut too, and keeps the links to it and its permissions."""
    check_destination(path, failure, make_folder=make_folder)
    with _reported(path, failure):
        if _is_special(path):  # a pipe or /dev/null must not be replaced
            with path.open("wb") as stream:
                yield stream
            return
        target = _followed(path)
        _remove_abandoned_drafts(target)
        with replacing(target) as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
    with contextlib.suppress(OSError):  # Windows and some network drives cannot flush a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Readers see the whole file or none of it. By itself, this suits a cache, which has checksums and tidies up."""
    while True:
        # Not tempfile, whose files lack the user's usual permissions.
        draft = sharing.draft_beside(path)
        try:
            with open(draft, "wb", opener=lambda name, flags: sharing.opener(name, flags, mode)) as file:
                with contextlib.suppress(OSError):
                    _lock(file, wait=True)
                if not draft.exists():  # another writer took it for abandoned, just before the lock
                    continue
                yield file
                file.flush()
                sharing.replace(draft, path)
                return
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _remove_abandoned_drafts(path: Path) -> None:
    """A draft is locked for as long as its writer lives."""
    for draft in path.parent.glob(f".{glob.escape(path.name[:50])}.{'[0-9a-f]' * 32}.part"):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            _lock(file, wait=False)
            if sys.platform == "win32":  # where to have opened it is to have had the lock
                file.close()
            draft.unlink()


def _lock(file: BinaryIO, *, wait: bool) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_special(path: Path) -> bool:
    return not stat.S_ISREG(_mode(path))


def _mode(path: Path) -> int:
    """That of an ordinary file, if there is none. It takes one look, since another writer may be at work."""
    try:
        return path.stat().st_mode
    except OSError:
        return stat.S_IFREG | 0o666


def _followed(path: Path) -> Path:
    """Only a link is resolved. For a file that another writer is moving aside, Windows would give the new name."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path.absolute()


@contextlib.contextmanager
def _reported(path: Path, failure: type[Error]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Make room, or choose another place."
        if sys.platform == "win32" and isinstance(error, PermissionError):
            advice = "Close the program that has it open, or choose another place."
        raise failure(f"Cannot write '{path}': {(error.strerror or str(error)).rstrip('.')}. {advice}") from error
