"""Whatever is translated has been compared with TensorFlow. The slow tests run the whole sweep, and these a slice."""

import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from onnxcl.converters import convert, export
from onnxcl.converters.corrections.trusted import TRUSTED
from onnxcl.converters.handlers.complex_numbers import FORMULAS, LINEAR, MEASURES, PRODUCTS
from onnxcl.converters.handlers.values import translates
from onnxcl.converters.lite.handlers import HANDLERS
from onnxcl.converters.lite.operators import SWEPT
from onnxcl.errors import ConversionError
from tests.converters.sweep import page
from tests.converters.sweep.cases import Cases
from tests.converters.sweep.table import FAMILIES, ROWS
from tests.converters.sweep.verdicts import judge

SLICE = 4  # every so many rows
ON_DEVICE = 24  # the others go there only if onnxruntime disagrees with TensorFlow


def test_every_operation_that_is_translated_has_a_row():
    translated = {*HANDLERS, *TRUSTED, *FORMULAS, *(f"TFL_{name}" for name in SWEPT)}
    assert translated - {name for row in ROWS for name in row.operations} == set()


def test_every_operation_that_takes_complex_numbers_has_a_row_with_them():
    swept = {name for row in FAMILIES["signal"] for name in row.operations}
    assert {name for name in (*LINEAR, *MEASURES, *PRODUCTS, *FORMULAS) if not name.startswith("TFL_")} - swept == set()


def test_the_page_is_current():
    assert page.PAGE.read_text(encoding="utf-8") == page.render(), "run: python -m tests.converters.sweep.page"


@pytest.mark.parametrize("number", range(0, len(ROWS), SLICE), ids=lambda number: ROWS[number].name)
def test_a_case_gives_tensorflow_s_results(number):
    *_, case = islice(Cases(ROWS[number]), 2)
    assert judge(ROWS[number], case, quick=number % ON_DEVICE > 0) is None, case.form


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_case_gives_tensorflow_s_results(family):
    """In a process of its own, since TensorFlow keeps the memory of every function that it has traced."""
    command = [sys.executable, "-m", "tests.converters.sweep", family]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]


def test_the_sweep_finds_a_translation_that_is_right_only_on_gentle_values(monkeypatch):
    monkeypatch.setitem(HANDLERS, "Greater", None)
    translates("Greater")(lambda x, y: x.cast(np.float32) > y.cast(np.float32))
    row = next(row for row in ROWS if row.name == "Greater")
    faults = (judge(row, case, quick=True) for case in Cases(row) if "int" in case.form.T)
    assert next(filter(None, faults)).kind == "wrong"


def boxes(x):
    return tf.cast(tf.image.sample_distorted_bounding_box([9, 9, 3], tf.reshape(x, [1, 1, 4]))[0][0], x.dtype) + x


REFUSED = {
    "Digamma": tf.math.digamma,
    "SampleDistortedBoundingBoxV2": boxes,  # tf2onnx offers a translation
    "Tanh.*complex": lambda x: tf.abs(tf.tanh(tf.complex(x, x))),
    "TensorListFromTensor.*complex": lambda x: tf.map_fn(tf.abs, tf.complex(x, x), fn_output_signature=x.dtype),
    "While.*complex": lambda x: tf.abs(tf.map_fn(lambda y: tf.complex(y, y), x, fn_output_signature=tf.complex64)),
    "Roll.*constant": lambda x: tf.reshape(tf.roll(tf.reshape(x, [2, 2]), 1, tf.argmax(x[:2])), [4]),
}


@pytest.mark.parametrize("pattern", REFUSED)
def test_a_branch_that_no_sample_takes_is_refused_before_any_runs(pattern, monkeypatch):
    def rarely(x):
        step = lambda y: [tf.cond(y[0] > 1e6, lambda: REFUSED[pattern](y), lambda: y)]  # noqa: E731
        return tf.while_loop(lambda y: True, step, [x], maximum_iterations=2)

    monkeypatch.setattr(export, "draw_samples", lambda *_: pytest.fail("a sample was run"))
    with pytest.raises(ConversionError, match=pattern):
        convert(tf.function(rarely, input_signature=[tf.TensorSpec([4])], autograph=False))
