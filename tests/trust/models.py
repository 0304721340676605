"""Running a mutated model, and holding its results against onnxruntime's."""

import numpy as np
import onnx

import onnxcl
from onnxcl.engine.isolation import Failure, Isolated, Recipe
from tests.trust.caps import Late, time_limit
from tests.trust.files import folder
from tests.trust.verdicts import difference, explanation

_RANDOM = (b"Random", b"Bernoulli", b"Multinomial", b"Dropout")


def run_model(mutant):
    try:
        with onnxcl.InferenceSession(mutant.model, fallback="allow", threads=1) as session:
            ours = [session.run(None, feed) for feed in mutant.feeds][-1]
            names = [port.name for port in session.get_outputs()]
            if mutant.number % 4 == 0:
                str(session.explain(mutant.feeds[-1]))
                session.save(folder() / "mutant.onnxcl")
    except Late:
        if _may_be_endless(mutant):
            return "a long Loop, interrupted", ""
        raise
    if any(word in mutant.model for word in _RANDOM):
        return "a result that is random", ""
    model = onnx.load_from_string(mutant.model)
    model.ir_version = min(model.ir_version, 10)
    try:
        with time_limit(10):
            theirs = Isolated().run(
                lambda: Recipe(model.SerializeToString(), is_reference=True), names, mutant.feeds[-1]
            )
    except (Failure, Late) as failure:
        has_died = isinstance(failure, Late) or "process crashed" in failure.message
        return f"a result, where onnxruntime {'crashes or hangs' if has_died else 'has none'}", ""
    with np.errstate(all="ignore"):
        if not (found := difference(ours, theirs)):
            return "the same result as onnxruntime", ""
        reason = explanation(model, mutant.feeds[-1], ours, theirs)
    return (f"another result than onnxruntime: {reason}" if reason else "failed"), found


def _may_be_endless(mutant):
    return any(node.op_type == "Loop" for node in onnx.load_from_string(mutant.model).graph.node)
