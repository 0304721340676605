"""Chips that are not here: what their drivers would say of them, and which compiler stands in."""

from dataclasses import replace
from typing import NamedTuple

from onnxcl.plan.target import Options
from onnxcl.targets import traits_of
from onnxcl.targets.dots import PLAIN_BYTES
from onnxcl.targets.family import Description


class Chip(NamedTuple):
    compiler: str
    description: Description
    mnemonic: str = ""  # of its matrix instruction, in assembly

    def target(self, precision):
        """As if calibration had found every claim true, and had timed nothing."""
        traits = traits_of(self.description)
        return replace(traits.target.with_options(Options(precision)), features=traits.claims)

    @property
    def dot(self):
        return (*traits_of(self.description).dots, PLAIN_BYTES)[0]


def gpu(name, platform, vendor, version, units, items, local_bytes, extensions, rounds_correctly=False, **answers):
    query = ({"half_fp_config": 0b111} | answers).get
    names = ["cl_khr_fp16", *extensions]
    limits = units, 1, items, local_bytes, True, rounds_correctly
    return Description(name, platform, "gpu", names, *limits, query, vendor, f"OpenCL {version}")


def amd(name, units, width, mnemonic=""):
    platform, extensions = "AMD Accelerated Parallel Processing", ["cl_khr_fp64", "cl_khr_subgroups"]
    described = gpu(name, platform, 0x1002, "2.0", units, 256, 2**16, extensions, True, wavefront_width_amd=width)
    return Chip("amd", described, mnemonic)


def intel(name, units, items, *more, local_bytes=2**16, narrowest=8):
    extensions = ["cl_intel_subgroups", "cl_intel_required_subgroup_size", *more]
    limits = units, items, local_bytes, extensions, DOUBLE in more
    described = gpu(name, "Intel(R) OpenCL Graphics", 0x8086, "3.0", *limits, max_num_sub_groups=items // narrowest)
    return Chip("intel", described, "dpas" if DPAS in more else "")


def mesa(driver, name, vendor, units, local_bytes, width):
    limits = units, 1024, local_bytes, ["cl_khr_subgroup_shuffle"] if width else []
    return Chip(driver, gpu(name, "rusticl", vendor, "3.0", *limits, preferred_work_group_size_multiple=width))


DOUBLE, DPAS = "cl_khr_fp64", "cl_intel_subgroup_matrix_multiply_accumulate"
CHIPS = {
    "gfx803": amd("gfx803", 36, 64),  # RX 580
    "gfx906": amd("gfx906", 60, 64),  # Radeon VII
    "gfx90a": amd("gfx90a:sramecc+:xnack-", 104, 64, "v_mfma"),  # MI210
    "gfx1030": amd("gfx1030", 36, 32),  # RX 6800 XT
    "gfx1100": amd("gfx1100", 48, 32, "v_wmma"),  # RX 7900 XTX
    "gfx1201": amd("gfx1201", 32, 32, "v_wmma"),  # RX 9070 XT
    "skl": intel("Intel(R) HD Graphics 530", 24, 256, DOUBLE),
    "tgllp": intel("Intel(R) Iris(R) Xe Graphics", 96, 512),
    "dg2": intel("Intel(R) Arc(TM) A770 Graphics", 512, 1024, DPAS),
    "mtl": intel("Intel(R) Arc(TM) Graphics", 128, 1024, DOUBLE),
    "bmg": intel("Intel(R) Arc(TM) B580 Graphics", 160, 1024, DOUBLE, DPAS, local_bytes=2**17, narrowest=16),
    "a740": mesa("freedreno", "FD740", 0x5143, 6, 2**15, 64),
    "m1": mesa("asahi", "Apple M1 (G13G B1)", 0x106B, 8, 2**15, 32),
    "navi31": mesa("radeonsi", "Radeon RX 7900 XTX (radeonsi, navi31)", 0x1002, 96, 2**16, 64),
    # There is no compiler for a Mali, so its kernels are only checked to be valid SPIR-V.
    "spirv": Chip("spirv", gpu("Mali-G610", "ARM Platform", 0x13B5, "3.0", 4, 256, 2**15, ["cl_khr_subgroups"])),
}
