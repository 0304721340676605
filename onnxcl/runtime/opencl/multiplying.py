"""Multiply-adds on registers alone: the most that a kernel which only computes can hope for."""

import time

import numpy as np

from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.driver import cl, driver_errors
from onnxcl.runtime.opencl.program import build

_CHAINS = 12  # that do not wait for each other
_ITEMS = {"cpu": 16, "gpu": 8192}  # for each compute unit
_SECONDS = 0.02  # of a launch, at least
_KERNEL = """
kernel __attribute__((vec_type_hint({T}))) {wide} void multiply(global float *x, int rounds) {{
    const {T} a = x[0], b = x[1];
    {T} sums[{chains}], total = 0;
    _Pragma("unroll") for (int i = 0; i < {chains}; i++) sums[i] = x[2] + i + get_global_id(0);
    for (int round = 0; round < rounds; round++) {{
        _Pragma("unroll") for (int i = 0; i < 4 * {chains}; i++) sums[i % {chains}] = sums[i % {chains}] * a + b;
    }}
    _Pragma("unroll") for (int i = 0; i < {chains}; i++) total += sums[i];
    if (any(total == -1)) x[3] = 1;
}}
"""


def peak_flops(context: Context) -> float:
    """Operations a second in float32, of which a multiply-add is two."""
    is_cpu = context.device.kind == "cpu"
    lanes = context.traits.target.lanes if is_cpu else 2
    wide = "__attribute__((min_vector_width(512)))" if lanes == 16 else ""
    source = _KERNEL.format(T=f"float{lanes}", chains=_CHAINS, wide=wide)
    items = context.traits.target.cores * _ITEMS["cpu" if is_cpu else "gpu"]
    with driver_errors("measuring the device"):
        # As the prelude, the source is part of the cache's key.
        kernel = cl.Kernel(build(context, source, {"multiply": ""}).programs["multiply"], "multiply")
        x = context.allocate(16, np.array([0.5, 1, 1, 0], np.float32))

        def seconds(rounds: int) -> float:
            start = time.perf_counter()
            kernel(context.queue, (items,), (1,) if is_cpu else None, x, np.int32(rounds)).wait()
            return time.perf_counter() - start

        rounds = 4
        while min(seconds(rounds), seconds(rounds)) < _SECONDS and rounds < 2**28:
            rounds *= 4
        return 2 * 4 * _CHAINS * lanes * items * rounds / min(seconds(rounds) for _ in range(5))
