"""Building a plan's kernels, but for those that an earlier build left in the cache.

A driver builds many kernels faster together than apart, so the cache holds whole programs, and for each kernel the
name of a program that has it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.device import devices, open_context
from onnxcl.runtime.opencl.driver import cl, driver_errors, ignoring
from onnxcl.runtime.pacing import interruptibly
from onnxcl.runtime.pocl_folder import check_pocl_room
from onnxcl.storage import cache

_HOPPER = "// sm_90a: "  # hides an instruction from the first of two builds
_LEAST_SHARE = 8  # kernels for each process that builds. A helper takes the time of half as many to start
_MOST_BUILDERS = 4  # each holds some 300 MB
_in_use = WeakValueDictionary[tuple[Context, str], cl.Program]()  # a model's stages share most of their programs
_recent = deque[cl.Program](maxlen=8)  # kept for the next session: drivers leak about 1 kB each time they load one


class Built(NamedTuple):
    programs: dict[str, cl.Program]  # by the name of each kernel, which is a hash of its source
    from_source: int  # how many kernels


class Binary(NamedTuple):
    """A built program, as a saved model carries it."""

    setting: str  # the driver and the options that built it
    kernels: tuple[str, ...]
    code: bytes


def build(
    device: Context,
    prelude: str,
    kernels: Mapping[str, str],
    binaries: Iterable[Binary] = (),
    threads: int | None = None,
) -> Built:
    if kernels and "Portable" in device.device.platform:
        check_pocl_room()
    flags, setting = _flags(device), _setting(device, prelude)
    homes: dict[str, str] = {}
    codes: dict[str, bytes] = {}
    for binary in (binary for binary in binaries if binary.setting == setting):
        codes[digest := hashlib.sha256(binary.code).hexdigest()] = binary.code
        homes |= dict.fromkeys(binary.kernels, digest)
    for name in kernels:
        if name not in homes and (home := cache.load("kernels", setting + name)):
            homes[name] = home.decode()
    loaded = {home: _load(device, home, codes.get(home), flags) for home in set(homes.values())}
    programs = {name: program for name, home in homes.items() if (program := loaded[home]) is not None}
    missing = {name: source for name, source in kernels.items() if name not in programs}
    for names, program, code in _build_shares(device, prelude, missing, threads) if missing else ():
        programs |= dict.fromkeys(names, program)
        _in_use[device, home_name := _digest(f"{setting} {names}")] = program
        with contextlib.suppress(cl.Error):
            cache.store("programs", home_name, code or bytes(program.binaries[0]))
            for name in names:
                cache.store("kernels", setting + name, home_name.encode())
    return Built(programs, len(missing))


def binary_for(setting: str, prelude: str, source: str) -> bytes:
    """What a helper process does."""
    cpus = (open_context(device) for device in devices() if device.kind == "cpu")
    device = next(device for device in cpus if _setting(device, prelude) == setting)
    return bytes(_compile(device, f"{prelude}\n{source}", _flags(device)).binaries[0])


def _build_shares(
    device: Context, prelude: str, kernels: Mapping[str, str], threads: int | None
) -> Iterator[tuple[list[str], cl.Program, bytes | None]]:
    """Programs that hold the kernels among them, each with its binary if that is at hand."""
    from onnxcl.runtime.opencl.helpers import Helper

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(len(kernels) // _LEAST_SHARE, cores, threads or cores, _MOST_BUILDERS)
    count = max(count, 1) if device.device.kind == "cpu" else 1
    names = sorted(kernels, key=lambda name: len(kernels[name]))
    head_start, names = names[: _LEAST_SHARE // 2], names[_LEAST_SHARE // 2 :]
    shares = [names[number::count] for number in range(count)]
    shares[0] += head_start
    flags, sources = _flags(device), ["\n".join(kernels[name] for name in share) for share in shares]
    with contextlib.ExitStack() as stack:
        helpers = [None, *(Helper(stack, _setting(device, prelude), prelude, source) for source in sources[1:])]
        for share, source, helper in zip(shares, sources, helpers, strict=True):
            if helper and (code := helper.binary()) and (program := _from_binary(device, code, flags)) is not None:
                yield share, program, code
            else:
                yield share, _compile(device, f"{prelude}\n{source}", flags), None


def binaries_of(device: Context, prelude: str, programs: Mapping[str, cl.Program]) -> list[Binary]:
    names: dict[int, list[str]] = {}
    for name, program in programs.items():
        names.setdefault(id(program), []).append(name)
    with driver_errors("saving kernels"):
        return [Binary(_setting(device, prelude), tuple(x), bytes(programs[x[0]].binaries[0])) for x in names.values()]


def _flags(device: Context) -> list[str]:
    return ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if device.rounds_correctly else ["-w"]


def _setting(device: Context, prelude: str) -> str:
    handle = device.handle
    driver = (handle.platform.version, handle.name, handle.driver_version, handle.native_vector_width_float)
    instructions = _instruction_sets() if device.device.kind == "cpu" else ""
    return _digest(f"{driver} {platform.machine()} {instructions} {_flags(device)} {prelude}")


@lru_cache(1)
def _instruction_sets() -> str:
    """Virtual machines give CPUs of several generations one name, and code for one can crash another."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        return next((line for line in file if line.startswith(("flags", "Features"))), "")
    return platform.processor()


def _load(device: Context, home: str, code: bytes | None, flags: list[str]) -> cl.Program | None:
    if binary := code or cache.load("programs", home):
        if (program := _in_use.get((device, home))) is not None:
            return program
        if (program := _from_binary(device, binary, flags)) is not None:
            _recent.append(program := _in_use.setdefault((device, home), program))
            return program
    return None


def _from_binary(device: Context, code: bytes, flags: list[str]) -> cl.Program | None:
    with contextlib.suppress(cl.Error):  # a driver may refuse its own binary after an update
        return _built(cl.Program(device.cl_context, [device.handle], [code]), flags)
    return None


def _compile(device: Context, source: str, flags: list[str]) -> cl.Program:
    with driver_errors("building kernels"):
        program = cl.Program(device.cl_context, source)
        interruptibly(lambda: _built(program, flags))
        if _HOPPER not in source:
            return program
        # NVIDIA's binaries are PTX text. Its front end cannot target sm_90a, but its back end accepts that.
        ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", bytes(program.binaries[0]))
        return _built(cl.Program(device.cl_context, [device.handle], [ptx.replace(_HOPPER.encode(), b"")]), flags)


def _built(program: cl.Program, flags: list[str]) -> cl.Program:
    with ignoring(cl.CompilerWarning):  # some drivers log a line even for a clean build
        program.build(flags)
    return program


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
