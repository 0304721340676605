"""One kernel's text in the making: its arguments, its index arithmetic, and the template around them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from string import digits
from typing import Any, NamedTuple, TypeAlias

import jinja2

from onnxcl.codegen.group import Group, Setting, buffer_size
from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Atom, Call, Dim, Symbol, polynomial_text, product, proven, terms
from onnxcl.graph.dtypes import DType, byte_float
from onnxcl.graph.indexing import axis_groups, reach
from onnxcl.graph.quantized import Words
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Reshape, View
from onnxcl.plan.target import Target

_INT_LIMIT = 2**31 - 2**20  # with room for a tile or a loop step beyond the end
_LONG_LIMIT = 2**56
_LOCAL_ALIGNMENT = 32  # bytes
_C_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}


class Fault(NamedTuple):
    """The flag that a Gather sets when an index is out of range."""

    gather: Tensor


@dataclass(frozen=True, eq=False)
class Workspace:
    """Words that only the kernel's own work-groups exchange. Without a size, the counters, which it must leave zero."""

    words: Dim | None


class Bytes:
    """An argument of a kernel that several launches share, each with a tensor of any type in its place."""


COUNTERS = Workspace(None)
Argument: TypeAlias = Tensor | Fault | Workspace | Bytes


@dataclass(frozen=True)
class Rendered:
    name: str
    source: str
    arguments: tuple[Argument | None, ...]  # None is the buffer of sizes
    groups: Dim
    group_size: int
    elastic: bool
    local_bytes: int
    has_barrier: bool
    sub_group_size: int  # that it counts on, or 0
    as_function: Callable[..., str]  # the same as a function called $name, for another kernel to call. See `render`
    stages: Sequence[Sequence[Argument | None]] = ()  # the arguments of its parts, if each ends before the next begins
    in_bytes: int = 0  # how many of the first arguments are `Bytes`


class Kernel:
    def __init__(self, group: Group, setting: Setting, *, is_trial: bool = False) -> None:
        """A trial only finds out how a walk would fare, and its text is thrown away."""
        self.is_trial = is_trial
        self.group, self.target, self.sizes, self.storage = group, setting.target, setting.sizes, setting.storage
        self.arguments: dict[Argument, str] = {}
        self.locals: list[dict[str, Any]] = []
        self.local_bytes = 0
        self.used_sizes: set[str] = set()
        self.split_loads = self.split_stores = 0  # vector accesses that had to go lane by lane
        self.strided_reads: list[Dim] = []  # the offsets of those loads that only stride through memory
        self.magnitudes: set[Dim] = set()  # that its index arithmetic can reach
        self.divided: set[str] = set()  # the symbols that stand in a division

    def pointer(self, argument: Argument) -> str:
        prefix = "words"
        if isinstance(argument, Tensor) and isinstance(argument.op, Words):
            return f"((global const uint *){self.pointer(argument.inputs[0])})"
        if isinstance(argument, Tensor):
            argument = self.group.overwrites.get(argument, argument)
            prefix = "y" if argument in self.group.outputs else "x"
        return self.arguments.setdefault(argument, f"{prefix}{len(self.arguments)}")

    def c_type(self, argument: Argument | None) -> str:
        """What it points to. None is the buffer of sizes."""
        if isinstance(argument, Tensor):
            return self.storage(argument).storage
        return {Bytes: "uchar", type(None): "uint"}.get(type(argument), "int")

    def local(self, c_type: str, name: str, count: int) -> str:
        """Declare an array in local memory. The frame does that, since a function's is part of its caller's."""
        self.locals.append({"type": c_type, "name": name, "count": count, "start": self.local_bytes // 16})
        self.local_bytes += math.ceil(count * size_of(c_type) / _LOCAL_ALIGNMENT) * _LOCAL_ALIGNMENT
        return ""

    def text(self, value: Dim, cast: str = "") -> str:
        """An index or a size in C. `cast` goes before each symbol."""

        def name(atom: Atom) -> str:
            if isinstance(atom, Symbol):
                if atom.hint is not None:  # a size, and no index
                    self.used_sizes.add(atom.key)
                return cast + atom.key
            assert isinstance(atom, Call)
            a, b = self.text(atom.a, cast), self.text(atom.b, cast)
            if atom.operation == "bits":
                return f"(({cast.strip('()') or 'idx'})(8 * sizeof(widest) - clz((widest)MAX({a}, 0))))"
            if atom.operation in ("min", "max"):
                return f"{atom.operation.upper()}({a}, {b})"
            self.divided |= atom.names
            floor = "" if proven(atom.a) and not cast else "FLOOR_"
            return f"{floor}{'QUO' if atom.operation == '//' else 'REM'}({a}, {b})"

        if not cast and not self.is_trial:
            self.magnitudes.update(2 * abs(factor) for factor in terms(value).values())
            self.magnitudes.add(reach(value - terms(value).get((), 0)) + _rounded_up(terms(value).get((), 0)))
        return polynomial_text(value, name)

    def render(self, template: str, groups: Dim, group_size: int, **variables: Any) -> Rendered:
        """Fill in a template of kernels/. Groups that differ only in their arguments get the same name.

        `functions` go before the kernel. `sub_group_size` is demanded where a compiler allows that.
        With `is_bundled`, nothing that the launch writes is read in it.
        """
        body = _template(f"{template}.cl").render(c=self.text, local=self.local, target=self.target, **variables)
        arguments = [
            {"name": name, "type": self.c_type(x), "const": name[0] == "x"} for x, name in self.arguments.items()
        ]
        sizes = [(name, number) for number, name in enumerate(self.sizes) if name in self.used_sizes]
        if sizes:
            arguments.append({"name": "sizes", "type": "uint", "const": True})
        framed = partial(
            _template("common/kernel.cl").render,
            body=body,
            functions=variables.get("functions", ""),
            is_bundled=variables.get("is_bundled", False),
            sub_group_size=variables.get("sub_group_size", 0),
            arguments=arguments,
            sizes=sizes,
            locals=self.locals,
            in_loop=self.group.loop is not None,
            group_size=group_size,
            index=self._index_type(),
            target=self.target,
        )
        source = framed(is_function=False)
        name = f"{template.partition('/')[2]}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
        return Rendered(
            name=name,
            source=_indented(source.replace("$name", name)),
            arguments=(*self.arguments, None) if sizes else tuple(self.arguments),
            groups=groups,
            group_size=group_size,
            elastic=self.target.backend == "cpu",
            local_bytes=self.local_bytes,
            has_barrier="barrier(" in source,
            sub_group_size=variables.get("sub_group_size", 0),
            as_function=partial(framed, is_function=True),
        )

    def _index_type(self) -> str:
        stored = [x for x in self.arguments if isinstance(x, Tensor)]
        extents = [*map(buffer_size, stored), *(extent for x in self.group.nodes for extent in _extents(x))]
        magnitudes = sorted(self.magnitudes.union(extents), key=str)
        if all(magnitude < _INT_LIMIT for magnitude in magnitudes):
            return "int"
        if "long" in self.target.lacking:
            raise UnsupportedError("A tensor has over 2³¹ elements, but the device has no 64-bit integers.")
        if not all(magnitude < _LONG_LIMIT for magnitude in magnitudes):
            raise ModelError("A size, a stride or a padding makes an index beyond 2⁵⁶. Check the model and its inputs.")
        return "long"


def size_of(c_type: str) -> int:
    scalar = c_type.rstrip(digits)
    return _C_BYTES[scalar.removeprefix("u")] * int(c_type.removeprefix(scalar) or 1)


def _rounded_up(number: int) -> int:
    """So that the indices of neighbouring lanes share one guard."""
    return (abs(number) // 2**16 + 1) * 2**16 - 1


def _extents(node: Tensor) -> list[Dim]:
    """The ranges that indices into a node run over. A window over an image is far larger than any of its indices."""
    if isinstance(node.op, Reshape):
        return [product(node.shape[a] for a in axes) for _, axes in axis_groups(node.inputs[0].shape, node.shape)]
    return list(node.shape) if isinstance(node.op, View) else [node.size]


def prelude(target: Target, dtypes: Iterable[DType] = ()) -> str:
    """What every kernel of a program shares. It converts only those of the rare types that are among `dtypes`."""
    byte_floats = {dtype.name: form for dtype in dtypes if (form := byte_float(dtype))}
    return _template("common/prelude.cl").render(target=target, byte_floats=byte_floats)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("onnxcl.kernels", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


def _template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


def _indented(source: str) -> str:
    lines, depth = [], 0
    for line in filter(None, map(str.strip, source.splitlines())):
        lines.append("    " * (depth - 1 if line.startswith("}") else depth) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"
