"""ONNX's standard backend interface. As with other backends, the module itself can stand for the class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from onnxcl.errors import DeviceError, Error, InputError, listing
from onnxcl.inference.session import InferenceSession
from onnxcl.runtime.opencl.device import Device, choose_device

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession, outputs: list[str]) -> None:
        self.session = session
        self._results = base.namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or one array. Results go by place or by name."""
        if not isinstance(inputs, Mapping):
            names = [value.name for value in self.session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InputError(f"The model has {len(names)} inputs ({listing(names)}), but got {len(values)}.")
            inputs = dict(zip(names, values, strict=True))
        return self._results(*self.session.run(None, inputs, kwargs.get("run_options")))


class Backend(base.Backend):
    """Devices are "OPENCL", or "OPENCL:" and a number, a kind or part of a name.

    "CPU", which ONNX's tools pass unless told otherwise, stands for the default OpenCL device of whatever kind.
    """

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`kwargs` are `InferenceSession`'s options. ONNX's test runner adds its tolerances, which are dropped."""
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        session = InferenceSession(model, device=_device(device), **options)
        return BackendRep(session, session._outputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` picks the operator's meaning; the default is the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"The node has {len(names)} inputs ({listing(names)}), but got {len(inputs)}.")
            inputs = dict(zip(names, inputs, strict=True))
        declared = [onnx.helper.make_value_info(name, _type_of(value)) for name, value in inputs.items()]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opsets = {"": onnx.defs.onnx_opset_version(), node.domain: kwargs.pop("opset_version", newest)}
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, results),
            opset_imports=[onnx.helper.make_opsetid(*pair) for pair in opsets.items()],
        )
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _device(device)
        except Error:
            return False
        return True


def _device(name: str) -> Device:
    kind, _, choice = name.partition(":")
    if kind.upper() not in ("CPU", "OPENCL"):
        raise DeviceError(f'The backend has no device {name!r}. Pass "OPENCL", or one such as "OPENCL:gpu".')
    return choose_device(choice if kind.upper() == "OPENCL" and choice else None)


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.helper.make_optional_type_proto(onnx.TypeProto())
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_of(value[0]) if value else onnx.TypeProto())
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype), None)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
