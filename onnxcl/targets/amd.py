"""AMD's GPUs. Their kernels have been compiled and emulated, but never timed."""

import re
from dataclasses import replace

from onnxcl.plan.features import DotInstruction, Fragment, MatrixInstruction
from onnxcl.targets.family import Description, Family, Traits

_VENDOR = 0x1002
_LOCAL_BYTES = 2**15  # half of a core's, so that it holds two work-groups

# RDNA 3. The two halves of a wave hold the same operands.
WMMA = MatrixInstruction(
    name="wmma",
    width=32,
    rows=16,
    columns=16,
    depth=16,
    left=Fragment(16, "lane % 16", "{}", run=8),
    right=Fragment(16, "lane % 16", "{}", run=8),
    sums=Fragment(8, "{} * 2 + lane / 16", "lane % 16"),
    call="__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16({left}), as_half16({right}), {sums})",
    bfloat16_call="__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_short16({left}), as_short16({right}), {sums})",
)
# RDNA 4. It takes the terms in another order than this, which does not matter, since both operands have the same.
WMMA_4 = WMMA._replace(
    name="wmma4",
    left=Fragment(8, "lane % 16", "lane / 16 * 8 + {}", run=8),
    right=Fragment(8, "lane % 16", "lane / 16 * 8 + {}", run=8),
    sums=Fragment(8, "lane / 16 * 8 + {}", "lane % 16"),
    call="__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_half8({left}), as_half8({right}), {sums})",
    bfloat16_call="__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as_short8({left}), as_short8({right}), {sums})",
)
# CDNA.
MFMA = WMMA._replace(
    name="mfma",
    width=64,
    left=Fragment(4, "lane % 16", "lane / 16 * 4 + {}", run=4),
    right=Fragment(4, "lane % 16", "lane / 16 * 4 + {}", run=4),
    sums=Fragment(4, "lane / 16 * 4 + {}", "lane % 16"),
    call="__builtin_amdgcn_mfma_f32_16x16x16f16(as_half4({left}), as_half4({right}), {sums}, 0, 0, 0)",
    bfloat16_call="__builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_short4({left}), as_short4({right}), {sums}, 0, 0, 0)",
)
_INSTRUCTIONS = {
    r"gfx11\w\w": WMMA,
    r"gfx120\w": WMMA_4,
    r"gfx9(0a|4\w|5\w)": MFMA,
    "gfx908": MFMA._replace(bfloat16_call=""),
}

SDOT4 = DotInstruction("sdot4", "int8", "(uint)__builtin_amdgcn_sdot4({left}, {right}, {sums}, false)", lanes=1)
SUDOT4 = DotInstruction(
    "sudot4", "uint8", "(uint)__builtin_amdgcn_sudot4(false, {left}, true, {right}, {sums}, false)", lanes=1
)
_DOTS = {r"gfx1[12]\w\w": SUDOT4, r"gfx(90[68a]|9[45]\w|101[12]|103\w)": SDOT4}


class Amd(Family):
    instructions = (WMMA, WMMA_4, MFMA)

    def includes(self, device: Description) -> bool:
        return device.kind == "gpu" and device.vendor == _VENDOR

    def amend(self, traits: Traits, device: Description) -> Traits:
        """AMD's own driver names a device by its instruction set. Only that one has the compiler's built-ins."""
        instruction = next((row for chip, row in _INSTRUCTIONS.items() if re.match(chip, device.name)), None)
        is_rdna = re.match(r"gfx1\w\w\w", device.name) is not None  # whose compute units it counts in pairs
        target = replace(
            traits.target,
            cores=device.compute_units * (2 if is_rdna else 1),
            local_bytes=min(traits.target.local_bytes, _LOCAL_BYTES),
            sinks_products=True,
        )
        sub_groups = traits.claims.sub_groups
        if sub_groups is not None and (width := device.query("wavefront_width_amd")):
            sub_groups = sub_groups._replace(size=width)
        claims = traits.claims._replace(sub_groups=sub_groups, instruction=instruction)
        dots = tuple(row for chip, row in _DOTS.items() if re.match(chip, device.name))
        return replace(traits, target=target, claims=claims, multipliers=64, dots=dots)
