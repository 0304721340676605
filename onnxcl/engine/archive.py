"""Compiled stages on disk, in the cache or in a saved model, so that the next process neither lowers nor renders."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from onnxcl.engine.source import SAVED_SUFFIX, Source, compiler_digest, digest_of
from onnxcl.errors import DeviceError, InputError, ModelError
from onnxcl.graph.dtypes import Data
from onnxcl.plan.encoding import decode, encode
from onnxcl.plan.plan import Plan
from onnxcl.plan.signature import Signature
from onnxcl.plan.target import Target
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.program import Binary, instruction_sets
from onnxcl.storage import cache, origins
from onnxcl.storage.container import Blocks, Container, evict, write_container
from onnxcl.storage.writing import writing

_PLANS = 8  # in the cache, for each stage
_HEAVY = 2**16  # bytes. Plans for other sizes seldom differ in such weights, so those have a file of their own
_BULKY = 2**27  # bytes


class Compiled(NamedTuple):
    signature: Signature
    executable: Executable
    details: dict[str, Any]  # plain data about the stage


class Stored(NamedTuple):
    plan: Plan
    details: dict[str, Any]
    digests: tuple[str, ...]  # of the plan's weights
    binaries: Sequence[Binary] = ()


class Offer(NamedTuple):
    """A stored plan that has not been read yet."""

    signature: Signature
    key: str
    is_saved: bool  # rather than cached
    is_pinned: bool = False  # whether it lacks symbols because they would have made its expressions too long


class Archive:
    """Entries are keyed by the model, the device and the compiler's own source, so none outlives a change to them."""

    def __init__(self, source: Source, context: Context, target: Target) -> None:
        self._source, self._target = source, target
        self._packs: set[tuple[str, ...]] = set()  # the files of weights that its plans have used, by their digests
        # A CPU uses weights where they lie, so its next plan need neither map nor check the last one's files again.
        self._keeps_files = context.shares_memory
        self._files: dict[tuple[str, ...], Container | None] = {}
        self._writer: threading.Thread | None = None
        # A plan may name one of a CPU's instructions, which would end the process on a namesake that lacks it.
        self._driver = (*context.driver, instruction_sets() if context.device.kind == "cpu" else "")

    def offers(self, names: frozenset[str]) -> Iterator[Offer]:
        """For the stage that starts from the values `names`."""
        if (saved := self._source.saved) is not None:
            stage = self._saved_stage(names)
            for key, entry in saved.contents["plans"].items():
                if entry["stage"] == stage:
                    yield Offer(decode(entry["signature"]), key, True)
        for signature, key, is_pinned in self._cached(names):
            yield Offer(signature, key, False, is_pinned)

    def load(self, offer: Offer) -> Stored | None:
        if offer.is_saved:
            saved = self._source.saved
            assert saved is not None
            entry = saved.contents["plans"][offer.key]
            plan, details, specs = decode(json.loads(saved.read(offer.key).tobytes()))
            binaries = [Binary(a, tuple(b), saved.read(name).tobytes()) for a, b, name in entry["binaries"]]
            return _stored(plan, details, specs, {spec[0]: saved.read(spec[0]) for spec in specs}, binaries)
        if not (text := cache.load("plans", offer.key, owner := self._source.owner)):
            return None
        (plan, details, specs), packs = decode(json.loads(text))
        blocks: dict[str, Data] = {}
        wanted = {spec[0] for spec in specs}
        files = {x: self._files.get(x) or cache.load_blocks("weights", digest_of(x), owner) for x in packs}
        for digests, pack in files.items():
            if pack is None:
                return None
            try:
                blocks |= {digest: pack.view(digest) for digest in wanted.intersection(digests)}
            except (OSError, ModelError):
                cache.discard("weights", digest_of(digests), owner)
                return None
        self._packs.update(packs)
        self._files = files if self._keeps_files else {}
        return _stored(plan, details, specs, blocks)

    def store(self, compiled: Compiled) -> None:
        """Many weights take long to write, so a thread does that while the call goes on. Python waits for it to end."""
        size = sum(data.nbytes for data in compiled.executable.plan.weights)
        if not self._source.owner or not cache.has_room_for(size):
            return
        earlier = self._writer

        def write() -> None:
            if earlier is not None:
                earlier.join()
            with suppress(DeviceError):  # it was reset meanwhile
                self._store(compiled)

        if size < _BULKY:
            write()
            return
        self._writer = threading.Thread(target=write, name="onnxcl-store")
        try:
            self._writer.start()
        except RuntimeError:  # Python is exiting, or the process may have no more threads
            self._writer = None
            write()

    def finish(self) -> None:
        self._files = {}
        if self._writer is not None:
            self._writer.join()

    def _store(self, compiled: Compiled) -> None:
        (signature, executable, details), owner = compiled, self._source.owner
        numbers = {digest: number for number, digest in enumerate(executable.digests)}
        # The plans of a model have most of their weights in common.
        packs = [x for x in sorted(self._packs) if not numbers.keys().isdisjoint(x)]
        packs = [x for x in packs if cache.load_blocks("weights", digest_of(x), owner) is not None]
        missing = set(numbers).difference(*packs)
        heavy = {digest for digest in missing if executable.plan.weights[numbers[digest]].nbytes >= _HEAVY}
        for pack in (tuple(sorted(some)) for some in (heavy, missing - heavy) if some):
            cache.store_blocks("weights", digest_of(pack), _weight_blocks(executable, pack, numbers), owner)
            packs.append(pack)
        self._packs.update(packs)
        names = frozenset(signature.specs)
        key = digest_of(self._setting, names, signature)
        cache.store("plans", key, _text((_record(compiled), tuple(packs))), owner)
        others = [entry for entry in self._cached(names) if entry[1] != key]
        listed = (*others[1 - _PLANS :], (signature, key, details["is_pinned"]))
        cache.store("plans", digest_of(self._setting, names), _text(listed), owner)
        origins.sweep_again()

    def blocks(self, compiled: Compiled, plans: dict[str, Any]) -> Blocks:
        """A stage as part of a saved model. It is entered in `plans`."""
        signature, executable, _ = compiled
        stage = self._saved_stage(frozenset(signature.specs))
        binaries = {hashlib.sha256(binary.code).hexdigest(): binary for binary in executable.binaries()}
        key = digest_of(stage, signature)
        plans[key] = {
            "stage": stage,
            "signature": encode(signature),
            "binaries": [(binary.setting, binary.kernels, name) for name, binary in binaries.items()],
            "blocks": [key, *binaries, *executable.digests],
        }
        yield key, _text(_record(compiled))
        yield from ((name, binary.code) for name, binary in binaries.items())
        yield from ((digest, executable.read_weight(number)) for number, digest in enumerate(executable.digests))

    def _cached(self, names: frozenset[str]) -> Sequence[tuple[Signature, str, bool]]:
        text = self._source.owner and cache.load("plans", digest_of(self._setting, names), self._source.owner)
        return decode(json.loads(text)) if text else ()

    def _saved_stage(self, names: frozenset[str]) -> str:
        """A saved plan also serves the same device where it was not tuned, or has another number of cores."""
        return digest_of(self._source.place, names, replace(self._target, cores=0, tuned={}), self._driver)

    @cached_property
    def _setting(self) -> str:
        return digest_of(compiler_digest(), self._source.place, self._target, self._driver)


def save(path: str | os.PathLike[str], source: Source, stages: Iterable[tuple[Archive, Compiled]]) -> None:
    """The model with `stages`, and with the plans of the file that it came from.

    Any later version of onnxcl reads the model's blocks, "identity" and "compiler". The rest is for this compiler.
    """
    from onnxcl.importer.protos import model_blocks

    plans: dict[str, Any] = {}
    contents = {"compiler": compiler_digest(), "facts": source.facts(), "plans": plans}

    def blocks() -> Blocks:
        digests = []
        for name, block in model_blocks(source.model.proto):
            digests.append(hashlib.sha256(block).hexdigest())
            yield name, block
        contents["identity"] = digest_of(*digests)
        for archive, compiled in stages:
            yield from archive.blocks(compiled, plans)
        if (saved := source.saved) is not None:
            for key, entry in saved.contents["plans"].items():
                if plans.setdefault(key, entry) is entry:
                    yield from ((name, saved.read(name)) for name in entry["blocks"])

    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise InputError(f'A session is saved to the path of a file, such as "model.onnxcl", not {path!r}.')
    if Path(path).suffix.lower() == ".onnx":
        raise InputError(f"A saved session is not an ONNX file. Name it {Path(path).with_suffix(SAVED_SUFFIX).name!r}.")
    with writing(Path(path)) as file:
        write_container(file, blocks(), contents)


def _weight_blocks(executable: Executable, digests: Iterable[str], numbers: dict[str, int]) -> Blocks:
    for digest in digests:
        yield digest, (data := executable.read_weight(numbers[digest]))
        evict(data)


def _record(compiled: Compiled) -> tuple[Any, ...]:
    plan = compiled.executable.plan
    specs = tuple(
        (digest, x.dtype, x.shape) for digest, x in zip(compiled.executable.digests, plan.weights, strict=True)
    )
    return replace(plan, weights=()), compiled.details, specs


def _stored(
    plan: Plan, details: dict[str, Any], specs: Any, blocks: dict[str, Data], binaries: Sequence[Binary] = ()
) -> Stored:
    weights = tuple(blocks[digest].view(dtype).reshape(shape) for digest, dtype, shape in specs)
    return Stored(replace(plan, weights=weights), details, tuple(spec[0] for spec in specs), binaries)


def _text(value: Any) -> bytes:
    return json.dumps(encode(value)).encode()
