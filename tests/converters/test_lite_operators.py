"""What the sweep of TensorFlow Lite's operators does not show: whole models, speed's preconditions and refusals."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import onnxcl
from onnxcl.converters.lite.handlers import HANDLERS
from onnxcl.converters.lite.mediapipe import KERNELS
from onnxcl.converters.lite.operators import SWEPT
from tests.converters.sweep.cases import Cases
from tests.converters.sweep.lite import LiteRow, bias, weights
from tests.converters.sweep.rows import Data, Param
from tests.converters.sweep.table import ROWS


def test_the_operators_that_convert_are_those_with_a_row():
    swept = {name for row in ROWS for name in row.operations if name.startswith("TFL_")}
    assert swept == {f"TFL_{kind}" for kind in SWEPT} | {name for name in HANDLERS if name.startswith("TFL_")}


def test_an_operator_without_a_row_is_refused_by_name():
    row = LiteRow("RANDOM_UNIFORM", shape=Param([2, 3]), types="float32")
    path, _ = next(iter(Cases(row))).source()
    with pytest.raises(onnxcl.ConversionError, match="no ONNX translation for RANDOM_UNIFORM"):
        onnxcl.convert(path)


def test_the_loop_of_a_keras_lstm_collects_its_rows_without_copying_the_array(tmp_path):
    model = keras.Sequential([keras.Input((6, 3), batch_size=2), keras.layers.LSTM(4, return_sequences=True)])
    traced = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec((2, 6, 3)))
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    (path := tmp_path / "lstm.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert())
    export = onnxcl.convert(path)
    (loop,) = (node for node in export.graph.node if node.op_type == "Loop")
    assert not {"Slice", "Concat"} & {node.op_type for node in loop.attribute[0].g.node}
    x = np.random.default_rng(0).standard_normal((2, 6, 3), np.float32)
    (y,) = onnxcl.InferenceSession(export, fallback="error").run(None, {"x": x})
    np.testing.assert_allclose(y, model(x), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The model keeps state")
def test_a_plain_fused_lstm_becomes_the_operator_of_onnx():
    row = next(row for row in ROWS if row.name == "TFL_UNIDIRECTIONAL_SEQUENCE_LSTM")
    path, _ = next(iter(Cases(row))).source()
    assert "LSTM" in {node.op_type for node in onnxcl.convert(path).graph.node}


@pytest.mark.parametrize("padding", [1, 2])
def test_the_stand_in_for_mediapipes_transposed_convolution_agrees_with_xnnpack(padding):
    options = {"padding": padding, "stride_w": 2, "stride_h": 2}
    operands = {"x": Data("2 3 4 2"), "kernel": weights("3 4 3 2"), "offset": bias("3")}
    row = LiteRow("Convolution2DTransposeBias", **operands, custom="struct", options=options, types="float32")
    case = next(iter(Cases(row)))
    interpreter = tf.lite.Interpreter(model_content=case.source()[0].read_bytes())
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, case.feeds[0].inputs[0])
    interpreter.invoke()
    np.testing.assert_allclose(case.feeds[0].answers[0][0], interpreter.get_tensor(3), atol=1e-5)


def test_mediapipes_indices_count_along_the_rows_of_a_window():
    options = np.array([1, 2, 2, 2, 2, 0], "<i4").tobytes()
    x = np.array([[1, 5, 0, 0], [2, 3, 7, 0]], np.float32).reshape(1, 2, 4, 1)
    best, places = KERNELS["MaxPoolingWithArgmax2D"](options, x)
    np.testing.assert_allclose([best.ravel(), places.ravel()], [[5, 7], [1.1, 2.1]])
    (spread,) = KERNELS["MaxUnpooling2D"](options, best, places)
    assert spread.reshape(2, 4).tolist() == [[0, 5, 0, 0], [0, 0, 7, 0]]
