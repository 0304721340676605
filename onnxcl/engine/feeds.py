"""Checking a caller's inputs against the model, and making some up when there are none."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcl.errors import InputError, ModelError, one_line
from onnxcl.graph.dtypes import Data, DType
from onnxcl.runtime.array import Array, check_alive, plain
from onnxcl.runtime.opencl.device import Device

if TYPE_CHECKING:
    import onnx

_MOST_MADE_UP = 2**32  # elements


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes it. A size is a number, a name, or None when it is unknown."""

    name: str
    type: str
    shape: list[int | str | None]


class Port:
    """What the model declares about one input or output."""

    def __init__(self, value: onnx.ValueInfoProto) -> None:
        import onnx

        self.name: str = value.name
        tensor = value.type.tensor_type
        self.dtype: DType | None = None  # None for a sequence, a map or an optional
        if tensor.elem_type:
            try:
                self.dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            except KeyError:
                raise ModelError(f"The model is invalid: {self.name!r} has an unknown element type.") from None
        self.shape = [_size(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
        self._declared = None if self.shape is None else tuple(x if isinstance(x, int) else None for x in self.shape)
        self.is_optional = value.type.HasField("optional_type")
        self._type = _type_name(value.type)
        self._element: Port | None = None  # of an optional or a sequence
        if self.is_optional or value.type.HasField("sequence_type"):
            inner = value.type.optional_type if self.is_optional else value.type.sequence_type
            self._element = Port(onnx.ValueInfoProto(name=self.name, type=inner.elem_type))
            # Exporters declare one element's shape, and onnxruntime does not hold others to it.
            if not self.is_optional:
                self._element.shape = self._element._declared = None
        self._fitted: tuple[int, ...] | None = None  # the last shape that was accepted

    def facts(self) -> dict[str, Any]:
        """Plain data for `restored`, which needs no import of onnx."""
        shape = None if self.shape is None else tuple(self.shape)
        return vars(self) | {"shape": shape, "_element": self._element and self._element.facts(), "_fitted": None}

    @classmethod
    def restored(cls, facts: Mapping[str, Any]) -> Port:
        port = cls.__new__(cls)
        vars(port).update(facts, _element=facts["_element"] and cls.restored(facts["_element"]))
        port.shape = None if port.shape is None else list(port.shape)
        return port

    def describe(self) -> NodeArg:
        return NodeArg(self.name, self._type, list(self.shape or []))

    def accept(self, value: Any, device: Device) -> Any:
        """`value` as the runner takes it."""
        if type(value) is np.ndarray and value.shape == self._fitted and value.dtype == self.dtype:
            return value if value.flags.c_contiguous else plain(value)
        if type(value) is Array and value.dtype == self.dtype and value.device is device and self._element is None:
            check_alive(value)
            if not _fits(self._declared, value.shape):
                self.check_shape(value.shape)
            return value
        if self._element is not None:
            if self.is_optional:
                return None if value is None else self._element.accept(value, device)
            if not isinstance(value, list | tuple):
                raise InputError(f"Input {self.name!r} is a sequence: pass a list, not {type(value).__name__}.")
            return [self._element.accept(x, device) for x in value]
        if self.dtype is None:
            return value
        if isinstance(value, Array):
            check_alive(value)  # a freed array is refused even if no kernel reads it
            if value.device is not device:
                value = value.numpy()
        else:
            value = self._as_array(value, self.dtype)
        if value.dtype != self.dtype:
            raise InputError(
                f"Input {self.name!r} has type {value.dtype}, but the model wants {self.dtype}. "
                f"Convert it with .astype({self.dtype.name!r})."
            )
        self.check_shape(value.shape)
        self._fitted = value.shape
        return value

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self._fits(shape):
            return
        wanted = ", ".join("any" if size is None else one_line(str(size)) for size in self.shape or [])
        raise InputError(
            f"Input {self.name!r} has shape {shape}, but the model wants ({wanted}). {self._advice(shape)}"
        )

    def _as_array(self, value: Any, dtype: DType) -> Data:
        try:
            array = plain(value)
            if dtype.kind == "O" and array.dtype.kind in "US":
                return array.astype(str).astype(object)
            if hasattr(value, "dtype") or array.dtype.kind not in "biuf":
                return array
            # Lists and numbers have no type of their own, so they take the model's if they fit it.
            converted = np.array(value, dtype)
            return converted if dtype.kind not in "biu" or (converted == array).all() else array
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"Input {self.name!r} is not an array of {dtype}: {error}") from None

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return _fits(self._declared, shape)

    def _advice(self, shape: tuple[int, ...]) -> str:
        if self._fits((1, *shape)):
            return "It lacks the batch axis: try x[None]."
        rank = len(shape)
        for layout, order in (("first", (0, *range(2, rank), 1)), ("last", (0, rank - 1, *range(1, rank - 1)))):
            if rank > 2 and self._fits(tuple(shape[axis] for axis in order)):
                return f"It looks channels-{layout}: try x.transpose{order}."
        return "Resize or reshape it to fit."


@lru_cache(64)  # a decoder's many caches have one shape, and a new one with every token
def _fits(declared: tuple[int | None, ...] | None, shape: tuple[int, ...]) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(x in (None, size) for x, size in zip(declared, shape, strict=True))


def check_names(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            import difflib

            close = difflib.get_close_matches(str(name), list(known), 1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"The model has no {kind} {name!r}. Its {kind}s are: {_listed(known)}.{guess}")


def listed_names(given: Iterable[str], known: Collection[str], kind: str) -> list[str]:
    names = list(given) if isinstance(given, Iterable) else None
    if names is None or not all(map(isinstance, names, repeat(str))):
        raise InputError(f"The {kind}s are named by a list of strings, not {given!r}.")
    check_names(names, known, kind)
    return names


def accept_feed(feed: Any, ports: Mapping[str, Port], required: Sequence[str], device: Device) -> dict[str, Any]:
    if type(feed) is dict and len(feed) == len(required) and all(map(feed.__contains__, required)):
        return {name: ports[name].accept(feed[name], device) for name in required}
    if not isinstance(feed, Mapping):
        raise InputError(
            f"The inputs must be a dict of arrays by name ({_listed(required)}), not {type(feed).__name__}."
        )
    check_names(feed, ports, "input")
    if missing := [name for name in required if name not in feed and not ports[name].is_optional]:
        raise InputError(f"No value was given for the input {missing[0]!r}. The model needs: {_listed(required)}.")
    return dict.fromkeys(required) | {name: ports[name].accept(value, device) for name, value in feed.items()}


def random_feed(
    inputs: Iterable[onnx.ValueInfoProto | Port], shapes: Mapping[str, Sequence[int]] | None = None, seed: int = 0
) -> dict[str, Data]:
    """Seeded inputs: normal floats, any bytes, and integers of 0 or 1, which suit indices and masks.

    An open size that `shapes` does not give is 1 on the first axis and 64 on any other.
    """
    ports, shapes = {x.name: x if isinstance(x, Port) else Port(x) for x in inputs}, shapes or {}
    check_names(shapes, ports, "input")
    named: dict[int | str | None, int] = {}
    for name, shape in shapes.items():
        if not isinstance(shape, Sequence) or not all(
            isinstance(size, int | np.integer) and size >= 0 for size in shape
        ):
            raise InputError(f"The shape of {name!r} must be whole numbers that are not negative, not {shape!r}.")
        ports[name].check_shape(tuple(shape))
        named.update(pair for pair in zip(ports[name].shape or [], shape, strict=False) if isinstance(pair[0], str))
    generator, feed = np.random.default_rng(seed), {}
    for name, port in ports.items():
        if port.dtype is None or port.dtype.kind == "O" or (port.shape is None and name not in shapes):
            raise InputError(f"A value for the input {name!r} cannot be made up. Pass one.")
        declared = shapes.get(name, port.shape or [])
        sizes = [_made_up_size(size, axis, named) for axis, size in enumerate(declared)]
        if math.prod(sizes) > _MOST_MADE_UP:
            raise InputError(f"A value of shape {tuple(sizes)} for the input {name!r} is too large to be made up.")
        if port.dtype.kind in "biu":
            feed[name] = np.asarray(generator.integers(256 if port.dtype == np.uint8 else 2, size=sizes), port.dtype)
        else:
            feed[name] = np.asarray(generator.standard_normal(sizes, np.float32), port.dtype)
    return feed


def _made_up_size(declared: int | str | None, axis: int, named: dict[int | str | None, int]) -> int:
    default = 1 if axis == 0 else 64
    if isinstance(declared, str):
        return named.setdefault(declared, default)
    return default if declared is None else declared


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


def _type_name(proto: onnx.TypeProto) -> str:
    import onnx

    def element(code: int) -> str:
        known = onnx.TensorProto.DataType
        return str(known.Name(code)).lower() if code in known.values() else "undefined"

    if proto.HasField("sequence_type"):
        return f"seq({_type_name(proto.sequence_type.elem_type)})"
    if proto.HasField("optional_type"):
        return f"optional({_type_name(proto.optional_type.elem_type)})"
    if proto.HasField("map_type"):
        return f"map({element(proto.map_type.key_type)},{_type_name(proto.map_type.value_type)})"
    return f"tensor({element(proto.tensor_type.elem_type)})"
