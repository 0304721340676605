"""Finding, ranking and choosing OpenCL devices."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from numbers import Integral
from typing import Any, TypeAlias, cast

from onnxcl.errors import DeviceError, InputError
from onnxcl.runtime.opencl.driver import cl, driver_errors, install_advice
from onnxcl.runtime.opencl.ledger import Ledger
from onnxcl.targets import families, traits_of
from onnxcl.targets.family import Description

DeviceChoice: TypeAlias = "Device | int | str | None"
_KINDS = ("gpu", "accelerator", "cpu", "emulator")
_FORKED = "OpenCL does not survive fork. Start processes with multiprocessing's 'spawn' method."

lock = threading.RLock()  # of the list of devices, their parts and their contexts


class Device:
    """An OpenCL device. `kind` is "gpu", "accelerator", "cpu" or "emulator", and `memory` is in bytes."""

    def __init__(self, handle: cl.Device) -> None:
        self._handle = handle
        self._parts: dict[int, list[Device]] = {}  # kept for good, since some drivers crash when they are released
        self.name: str = handle.name.strip()
        self.platform: str = handle.platform.name.strip()
        self.memory: int = handle.global_mem_size
        self._ledger = Ledger(self.name, self.memory)
        self._description = _describe(handle)
        self._traits = traits_of(self._description)
        self.kind: str = self._traits.kind
        self._close: Callable[[], None] | None = None  # its context, while it has one

    @property
    def live_bytes(self) -> int:
        """What this process's arrays, sessions and trainers now hold on the device."""
        return self._ledger.live

    @property
    def peak_bytes(self) -> int:
        """The most that they have held at once, since the last `reset`."""
        return self._ledger.peak

    def reset(self) -> None:
        """Release everything on the device. Arrays, sessions and trainers from before then fail; new ones work."""
        check_process()
        with lock:
            close, self._close = self._close, None
        if close is not None:
            close()
        self._ledger.peak = self._ledger.live

    def split(self, count: int) -> list[Device]:
        """A CPU as `count` devices, with an equal number of its cores each."""
        check_process()
        handle, equally = self._handle, cl.device_partition_property.EQUALLY
        most = min(handle.partition_max_sub_devices, handle.max_compute_units)
        if equally not in cast(list[int], handle.partition_properties) or most < 2:
            raise DeviceError(f"{self.name} cannot be split. Use it whole.")
        if not isinstance(count, Integral) or not 1 <= count <= most:
            raise InputError(f"{self.name} splits into 1 to {most} devices, not {count!r}.")
        with lock, driver_errors(f"splitting {self.name}"):
            if (cores := handle.max_compute_units // int(count)) not in self._parts:
                self._parts[cores] = list(map(Device, handle.create_sub_devices([equally, cores])))
            return self._parts[cores][:count]

    def __repr__(self) -> str:
        return f"Device({self.name!r}, kind={self.kind!r}, platform={self.platform!r})"


def devices() -> list[Device]:
    """Every OpenCL device, the best first."""
    with lock if not _discover.cache_info().currsize else nullcontext():  # a fork may have left the lock taken
        return list(_discover()[1])


def check_process() -> None:
    if _discover()[0] != os.getpid():
        raise DeviceError(_FORKED)


@cache
def _discover() -> tuple[int, list[Device]]:
    for family in families():
        family.before_listing()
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


def _describe(handle: cl.Device) -> Description:
    kinds = {"cpu": cl.device_type.CPU, "gpu": cl.device_type.GPU}
    extensions = handle.extensions.split()
    return Description(
        name=handle.name,
        platform=handle.platform.name,
        kind=next((kind for kind, flag in kinds.items() if handle.type & flag), "accelerator"),
        extensions=extensions,
        compute_units=handle.max_compute_units,
        vector_width=handle.native_vector_width_float,  # since some drivers' preferred width is 1
        group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_bytes=handle.local_mem_size,
        has_long=handle.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        rounds_correctly=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        query=partial(_query, handle),
        vendor=handle.vendor_id,
        version=handle.version,
    )


def _query(handle: cl.Device, name: str) -> Any:
    try:
        return getattr(handle, name)
    except cl.Error:
        return None


def _rank(device: Device) -> tuple[int, bool, bool, int]:
    """By kind; then a card before a chip that shares the host's memory, a maker's own driver first, and by speed."""
    handle = device._handle
    # A CPU's driver may complain on stderr when it is asked for a clock that Linux does not tell it.
    clock = 1 if device.kind == "cpu" else handle.max_clock_frequency
    speed = device._traits.target.cores * device._traits.multipliers * clock
    return _KINDS.index(device.kind), bool(handle.host_unified_memory), device._traits.is_generic_driver, -speed


def choose_device(choice: DeviceChoice = None) -> Device:
    """A Device, an index into `devices()`, a kind, or part of a name; else ONNXCL_DEVICE; else the best."""
    if isinstance(choice, Device):
        return choice
    if isinstance(choice, list | tuple):
        raise InputError("Only an InferenceSession takes a list of devices. Pass one device.")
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
        matches = [d for d in available if wanted in f"{d.name} {d.platform} {d._traits.alias}".lower()]
    if matches:
        return matches[0]
    listed = "".join(f"\n  {n}: {d.name} ({d.kind}, {d.platform})" for n, d in enumerate(available))
    if not wanted:
        raise DeviceError(f"Only an emulator was found. {install_advice()} Or choose it by its number:{listed}")
    source = " (from ONNXCL_DEVICE)" if choice is None else ""
    raise DeviceError(f"No OpenCL device matches {wanted!r}{source}. Choose one by number, kind or name:{listed}")
