"""PoCL, the driver for any CPU.

It builds in a folder under the user's home. If it cannot write there it lists no device, or ends the process.
"""

import atexit
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnxcl.errors import DeviceError
from onnxcl.targets.family import Description, Family, Traits

_ROOM, _LEAST_ROOM = 2**25, 2**22  # bytes


class Pocl(Family):
    def before_loading(self) -> None:
        # It would otherwise compile each kernel again at its first launch, even one loaded from a binary.
        os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
        _give_room()

    def includes(self, device: Description) -> bool:
        return "Portable" in device.platform

    def amend(self, traits: Traits, device: Description) -> Traits:
        target = replace(traits.target, divides_exactly=device.kind == "cpu" and device.rounds_correctly)
        return replace(traits, target=target, alias="pocl", is_generic_driver=True, check_before_build=_check_room)


def _give_room() -> None:
    """Lend it a temporary folder when its own is read-only or nearly full."""
    if os.name != "posix" or "POCL_CACHE_DIR" in os.environ:
        return
    if _has_room(_own_folder()):
        return
    import tempfile

    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm")):
        with suppress(OSError):
            if _has_room(Path(parent)):
                os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="onnxcl-pocl-", dir=parent)
                atexit.register(_remove, folder, os.getpid())
                return


def _check_room() -> None:
    """Once PoCL has loaded, it cannot be given another folder."""
    folder = Path(os.environ.get("POCL_CACHE_DIR") or _own_folder())
    with suppress(OSError):
        if shutil.disk_usage(folder).free < _LEAST_ROOM:
            raise DeviceError(
                f"The disk that holds {str(folder)!r} is full, and PoCL builds its kernels there. "
                "Free some space and try again, or start again with POCL_CACHE_DIR on another disk."
            )


def _own_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/tmp"), ".cache"), "pocl")


def _has_room(folder: Path) -> bool:
    with suppress(OSError, StopIteration):
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        return nearest.is_dir() and os.access(nearest, os.W_OK) and shutil.disk_usage(nearest).free >= _ROOM
    return False


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
