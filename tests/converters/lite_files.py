"""Writing TensorFlow Lite files by hand, in the forms that today's converter does not write."""

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert set(fields) <= set(vars(made))
    vars(made).update(fields)
    return made


def scaled(scale, zero_point=0, axis=0):
    scale = np.atleast_1d(scale).tolist()
    return table("QuantizationParameters", scale=scale, zeroPoint=[zero_point] * len(scale), quantizedDimension=axis)


class File:
    """Tensors and operators go into the subgraph that was begun last."""

    def __init__(self):
        self.model = table("Model", version=3, operatorCodes=[], subgraphs=[], buffers=[table("Buffer")])
        self.begin()

    def begin(self):
        self.graph = table("SubGraph", tensors=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def ends(self, inputs, outputs):
        self.graph.inputs, self.graph.outputs = inputs, outputs
        return self

    def tensor(self, shape, dtype="float32", **fields):
        code = getattr(schema.TensorType, dtype.upper())
        self.graph.tensors.append(table("Tensor", shape=list(shape), type=code, **fields))
        return len(self.graph.tensors) - 1

    def constant(self, value, shape=None, dtype=None, **fields):
        self.model.buffers.append(table("Buffer", data=np.frombuffer(value.tobytes(), np.uint8)))
        return self.tensor(
            shape or value.shape, dtype or value.dtype.name, buffer=len(self.model.buffers) - 1, **fields
        )

    def operator(self, kind, inputs, outputs, options=None, **fields):
        """A `kind` is a builtin's name or number, or any other name for a custom operator."""
        number = kind if isinstance(kind, int) else getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        custom = kind if number == schema.BuiltinOperator.CUSTOM else None
        code = table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127), customCode=custom)
        entry = table("Operator", opcodeIndex=len(self.model.operatorCodes), inputs=inputs, outputs=outputs)
        if options:
            suffix = "" if hasattr(schema.BuiltinOptions, options) else "2"
            setattr(entry, f"builtinOptions{suffix}", table(options, **fields))
            setattr(entry, f"builtinOptions{suffix}Type", getattr(getattr(schema, f"BuiltinOptions{suffix}"), options))
        self.model.operatorCodes.append(code)
        self.graph.operators.append(entry)

    def apply(self, kind, inputs, result, options=None, **fields):
        self.operator(kind, inputs, [result], options, **fields)
        return result

    def content(self):
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))

    def save(self, folder):
        (folder / "m.tflite").write_bytes(self.content())
        return folder / "m.tflite"


def interpreted(path, *inputs):
    """A fresh interpreter's results."""
    interpreter = tf.lite.Interpreter(model_content=path.read_bytes())
    ports = [port["index"] for port in interpreter.get_input_details()]
    for port, x in zip(ports, inputs, strict=True):
        interpreter.resize_tensor_input(port, x.shape)
    interpreter.allocate_tensors()
    for port, x in zip(ports, inputs, strict=True):
        interpreter.set_tensor(port, x)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
