"""A batch as the arguments of a module's `forward`."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from onnxcl.training.batches import leaves, map_nest


class Call(NamedTuple):
    """Each part is a nest of arrays."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: tuple[Any, ...] = ()  # for a loss function

    @property
    def structure(self) -> Hashable:
        """What a trace depends on, apart from sizes."""
        return repr(map_nest(lambda x: f"{x.dtype} {x.ndim}", self))

    def filled(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Its parts, with these in place of the arrays."""
        remaining = iter(values)
        return tuple(map_nest(lambda _: next(remaining), self))

    def names(self, positional: Sequence[str]) -> list[str]:
        """One for each array. `positional` are those of `forward`."""
        labels = [positional[n] if n < len(positional) else f"input{n}" for n in range(len(self.args))]
        names = []
        for label, nest in (*zip(labels, self.args, strict=True), *self.kwargs.items(), ("\0targets", self.targets)):
            count = len(list(leaves(nest)))
            names += [label] if count == 1 else [f"{label}.{n}" for n in range(count)]
        return names


class Parameters:
    """Those of a module's `forward`."""

    def __init__(self, module: Any) -> None:
        listed = inspect.signature(module.forward).parameters.values()
        positional = [x for x in listed if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self.positional = [x.name for x in positional]
        self.required = sum(x.default is x.empty for x in positional)
        self._takes_any = any(x.kind == x.VAR_POSITIONAL for x in listed)

    def takes(self, count: int) -> bool:
        return self._takes_any or count <= len(self.positional)

    def call(self, x: Any) -> Call:
        """A dict is keywords and a list is arguments, unless `forward` can only mean to take it whole."""
        if isinstance(x, dict) and (self.required != 1 or self.positional[0] in x):
            return Call((), dict(sorted(x.items())))
        return Call(tuple(x), {}) if isinstance(x, list | tuple) and self.takes(len(x)) else Call((x,), {})
