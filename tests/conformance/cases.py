"""The onnx package's node tests, and running one of them through `onnxcl.backend`."""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import onnxcl

ON_DEVICE, FALLBACK, FAILED = "device", "fallback", "failed"


class Result(NamedTuple):
    outcome: str
    detail: str = ""


def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some expected values overflow on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def run_case(case):
    """A warning is given exactly where `fallback="error"` would refuse, so one run tells both outcomes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            prepared = onnxcl.backend.prepare(case.model, fallback="warn")
            for inputs, expected in case.data_sets:
                _compare(prepared.run(_values(inputs)), _values(expected), case)
        except Exception as error:
            return Result(FAILED, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    fallen = [str(warning.message) for warning in caught if warning.category is onnxcl.FallbackWarning]
    return Result(FALLBACK, fallen[0]) if fallen else Result(ON_DEVICE)


def _values(items):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def _compare(actual, expected, case):
    """ONNX's own comparison, tensor by tensor: left to itself it overlooks a sequence's length and its shapes."""
    if isinstance(expected, list):
        assert isinstance(actual, list | tuple), f"a {type(actual).__name__} instead of a sequence"
        assert len(actual) == len(expected), f"{len(actual)} values instead of {len(expected)}"
        for ours, theirs in zip(actual, expected, strict=True):
            _compare(ours, theirs, case)
    elif expected is None:
        assert actual is None, "a value instead of an empty optional"
    else:
        assert isinstance(actual, np.ndarray), f"a {type(actual).__name__} instead of a tensor"
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)
