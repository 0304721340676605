"""The keys under which onnxcl records things in an ONNX file, or in a Keras file's metadata.json."""

import json
from collections.abc import Sequence

PREPROCESS = "onnxcl.preprocess"  # of a model: what is done to its images, as a mode's name or a JSON object
UNKNOWN = "unknown"  # as its value: the model was trained on arrays that had been scaled already
CLASSES = "onnxcl.classes"  # of a model: their names, as a JSON list
STATE = "onnxcl.state"  # of a model whose source keeps state from one call to the next
RESET = "reset"  # as its value: every run starts from the initial state
STOP_GRADIENT = "onnxcl.stop_gradient"  # of a node: no gradient passes through it


def entries(classes: Sequence[str] | None, preprocess: str | None) -> dict[str, str]:
    """The metadata that records a model's classes and preprocessing, where they are known."""
    names = None if classes is None else json.dumps(list(map(str, classes)))
    return {key: value for key, value in ((CLASSES, names), (PREPROCESS, preprocess)) if value is not None}
