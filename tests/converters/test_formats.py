"""Saved formats, and the settings that go with them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from onnxcl import ConversionError, convert
from tests.converters.support import assert_close, normal, on_device, run, shapes, small_model


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_lambda_converts_outside_safe_mode(tmp_path, name):
    keras.Sequential([keras.Input((2,), name="x"), layers.Lambda(lambda x: x * 2, name="y")]).save(tmp_path / name)
    assert run(convert(tmp_path / name, safe_mode=False), x=np.float32([[1, 3]]))["y"].tolist() == [[2, 6]]


class Mixer(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(2)

    def call(self, pair):
        return {"mixed": self.dense(pair["left"]) * pair["right"]}


def test_a_subclassed_model_from_a_file_remembers_its_inputs(tmp_path):
    source, feed = Mixer(), {"left": normal(4, 3), "right": normal(4, 2)}
    expected = source(feed)["mixed"]
    source.save(tmp_path / "m.keras")
    model = convert(tmp_path / "m.keras", custom_objects={"Mixer": Mixer})
    assert shapes(model.graph.input) == {"left": ["batch", 3], "right": ["batch", 2]}
    assert_close(run(model, **feed)["mixed"], expected)


def test_a_layer_of_several_arguments_is_named_by_them():
    class Gate(keras.Layer):
        def call(self, signal, gate, training=None):
            return signal * keras.ops.sigmoid(gate)

    model = convert(Gate(), input_signature=[tf.TensorSpec((None, 1))] * 2)
    assert run(model, signal=np.float32([[6]]), gate=np.float32([[0]])) == {"output": 3}


def test_named_specs_find_their_inputs_in_any_order():
    z, a = keras.Input((None,), name="z"), keras.Input((None,), name="a")
    specs = [tf.TensorSpec((1, 1), name="a"), tf.TensorSpec((1, 2), name="z")]
    for inputs in ([z, a], {"z": z, "a": a}):
        model = convert(keras.Model(inputs, layers.Concatenate(name="y")([z, a])), input_signature=specs)
        assert run(model, z=np.float32([[1, 2]]), a=np.float32([[3]]))["y"].tolist() == [[1, 2, 3]]


def two_signatures(folder):
    module, spec = tf.Module(), tf.TensorSpec((None, 2), name="x")
    module.gain = tf.Variable([3.0, 4.0])
    functions = {"scale": lambda x: {"y": x * module.gain}, "shift": lambda x: {"z": x + module.gain}}
    signatures = {name: tf.function(function).get_concrete_function(spec) for name, function in functions.items()}
    tf.saved_model.save(module, folder, signatures=signatures)
    return folder


@pytest.mark.parametrize("is_lite", [False, True])
def test_a_signature_is_chosen_by_name(tmp_path, is_lite):
    path, x = two_signatures(tmp_path / "saved"), np.float32([[1, 2]] * 2)
    if is_lite:
        content = tf.lite.TFLiteConverter.from_saved_model(str(path)).convert()
        (path := tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(ConversionError, match="Choose among scale, shift"):
        convert(path)
    assert run(convert(path, signature="scale"), x=x)["y"].tolist() == [[3, 8]] * 2
    assert run(convert(path, signature="shift"), x=x)["z"].tolist() == [[4, 6]] * 2


def frozen_graph(path, shape=(None, 2), weight=tf.constant):
    with tf.Graph().as_default() as graph, tf.device("/GPU:0"):
        x = tf.compat.v1.placeholder(tf.float32, shape, "Pixels")
        tf.compat.v1.placeholder(tf.int32, (None,), "labels")
        gain = tf.compat.v1.placeholder_with_default(2.0, (), "gain")
        hidden = tf.nn.relu(x * gain - weight([1.0, 5.0]), "block/hidden")
        tf.reduce_sum(hidden, 1, name="total")
        tf.negative(hidden, "opposite")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def test_a_frozen_graph_s_inputs_and_outputs_are_found(tmp_path):
    results = run(convert(frozen_graph(tmp_path / "m.pb")), Pixels=np.float32([[2, 1]]))
    assert {name: x.tolist() for name, x in results.items()} == {"total": [3], "opposite": [[-3, 0]]}


def test_a_frozen_graph_is_cut_at_the_tensors_that_are_named(tmp_path):
    path = frozen_graph(tmp_path / "m.pb")
    tail = convert(path, inputs=["block/hidden:0"], outputs=["total"])
    assert run(tail, **{"block/hidden": np.float32([[2, 5]])}) == {"total": 7}
    head = convert(path, inputs=["gain"], outputs=["block/hidden"])
    assert run(head, gain=np.array(6, np.float32), Pixels=np.float32([[1, 1]]))["block/hidden"].tolist() == [[5, 1]]
    with pytest.raises(ConversionError, match=r"no tensor 'totl'\. Did you mean 'total'"):
        convert(path, outputs=["totl"])


def test_a_frozen_graph_without_shapes_takes_them_from_a_signature(tmp_path):
    path = frozen_graph(tmp_path / "m.pb", shape=None)
    with pytest.raises(ConversionError, match="'Pixels' has an unknown rank"):
        convert(path)
    model = convert(path, input_signature=[tf.TensorSpec((None, 2))])
    assert run(model, Pixels=np.float32([[2, 1]]))["total"] == 3


def test_a_graph_with_variables_is_not_frozen(tmp_path):
    with pytest.raises(ConversionError, match=r"not frozen.*variable"):
        convert(frozen_graph(tmp_path / "m.pb", weight=tf.Variable))


def test_a_frozen_keras_model_converts(tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    source = small_model()
    function = tf.function(lambda x: source(x)).get_concrete_function(tf.TensorSpec((None, 4)))
    (tmp_path / "m.pb").write_bytes(
        convert_variables_to_constants_v2(function).graph.as_graph_def().SerializeToString()
    )
    assert_close(on_device(tmp_path / "m.pb")(normal(2, 4))[0], source(normal(2, 4)))


def test_an_example_checks_a_function_that_no_draw_fits():
    function = tf.function(lambda x, rows: tf.reshape(x, [tf.abs(rows), 11]))
    specs = [tf.TensorSpec((187,)), tf.TensorSpec((), tf.int32)]
    with pytest.raises(ConversionError, match=r"(?s)cannot be checked.*example="):
        convert(function, input_signature=specs)
    model = convert(function, input_signature=specs, example={"rows": 17})
    assert_close(run(model, x=normal(187), rows=np.array(17, np.int32))["output"], normal(187).reshape(17, 11))
    for example, pattern in [
        ({"row": 17}, "inputs: x, rows"),
        ({"rows": 0.5}, "does not fit"),
        ({"rows": 2}, "fails on"),
    ]:
        with pytest.raises(ConversionError, match=pattern):
            convert(function, input_signature=specs, example=example)


@pytest.mark.parametrize("setting", [{"signature": "a"}, {"inputs": ["a"]}, {"outputs": ["a"]}, {"custom_objects": {}}])
def test_a_setting_that_the_source_has_no_use_for_is_refused(setting):
    with pytest.raises(ConversionError, match="is only for"):
        convert(small_model(), **setting)
