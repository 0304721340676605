"""A matrix's cells in order, from where an earlier run stopped."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxcl.bench import machine
from onnxcl.bench.catalogue import path_of
from onnxcl.bench.matrix.cell import run_cell
from onnxcl.bench.matrix.file import Cell
from onnxcl.bench.results import Results, now, read_results
from onnxcl.errors import InputError
from onnxcl.runtime.opencl.device import devices
from onnxcl.storage.weight_files import weight_file


def start(cells: Sequence[Cell], output: Path) -> Results:
    """What `output` holds, if that is an unfinished run of these cells. Finished results are measured afresh."""
    first, *more = _hardware(cells).values()
    fresh = Results(now(), first, machine.versions(), _settings(cells), more_hardware=tuple(more), remaining=len(cells))
    if not output.exists() or not output.stat().st_size:
        return fresh
    earlier = read_results(output)  # it refuses any other file, since a slip of -o must not cost the matrix or a model
    if not earlier.remaining:
        return fresh
    changes = []
    for old, new in zip(earlier.devices.values(), fresh.devices.values(), strict=False):
        changes += machine.differences(old, new)
    changes += machine.changes(earlier.versions, fresh.versions)
    if earlier.settings.get("cells") != fresh.settings["cells"]:
        changes.append("the matrix is another")
    elif earlier.settings.get("files") != fresh.settings["files"]:
        changes.append("a model's file has changed")
    if changes:
        raise InputError(
            f"'{output}' holds an unfinished run that cannot go on: {'; '.join(changes)}. "
            "Delete it to start again, or name another file with -o."
        )
    return earlier


def resume(cells: Sequence[Cell], results: Results) -> Iterator[Results]:
    """The results so far, after each cell."""
    labels = {number: facts["label"] for number, facts in _hardware(cells).items()}
    for cell in cells[len(results.cases) :]:
        case, versions = run_cell(cell)
        # Only a cell's own process loads its peers, so `start` could not check theirs.
        if changes := machine.changes(results.versions, versions):
            raise InputError(f"The run cannot go on: {'; '.join(changes)}. Delete its results to start again.")
        cases = (*results.cases, replace(case, device=labels[cell.device]))
        results = replace(
            results, versions={**results.versions, **versions}, cases=cases, remaining=len(cells) - len(cases)
        )
        yield results


def _hardware(cells: Sequence[Cell]) -> dict[int, dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    for number in dict.fromkeys(cell.device for cell in cells):
        facts = machine.hardware(devices()[number])
        if any(other["label"] == facts["label"] for other in found.values()):  # two cards of one kind
            facts["label"] += f" #{number}"
        found[number] = facts
    return found


def _settings(cells: Sequence[Cell]) -> dict[str, Any]:
    """What decides the results, as JSON gives it back. The time limit may be raised, and the folder moved."""
    listed = [{k: v for k, v in asdict(cell).items() if k not in ("time_limit", "source")} for cell in cells]
    paths = {cell.model: Path(path) for cell in cells if (path := path_of(cell.source))}
    return {"cells": json.loads(json.dumps(listed)), "files": {name: _digest(path) for name, path in paths.items()}}


def _weight_files(path: Path) -> list[Path]:
    """The external data of an ONNX file. Whatever is wrong with the model is for its cell to report."""
    try:
        tensors = onnx.load(path, load_external_data=False).graph.initializer if path.suffix.lower() == ".onnx" else ()
        locations = {entry.value for x in tensors for entry in x.external_data if entry.key == "location"}
        return [weight_file(path, location) for location in sorted(locations)]
    except (OSError, DecodeError, ValueError):
        return []


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for name in filter(Path.is_file, [path, *sorted(path.rglob("*")), *_weight_files(path)]):
        with name.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
