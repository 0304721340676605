"""The yardstick of bandwidth: a copy that reads and writes, in all, as many bytes as the case does."""

from functools import partial

from onnxcl.bench.contest import fastest
from onnxcl.bench.contestant import COPY, Conditions, Contestant
from onnxcl.bench.workload import Workload
from onnxcl.runtime.opencl.copying import copiers


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    device, repeats = conditions.device, conditions.repeats
    return fastest(
        partial(Contestant, COPY, device.name, way, call, None, repeats=repeats)
        for way, call in copiers(device, workload.moved_bytes // 2, repeats).items()
    )
