"""onnxruntime on the CPU: a peer, and the reference for everybody's answers."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import EncodeError

from onnxcl.bench.agreement import relative_error
from onnxcl.bench.contestant import Conditions, Contestant
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.results import plural
from onnxcl.bench.workload import Workload
from onnxcl.tools.check.tolerance import choose_tolerance


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    threads = conditions.threads or cpu_threads(conditions.device)
    usual = _contestant("onnxruntime", workload, threads, saturating=True)
    if not choose_tolerance(workload.model, "fp32").is_quantised:
        return [usual]
    exact = _contestant("onnxruntime-exact", workload, threads, saturating=False)
    if not (error := relative_error(usual.call(), exact.call())):
        return [usual]
    # This is how people run it, so it is timed although it is wrong.
    setup = f"{usual.setup}; its 8-bit products saturate on this CPU, which moves its answer by {error:.1e}"
    return [replace(usual, setup=setup, outputs=None), exact]


def _contestant(name: str, workload: Workload, threads: int, *, saturating: bool) -> Contestant:
    session = open_reference(workload, threads, spinning=True, saturating=saturating)
    feed = dict(workload.feed)

    def run() -> Any:
        return session.run(None, feed)

    # Its CPU kernels have no tf32, and are slower in fp16 than in fp32.
    setup = f"NumPy to NumPy, {plural(threads, 'spinning thread')}, the model's own precision"
    return Contestant(name, ", ".join(session.get_providers()), setup, run, run)


def expected_outputs(workload: Workload, threads: int) -> list[Any]:
    return list(open_reference(workload, threads).run(None, dict(workload.feed)))


def expected_answer(workload: Workload, threads: int) -> list[Any]:
    """The outputs, with a quantised model's narrow integers as floats: they are rounded, so the tolerance applies."""
    outputs = expected_outputs(workload, threads)
    if not choose_tolerance(workload.model, "fp32").is_quantised:
        return outputs
    narrow = (np.int8, np.uint8, np.int16, np.uint16)
    return [x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype in narrow else x for x in outputs]


def simplified(workload: Workload) -> onnx.ModelProto:
    """For peers that fold nothing themselves: the same in standard operators, with batch norms and shapes folded."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = with_fixed_sizes(workload)
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    del model.opset_import[:]  # it lists every domain that onnxruntime knows, and others refuse some of those
    model.opset_import.extend(workload.model.opset_import)
    return model


def with_fixed_sizes(workload: Workload) -> onnx.ModelProto:
    model = copy.deepcopy(workload.model)
    for value in model.graph.input:
        if value.name in workload.feed:
            for axis, size in zip(value.type.tensor_type.shape.dim, workload.feed[value.name].shape, strict=False):
                axis.dim_value = size
    return model


def open_reference(workload: Workload, threads: int, *, spinning: bool = False, saturating: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Not `session.force_spinning_stop`, with which every call begins by waking the threads. The timer lets them spin
    # from call to call, and waits for them to sleep before the next contestant's turn.
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    # On x86 without VNNI, its quickest kernels add pairs of 8-bit products in 16 bits.
    options.add_session_config_entry("session.x64quantprecision", str(int(not saturating)))
    return _open(workload.model, options)


def _open(model: onnx.ModelProto, options: Any) -> Any:
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except EncodeError:  # it is over 2 GB
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            onnx.save(copy.deepcopy(model), path := Path(folder, "model.onnx"), save_as_external_data=True)
            return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
