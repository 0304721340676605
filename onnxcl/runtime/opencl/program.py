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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from onnxcl.runtime.opencl.context import Context, open_context
from onnxcl.runtime.opencl.device import devices
from onnxcl.runtime.opencl.driver import cl, driver_errors, ignoring
from onnxcl.runtime.opencl.pacing import interruptibly
from onnxcl.storage import cache

if TYPE_CHECKING:
    from concurrent.futures import Future

    from onnxcl.child import Child

_PATIENCE = 120  # seconds that a helper may take beyond the caller's own part of a build
_LEAST_PART = 8  # kernels for each process that builds. A helper takes the time of half as many to start
_MOST_BUILDERS = 4  # each holds some 300 MB
_in_use = WeakValueDictionary[tuple[Context, str], cl.Program]()  # a model's stages share most of their programs
_recent = deque[cl.Program](maxlen=8)  # kept for the next session: drivers leak about 1 kB each time they load one

_waiting = ContextVar[list[tuple["Child", "Future[bytes]"]] | None]("helpers", default=None)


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
    for names, program, code in _build_parts(context, prelude, missing, threads):
        programs |= dict.fromkeys(names, program)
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


def _build_parts(
    context: Context, prelude: str, kernels: Mapping[str, str], threads: int | None
) -> Iterator[tuple[list[str], cl.Program, bytes | None]]:
    """Programs that hold the kernels among them, each with its binary if that is at hand.

    A CPU driver's compiler serves one thread at a time, so helper processes build some. They only save time: whatever
    one fails to deliver, the caller builds itself.
    """
    # A relay counts for each of its functions.
    sizes = {name: max(source.count("noinline"), 1) for name, source in kernels.items()}
    count = min(sum(sizes.values()) // _LEAST_PART, len(kernels), _builders(context, threads))
    count = max(count, 1)
    parts: list[list[str]] = [[] for _ in range(count)]
    loads = [0, *[0 if _waiting.get() else _LEAST_PART // 2] * (count - 1)]
    for name in sorted(kernels, key=lambda name: -len(kernels[name])):
        parts[least := loads.index(min(loads))].append(name)
        loads[least] += sizes[name]
    parts = [part for part in parts if part]
    flags, sources = _flags(context, prelude), ["\n".join(kernels[name] for name in part) for part in parts]
    with contextlib.ExitStack() as stack:
        helpers = [None, *(_start_helper(stack, context, prelude, source) for source in sources[1:])]
        for part, source, binary in zip(parts, sources, helpers, strict=True):
            if binary and (code := binary()) and (program := _from_binary(context, code, flags)) is not None:
                yield part, program, code
            else:
                yield part, _compile(context, f"{prelude}\n{source}", flags), None


def _builders(context: Context, threads: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, threads or cores, _MOST_BUILDERS) if context.device.kind == "cpu" else 1


@contextlib.contextmanager
def helpers_ready(context: Context, threads: int | None) -> Iterator[None]:
    """Start the helpers of a build that is still to be rendered, so that their own start costs it nothing."""
    from onnxcl.child import Child

    with contextlib.ExitStack() as stack:
        started = []
        with contextlib.suppress(OSError, RuntimeError):  # no more processes, or no more threads
            for _ in range(_builders(context, threads) - 1):
                child = stack.enter_context(Child())
                started.append((child, child.submit(binary_for, _setting(context, ""), "", "kernel void first() {}")))
        stack.callback(_waiting.reset, _waiting.set(started))
        yield


def _start_helper(
    stack: contextlib.ExitStack, context: Context, prelude: str, source: str
) -> Callable[[], bytes | None] | None:
    """A function that waits for its binary. Leaving `stack` ends it."""
    from onnxcl.child import Child, Crashed, Hung

    try:
        if waiting := _waiting.get():
            child, first = waiting.pop()
            child.wait(first, _PATIENCE)
        else:
            child = stack.enter_context(Child())
        call = child.submit(binary_for, _setting(context, prelude), prelude, source)
    except (OSError, RuntimeError, Crashed, Hung):  # no more processes, or no more threads
        return None

    def binary() -> bytes | None:
        with contextlib.suppress(Crashed, Hung):
            return child.wait(call, _PATIENCE)
        return None

    return binary


def binaries_of(context: Context, prelude: str, programs: Mapping[str, cl.Program]) -> list[Binary]:
    names: dict[int, list[str]] = {}
    for name, program in programs.items():
        names.setdefault(id(program), []).append(name)
    with driver_errors("saving kernels"):
        return [Binary(_setting(context, prelude), tuple(x), bytes(programs[x[0]].binaries[0])) for x in names.values()]


def build_options(prelude: str, rounds_correctly: bool) -> list[str]:
    """A prelude names those that it needs in a comment."""
    options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if rounds_correctly else ["-w"]
    return options + " ".join(re.findall("^// Build options: (.*)", prelude, re.MULTILINE)).split()


def _flags(context: Context, prelude: str) -> list[str]:
    return build_options(prelude, context.traits.target.rounds_correctly)


def _setting(context: Context, prelude: str) -> str:
    handle = context.handle
    driver = (handle.platform.version, handle.name, handle.driver_version, handle.native_vector_width_float)
    instructions = instruction_sets() if context.device.kind == "cpu" else ""
    return _digest(f"{driver} {platform.machine()} {instructions} {_flags(context, prelude)} {prelude}")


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
