"""Inputs that the caller gives up, so that a KV cache can grow in place.

Their names travel as the name of one more value, which has no contents. Such calls thereby get plans of their own.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from onnxcl.engine.feeds import Port
from onnxcl.engine.source import Source
from onnxcl.engine.symbols import Length, open_axes
from onnxcl.graph.primitives import Spec

_PREFIX = "\0donated\0"
_CACHE = Length("\0cache", least=0)


def donation(names: Iterable[str]) -> dict[str, None]:
    """To add to a call's values."""
    listed = "\0".join(sorted(set(names)))
    return {_PREFIX + listed: None} if listed else {}


def donation_in(values: Iterable[str]) -> str | None:
    return next((name for name in values if name.startswith(_PREFIX)), None)


def donated(values: Collection[str]) -> frozenset[str]:
    marker = donation_in(values)
    return frozenset(marker.removeprefix(_PREFIX).split("\0") if marker else ()).intersection(values)


def lengths(source: Source, specs: Mapping[str, Spec | None]) -> Iterator[tuple[str, int, Length]]:
    """The axes that are sure to vary in a decoder's calls. With symbols from the start, it compiles only twice.

    An axis of new tokens has no symbol when it is 1, which is what gives single tokens a plan of their own.
    """
    given = donated(specs)
    caches = {name: spec for name, spec in specs.items() if spec and name in given and len(spec.shape) > 2}
    totals: set[int | str | None] = set()
    for name, spec in caches.items():
        rank = len(spec.shape)
        empty = [axis for axis, size in enumerate(spec.shape) if size == 0]
        for axis in set(empty or [rank - 2]).intersection(_open(source.ports.get(name), rank)):
            totals.update(port.shape[axis] for port in source.results if port.shape and len(port.shape) == rank)
            yield name, axis, _CACHE
    for name in source.required if caches else ():
        if (other := specs.get(name)) and name not in caches:
            declared = source.ports[name].shape
            for axis in _open(source.ports[name], len(other.shape)):
                label = declared[axis] if declared else None
                # Some exporters leave the results' axes unnamed, or name a mask's length as they do the new tokens'.
                is_total = (label and label in totals) or ("mask" in name and axis == len(other.shape) - 1)
                yield name, axis, Length(str((label or (name, axis), bool(is_total))), least=1 if is_total else 2)


def _open(port: Port | None, rank: int) -> list[int]:
    return open_axes((port and port.shape) or (), rank)
