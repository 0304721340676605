"""ONNX has no schemas for onnxruntime's operators, so a lowering's annotations serve as one.

An input is `Floats`, `Indices`, `Bytes` or any `Tensor`, and may be left out if it may be None. An attribute is an
`int`, a `float`, a `str`, a `Sequence` of one of those, or a `Literal` such as `Flag`.
"""

import inspect
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

from onnxcl.errors import ModelError
from onnxcl.graph.tensor import Tensor
from onnxcl.keyword_groups import ungrouped, with_parameters
from onnxcl.operators.checks import shaped
from onnxcl.operators.registry import Function, operator

Floats: TypeAlias = Annotated[Tensor, "float32", "float16", "bfloat16", "float64"]
Indices: TypeAlias = Annotated[Tensor, "int32", "int64"]
Bytes: TypeAlias = Annotated[Tensor, "uint8", "int8"]
Flag: TypeAlias = Literal[0, 1]


def contrib(name: str, *, domain: str = "com.microsoft") -> Callable[[Function], Function]:
    """`operator`, for a lowering whose arguments are first checked against its annotations."""

    def register(function: Function) -> Function:
        flat = ungrouped(function)
        signature = inspect.signature(flat)

        def checked(*inputs: Tensor | None, **attributes: Any) -> Any:
            for key, value in signature.bind(*inputs, **attributes).arguments.items():
                parameter = signature.parameters[key]
                if parameter.kind is parameter.KEYWORD_ONLY:
                    _check_attribute(key, value, parameter.annotation)
                else:
                    for x in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
                        _check_input(key, x, parameter.annotation)
            return flat(*inputs, **attributes)

        lowering = with_parameters(checked, flat, list(signature.parameters.values()))
        operator(f"{domain}.{name}" if domain else name)(lowering)
        return function

    return register


def ranked(x: Tensor, name: str, *ranks: int) -> Tensor:
    """`x`, which must have one of these ranks."""
    if x.rank not in ranks:
        raise ModelError(f"{name} must have {' or '.join(map(str, ranks))} axes, but has shape {x.shape}")
    return x


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x` widened, plus a value for each place along its last axis."""
    return x.widen() if bias is None else x.widen() + shaped(bias, x.shape[-1:], "the bias").cast(x.widen().dtype)


def _check_input(name: str, x: Tensor | None, annotation: Any) -> None:
    form, *others = _alternatives(annotation)
    dtypes = get_args(form)[1:]
    if x is None and NoneType not in others:
        raise ModelError(f"its input {name} is left out, but is not optional")
    if x is not None and dtypes and x.dtype.name not in dtypes:
        raise ModelError(f"its input {name} must be {' or '.join(dtypes)}, not {x.dtype}")


def _check_attribute(name: str, value: Any, annotation: Any) -> None:
    form = _alternatives(annotation)[0]
    if get_origin(form) is Literal:
        choices = get_args(form)
        fits, wanted = type(value) is type(choices[0]) and value in choices, " or ".join(map(repr, choices))
    elif get_origin(form) is Sequence:
        (item,) = get_args(form)
        fits = isinstance(value, list) and all(isinstance(x, item) for x in value)
        wanted = f"a list of {item.__name__}"
    else:
        fits, wanted = isinstance(value, form), f"of type {form.__name__}"
    if not fits:
        raise ModelError(f"its attribute {name.rstrip('_')!r} must be {wanted}, not {value!r:.60}")


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
