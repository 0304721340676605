"""Building a plan's kernels, but for those that an earlier build left in the cache.

A driver builds many kernels faster together than apart, so the cache holds whole programs, and for each kernel the
name of a program that has it.
"""

from __future__ import annotations

import contextlib
import hashlib
import platform
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from onnxcl.runtime import cache
from onnxcl.runtime.device import Link
from onnxcl.runtime.driver import cl, driver_errors

_HOPPER = "// sm_90a: "  # hides an instruction from the first of two builds
_in_use = WeakValueDictionary[tuple[Link, str], cl.Program]()  # a model's stages share most of their programs


class Built(NamedTuple):
    programs: dict[str, cl.Program]  # by the name of each kernel, which is a hash of its source
    from_source: int  # how many kernels


class Binary(NamedTuple):
    """A built program, as a saved model carries it."""

    setting: str  # the driver and the options that built it
    kernels: tuple[str, ...]
    code: bytes


def build(device: Link, prelude: str, kernels: Mapping[str, str], binaries: Iterable[Binary] = ()) -> Built:
    flags, setting = _flags(device), _setting(device, prelude)
    homes: dict[str, str] = {}
    codes: dict[str, bytes] = {}
    for binary in (binary for binary in binaries if binary.setting == setting):
        codes[digest := hashlib.sha256(binary.code).hexdigest()] = binary.code
        homes |= dict.fromkeys(binary.kernels, digest)
    for name in kernels:
        if name not in homes and (home := cache.load("kernels", setting + name)):
            homes[name] = home.decode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log a line even for a clean build
        loaded = {home: _load(device, home, codes.get(home), flags) for home in set(homes.values())}
        programs = {name: program for name, home in homes.items() if (program := loaded[home]) is not None}
        missing = [name for name in kernels if name not in programs]
        if missing:
            program = _compile(device, "\n".join([prelude, *(kernels[name] for name in missing)]), flags)
            programs |= dict.fromkeys(missing, program)
            _in_use[device, home_name := _digest(f"{setting} {missing}")] = program
            with contextlib.suppress(cl.Error):
                cache.store("programs", home_name, bytes(program.binaries[0]))
                for name in missing:
                    cache.store("kernels", setting + name, home_name.encode())
    return Built(programs, len(missing))


def binaries_of(device: Link, prelude: str, programs: Mapping[str, cl.Program]) -> list[Binary]:
    names: dict[int, list[str]] = {}
    for name, program in programs.items():
        names.setdefault(id(program), []).append(name)
    with driver_errors("saving kernels"):
        return [Binary(_setting(device, prelude), tuple(x), bytes(programs[x[0]].binaries[0])) for x in names.values()]


def _flags(device: Link) -> list[str]:
    can_round = device.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if can_round else ["-w"]


def _setting(device: Link, prelude: str) -> str:
    handle = device.handle
    driver = (handle.platform.version, handle.name, handle.driver_version, handle.native_vector_width_float)
    return _digest(f"{driver} {platform.machine()} {_flags(device)} {prelude}")


def _load(device: Link, home: str, code: bytes | None, flags: list[str]) -> cl.Program | None:
    if binary := code or cache.load("programs", home):
        if (program := _in_use.get((device, home))) is not None:
            return program
        with contextlib.suppress(cl.Error):  # a driver may refuse its own binary after an update
            program = _in_use[device, home] = _built(cl.Program(device.context, [device.handle], [binary]), flags)
            return program
    return None


def _compile(device: Link, source: str, flags: list[str]) -> cl.Program:
    with driver_errors("building kernels"):
        program = _built(cl.Program(device.context, source), flags)
        if _HOPPER not in source:
            return program
        # NVIDIA's binaries are PTX text. Its front end cannot target sm_90a, but its back end accepts that.
        ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", bytes(program.binaries[0]))
        return _built(cl.Program(device.context, [device.handle], [ptx.replace(_HOPPER.encode(), b"")]), flags)


def _built(program: cl.Program, flags: list[str]) -> cl.Program:
    program.build(flags)
    return program


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
