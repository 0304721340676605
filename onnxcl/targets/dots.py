"""The instructions of CPUs for products of integers, which every driver reaches by the names of LLVM's intrinsics.

A wrong name or signature ends the process, and a CPU may lack the instruction, so each is tried in a child first.
"""

import platform

from onnxcl.plan.features import DotInstruction

# Any device has these two. A GPU's compiler may recognise the first, and a CPU's the second.
PLAIN_BYTES = DotInstruction(
    name="plain bytes",
    left="uint8",
    lanes=1,
    declarations="""
HELPER uint plain_dot(uint left, uint right, uint sums) {
    const int4 a = convert_int4(as_uchar4(left)), b = convert_int4(as_char4(right));
    return sums + (uint)(a.x * b.x) + (uint)(a.y * b.y) + (uint)(a.z * b.z) + (uint)(a.w * b.w);
}""",
    call="plain_dot({left}, {right}, {sums})",
)
PLAIN_PAIRS = DotInstruction(
    name="plain pairs",
    left="int16",
    declarations="""
#define PAIRS(a, b, n) (convert_int##n(a.even) * convert_int##n(b.even) + convert_int##n(a.odd) * convert_int##n(b.odd))
#define plain_pairs4(a, b) as_uint4(PAIRS(as_short8(a), as_short8(b), 4))
#define plain_pairs8(a, b) as_uint8(PAIRS(as_short16(a), as_short16(b), 8))
#define plain_pairs16(a, b) (uint16)(plain_pairs8(a.lo, b.lo), plain_pairs8(a.hi, b.hi))""",
    call="{sums} + plain_pairs{n}({left}, {right})",
)


def cpu_dots(lanes: int) -> tuple[DotInstruction, ...]:
    """The best first."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return (_vnni(lanes, "Bytes"), _vnni(lanes, "Ints"), _pairs(lanes))
    return (_ARM,) if machine in ("aarch64", "arm64") and lanes == 4 else ()


def _types(lanes: int) -> str:
    kinds = (("char", "Bytes", 4), ("short", "Shorts", 2), ("int", "Ints", 1))
    return "".join(f"typedef {c} {name} __attribute__((ext_vector_type({n * lanes})));\n" for c, name, n in kinds)


def _vnni(lanes: int, operands: str) -> DotInstruction:
    """Its operands are declared as bytes from LLVM 22 on."""
    return DotInstruction(
        name=f"vnni on {operands.lower()}",
        left="uint8",
        flags=("avx512_vnni", "avx_vnni"),
        declarations=_types(lanes)
        + f'Ints vnni(Ints, {operands}, {operands}) __asm("llvm.x86.avx512.vpdpbusd.{32 * lanes}");',
        call="as_uint{n}(vnni(as_int{n}({sums}), "
        f"__builtin_astype({{left}}, {operands}), __builtin_astype({{right}}, {operands})))",
    )


def _pairs(lanes: int) -> DotInstruction:
    """Without VNNI a product of bytes saturates, unless one side has small codes. So other integers are shorts."""
    of_shorts, of_bytes = {
        4: ("sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
        8: ("avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
        16: ("avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
    }[lanes]
    return DotInstruction(
        name="pairs",
        left="int16",
        declarations=_types(lanes)
        + f'Ints pairs_of_shorts(Shorts, Shorts) __asm("llvm.x86.{of_shorts}");\n'
        + f'Shorts pairs_of_bytes(Bytes, Bytes) __asm("llvm.x86.{of_bytes}");',
        call="{sums} + "
        "as_uint{n}(pairs_of_shorts(__builtin_astype({left}, Shorts), __builtin_astype({right}, Shorts)))",
        for_codes=(
            "__builtin_astype(__builtin_astype({sums}, Shorts) + "
            "pairs_of_bytes(__builtin_astype({left}, Bytes), __builtin_astype({right}, Bytes)), uint{n})",
            "as_uint{n}(pairs_of_shorts(__builtin_astype({sums}, Shorts), (Shorts)1))",
        ),
    )


_SDOT = "as_uint4(signed_dot(as_int4({sums}), as_char16({left}), as_char16({right})))"
_ARM = DotInstruction(
    name="sdot",
    left="int8",
    declarations='int4 signed_dot(int4, char16, char16) __asm("llvm.aarch64.neon.sdot.v4i32.v16i8");',
    call=_SDOT,
    for_codes=(_SDOT, "{sums}"),
)
