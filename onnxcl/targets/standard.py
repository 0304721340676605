"""Any CPU and any GPU: what OpenCL 1.2 promises, and the costs that are assumed of a device that nobody has measured.

Two faults of drivers are avoided on every device. PoCL 3.1 can miscompile a barrier in a branch, so kernels with
barriers are not bundled unless a family allows it. And Intel's CPU driver (2026.2) gets the mask wrong when it
vectorises a loop that loads under nested conditions, which is what `AS_WRITTEN` in the kernels' prelude prevents.
"""

import platform

from onnxcl.plan.costs import CpuCosts
from onnxcl.plan.target import Target
from onnxcl.targets import nvidia
from onnxcl.targets.family import Description, Traits

CPU_COSTS = CpuCosts(
    launch=20_000,
    bytes_per_cycle=10,
    weight_bytes_per_cycle=6,
    cache_bytes=512 * 1024,
    multiplies_per_cycle=2,
    multiplies_in_flight=8,
    load=0.5,
    tile_overhead=12,
    uneven_penalty=1.06,
)
GPU_COSTS = nvidia.HOPPER_COSTS  # no other GPU has been measured


def standard_traits(device: Description) -> Traits:
    lanes = min(max(device.vector_width, 4), 16)
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    present = {"double": "cl_khr_fp64" in device.extensions, "long": device.has_long, "ulong": device.has_long}
    target = Target(
        backend="cpu" if device.kind == "cpu" else "gpu",
        cores=device.compute_units,
        lanes=lanes,
        registers=32 if lanes == 16 or is_arm else 16,
        group_size=2 ** (device.group_size.bit_length() - 1),
        local_bytes=device.local_bytes,
        cpu_costs=CPU_COSTS,
        gpu_costs=GPU_COSTS,
        is_processor=device.kind == "cpu",
        rounds_correctly=device.rounds_correctly,
        lacking=frozenset(name for name, is_present in present.items() if not is_present),
    )
    return Traits(device.kind, target)
