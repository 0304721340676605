"""Building a plan's kernels, but for those that an earlier build left in the cache.

A driver builds many kernels faster together than apart, so the cache holds whole programs, and for each kernel the
name of a program that has it.
"""

import contextlib
import hashlib
import os
import platform
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from onnxcl.runtime.opencl.context import Context, open_context
from onnxcl.runtime.opencl.device import devices
from onnxcl.runtime.opencl.driver import cl, driver_errors, ignoring
from onnxcl.runtime.opencl.pacing import interruptibly
from onnxcl.storage import cache

if TYPE_CHECKING:
    from onnxcl.runtime.opencl.helpers import Helper

_LEAST_PART = 8  # kernels for each process that builds. A helper takes the time of half as many to start
_MOST_BUILDERS = 4  # each holds some 300 MB
_in_use = WeakValueDictionary[tuple[Context, str], cl.Program]()  # a model's stages share most of their programs
_recent = deque[cl.Program](maxlen=8)  # kept for the next session: drivers leak about 1 kB each time they load one

_builder = ContextVar["Builder | None"]("builder", default=None)


class Built(NamedTuple):
    programs: dict[str, cl.Program]  # by the name of each kernel, which is a hash of its source
    from_source: int  # how many kernels


class Binary(NamedTuple):
    """A built program, as a saved model carries it."""

    setting: str  # the driver and the options that built it
    kernels: tuple[str, ...]
    code: bytes


def build(
    context: Context,
    prelude: str,
    kernels: Mapping[str, str],
    binaries: Iterable[Binary] = (),
    threads: int | None = None,
) -> Built:
    if kernels and context.traits.check_before_build:
        context.traits.check_before_build()
    flags, setting = _flags(context, prelude), _setting(context, prelude)
    homes: dict[str, str] = {}
    codes: dict[str, bytes] = {}
    for binary in binaries:
        if binary.setting == setting:
            digest = hashlib.sha256(binary.code).hexdigest()
            codes[digest] = binary.code
            homes |= dict.fromkeys(binary.kernels, digest)
    for name in kernels:
        if name not in homes and (home := cache.load("kernels", setting + name)):
            homes[name] = home.decode()
    loaded = {home: _load(context, home, codes.get(home), flags) for home in set(homes.values())}
    programs = {name: program for name, home in homes.items() if (program := loaded[home]) is not None}
    missing = {name: source for name, source in kernels.items() if name not in programs}
    if not missing:
        return Built(programs, 0)
    with Builder.shared(context, threads) as builder:
        parts = list(builder.programs(prelude, missing))
    for names, program, code in parts:
        programs |= {name: program for name in names if name in kernels}
        _in_use[context, home_name := _digest(f"{setting} {names}")] = program
        with contextlib.suppress(cl.Error):
            cache.store("programs", home_name, code or bytes(program.binaries[0]))
            for name in names:
                cache.store("kernels", setting + name, home_name.encode())
    return Built(programs, len(missing))


def binary_for(setting: str, prelude: str, source: str) -> bytes:
    """What a helper process does."""
    cpus = (open_context(device) for device in devices() if device.kind == "cpu")
    device = next(device for device in cpus if _setting(device, prelude) == setting)
    return bytes(_compile(device, f"{prelude}\n{source}", _flags(device, prelude)).binaries[0])


class Builder:
    """Shares a plan's kernels out among the caller and helpers. Those may begin while the plan is still rendered."""

    def __init__(self, context: Context, threads: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._most = min(cores, threads or cores, _MOST_BUILDERS) if context.device.kind == "cpu" else 1
        self._context, self._helpers = context, list["Helper"]()
        self._offered: dict[str, str] = {}  # kernels that no helper has been given yet

    @classmethod
    @contextlib.contextmanager
    def shared(cls, context: Context, threads: int | None) -> Iterator["Builder"]:
        """The outermost use has the helpers, so that the stages of a first call do not each start their own."""
        if (outer := _builder.get()) is not None and outer._context is context:
            yield outer
            return
        token = _builder.set(builder := cls(context, threads))
        try:
            yield builder
        finally:
            _builder.reset(token)
            for helper in builder._helpers:
                helper.end()

    def start_helpers(self, count: int = _MOST_BUILDERS) -> None:
        """Until there are `count` builders."""
        while len(self._helpers) + 1 < min(count, self._most):
            from onnxcl.runtime.opencl.helpers import Helper

            try:
                self._helpers.append(helper := Helper())
            except OSError:  # no more processes
                return
            first = partial(binary_for, _setting(self._context, ""), "", "kernel void first() {}")
            helper.submit([], _LEAST_PART, first)

    def offer(self, prelude: str, name: str, source: str) -> None:
        """A kernel that the plan will have."""
        if self._helpers and not any(name in helper.names for helper in self._helpers):
            if not cache.load("kernels", _setting(self._context, prelude) + name):
                self._offered[name] = source
            if len(self._offered) >= _LEAST_PART // 2 and (
                idle := next((x for x in self._helpers if not x.load), None)
            ):
                # Only a few, or the caller would have to wait for them with nothing left to do.
                self._submit(idle, prelude, {x: self._offered.pop(x) for x in list(self._offered)[:_LEAST_PART]})

    def programs(
        self, prelude: str, kernels: Mapping[str, str]
    ) -> Iterator[tuple[list[str], cl.Program, bytes | None]]:
        """Programs that hold the kernels among them, each with its binary if that is at hand."""
        self._offered = {}
        given = set[str]().union(*(helper.names for helper in self._helpers))
        sizes = {name: _size(source) for name, source in kernels.items() if name not in given}
        self.start_helpers(min(sum(sizes.values()) // _LEAST_PART, len(sizes)))
        parts, loads = [dict[str, str]() for _ in range(len(self._helpers) + 1)], [0, *(x.load for x in self._helpers)]
        for name in sorted(sizes, key=lambda name: -len(kernels[name])):
            parts[least := loads.index(min(loads))][name] = kernels[name]
            loads[least] += sizes[name]
        for helper, part in zip(self._helpers, parts[1:], strict=True):
            if part:
                self._submit(helper, prelude, part)
        flags = _flags(self._context, prelude)

        def build_here(part: Mapping[str, str]) -> Iterator[tuple[list[str], cl.Program, None]]:
            if part:
                yield list(part), _compile(self._context, "\n".join([prelude, *part.values()]), flags), None

        yield from build_here(parts[0])
        missing = {name: source for name, source in kernels.items() if name not in parts[0]}
        for names, code in (found for helper in self._helpers for found in helper.binaries()):
            if (program := _from_binary(self._context, code, flags)) is not None:
                yield names, program, code
                missing = {name: source for name, source in missing.items() if name not in names}
        yield from build_here(missing)

    def _submit(self, helper: "Helper", prelude: str, kernels: Mapping[str, str]) -> None:
        job = partial(binary_for, _setting(self._context, prelude), prelude, "\n".join(kernels.values()))
        helper.submit(list(kernels), sum(map(_size, kernels.values())), job)


def _size(source: str) -> int:
    """In kernels. A relay counts for each of its functions."""
    return max(source.count("noinline"), 1)


def binaries_of(context: Context, prelude: str, programs: Mapping[str, cl.Program]) -> list[Binary]:
    names: dict[int, list[str]] = {}
    for name, program in programs.items():
        names.setdefault(id(program), []).append(name)
    with driver_errors("saving kernels"):
        return [Binary(_setting(context, prelude), tuple(x), bytes(programs[x[0]].binaries[0])) for x in names.values()]


def build_options(prelude: str, rounds_correctly: bool) -> list[str]:
    """A prelude names those that it needs in a comment."""
    options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if rounds_correctly else ["-w"]
    return options + " ".join(re.findall("// Build options: (.*)", prelude)).split()


def _flags(context: Context, prelude: str) -> list[str]:
    return build_options(prelude, context.traits.target.rounds_correctly)


def _setting(context: Context, prelude: str) -> str:
    handle = context.handle
    driver = (handle.platform.version, handle.name, handle.driver_version, handle.native_vector_width_float)
    instructions = instruction_sets() if context.device.kind == "cpu" else ""
    options = [*_flags(context, prelude), *context.traits.compiler_variables.values()]
    return _digest(f"{driver} {platform.machine()} {instructions} {options} {prelude}")


@lru_cache(1)
def instruction_sets() -> str:
    """Virtual machines give CPUs of several generations one name, and code for one can crash another."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        return next((line for line in file if line.startswith(("flags", "Features"))), "")
    return platform.processor()


def _load(context: Context, home: str, code: bytes | None, flags: list[str]) -> cl.Program | None:
    if binary := code or cache.load("programs", home):
        if (program := _in_use.get((context, home))) is not None:
            return program
        if (program := _from_binary(context, binary, flags)) is not None:
            _recent.append(program := _in_use.setdefault((context, home), program))
            return program
    return None


def _from_binary(context: Context, code: bytes, flags: list[str]) -> cl.Program | None:
    with contextlib.suppress(cl.Error):  # a driver may refuse its own binary after an update
        return _built(cl.Program(context.cl_context, [context.handle], [code]), flags)
    return None


def _compile(context: Context, source: str, flags: list[str]) -> cl.Program:
    with driver_errors("building kernels"):
        program = cl.Program(context.cl_context, source)
        interruptibly(lambda: _built(program, flags))
        patch = context.traits.patch_binary
        if patch is None or (code := patch(source, lambda: bytes(program.binaries[0]))) is None:
            return program
        return _built(cl.Program(context.cl_context, [context.handle], [code]), flags)


def _built(program: cl.Program, flags: list[str]) -> cl.Program:
    with ignoring(cl.CompilerWarning):  # some drivers log a line even for a clean build
        program.build(flags)
    return program


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
