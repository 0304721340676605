"""The hardware and the libraries that a result was measured with."""

import contextlib
import importlib.metadata
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxcl
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import Device

_LIBRARIES = ("numpy", "onnx", "onnxruntime", "tensorflow", "openvino", "jax")


def cpu_threads(device: Device) -> int:
    """As many threads as a CPU device's driver uses, or else as this process may."""
    if device.kind == "cpu":
        return int(open_context(device).handle.max_compute_units)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def hardware(device: Device) -> dict[str, Any]:
    handle = open_context(device).handle
    return {
        "label": f"{device.name} ({device.platform})",
        "device": device.name,
        "kind": device.kind,
        "platform": device.platform,
        "driver": handle.driver_version.strip(),
        "compute_units": handle.max_compute_units,
        "memory_bytes": device.memory,
        "processor": _processor(),
        "logical_cores": os.cpu_count(),
        "system": platform.platform(),
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What differs between two results of `hardware` and bears on speed. The memory varies from run to run."""
    keys = ("device", "platform", "driver", "compute_units", "processor", "logical_cores")
    return changes({key: old.get(key) for key in keys}, {key: new.get(key) for key in keys})


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [f"{key} was {old[key]} and is {new[key]}" for key in old if key in new and old[key] != new[key]]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "onnxcl": onnxcl.__version__}
    # From the modules themselves, since a distribution may go by another name, such as onnxruntime-gpu.
    found |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    for name in sorted({"pyopencl", "tinygrad"} & sys.modules.keys()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if "mlperf_loadgen" in sys.modules:
        found["loadgen"] = importlib.metadata.version("mlcommons-loadgen")
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = str(torch.__version__)
        if torch.cuda.is_initialized():
            found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found


def _processor() -> str:
    # On Linux, platform.processor() gives only the architecture.
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
