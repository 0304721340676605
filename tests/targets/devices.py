"""Devices that are not here, as their drivers would describe them."""

from dataclasses import replace

from onnxcl.engine.tuning import read_tiles
from onnxcl.plan.target import Options
from onnxcl.targets import traits_of
from onnxcl.targets.family import Description


def described(name, kind, cores, width, group_size, local_bytes, platform="A driver", generation=None):
    extensions = ["cl_khr_fp64"] + (["cl_nv_device_attribute_query"] if generation else [])
    query = {"compute_capability_major_nv": generation}.get
    return Description(name, platform, kind, extensions, cores, width, group_size, local_bytes, True, True, query)


DEVICES = {
    "avx2": described("A CPU", "cpu", 2, 8, 8192, 2**18),
    "avx512": described("A CPU", "cpu", 2, 16, 8192, 2**18),
    "unknown gpu": described("A GPU", "gpu", 36, 1, 256, 2**16),
    "a100": described("NVIDIA A100", "gpu", 132, 1, 1024, 49152, "NVIDIA CUDA", generation=8),
    "h100": described("NVIDIA H100 80GB HBM3", "gpu", 132, 1, 1024, 49152, "NVIDIA CUDA", generation=9),
}


def described_target(name, options=None, with_units=False, **changes):
    traits = traits_of(DEVICES[name])
    target = replace(traits.target.with_options(options or Options()), tuned=read_tiles(traits.tuned))
    return replace(target.with_units(traits.units) if with_units else target, **changes)
