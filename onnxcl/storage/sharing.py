"""Opening, replacing and deleting files so that none stands in the way of another, as on POSIX.

Windows does not replace a file that is open, nor delete one that is mapped. But it renames both, if whoever opened them
has allowed that. So `opener` allows it, and such a file is moved aside, under a name that is tidied up later.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

DRAFT = r"\..{1,50}\.[0-9a-f]{32}\.part"  # the name of a file that is being written, was abandoned, or was moved aside


def draft_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{os.urandom(16).hex()}.part")


if sys.platform != "win32":
    opener, replace, delete = os.open, os.replace, os.unlink
else:
    import ctypes
    import errno
    import msvcrt
    from ctypes import wintypes

    _READ, _WRITE = 0x80000000, 0x40000000
    _SHARE_READ, _SHARE_WRITE, _SHARE_DELETE = 1, 2, 4
    _CREATE_ALWAYS, _OPEN_EXISTING = 2, 3
    _PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)  # seconds. Virus scanners and indexers hold a new file for a moment

    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.restype = wintypes.HANDLE

    def opener(path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> int:
        """For `open`, in the modes "rb" and "wb". A writer keeps other writers out, which serves as its lock."""
        if flags & os.O_WRONLY:
            access, sharing, creation = _WRITE, _SHARE_READ | _SHARE_DELETE, _CREATE_ALWAYS
        else:
            access, sharing, creation = _READ, _SHARE_READ | _SHARE_WRITE | _SHARE_DELETE, _OPEN_EXISTING
        handle = _create_file(os.fspath(path), wintypes.DWORD(access), sharing, None, creation, 0, None)
        if handle == wintypes.HANDLE(-1).value:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), os.fspath(path), code)
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def replace(source: Path, target: Path) -> None:
        if target.is_dir():  # which Windows reports as it does a file in use
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
        for pause in _PAUSES:
            with contextlib.suppress(PermissionError):
                return _replace(source, target)
            time.sleep(pause)
        _replace(source, target)

    def delete(path: Path) -> None:
        """A file that is mapped is an error, as with `unlink`, but its name is free afterwards."""
        path.rename(draft_beside(path)).unlink()

    def _replace(source: Path, target: Path) -> None:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        aside = draft_beside(target)
        with contextlib.suppress(FileNotFoundError):  # another writer has just moved it
            target.rename(aside)
        try:
            source.replace(target)
        except BaseException:
            with contextlib.suppress(FileNotFoundError, FileExistsError):  # unless another writer has come between
                aside.rename(target)
            raise
        finally:
            with contextlib.suppress(OSError):
                aside.unlink()
