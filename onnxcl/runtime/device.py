"""Finding, ranking and choosing OpenCL devices."""

from __future__ import annotations

import os
import platform
import threading
from functools import cache
from typing import TypeAlias, cast

from onnxcl.errors import DeviceError
from onnxcl.graph.dtypes import Data
from onnxcl.plan.target import Options, Target
from onnxcl.runtime.driver import ImmediateAllocator, MemoryPool, cl, driver_errors, install_advice

DeviceChoice: TypeAlias = "Device | int | str | None"
_KINDS = ("gpu", "accelerator", "cpu", "emulator")
# A simulator, and a driver that silently cuts long loops short. They are used only when asked for.
_EMULATORS = ("oclgrind", "llvmpipe")


class Device:
    """An OpenCL device. `kind` is "gpu", "accelerator", "cpu" or "emulator", and `memory` is in bytes."""

    def __init__(self, handle: cl.Device) -> None:
        self._handle = handle
        self.name: str = handle.name.strip()
        self.platform: str = handle.platform.name.strip()
        self.memory: int = handle.global_mem_size
        self.kind: str = (
            "emulator"
            if any(word in self.name.lower() for word in _EMULATORS)
            else "cpu"
            if handle.type & cl.device_type.CPU
            else "gpu"
            if handle.type & cl.device_type.GPU
            else "accelerator"
        )

    def __repr__(self) -> str:
        return f"Device({self.name!r}, kind={self.kind!r}, platform={self.platform!r})"


class Link:
    """The context and the in-order queue that all work on one device shares."""

    def __init__(self, device: Device) -> None:
        self.device, self.handle = device, device._handle
        with driver_errors(f"opening {device.name}"):
            self.context = cl.Context([self.handle])
            self.queue = cl.CommandQueue(self.context)
        self.allocation_bytes: int = self.handle.max_mem_alloc_size

    def allocate(self, size: int, contents: Data | None = None, pool: MemoryPool | None = None) -> cl.Buffer:
        """A buffer of `size` bytes. OpenCL has no empty ones."""
        check_process()
        if size > self.allocation_bytes:
            raise DeviceError(
                f"A tensor needs {size:,} bytes, but {self.device.name} allows {self.allocation_bytes:,} in one piece. "
                "Try a smaller batch."
            )
        with driver_errors(f"allocating {size:,} bytes"):
            if pool is not None and size <= self.allocation_bytes // 2:  # a pool rounds sizes up
                return cast(cl.Buffer, pool.allocate(max(size, 1)))
            if contents is None or not size:
                return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1))
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            return cl.Buffer(self.context, flags, hostbuf=as_bytes(contents))

    def new_pool(self) -> MemoryPool:
        """The queue is in order, so a buffer can be handed out again while earlier work on it is still waiting."""
        return MemoryPool(ImmediateAllocator(self.queue))

    def target(self, options: Options) -> Target:
        handle = self.handle
        skeleton = options.skeleton or ("cpu" if self.device.kind == "cpu" else "gpu")
        # The native width, since Intel's driver prefers 1.
        lanes = min(max(handle.native_vector_width_float, 4), 16) if skeleton == "cpu" else 4
        has_long = handle.profile == "FULL_PROFILE" or "cles_khr_int64" in handle.extensions
        present = {"double": "cl_khr_fp64" in handle.extensions, "long": has_long, "ulong": has_long}
        return Target(
            skeleton=skeleton,
            cores=handle.max_compute_units,
            lanes=lanes,
            registers=32 if lanes == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16,
            group_size=1 << (min(handle.max_work_group_size, handle.max_work_item_sizes[0]).bit_length() - 1),
            local_bytes=handle.local_mem_size,
            prefetches=self.device.kind == "cpu",
            lacking=frozenset(name for name, is_present in present.items() if not is_present),
            options=options,
        )


def as_bytes(array: Data) -> Data:
    """A contiguous array's memory. Some element types cannot be handed to a driver as they are."""
    return array.reshape(-1).view("u1")


_lock = threading.RLock()
_links: dict[Device, Link] = {}


def link(device: Device) -> Link:
    with _lock:
        check_process()
        if device not in _links:
            _links[device] = Link(device)
        return _links[device]


def devices() -> list[Device]:
    """Every OpenCL device, the best first."""
    with _lock:
        return list(_discover()[1])


def check_process() -> None:
    if _discover()[0] != os.getpid():
        raise DeviceError("OpenCL does not survive fork. Start processes with multiprocessing's 'spawn' method.")


@cache
def _discover() -> tuple[int, list[Device]]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found: dict[tuple[str, str, int], Device] = {}
    for driver in platforms:
        try:
            handles = driver.get_devices()
        except cl.Error:
            continue
        # A driver that is registered twice lists its devices twice.
        for number, handle in enumerate(handles):
            if handle.available and handle.compiler_available:
                found.setdefault((driver.name, handle.name, number), Device(handle))
    return os.getpid(), sorted(found.values(), key=_rank)


def _rank(device: Device) -> tuple[int, bool, bool, int]:
    """By kind; then a card before a chip that shares the host's memory, a maker's driver before PoCL, and by speed."""
    handle = device._handle
    speed = handle.max_compute_units * handle.max_clock_frequency
    return _KINDS.index(device.kind), bool(handle.host_unified_memory), "Portable" in device.platform, -speed


def choose_device(choice: DeviceChoice = None) -> Device:
    """A Device, an index into `devices()`, a kind, or part of a name; else ONNXCL_DEVICE; else the best."""
    if isinstance(choice, Device):
        return choice
    available = devices()
    if not available:
        raise DeviceError(f"No OpenCL device was found. {install_advice()}")
    wanted = str(os.environ.get("ONNXCL_DEVICE", "") if choice is None else choice).strip().lower()
    if not wanted:
        matches = [device for device in available if device.kind != "emulator"]
    elif wanted.isdecimal() and int(wanted) < max(len(available), 10):  # a larger number is part of a name
        matches = available[int(wanted) :]
    elif wanted in _KINDS:
        matches = [device for device in available if device.kind == wanted]
    else:
        part = wanted.replace("pocl", "portable computing language")
        matches = [device for device in available if part in f"{device.name} {device.platform}".lower()]
    if matches:
        return matches[0]
    listed = "".join(f"\n  {n}: {d.name} ({d.kind}, {d.platform})" for n, d in enumerate(available))
    if not wanted:
        raise DeviceError(f"Only an emulator was found. {install_advice()} Or choose it by its number:{listed}")
    source = " (from ONNXCL_DEVICE)" * (choice is None)
    raise DeviceError(f"No OpenCL device matches {wanted!r}{source}. Choose one by number, kind or name:{listed}")
