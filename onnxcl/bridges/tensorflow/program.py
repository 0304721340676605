"""One trace of a TensorFlow function as two sessions, forward and backward, from NumPy to NumPy."""

import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import onnx
from onnx import helper

from onnxcl.converters.pure.check import check_pure
from onnxcl.converters.pure.export import Pure
from onnxcl.converters.pure.marks import with_gradients
from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import NodeBuilder
from onnxcl.inference.session import InferenceSession

_TRAINING = "ai.onnx.preview.training"


class Program:
    def __init__(
        self, pure: Pure, gradient_inputs: Sequence[int], float_outputs: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        """The positions are those of the inputs that get a gradient, and of the outputs that bring a cotangent."""
        self.pure, self._options = pure, options
        self.gradient_inputs, self.float_outputs = gradient_inputs, float_outputs
        self._names = [value.name for value in pure.model.graph.input]
        self._model = with_gradients(pure.model, deferred=False)
        self._forward = InferenceSession(self._model, **options)
        self._backward: InferenceSession | None = None
        self._checked = False
        self._lock = threading.Lock()  # TensorFlow runs independent operations at once

    def forward(self, *inputs: Data) -> list[Data]:
        """The outputs, and then the next values of the variables that change."""
        feed = dict(zip(self._names, inputs, strict=True))
        with self._lock:
            if not self._checked:
                check_pure(self.pure, feed)
                self._checked = True
            return self._forward.run(None, feed)

    def backward(self, *values: Data) -> list[Data]:
        """The gradients, from the inputs and then the cotangents. It computes the forward pass again."""
        with self._lock:
            if self._backward is None:
                self.pure.refuse_altered_gradient()
                self._backward = InferenceSession(self._backward_model(), **self._options)
            names = [*self._names, *(f"cotangent.{index}" for index in self.float_outputs)]
            return self._backward.run(None, dict(zip(names, values, strict=True)))

    def _backward_model(self) -> onnx.ModelProto:
        """A model of the gradients of one total: the sum of every output times its cotangent."""
        model = deepcopy(self._model)
        model.opset_import.append(helper.make_opsetid(_TRAINING, 1))
        graph = model.graph
        types = {graph.output[index].type.tensor_type.elem_type for index in self.float_outputs}
        kind = onnx.TensorProto.DOUBLE if onnx.TensorProto.DOUBLE in types else onnx.TensorProto.FLOAT
        builder, terms = NodeBuilder("cotangent term"), []
        for index in self.float_outputs:
            cotangent = graph.input.add(name=f"cotangent.{index}", type=graph.output[index].type)
            product = builder.add("Mul", graph.output[index].name, cotangent.name)
            terms.append(builder.add("ReduceSum", builder.add("Cast", product, to=kind), keepdims=0))
        builder.add("Sum", *terms, result="total")
        graph.node.extend(builder.nodes)
        xs = [self._names[index] for index in self.gradient_inputs]
        zs = [value.name for value in graph.input if value.name not in xs]
        gradients = [f"{name}.gradient" for name in xs]
        graph.node.append(helper.make_node("Gradient", xs + zs, gradients, domain=_TRAINING, xs=xs, zs=zs, y="total"))
        del graph.output[:]
        for name, index in zip(gradients, self.gradient_inputs, strict=True):
            graph.output.add(name=name, type=graph.input[index].type)
        return model
