"""One trace of a TensorFlow function as two sessions, forward and backward, from NumPy to NumPy."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from onnxcl.converters.pure import Pure
from onnxcl.converters.pure_check import check_pure
from onnxcl.graph.dtypes import Data
from onnxcl.inference.session import InferenceSession

_TRAINING = "ai.onnx.preview.training"


class Program:
    def __init__(self, pure: Pure, wanted: Sequence[int], weighed: Sequence[int], options: Mapping[str, Any]) -> None:
        """`wanted` are the positions of the inputs that get gradients, and `weighed` of the outputs that bring them."""
        self.pure, self.wanted, self.weighed, self._options = pure, wanted, weighed, options
        self._names = [value.name for value in pure.model.graph.input]
        self._forward = InferenceSession(pure.model, **options)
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
        """From the inputs and then the outputs' gradients. It computes the forward pass again, so it keeps nothing."""
        with self._lock:
            if self._backward is None:
                self.pure.refuse_altered_gradient()
                self._backward = InferenceSession(self._backward_model(), **self._options)
            names = [*self._names, *(f"cotangent.{index}" for index in self.weighed)]
            return self._backward.run(None, dict(zip(names, values, strict=True)))

    def _backward_model(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.pure.model)
        model.opset_import.append(helper.make_opsetid(_TRAINING, 1))
        graph = model.graph
        widest = max(
            graph.output[index].type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for index in self.weighed
        )
        kind = onnx.TensorProto.DOUBLE if widest else onnx.TensorProto.FLOAT
        for index in self.weighed:
            output, name = graph.output[index], f"cotangent.{index}"
            graph.input.add(name=name, type=output.type)
            graph.node.append(helper.make_node("Mul", [output.name, name], [f"{name}.product"]))
            graph.node.append(helper.make_node("Cast", [f"{name}.product"], [f"{name}.wide"], to=kind))
            graph.node.append(helper.make_node("ReduceSum", [f"{name}.wide"], [f"{name}.sum"], keepdims=0))
        graph.node.append(helper.make_node("Sum", [f"cotangent.{index}.sum" for index in self.weighed], ["total"]))
        xs = [self._names[index] for index in self.wanted]
        zs = [value.name for value in graph.input if value.name not in xs]
        slopes = [f"{name}.gradient" for name in xs]
        graph.node.append(helper.make_node("Gradient", xs + zs, slopes, domain=_TRAINING, xs=xs, zs=zs, y="total"))
        del graph.output[:]
        for name, index in zip(slopes, self.wanted, strict=True):
            graph.output.add(name=name, type=graph.input[index].type)
        return model
