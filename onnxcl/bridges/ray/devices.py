"""Giving each Ray actor a device of its own."""

import hashlib
import itertools
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxcl.errors import InputError, UnsupportedError
from onnxcl.runtime.opencl.device import Device, choose_device


def import_ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError:
        raise UnsupportedError("This needs Ray. Install it with: pip install 'onnxcl[ray]'") from None
    return ray


def check_choices(devices: Any) -> None:
    is_list = isinstance(devices, Sequence) and not isinstance(devices, str)
    if devices is not None and not (is_list and devices and all(isinstance(x, int | str) for x in devices)):
        raise InputError(f"devices must list numbers or names, which each machine looks up, not {devices!r}.")


def claim(devices: Sequence[int | str] | None) -> tuple[Device, object]:
    """The one of `devices` that the fewest of this machine's actors have, and the claim, which must be kept.

    Ray knows nothing of OpenCL's devices, and does not number a pool's actors. A claim is a lock on a file, which ends
    with its process: so an actor that replaces a dead one gets the device that has become free.
    """
    check_choices(devices)
    if devices is None:
        return choose_device(), None
    ray = import_ray()
    import filelock  # which Ray needs too

    node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else Path.home()
    key = hashlib.sha256(repr((node, list(devices))).encode()).hexdigest()[:16]
    for place in itertools.count():
        lock = filelock.FileLock(Path(tempfile.gettempdir()) / f"onnxcl-{key}-{place}.lock", thread_local=False)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            break
    return choose_device(devices[place % len(devices)]), lock
