"""onnxruntime's OrtValues and I/O binding, over memory on the host."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxcl.engine.feeds import check_names
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data


class HostBinding:
    """Inputs and outputs by name. Bound memory is read and written at each run, so it may change in between."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._input_names, self._output_names = inputs, outputs
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # an OrtValue, a view of the caller's memory, or None
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        check_names([name], self._input_names, "input")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, _memory(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        check_names([name], self._output_names, "output")
        self._outputs[name] = ortvalue
        self._results.pop(name, None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"Output {name!r} is bound to a buffer, so it needs an element_type and a shape too.")
        else:
            self.bind_ortvalue_output(name, _memory(device_type, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[Any]:
        return [x if _is_ort_value(x) else to_ort_value(x) for x in self._latest()]

    def get_outputs_as_ortvaluevector(self) -> Any:
        from onnxruntime.capi._pybind_state import OrtValueVector

        vector = OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [from_ort_value(x).copy() for x in self._latest()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Memory on the host is always up to date."""

    def synchronize_outputs(self) -> None:
        """A run returns only when its outputs are written."""

    def run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._outputs:
            raise InputError("No output is bound. Call bind_output for each one that is wanted.")
        results = run(list(self._outputs), self._inputs)
        for (name, bound), result in zip(self._outputs.items(), results, strict=True):
            if bound is None:
                self._results[name] = result
                continue
            memory = from_ort_value(bound)
            if (memory.shape, memory.dtype) != (result.shape, result.dtype):
                raise InputError(
                    f"Output {name!r} is {result.dtype} {result.shape}, but the memory bound to it is "
                    f"{memory.dtype} {memory.shape}. Bind memory that fits, or bind the name alone."
                )
            memory[...] = result

    def _latest(self) -> list[Any]:
        values = [self._results.get(name) if bound is None else bound for name, bound in self._outputs.items()]
        if any(x is None for x in values):
            raise InputError("The bound outputs have not been computed. Call run_with_iobinding first.")
        return values


@functools.cache
def extend_io_binding() -> None:
    """Let onnxruntime's IOBinding take a patched session. The class is changed in place, for names imported earlier."""
    from onnxruntime import IOBinding

    initialize = IOBinding.__init__

    def initialize_either(self: Any, session: Any) -> None:
        self._on_host = session._host_binding() if hasattr(session, "_host_binding") else None
        if self._on_host is None:
            initialize(self, session)

    def either(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def choose(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if (on_host := host_binding(self)) is None:
                return method(self, *arguments, **keywords)
            return getattr(on_host, method.__name__)(*arguments, **keywords)

        return choose

    IOBinding.__init__ = initialize_either
    for name in vars(HostBinding).keys() & vars(IOBinding).keys():
        if not name.startswith("_"):
            setattr(IOBinding, name, either(getattr(IOBinding, name)))


def host_binding(iobinding: Any) -> HostBinding | None:
    """What stands behind an IOBinding, unless it is for a session in onnxruntime."""
    return getattr(iobinding, "_on_host", None)


def from_ort_value(value: Any) -> Any:
    """A view of an OrtValue's memory, valid while the OrtValue lives. Anything else comes back as it is."""
    if not _is_ort_value(value):
        return value
    if not value.is_tensor():
        raise UnsupportedError("An OrtValue must hold a tensor. Pass a sequence to `run` as a list of arrays.")
    if value.data_type() == "tensor(string)":
        return value.numpy()
    return _memory(value.device_name(), value.element_type(), value.shape(), value.data_ptr())


def to_ort_value(array: Any) -> Any:
    """An OrtValue that owns its memory: one that merely wraps an array may be outlived by its `.numpy()`."""
    import onnx
    import onnxruntime

    if not isinstance(array, np.ndarray) or array.dtype.kind == "O":
        raise UnsupportedError("Only a tensor of numbers can become an OrtValue. Get this output from `run`.")
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    from_ort_value(value)[...] = array
    return value


def _is_ort_value(value: Any) -> bool:
    import onnxruntime

    return isinstance(value, onnxruntime.OrtValue)


def _memory(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> Data:
    import onnx

    if device_type.lower() != "cpu":
        raise UnsupportedError(f"OpenCL cannot reach {device_type!r} memory. Keep the values on the CPU.")
    if isinstance(element_type, int):
        element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    dtype = np.dtype(element_type)
    if dtype.kind in "OUS" or dtype.name.removeprefix("u").startswith(("int2", "int4", "float4", "float6")):
        raise UnsupportedError(f"{dtype} cannot be shared with onnxruntime as raw memory. Pass an array to `run`.")
    if min(shape, default=0) < 0:
        raise InputError(f"Bound memory needs its real sizes, not {tuple(shape)}.")
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    if not address:
        raise InputError("buffer_ptr is null. Pass the address of the data, such as array.ctypes.data.")
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), dtype).reshape(shape)
