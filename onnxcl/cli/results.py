"""What `run` prints."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from onnxcl.cli.terminal import show, show_table
from onnxcl.data.labels import Answer, find_scores, name_outputs, top_answers
from onnxcl.data.tensor_files import portable
from onnxcl.errors import InputError
from onnxcl.inference.batches import Results

_ITEMS = 5  # shown of a sequence


def rank(
    results: Results, labels: Path | None, top: int | None, metadata: Mapping[str, str]
) -> list[list[Answer]] | None:
    """Each sample's best classes, if they were asked for or the model classifies images."""
    scores = find_scores(results.outputs)
    if scores is None or (results.paths and len(scores) != len(results.paths)):
        if labels or top:
            raise InputError("--labels and --top need an output of shape (batch, classes). Leave them out.")
        return None
    if not (labels or top or results.paths):
        return None
    names = name_outputs(labels, metadata, scores.shape[1])
    return top_answers(scores, top or (5 if len(scores) == 1 else 1), names)


def show_results(results: Results, answers: list[list[Answer]] | None, device: str) -> None:
    for name, value in results.outputs.items():
        _show_value(repr(name), value, with_contents=answers is None or len(results.outputs) > 1)
    if answers is not None:
        rows: list[tuple[object, ...]] = [("image" if results.paths else "sample", "class", "score", "")]
        for sample, best in zip(results.paths or range(len(answers)), answers, strict=True):
            for place, answer in enumerate(best):
                rows.append((sample if place == 0 else "", answer.index, f"{answer.score:.4g}", answer.label or ""))
        show_table(rows)
    show(f"first call {results.first_seconds * 1e3:.2f} ms, warm call {results.warm_seconds * 1e3:.2f} ms on {device}")


def result_fields(results: Results, answers: list[list[Answer]] | None, device: str) -> dict[str, Any]:
    return {
        "device": device,
        "outputs": {name: _value_fields(value) for name, value in results.outputs.items()},
        "images": list(map(str, results.paths)),
        "top": None if answers is None else [list(map(asdict, best)) for best in answers],
        "first_call_seconds": results.first_seconds,
        "warm_call_seconds": results.warm_seconds,
    }


def _show_value(name: str, value: Any, *, with_contents: bool) -> None:
    if isinstance(value, list):
        show(f"{name}: a sequence of {len(value)}")
        for n, item in enumerate(value[:_ITEMS]):
            _show_value(f"{name}[{n}]", item, with_contents=with_contents)
    elif isinstance(value, np.ndarray):
        show(f"{name}: {value.dtype} {value.shape}")
        if with_contents:
            show(np.array2string(portable(value), precision=6, threshold=64, edgeitems=3 if value.ndim < 3 else 2))
    else:
        show(f"{name}: {value!r}")


def _value_fields(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_value_fields, value))
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": value.shape, "values": portable(value).tolist()}
    return value
