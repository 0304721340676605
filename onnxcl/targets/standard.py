"""Any CPU and any GPU: what OpenCL 1.2 promises, and the costs that are assumed of a device that nobody has measured.

Two faults of drivers are avoided on every device. PoCL 3.1 can miscompile a barrier in a branch, so kernels with
barriers are not bundled unless a family allows it. And Intel's CPU driver (2026.2) gets the mask wrong when it
vectorises a loop that loads under nested conditions, which is what `AS_WRITTEN` in the kernels' prelude prevents.
"""

import platform

from onnxcl.plan.costs import CpuCosts, GpuCosts, GroupedLimits, RelayLimits
from onnxcl.plan.features import Features, SubGroups
from onnxcl.plan.target import Target
from onnxcl.targets.dots import cpu_dots
from onnxcl.targets.family import Description, Traits

CPU_COSTS = CpuCosts(
    launch=20_000,
    bytes_per_cycle=10,
    weight_bytes_per_cycle=6,
    cache_bytes=512 * 1024,
    shared_cache_bytes=10 * 2**20,
    multiplies_per_cycle=2,
    multiplies_in_flight=8,
    load=0.5,
    tile_overhead=12,
    uneven_penalty=1.06,
)
GPU_COSTS = GpuCosts(
    launch=7000,
    bytes_per_cycle=10,
    registers=65536,
    busy_items=512,
    # For a family that has relays or grouped products: a core holds three work-groups of the one, or two of the other.
    relays=RelayLimits(
        unit_items=128,
        fma_items=256,
        local_bytes=75_000,
        brief_unit=17_000,
        brief_fma=12_000,
        items_per_core=768,
        bytes_per_core=2**16,
        ending=3000,
    ),
    grouped=GroupedLimits(items=128, stages=3, groups_per_core=4),
    most_sums=64,
    local_penalty=1,
    operations_per_second=1e10,
)
_RESERVED_LOCAL_BYTES = 1024  # for what a compiler adds to a kernel's own
_FMA = 0b100000  # CL_FP_FMA
_HALF_ROUNDING = 0b110  # CL_FP_INF_NAN and CL_FP_ROUND_TO_NEAREST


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
        local_bytes=max(device.local_bytes - _RESERVED_LOCAL_BYTES, 0),
        cpu_costs=CPU_COSTS,
        gpu_costs=GPU_COSTS,
        most_tensors=min(max(device.query("max_parameter_size") or 0, 1024), 4096) // 16,  # a pointer and an offset
        is_processor=device.kind == "cpu",
        rounds_correctly=device.rounds_correctly,
        # A CPU's driver may keep quiet about it.
        has_fma=device.kind == "cpu" or bool((device.query("single_fp_config") or _FMA) & _FMA),
        splits_launches=device.kind == "gpu",
        lacking=frozenset(name for name, is_present in present.items() if not is_present),
    )
    half_config = device.query("half_fp_config") if "cl_khr_fp16" in device.extensions else None
    has_half = (half_config or 0) & _HALF_ROUNDING == _HALF_ROUNDING
    return Traits(
        device.kind,
        target,
        Features(_sub_groups(device), has_half),
        dots=cpu_dots(lanes) if device.kind == "cpu" else (),
    )


def _sub_groups(device: Description) -> SubGroups | None:
    if "cl_intel_subgroups" in device.extensions and "cl_intel_required_subgroup_size" in device.extensions:
        return SubGroups(16, attribute="intel_reqd_sub_group_size({})")  # a size that all such devices have
    is_listed = any(name.startswith("cl_khr_subgroup") for name in device.extensions)
    if not is_listed or device.version.startswith("OpenCL 1"):
        return None
    language = "CL2.0 -cl-uniform-work-group-size" if device.version.startswith("OpenCL 2") else "CL3.0"
    likely = device.query("preferred_work_group_size_multiple")
    return SubGroups(likely if likely in (8, 16, 32, 64) else 32, build_option=f"-cl-std={language}")
