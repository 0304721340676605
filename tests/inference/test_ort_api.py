"""These fail when onnxruntime gains an option or a method. Decide what it means for a result, and list it."""

import inspect
import re
from fnmatch import fnmatchcase
from pathlib import Path

import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from onnxcl.bridges.onnxruntime.binding import HostBinding
from onnxcl.bridges.onnxruntime.patch import PatchedSession
from onnxcl.inference import ort_api


def unlisted(names, table):
    return sorted(name for name in names if not any(fnmatchcase(name, pattern) for pattern in table))


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def parameters(function):
    return [(x.name, x.default) for x in inspect.signature(function).parameters.values() if x.kind != x.VAR_KEYWORD]


@pytest.mark.parametrize(
    ("theirs", "table"),
    [
        (Original, ort_api.SESSION),
        (onnxruntime.IOBinding, ort_api.IO_BINDING),
        (onnxruntime.SessionOptions, ort_api.SESSION_OPTIONS),
        (onnxruntime.RunOptions, ort_api.RUN_OPTIONS),
    ],
)
def test_every_method_and_option_has_a_treatment(theirs, table):
    assert unlisted(public(theirs), table) == []


def test_every_function_and_class_has_a_treatment():
    assert unlisted([x for x in public(onnxruntime) if callable(getattr(onnxruntime, x))], ort_api.MODULE) == []


def test_every_keyword_of_the_constructor_has_a_treatment():
    keywords = re.findall(r"""kwargs(?:\.\w+\(|\[)["'](\w+)""", inspect.getsource(Original))
    assert {*keywords, *(name for name, _ in parameters(Original))} == set(ort_api.CONSTRUCTOR)


def test_every_config_key_has_a_treatment():
    """Python has no list of them, so this takes those that stand as strings in onnxruntime's library."""
    key = rb"\0((?:session|run|ep|optimization|memory|mlas)\.[a-z0-9_.]+)(?=\0)"
    keys = {found.decode() for found in re.findall(key, Path(native.__file__).read_bytes())}
    cut_short = {key for key in keys if ort_api.WEIGHTS_FOLDER.startswith(key)}  # by the C++ compiler
    assert "session.load_model_format" in keys and unlisted(keys - cut_short, ort_api.CONFIG) == []


@pytest.mark.parametrize(
    ("theirs", "ours", "table"),
    [(Original, PatchedSession, ort_api.SESSION), (onnxruntime.IOBinding, HostBinding, ort_api.IO_BINDING)],
)
def test_our_methods_take_what_onnxruntimes_take(theirs, ours, table):
    for name in public(theirs):
        if table[name] in (ort_api.Treatment.HONOURED, ort_api.Treatment.NO_EFFECT):
            assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name)), name
