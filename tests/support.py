"""Building small ONNX models, and comparing what onnxcl makes of them with an outside answer."""

import numpy as np
import onnx
import onnxruntime

import onnxcl
from onnxcl.graph.dims import recording
from onnxcl.graph.primitives import Spec
from onnxcl.graph.tensor import constant
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from onnxcl.plan.target import Options


def make_model(nodes, feed, outputs=("y",), constants=None, opset=18):
    """A model whose inputs have the types and ranks of `feed`, and any size."""
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in feed.items()
    ]
    weights = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()]
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = onnx.helper.make_graph(nodes, "test", inputs, results, weights)
    imports = [onnx.helper.make_opsetid("", opset)]
    if any(node.domain == "com.microsoft" for node in nodes):
        imports.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)


def run_onnxruntime(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def lower_whole(model, feed):
    """The primitive graph of a model that is a single stage."""
    specs = {name: Spec(x.shape, x.dtype) for name, x in feed.items()}
    with recording():
        stage = lower(Model(model), specs, lambda name, sizes: constant(feed[name]))
    assert not stage.fallback, stage.fallback
    return stage.graph


def open_session(model, device=None, precision="fp32", **options):
    """A session that refuses the CPU fallback."""
    return onnxcl.InferenceSession(
        model, device=device, precision=precision, fallback="error", _options=Options(**options)
    )


def run_onnxcl(model, feed, device=None, precision="fp32", **options):
    return open_session(model, device, precision, **options).run(None, feed)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal shapes and types, exact integers, and floats within `tolerance` of the largest finite value."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
