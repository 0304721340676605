"""An operator that only TensorFlow Lite Micro has: SVDF with 8 bits for its state and for its weights in time."""

from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema


def widen_svdfs(model: Any) -> bool:
    """The interpreter takes both for 16 bits, and would write beyond them. Returns whether `model` has changed."""
    is_changed = False
    for subgraph in model.subgraphs:
        for operator in subgraph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex]
            if max(code.builtinCode, code.deprecatedBuiltinCode) != schema.BuiltinOperator.SVDF:
                continue
            weights, state = (subgraph.tensors[operator.inputs[place]] for place in (2, 4))
            if weights.type == state.type == schema.TensorType.INT8:
                wide = schema.BufferT()
                wide.data = np.frombuffer(model.buffers[weights.buffer].data, np.int8).astype("<i2").view(np.uint8)
                model.buffers.append(wide)
                weights.buffer, weights.type = len(model.buffers) - 1, schema.TensorType.INT16
                state.type, is_changed = schema.TensorType.INT16, True
    return is_changed
