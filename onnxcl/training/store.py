"""Named tensors, each on the host until a plan first needs it on the device."""

from collections.abc import Mapping

import numpy as np

from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.graph.primitives import Spec
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.stepper import Variable


class Store:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.specs: dict[str, Spec] = {}
        self._on_host: dict[str, Data] = {}
        self._on_device: dict[str, Variable] = {}

    def read(self, name: str) -> Data:
        """A copy."""
        return self._on_device[name].read() if name in self._on_device else self._on_host[name].copy()

    def check(self, name: str, value: Data) -> None:
        """Kernels rely on a tensor's size, which a checkpoint must not change."""
        if (spec := self.specs.get(name)) is not None and spec != (value.shape, value.dtype):
            raise InputError(
                f"{name.rpartition(chr(0))[2]!r} is both {spec.dtype}{list(spec.shape)} and "
                f"{value.dtype}{list(value.shape)}. Resume a checkpoint with the metrics that it was made with."
            )

    def write(self, values: Mapping[str, Data]) -> None:
        for name, value in values.items():
            self.check(name, value)
        for name, value in values.items():
            self.specs[name] = Spec(value.shape, value.dtype)
            if name in self._on_device:
                self._on_device[name].write(value)
            else:
                self._on_host[name] = np.array(value)

    def variable(self, name: str, order: tuple[int, ...] | None = None) -> Variable:
        """On the device. The first to ask for it chooses the order of its axes."""
        if name not in self._on_device:
            value = self._on_host[name]
            self._on_device[name] = Variable(self._context, value, order or tuple(range(value.ndim)))
            del self._on_host[name]
        return self._on_device[name]
