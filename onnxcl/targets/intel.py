"""Intel's CPU driver, which the `cpu` extra installs."""

import ctypes
import os
import site
import sys
from contextlib import suppress
from pathlib import Path

from onnxcl.targets.family import Family


class IntelCpu(Family):
    def before_loading(self) -> None:
        if (library := embedded_driver()) is None:
            return
        os.environ.setdefault("OCL_ICD_FILENAMES", str(library))  # whoever lists drivers explicitly gets just those
        if sys.platform == "win32":
            # The driver loads its thread pool by name, from a folder that a venv leaves off PATH.
            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(library.parent)])
            with suppress(OSError):
                ctypes.CDLL(str(library.with_name("tbb12.dll")))


def embedded_driver() -> Path | None:
    """Its wheel registers a path that does not exist, so we look for it."""
    library = "Library/bin/intelocl64.dll" if sys.platform == "win32" else "lib/libintelocl.so"
    candidates = (Path(prefix, library) for prefix in (sys.prefix, site.getuserbase()))
    return next((path for path in candidates if path.exists()), None)
