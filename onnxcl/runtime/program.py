"""Building a plan's source, or loading what an earlier build left in the cache."""

from __future__ import annotations

import contextlib
import platform
import re
import warnings
from typing import NamedTuple

from onnxcl.runtime import cache
from onnxcl.runtime.device import Link
from onnxcl.runtime.driver import cl, driver_errors

_HOPPER = "// sm_90a: "  # hides an instruction from the first of two builds


class Built(NamedTuple):
    program: cl.Program
    from_source: bool


def build(device: Link, source: str) -> Built:
    handle = device.handle
    flags = ["-w"]
    if handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        flags.append("-cl-fp32-correctly-rounded-divide-sqrt")
    identity = (handle.platform.version, handle.name, handle.driver_version, handle.native_vector_width_float)
    key = f"{identity} {platform.machine()} {flags}\n{source}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log a line even for a clean build
        if binary := cache.load("programs", key):
            with contextlib.suppress(cl.Error):  # a driver may refuse its own binary after an update
                return Built(cl.Program(device.context, [handle], [binary]).build(flags), from_source=False)
        with driver_errors("building kernels"):
            program = cl.Program(device.context, source).build(flags)
            if _HOPPER in source:
                program = cl.Program(device.context, [handle], [_for_hopper(bytes(program.binaries[0]))]).build(flags)
    with contextlib.suppress(cl.Error):
        cache.store("programs", key, bytes(program.binaries[0]))
    return Built(program, from_source=True)


def _for_hopper(ptx: bytes) -> bytes:
    """NVIDIA's binaries are PTX text. Its front end cannot target sm_90a, but its back end accepts that."""
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(_HOPPER.encode(), b"")
