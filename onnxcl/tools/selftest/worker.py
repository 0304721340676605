"""The process that touches the driver. It answers each line of JSON with one: first a device, then cases by name."""

from __future__ import annotations

import json
import os
import sys
import traceback
from typing import Any

from onnxcl.errors import Error
from onnxcl.runtime.opencl.helpers import end_with_parent
from onnxcl.tools.selftest.cases import CASES


def serve() -> None:
    end_with_parent()
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # whatever a driver prints is no reply
        choice = json.loads(sys.stdin.readline())
        print(json.dumps(_describe(choice)), file=replies)
        for line in sys.stdin:
            print(json.dumps(_try(json.loads(line), choice)), file=replies)


def _describe(choice: str | None) -> dict[str, Any]:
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


def _try(name: str, choice: str | None) -> dict[str, Any]:
    from onnxcl.runtime.opencl.device import choose_device
    from onnxcl.tools.selftest.trial import run_case

    try:
        return run_case(CASES[name], choose_device(choice))
    except Exception as error:
        traceback.print_exc()
        return {"verdict": "failed", "problem": f"{type(error).__name__}: {error}"}
