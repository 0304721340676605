"""What the process that touches the driver does. The supervisor imports this too, so it loads no driver itself."""

import traceback
from typing import Any

from onnxcl.errors import Error
from onnxcl.tools.selftest.cases import CASES


def describe(choice: str | None) -> dict[str, Any]:
    try:
        from onnxcl.runtime.opencl.device import choose_device

        device = choose_device(choice)
    except Error as error:
        return {"refusal": str(error)}
    handle = device._handle
    return {
        "name": device.name,
        "kind": device.kind,
        "platform": device.platform,
        "version": handle.version.strip(),
        "driver": handle.driver_version.strip(),
        "memory": device.memory,
        "compute_units": handle.max_compute_units,
        "work_group_size": handle.max_work_group_size,
        "local_memory": handle.local_mem_size,
        "extensions": handle.extensions.split(),
    }


def try_case(name: str, choice: str | None) -> dict[str, Any]:
    from onnxcl.runtime.opencl.device import choose_device
    from onnxcl.tools.selftest.trial import run_case

    try:
        return run_case(CASES[name], choose_device(choice))
    except Exception as error:
        traceback.print_exc()
        return {"verdict": "failed", "problem": f"{type(error).__name__}: {error}"}


def measure_speed(choice: str | None) -> dict[str, Any]:
    from onnxcl.runtime.opencl.device import choose_device
    from onnxcl.tools.selftest.speed import measure

    return measure(choose_device(choice))
