"""Where a session's model comes from. It is read only if something must be compiled or computed on the host.

Importing onnx and parsing a model take longer than all the rest of a start from the cache.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxcl.engine.feeds import Port
from onnxcl.errors import ModelError
from onnxcl.plan.encoding import decode, encode
from onnxcl.storage import cache, origins
from onnxcl.storage.container import Blocks, Container, is_container
from onnxcl.storage.weight_files import weight_file

if TYPE_CHECKING:
    import onnx

    from onnxcl.importer.model import Model, ModelSource

SAVED_SUFFIX = ".onnxcl"
_LARGE = 2000  # nodes
_COMPILER = (
    "graph",
    "gradients",
    "plan",
    "targets",
    "operators",
    "importer",
    "codegen",
    "compiler",
    "storage",
    "runtime",
    "engine",
    "inference",
    "kernels",
)


class Fallen(NamedTuple):
    """A node that the CPU computes."""

    op_type: str
    label: str
    reason: str

    @classmethod
    def of(cls, model: Model, number: int, reason: str) -> Fallen:
        return cls(model.nodes[number].op_type, model.label(number), reason)


class Source:
    """A model or a subgraph, and what a session needs to know of it before anything is compiled."""

    def __init__(self, model: Model | Callable[[], Model], facts: dict[str, Any] | None = None) -> None:
        """A function that reads the model comes with the `facts` of an earlier Source."""
        self._model, self._lock = model, threading.Lock()
        self._facts = facts = facts or _facts(self.model)
        self.ports = {port.name: port for port in map(Port.restored, facts["ports"])}
        self.required: list[str] = list(facts["required"])
        self.outputs: list[str] = list(facts["outputs"])
        self.computed: frozenset[str] = facts["computed"]  # the outputs that are neither inputs nor weights
        self.metadata: dict[str, Any] = facts["metadata"]
        self.is_large: bool = facts["is_large"]  # and so too slow to compile twice
        self.identity: str | None = None  # a digest of the model, if it came from a file or from bytes
        self.saved: Container | None = None  # the file that `save` wrote, if it came from one
        self.place = ""  # a subgraph's way from the whole model

    @property
    def model(self) -> Model:
        with self._lock:
            if callable(self._model):
                self._model = self._model()
            return self._model

    @cached_property
    def owner(self) -> str:
        """What its entries in the cache belong to. It is empty if there are none.

        A ModelProto has paid for onnx already, so only a large one gains by the cache.
        """
        if self.identity is not None or not self.is_large:
            return self.identity or ""
        origins.claim_for_a_week(digest := _proto_digest(self.model))
        return digest

    @cached_property
    def results(self) -> list[Port]:
        """The outputs, with what shape inference adds to their declarations."""
        if "results" in self._facts:
            return list(map(Port.restored, self._facts["results"]))
        return list(map(Port, self.model.inferred_outputs))

    @cached_property
    def without_lowering(self) -> list[Fallen]:
        if "fallen" in self._facts:
            return [Fallen(*node) for node in self._facts["fallen"]]
        from onnxcl.importer.lower import NO_LOWERING, without_lowering

        return [Fallen.of(*node, NO_LOWERING) for node in without_lowering(self.model)]

    def facts(self) -> Any:
        """As JSON."""
        results, fallen = tuple(port.facts() for port in self.results), tuple(map(tuple, self.without_lowering))
        return encode(self._facts | {"results": results, "fallen": fallen})

    def body(self, number: int, attribute: str) -> Source:
        body = Source(self.model.bodies[number][attribute])
        body.identity, body.saved, body.place = self.identity, self.saved, f"{self.place}/{number}.{attribute}"
        return body


def open_source(given: ModelSource) -> Source:
    source = _open(given)
    origins.sweep()  # afterwards, so that a model that has only moved keeps its entries
    return source


def _open(given: ModelSource) -> Source:
    if isinstance(given, bytes | str | os.PathLike):
        with suppress(OSError):  # reading the model will say what is wrong
            if is_container(given):
                source = _from_saved(Container(given), is_trusted=_is_named_saved(given))
                if source.identity is not None and not isinstance(given, bytes):
                    origins.claim_for_files(source.identity, Path(given))
                return source
            if isinstance(given, bytes):
                return _from_bytes(given)
            if Path(given).is_file():
                return _from_file(given)
    elif hasattr(given, "CopyFrom"):  # compiling reads it later, by when the caller may have edited it
        original, given = given, type(given)()
        given.CopyFrom(original)
    return Source(_parsed(given))


def _is_named_saved(given: bytes | str | os.PathLike[str]) -> bool:
    return not isinstance(given, bytes) and Path(given).suffix.lower() == SAVED_SUFFIX


def _from_saved(saved: Container, is_trusted: bool) -> Source:
    """Only the model itself is taken from a file that another version of onnxcl wrote.

    Nor is more taken from one that passes for an ONNX model: its plans are native code, and its identity is a key to
    other models' plans in the cache.
    """
    saved.verify()
    contents = saved.contents
    if isinstance(contents, str):
        raise ModelError("This file is a part of onnxcl's cache. Pass an .onnx file, or one from `onnxcl compile`.")
    if not is_trusted:
        warnings.warn(
            f"This is a saved session, whose native code runs only from a file named *{SAVED_SUFFIX}. "
            "Compiling from the model inside it. If you trust it, open it under such a name.",
            stacklevel=5,
        )
        return Source(_parsed(saved))
    if not isinstance(contents, dict) or not all(type(contents.get(key)) is str for key in ("compiler", "identity")):
        raise saved.damaged()
    is_ours = contents["compiler"] == compiler_digest()
    source = Source(lambda: _parsed(saved), decode(contents["facts"]) if is_ours else None)
    source.identity, source.saved = contents["identity"], saved if is_ours else None
    return source


def _from_bytes(data: bytes) -> Source:
    origins.claim_for_a_week(identity := hashlib.sha256(data).hexdigest())
    known = cache.load("plans", key := f"facts {compiler_digest()}", identity)
    source = Source(lambda: _parsed(data), decode(json.loads(known)) if known else None)
    if not known:
        cache.store("plans", key, json.dumps(source.facts()).encode(), identity)
    source.identity = identity
    return source


def _from_file(given: str | os.PathLike[str]) -> Source:
    """The cache holds a copy of the model too, so that a session outlives whatever is later done to its file."""
    path = Path(given).absolute()
    digest = cache.file_digest(path)
    if listed := cache.load("digests", f"locations {digest}"):
        with suppress(ValueError):  # the same model in another folder may lack its weights, which reading it will say
            weights = [weight_file(path, location) for location in json.loads(listed)]
            identity = digest_of(digest, *map(cache.file_digest, weights))
            known = cache.load("plans", f"facts {compiler_digest()}", identity)
            if known and (copy := cache.load_blocks("models", "", identity)) is not None:
                origins.claim_for_files(identity, path, weights)
                source = Source(partial(_read_later, path, identity, copy), decode(json.loads(known)))
                source.identity = identity
                return source

    from onnxcl.importer.model import Model, external_bytes
    from onnxcl.importer.protos import model_blocks

    proto, files, digests = _outline(given, digest)
    identity = digest_of(*digests)
    copy = None
    if cache.has_room_for(sum(file.stat().st_size for file in (path, *files.values()))):
        origins.claim_for_files(identity, path, files.values())

        def blocks() -> Blocks:
            yield from model_blocks(proto, partial(external_bytes, path=Path(given)))
            if not _is_steady(given, files, digests):  # what was read must not be stored as something else
                raise OSError("the model changed while it was read")

        cache.discard("models", "", identity)
        cache.store_blocks("models", "", blocks(), identity)
        copy = cache.load_blocks("models", "", identity)
    if copy is None:
        proto = _filled(proto, given)
        if not _is_steady(given, files, digests):
            return Source(Model(given))  # its weights may have moved within the file
        source = Source(Model(proto))
        source.identity = identity
        origins.claim_for_files(identity, path, files.values())
        return source
    try:
        source = Source(Model(copy))
    except ModelError:
        cache.discard("models", "", identity)
        raise
    source.identity = identity
    cache.store("plans", f"facts {compiler_digest()}", json.dumps(source.facts()).encode(), identity)
    cache.store("digests", f"locations {digest}", json.dumps(list(files)).encode())
    return source


def _outline(given: str | os.PathLike[str], digest: str) -> tuple[onnx.ModelProto, dict[str, Path], list[str]]:
    """A model whose own file had `digest`, without its large weights; any other files that hold those, by their
    locations; and the digests of all files."""
    from onnxcl.importer.model import read_proto

    files: dict[str, Path] = {}
    digests = [digest]

    def note(location: str, file: Path) -> None:
        if location not in files:
            files[location] = file
            digests.append(cache.file_digest(file))

    return read_proto(given, note, leaves_weights=True), files, digests


def _filled(proto: onnx.ModelProto, given: str | os.PathLike[str]) -> onnx.ModelProto:
    from onnxcl.importer.model import load_external
    from onnxcl.importer.protos import tensors_in

    for tensor in tensors_in(proto):
        if tensor.data_location == tensor.EXTERNAL:
            load_external(tensor, Path(given))
    return proto


def _is_steady(given: str | os.PathLike[str], files: dict[str, Path], digests: list[str]) -> bool:
    return digests == [cache.file_digest(file) for file in (Path(given), *files.values())]


def _read_later(path: Path, identity: str, copy: Container) -> Model:
    from onnxcl.importer.model import Model

    with suppress(ModelError):
        copy.verify()
        return Model(copy)
    cache.discard("models", "", identity)
    with suppress(OSError, ModelError):
        proto, files, digests = _outline(path, cache.file_digest(path))
        model = Model(_filled(proto, path))
        if digest_of(*digests) == identity and _is_steady(path, files, digests):
            return model
    raise ModelError(f"{str(path)!r} has changed since this session opened it. Make a new session.")


def _parsed(given: ModelSource | Container) -> Model:
    from onnxcl.importer.model import Model
    from onnxcl.importer.protos import model_from

    return Model(model_from(given) if isinstance(given, Container) else given)


def _facts(model: Model) -> dict[str, Any]:
    proto, outputs = model.outline, tuple(value.name for value in model.outputs)
    return {
        "ports": tuple(Port(value).facts() for value in model.graph.input),
        "required": tuple(value.name for value in model.inputs),
        "outputs": outputs,
        "computed": frozenset(name for name in outputs if name in model.producers),
        "is_large": len(model.nodes) >= _LARGE,
        "metadata": {
            "producer_name": proto.producer_name,
            "graph_name": proto.graph.name,
            "graph_description": proto.graph.doc_string,
            "domain": proto.domain,
            "description": proto.doc_string,
            "version": proto.model_version if proto.HasField("model_version") else 2**63 - 1,  # as in onnxruntime
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        },
    }


def _proto_digest(model: Model) -> str:
    from onnxcl.importer.protos import model_blocks

    return digest_of(*(hashlib.sha256(block).hexdigest() for _, block in model_blocks(model.proto)))


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(encode(parts)).encode()).hexdigest()


@lru_cache(1)
def compiler_digest() -> str:
    """Of the compiler's own text, so that no plan outlives a change to it. None of it is imported for that."""

    digest = hashlib.sha256()
    for name in _COMPILER:
        spec = find_spec(f"onnxcl.{name}")
        assert spec is not None and spec.origin is not None
        for path in sorted(x for x in Path(spec.origin).parent.rglob("*") if x.suffix in (".py", ".cl")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
