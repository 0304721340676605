"""`onnxcl devices`."""

from __future__ import annotations

import onnxcl
from onnxcl.cli import options
from onnxcl.cli.terminal import show_json, show_table


def devices(as_json: options.Json = False) -> None:
    """List the OpenCL devices, the best first."""
    from onnxcl.runtime.driver import install_advice

    found = onnxcl.devices()
    if not found:
        raise onnxcl.DeviceError(f"No OpenCL device was found. {install_advice()}")
    if as_json:
        show_json(
            [
                {"index": index, "name": d.name, "kind": d.kind, "platform": d.platform, "memory": d.memory}
                for index, d in enumerate(found)
            ]
        )
    else:
        rows = [(index, d.kind, d.name, d.platform, f"{d.memory / 2**30:.1f} GiB") for index, d in enumerate(found)]
        show_table([("#", "kind", "name", "platform", "memory"), *rows])
