"""NVIDIA's GPUs. The constants are fitted to kernel times of ResNet50, VGG16, MobileNetV2 and BERT on Hopper.

Three faults of the driver are avoided on every device. An event for each launch more than doubles the pause between
two kernels, so only the last has one. pyopencl's immediate allocator crashes it while another thread waits, so pools
use the deferred one. And its compiler takes a choice between a `restrict` pointer and another for memory that never
changes, and reads it before a relay's wait, so nothing in a relay is `restrict`.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxcl.plan.costs import FmaCosts, RelayedCosts, UnitCosts
from onnxcl.plan.features import DotInstruction
from onnxcl.plan.target import MatrixUnit
from onnxcl.targets.family import Description, Family, Traits

_AMPERE, _HOPPER = 8, 9  # compute capabilities
_HIDDEN = "// sm_90a: "  # hides one of Hopper's instructions from the first of two builds

# fmt: off
HOPPER_COSTS = FmaCosts(
    small_penalty=1 + 1 / 3, spare_registers=66, multiplies_per_cycle=356, local_read=2.6, staging=0.184,
    load_latency=252, latency_per_multiply=1.55, exposed_work=0.53,
    store=0.176, start_latency=2480, store_latency=0.212,
)

MMA = MatrixUnit(
    name="mma", folder="nvidia", width=32, row_bytes=128,
    shapes=(
        (128, 128, 64, 64), (128, 64, 64, 32), (128, 32, 32, 32), (64, 64, 32, 32), (64, 32, 16, 32), (32, 32, 16, 32),
    ),
    transposed_shapes=(
        (128, 128, 64, 64), (128, 128, 64, 32), (128, 64, 64, 32), (64, 128, 32, 64), (192, 64, 96, 32),
        (64, 64, 32, 32), (32, 64, 32, 32), (64, 32, 32, 32),
    ),
    costs=UnitCosts(
        results_per_cycle=17, spare_registers=40,
        hidden_local_bytes=23_000, least_local_bytes=100_000, reserved_local_bytes=1024,
        row_fetch=2.7, column_fetch=1.4, load_latency=810, barrier=150,
        shallow_stall=0.07, exposed_work=0.84, exposed_work_of_two_stages=0.97,
        store=0.11, start_latency=320, store_latency=0.095,
        split_latency=1200, split_result_latency=0.11, split_traffic=0.25,
    ),
)

WGMMA = MMA._replace(
    name="wgmma",
    shapes=(
        *((rows, columns, 16, columns) for rows in (64, 128) for columns in (32, 64, 96, 128, 192, 256)),
        (192, 64, 16, 64), (192, 128, 16, 128), (192, 192, 16, 192),
        (256, 64, 32, 64), (256, 128, 32, 128), (256, 128, 16, 128), (128, 64, 32, 64), (128, 128, 32, 128),
    ),
    transposed_shapes=(),
    costs=MMA.costs._replace(results_per_cycle=86),
    # Fitted to the times between the ends of a relay's steps, at batch 1.
    relayed_costs=RelayedCosts(
        most_results=6144, brief=22_000, line_fetch=3.25, load_latency=520, store=0.38,
        split_latency=2700, split_result_latency=0.07, groups_at_half_speed=3, crowding_penalty=1.3,
    ),
    alignment=1024,
    local_bytes=200 * 1024,  # the driver reports 48 KB, but builds kernels that declare this much
)
# fmt: on

DP4A = DotInstruction(
    name="dp4a",
    left="uint8",
    lanes=1,
    declarations="""
HELPER uint dp4a(uint left, uint right, uint sums) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sums) : "r"(left), "r"(right));
    return sums;
}""",
    call="dp4a({left}, {right}, {sums})",
)


class Nvidia(Family):
    units = (MMA._replace(name="emulated", is_emulated=True), MMA, WGMMA)

    def includes(self, device: Description) -> bool:
        return "NVIDIA" in device.platform and "cl_nv_device_attribute_query" in device.extensions

    def amend(self, traits: Traits, device: Description) -> Traits:
        generation = device.query("compute_capability_major_nv")
        # The driver says 256 of every kernel, but builds each for the size that it requires.
        traits = replace(traits, reports_group_limits=False, units=(MMA,) if generation >= _AMPERE else ())
        traits = replace(traits, multipliers=128, dots=(DP4A,), target=replace(traits.target, has_quick_denormals=True))
        if generation != _HOPPER:
            return traits
        target = replace(
            traits.target,
            gpu_costs=traits.target.gpu_costs._replace(fma=HOPPER_COSTS),
            local_bytes=device.local_bytes,
            counters="nvidia",
            suits_relays=True,
            allows_barriers_in_branches=True,
            splits_launches=False,  # it drives no display
        )
        return replace(
            traits,
            target=target,
            units=(MMA, WGMMA),
            tuned=Path(__file__).with_name("tuned") / "hopper.json" if re.search("G?H[12]00", device.name) else None,
            patch_binary=_uncover_instructions,
        )


def _uncover_instructions(source: str, binary: Callable[[], bytes]) -> bytes | None:
    """The driver's binaries are PTX text. Its front end cannot target sm_90a, but its back end accepts that."""
    if _HIDDEN not in source:
        return None
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", binary()).replace(_HIDDEN.encode(), b"")
