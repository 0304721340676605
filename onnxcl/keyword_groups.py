"""Keywords that several functions take, declared once as a dataclass: operators' attributes, and commands' options."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar

T = TypeVar("T")


def ungrouped(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, but where a keyword-only parameter is a dataclass, it takes that class's fields instead."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for own in inspect.signature(function, eval_str=True).parameters.values():
        if own.kind is own.KEYWORD_ONLY and is_dataclass(own.annotation):
            group = groups[own.name] = own.annotation
            for x in fields(group):
                default = own.empty if x.default is MISSING else x.default
                parameters.append(own.replace(name=x.name, default=default, annotation=x.type))
        else:
            parameters.append(own)

    def call(*arguments: Any, **keywords: Any) -> T:
        for name, group in groups.items():
            keywords[name] = group(**{x.name: keywords.pop(x.name, x.default) for x in fields(group)})
        return function(*arguments, **keywords)

    return with_parameters(call, function, parameters) if groups else function


def with_parameters(
    wrapper: Callable[..., T], wrapped: Callable[..., T], parameters: list[inspect.Parameter]
) -> Callable[..., T]:
    """`wrapper` with the name and the docstring of `wrapped`, showing these parameters to whoever inspects it."""
    functools.update_wrapper(wrapper, wrapped)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
