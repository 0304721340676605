"""Running a file with operators that the interpreter lacks: MediaPipe's, and TensorFlow's own, which are called Flex.

The interpreter runs each stretch of the others as a further subgraph of the file, and Python takes the turns between.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf2onnx.flexbuffers import read_flexbuffer

from onnxcl.converters.failures import explained, gist
from onnxcl.converters.lite.file import LiteFile, numbers
from onnxcl.converters.lite.graph import Operator
from onnxcl.converters.lite.interpreter import Interpreter, Rejected
from onnxcl.converters.lite.mediapipe import KERNELS
from onnxcl.errors import ConversionError


def node_of(operator: Operator) -> Any:
    """Its NodeDef."""
    with explained(f"Cannot read the attributes of {operator}", "Convert the file again."):
        _, content = read_flexbuffer(bytes(operator.options["custom_options"]), decode_strings=False)
        return tf.compat.v1.NodeDef.FromString(content)


def is_lacking(operator: Operator) -> bool:
    return operator.is_flex or (operator.is_custom and operator.kind in KERNELS)


class Stages:
    def __init__(self, file: LiteFile, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        inner = (x for outer in file.graph.operators for body in outer.bodies for x in body.all_operators())
        if nested := next((x for x in inner if is_lacking(x)), None):
            raise ConversionError(
                f"The export cannot be checked, because TFLite's interpreter cannot run {nested} in a loop or a branch."
                "\nConvert the SavedModel or the Keras model that the file was made from."
            )
        self._subgraphs = list(file.model.subgraphs)
        main = self._subgraphs[file.subgraph]
        lacking = {x.index: x for x in file.graph.operators if is_lacking(x)}
        # An assertion has no results, and so is no part of the export.
        needed = [
            index for index, entry in enumerate(main.operators) if numbers(entry.outputs) or entry.customOptions is None
        ]
        known = set(numbers(main.inputs))
        self._steps: list[Operator | int] = []
        for is_ours, group in itertools.groupby(needed, lacking.__contains__):
            indices = list(group)
            entries = [main.operators[index] for index in indices]
            written = [x for entry in entries for x in numbers(entry.outputs)]
            if is_ours:
                self._steps += [lacking[index] for index in indices]
            else:
                later = {x for entry in main.operators[indices[-1] + 1 :] for x in numbers(entry.inputs)}
                stretch = copy.copy(main)
                stretch.operators = entries
                stretch.inputs = sorted(known.intersection(x for entry in entries for x in numbers(entry.inputs)))
                stretch.outputs = sorted((later | set(numbers(main.outputs))).intersection(written))
                self._steps.append(len(self._subgraphs))
                self._subgraphs.append(stretch)
            known.update(written)
        self._content = file.packed(self._subgraphs)
        self._constants = {x.index: x.value for x in file.graph.outputs if x.value is not None}

    def run(self, inputs: Mapping[int, Any], wanted: Sequence[int]) -> list[Any]:
        values = {**self._constants, **inputs}
        for step in self._steps:
            if isinstance(step, Operator):
                operands = [values.get(x.index, x.value) for x in step.operands]
                values |= zip((x.index for x in step.outputs), _run(step, operands), strict=True)
            else:
                stretch = self._subgraphs[step]
                feed = {index: values[index] for index in stretch.inputs}
                results = self._interpreter.run(feed, stretch.outputs, source=self._content, subgraph=step)
                values |= zip(stretch.outputs, results, strict=True)
        return [values[index] for index in wanted]


def _run(operator: Operator, operands: Sequence[Any]) -> list[Any]:
    try:
        if not operator.is_flex:
            return KERNELS[operator.kind](bytes(operator.options["custom_options"]), *operands)
        node = node_of(operator)
        with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
            operation = graph.create_op(node.op, [tf.constant(x) for x in operands], attrs=dict(node.attr))
            return [np.asarray(x) for x in session.run(operation.outputs)]
    except (tf.errors.OpError, ValueError, LookupError, TypeError) as error:
        raise Rejected(f"{operator} fails: {gist(error)}") from error
