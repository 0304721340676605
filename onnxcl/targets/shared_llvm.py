"""Drivers that link the system's LLVM, in a process where another library makes its own LLVM global.

TensorFlow does that up to 2.21. Such a driver would call a mix of the two, and crash.
"""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from onnxcl.targets.family import Family

_DRIVERS = ("pocl", "rusticl", "mesaopencl", "oclgrind")
_LLVM_SYMBOL = "_ZN4llvm2cl6Option11addArgumentEv"  # llvm::cl::Option::addArgument


class SharedLlvm(Family):
    def before_listing(self) -> None:
        """The OpenCL loader binds lazily, so even a library that comes later would take the symbols over."""
        if sys.platform != "linux":
            return
        mode = os.RTLD_NOW
        if hasattr(ctypes.CDLL(None), _LLVM_SYMBOL):  # only then, since deep binding does not suit a replaced malloc
            mode |= getattr(os, "RTLD_DEEPBIND", 0)  # which musl lacks
        for library in _registered():
            if any(name in Path(library).name.lower() for name in _DRIVERS):
                with suppress(OSError):  # the loader skips it too
                    ctypes.CDLL(library, mode)


def _registered() -> list[str]:
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    for file in Path(os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors")).glob("*.icd"):
        with suppress(OSError, ValueError):
            libraries.append(file.read_text().strip())
    return libraries
