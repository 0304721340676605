"""onnxruntime on the CPU: a peer, and the reference for everybody's answers."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from onnxcl.bench.contestant import Conditions, Contestant
from onnxcl.bench.machine import cpu_threads
from onnxcl.bench.results import plural
from onnxcl.bench.workload import Workload


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    threads = conditions.threads or cpu_threads(conditions.device)
    session = open_reference(workload, threads, spinning=True)
    feed = dict(workload.feed)

    def run() -> Any:
        return session.run(None, feed)

    # Its CPU kernels have no tf32, and are slower in fp16 than in fp32.
    setup = f"NumPy to NumPy, {plural(threads, 'spinning thread')}, the model's own precision"
    return [Contestant("onnxruntime", ", ".join(session.get_providers()), setup, run, run)]


def expected_outputs(workload: Workload, threads: int) -> list[Any]:
    return list(open_reference(workload, threads).run(None, dict(workload.feed)))


def simplified(workload: Workload) -> onnx.ModelProto:
    """For peers that fold nothing themselves: the same in standard operators, with batch norms and shapes folded."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = copy.deepcopy(workload.model)
    for value in model.graph.input:
        if value.name in workload.feed:
            for axis, size in zip(value.type.tensor_type.shape.dim, workload.feed[value.name].shape, strict=False):
                axis.dim_value = size
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    del model.opset_import[:]  # it lists every domain that onnxruntime knows, and others refuse some of those
    model.opset_import.extend(workload.model.opset_import)
    return model


def open_reference(workload: Workload, threads: int, *, spinning: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Not `session.force_spinning_stop`, with which every call begins by waking the threads. The timer lets them spin
    # from call to call, and waits for them to sleep before the next contestant's turn.
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    return onnxruntime.InferenceSession(workload.model.SerializeToString(), options, providers=["CPUExecutionProvider"])
