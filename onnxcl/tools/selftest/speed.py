"""What share of a device's own peak a few everyday kernels reach."""

from typing import Any, NamedTuple

import numpy as np

from onnxcl.engine.probe import with_features
from onnxcl.inference.peaks import bytes_per_second
from onnxcl.inference.session import InferenceSession
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import Device
from onnxcl.runtime.opencl.multiplying import peak_flops
from onnxcl.tools.selftest.cases import Case
from onnxcl.tools.selftest.trial import draw, model_of

_FAST = 2e12  # operations a second. A faster device gets a larger batch
_PRODUCT = "(float[n, 512, 1024] x, float[1024, 1024] w) => (y) { y = MatMul(x, w) }"
_ATTENTION = (
    "(float[n, 4, 512, 64] q, float[n, 4, 512, 64] k, float[n, 4, 512, 64] v) => (y) { y = Attention(q, k, v) }"
)


class Timed(NamedTuple):
    case: Case
    peak: str  # "multiply-adds" or "copy"


_CASES = {
    "a product": Timed(Case(_PRODUCT), "multiply-adds"),
    "a product in fp16": Timed(Case(_PRODUCT, precision="fp16"), "multiply-adds"),
    "attention": Timed(Case(_ATTENTION, opset=23), "multiply-adds"),
    "a softmax": Timed(Case("(float[n, 2048, 1024] x) => (y) { y = Softmax(x) }"), "copy"),
}


def measure(device: Device) -> dict[str, Any]:
    context = open_context(device)
    flops, copying = peak_flops(context), bytes_per_second(context)
    cases = {}
    for name, (case, peak) in _CASES.items():
        random = np.random.default_rng(0)
        model = model_of(case, random)
        feed = {x.name: draw(x, {"n": 16 if flops > _FAST else 2}, random) for x in model.graph.input}
        with InferenceSession(model, device=device, precision=case.precision, fallback="error") as session:
            kernel = max(session.profile(feed).kernels, key=lambda x: (x.flops, x.seconds))
        rate = (kernel.bytes if peak == "copy" else kernel.flops) / kernel.seconds
        share = rate / (copying if peak == "copy" else flops)
        cases[name] = {"kernel": kernel.kernel.rpartition("_")[0], "rate": rate, "peak": peak, "share": share}
    target = with_features(context, context.target(Options()))
    sub_groups, has_half, instruction = target.features
    calibration = {
        "sub_group_size": sub_groups.size if sub_groups else None,
        "half": has_half,
        "matrix_instruction": instruction.name if instruction else None,
        "tiles": [x._asdict() | {"tile": x.tile._asdict()} for x in target.gpu_costs.measured],
    }
    return {"peak_flops": flops, "copy_bytes_per_second": copying, "cases": cases, "calibration": calibration}
