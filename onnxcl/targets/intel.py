"""Intel's CPU driver, which the `cpu` extra installs; and its GPUs, whose kernels have been compiled but never run."""

import ctypes
import os
import site
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnxcl.errors import DeviceError
from onnxcl.plan.features import Fragment, MatrixInstruction
from onnxcl.targets.family import Description, Family, Traits

_VENDOR = 0x8086

# With AVX-512, a pass of the CPU driver 2026.2 moves scalar integers into vector registers, and gets their NOT wrong.
# Earlier drivers lack the pass, and end the process at an option that they do not know.
_FAULTY_DRIVER, _OPTIONS, _PASS_OFF = "2026.22.", "CL_CONFIG_LLVM_OPTIONS", "-disable-x86-scalar-to-vector"
# What it emits to fill xmm0 to xmm7 with ones: `vpcmpeqq kN, xmmN, xmmN`, which fills a mask register instead.
_MISCOMPILED = [bytes([0x62, 0xF2, 0xFD - 8 * n, 0x08, 0x29, 0xC0 + 9 * n]) for n in range(8)]

# Xe HPG. A work-item holds two terms of each row, and a whole column.
DPAS_8 = MatrixInstruction(
    name="dpas8",
    width=8,
    rows=8,
    columns=8,
    depth=16,
    left=Fragment(16, "{} / 2", "lane * 2 + {} % 2", run=2),
    right=Fragment(16, "lane", "{}", run=8),
    sums=Fragment(8, "{}", "lane"),
    call="intel_sub_group_f16_f16_matrix_mad_k16(as_int8({left}), as_int8({right}), {sums})",
    bfloat16_call="intel_sub_group_bf16_bf16_matrix_mad_k16(as_int8({left}), as_int8({right}), {sums})",
)
# Xe2 and Xe HPC.
DPAS_16 = DPAS_8._replace(
    name="dpas16",
    width=16,
    columns=16,
    left=Fragment(8, "{}", "lane"),
    call="intel_sub_group_f16_f16_matrix_mad_k16(as_short8({left}), as_int8({right}), {sums})",
    bfloat16_call="intel_sub_group_bf16_bf16_matrix_mad_k16(as_short8({left}), as_int8({right}), {sums})",
)


class IntelGpu(Family):
    instructions = (DPAS_8, DPAS_16)

    def includes(self, device: Description) -> bool:
        return device.kind == "gpu" and device.vendor == _VENDOR

    def amend(self, traits: Traits, device: Description) -> Traits:
        """Its compute units are vector engines, of which a core has 8 or 16. Mesa's driver counts cores."""
        is_wide = device.query("max_num_sub_groups") == device.group_size // 16  # as it has no sub-groups of 8
        engines = 16 if device.group_size >= 512 and not is_wide else 8
        cores = max(device.compute_units // engines, 1) if "Intel" in device.platform else device.compute_units
        costs = traits.target.gpu_costs._replace(most_sums=32, local_penalty=2)
        claims = traits.claims
        if (sub_groups := claims.sub_groups) is not None and sub_groups.attribute:
            # Twice the narrowest size leaves a work-item 64 registers. Xe2's compiler takes that even if it spills.
            sub_groups = sub_groups._replace(size=16 if is_wide else 8, is_always_demanded=is_wide)
            claims = claims._replace(sub_groups=sub_groups)
        if "cl_intel_subgroup_matrix_multiply_accumulate" in device.extensions:
            claims = claims._replace(instruction=DPAS_16 if is_wide else DPAS_8)
        target = replace(traits.target, cores=cores, gpu_costs=costs)
        return replace(traits, target=target, claims=claims, multipliers=engines * (16 if is_wide else 8))


class IntelCpu(Family):
    def includes(self, device: Description) -> bool:
        return device.kind == "cpu" and device.platform.startswith("Intel(R) OpenCL")

    def amend(self, traits: Traits, device: Description) -> Traits:
        traits = replace(traits, target=replace(traits.target, divides_exactly=True))
        if not str(device.query("driver_version")).startswith(_FAULTY_DRIVER):
            return traits
        options = dict.fromkeys([*os.environ.get(_OPTIONS, "").split(), _PASS_OFF])
        return replace(traits, compiler_variables={_OPTIONS: " ".join(options)}, patch_binary=_refuse_miscompiled)

    def before_loading(self) -> None:
        if (library := embedded_driver()) is None:
            return
        os.environ.setdefault("OCL_ICD_FILENAMES", str(library))  # whoever lists drivers explicitly gets just those
        if sys.platform == "win32":
            # The driver loads its thread pool by name, from a folder that a venv leaves off PATH.
            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(library.parent)])
            with suppress(OSError):
                ctypes.CDLL(str(library.with_name("tbb12.dll")))


def _refuse_miscompiled(source: str, binary: Callable[[], bytes]) -> None:
    """The driver reads its options as the first context of a process is opened, which may not have been ours."""
    code = binary()
    if any(instruction in code for instruction in _MISCOMPILED):
        raise DeviceError(
            "Intel's CPU driver has miscompiled a kernel. Another library opened it before onnxcl could switch the "
            f"faulty pass off. Start the program again with {_OPTIONS}={_PASS_OFF} in its environment."
        )


def embedded_driver() -> Path | None:
    """Its wheel registers a path that does not exist, so we look for it."""
    library = "Library/bin/intelocl64.dll" if sys.platform == "win32" else "lib/libintelocl.so"
    candidates = (Path(prefix, library) for prefix in (sys.prefix, site.getuserbase()))
    return next((path for path in candidates if path.exists()), None)
