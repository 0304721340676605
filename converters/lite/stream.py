"""A TensorFlow Lite model's state as further inputs and outputs, which the caller carries from run to run."""

from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper

from onnxcl.converters.check.reference import reference_session
from onnxcl.converters.check.samples import Arrays
from onnxcl.converters.failures import explained
from onnxcl.converters.graphs.tracing import unique
from onnxcl.converters.lite.graph import Graph, Tensor
from onnxcl.errors import ConversionError


class Stream:
    """Each input is optional, with the variable's first value as its default."""

    def __init__(self, changes: Sequence[tuple[Tensor, Tensor]], taken: set[str]) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.defaults: list[onnx.TensorProto] = []
        for number, (before, after) in enumerate(changes):
            if before.value is None:
                raise ConversionError(f"The first value of the state '{before.name}' is computed. Make it a constant.")
            self.inputs[name := unique(f"state_{number}", taken)] = before
            self.outputs[unique(f"next_state_{number}", taken)] = after
            self.defaults.append(numpy_helper.from_array(before.value, name))

    def open_inputs(self, graph: Graph) -> None:
        for tensor in self.inputs.values():
            tensor.value = None
            graph.inputs.append(tensor)

    def declare(self, model: onnx.ModelProto) -> None:
        for default, output in zip(self.defaults, self.outputs, strict=True):
            model.graph.input.append(helper.make_tensor_value_info(default.name, default.data_type, default.dims))
            model.graph.output.append(helper.make_tensor_value_info(output, default.data_type, default.dims))

    def after(self, runs: int, model: onnx.ModelProto, inputs: Arrays) -> Arrays:
        """The state after so many runs on the same inputs."""
        state: Arrays = {}
        with explained("onnxruntime cannot carry the export's state from run to run"):
            session = reference_session(model)
            for _ in range(runs):
                state = dict(zip(self.inputs, session.run(list(self.outputs), inputs | state), strict=True))
        return state
