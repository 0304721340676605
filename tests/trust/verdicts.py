"""Whether two runtimes' results are the same."""

from contextlib import suppress

import numpy as np
import onnx

import onnxcl
from onnxcl.importer.protos import graphs_in, tensors_in
from onnxcl.operators.registry import array_of


def difference(ours, theirs):
    """How the results differ beyond rounding, or nothing."""
    if isinstance(theirs, list) or isinstance(ours, list):
        if not isinstance(ours, list) or not isinstance(theirs, list) or len(ours) != len(theirs):
            return "the sequences differ in length"
        return next(filter(None, map(difference, ours, theirs)), None)
    if not isinstance(theirs, np.ndarray) or not isinstance(ours, np.ndarray):
        return None if type(ours) is type(theirs) else f"{type(ours)} against {type(theirs)}"
    if ours.dtype.isbuiltin == 2:  # onnxruntime hands such types over as bytes
        return None
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype}{list(ours.shape)} against {theirs.dtype}{list(theirs.shape)}"
    if theirs.dtype.kind == "f":
        tolerance = 1e-2 if theirs.dtype == np.float16 else 1e-4
        scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0.01))
        wrong = ~np.isclose(ours.astype(float), theirs.astype(float), 0, tolerance * scale, equal_nan=True)
    else:
        wrong = np.asarray(ours != theirs)
    return f"{ours[wrong][:3].tolist()} against {theirs[wrong][:3].tolist()}" if wrong.any() else None


def explanation(model, feed, ours, theirs):
    """Why the results differ, if that has been traced to onnxruntime or to what the specification leaves open."""
    nodes = [node for graph, _ in graphs_in(model) for node in graph.node]
    attributes = [item for node in nodes for item in node.attribute]
    given = [*_leaves(list(feed.values())), *(np.float32([item.f, *item.floats]) for item in attributes)]
    for tensor in tensors_in(model):
        with suppress(onnxcl.ModelError):
            given.append(array_of(tensor))
    if any(x.dtype.kind in "fV" and not (np.abs(x.astype(float)) < 1e9).all() for x in given):
        return "NaN, infinity or a huge value among the inputs"
    for node in nodes:
        own = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute if not item.ref_attr_name}
        is_dilated = max(own.get("dilations") or [1]) > 1
        if node.op_type.endswith("Pool") and own.get("auto_pad", b"").startswith(b"SAME") and is_dilated:
            return "it ignores dilation in SAME padding"
        if node.op_type == "NonZero" and any(x.ndim == 0 and x.dtype == bool for x in given):
            return "it gives NonZero of a scalar a row"
        if node.op_type == "Pow" and ours[0].dtype.kind == "i" and np.iinfo(ours[0].dtype).min in theirs[0]:
            return "an integer power overflows"
        if (
            node.op_type == "Resize"
            and ours[0].dtype.kind in "iu"
            and np.abs(ours[0] - theirs[0].astype(int)).max() == 1
        ):
            return "it truncates interpolated integers"
    return None


def _leaves(values):
    for x in values:
        yield from _leaves(x) if isinstance(x, list) else [x] * isinstance(x, np.ndarray)
