"""Models and files of Keras 2. The reference is the model that was saved, or else the layer's formula."""

import io
import re
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import onnxcl
from onnxcl import ConversionError, convert
from onnxcl.converters.formats import identify
from onnxcl.converters.keras2.masked_layers import Keras2Merge
from onnxcl.converters.loading import load_as_keras3
from onnxcl.converters.settings import Settings
from tests.converters.keras2_files import cases, entry, functional, model_of, shaken, write_hdf5
from tests.converters.support import assert_close, normal, on_device, python, run, shapes

NAMES = [name for name, *_ in cases()]
NOT_IN_ARCHIVES = ("operators", "axes")  # Keras 2 could not write these
NOT_IN_KERAS_3 = ("local", "time_major")


def slow_but(quick, values):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def saved(model, path):
    model.save(path)
    return path


def result(source, x, **options):
    model = convert(source, **options)
    return next(iter(run(model, **{model.graph.input[0].name: x}).values()))


FILES = [*(f"{x}.h5" for x in NAMES), *(f"{x}.keras" for x in NAMES if x not in NOT_IN_ARCHIVES)]


@pytest.mark.parametrize("name", slow_but(["operators.h5", "nested.keras"], FILES))
def test_a_file_gives_keras_2_s_result(tmp_path, name):
    model, x = model_of(name.partition(".")[0])
    assert_close(on_device(saved(model, tmp_path / name))(x)[0], model(x, training=False))


@pytest.mark.parametrize("name", slow_but(["nested"], [x for x in NAMES if x not in NOT_IN_KERAS_3]))
def test_the_model_that_is_trained_starts_as_the_file_s(tmp_path, name):
    model, x = model_of(name)
    copy = load_as_keras3(identify(saved(model, tmp_path / "m.h5")), Settings())
    assert isinstance(copy, keras.Model)
    assert len(copy.trainable_weights) == len(model.trainable_weights)
    assert_close(np.asarray(copy(x, training=False)), model(x, training=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_a_file_trains_as_in_keras_2(tmp_path, name):
    x = tf_keras.Input((3,))
    model = shaken(tf_keras.Model(x, layers.Dense(2, "hard_sigmoid")(layers.Dense(4)(x / 2))))
    model.compile("sgd", "mean_squared_error")
    trainer = onnxcl.Trainer(saved(model, tmp_path / name), loss="mean_squared_error", optimizer=onnxcl.SGD(0.01))
    x, y = normal(8, 3), normal(8, 2)
    for training_state in (trainer, model):
        training_state.fit(x, y, batch_size=8, epochs=3, verbose=0)
    assert_close(trainer.predict(x), model(x))


def embedded(x, mask_zero=True):
    return layers.Embedding(5, 3, mask_zero=mask_zero)(x)


def mirrored(x, mask):
    return mask[:, ::-1]


MASKED = {
    "sum": lambda a, b: layers.GlobalAveragePooling1D()(layers.add([embedded(a), embedded(b, False)])),
    "product": lambda a, b: layers.multiply([embedded(a), embedded(b)]),
    "loss": lambda a, b: layers.Dense(2)(layers.concatenate([embedded(a), embedded(b)])),
    "lambda": lambda a, b: layers.Lambda(cube, mask=mirrored, name="y")(embedded(a)),
    "stacked": lambda a, b: layers.GRU(2)(layers.LSTM(2, return_sequences=True)(embedded(a))),
    "tagger": lambda a, b: layers.TimeDistributed(layers.Dense(2))(
        layers.Bidirectional(layers.LSTM(2, return_sequences=True))(embedded(a))
    ),
    "stateful": lambda a, b: layers.SimpleRNN(2, stateful=True)(layers.add([embedded(a), embedded(b)])),
}
PADDED = [np.float32([[1, 2, 3, 0], [0, 0, 4, 1]]), np.float32([[1, 0, 0, 0], [2, 3, 4, 1]])]


def masked_model(apply):
    inputs = [tf_keras.Input((4,), 2, name) for name in "ab"]
    return shaken(tf_keras.Model(inputs, apply(*inputs)))


@pytest.mark.parametrize("name", slow_but(["sum", "loss", "lambda"], MASKED))
def test_the_model_that_is_trained_has_keras_2_s_masks(tmp_path, name):
    model = masked_model(MASKED[name])
    settings = Settings(custom_objects={"y_function": cube, "y_mask": mirrored})
    copy = load_as_keras3(identify(saved(model, tmp_path / "m.h5")), settings)
    actual, expected = copy(PADDED), model(PADDED)
    assert_close(np.asarray(actual), expected)
    assert np.array_equal(*(getattr(x, "_keras_mask", None) for x in (actual, expected)))


def test_a_merge_that_keras_3_does_alike_stays_its_own_layer(tmp_path):
    model = masked_model(lambda a, b: layers.GlobalAveragePooling1D()(layers.add([x := embedded(a), x])))
    saved(load_as_keras3(identify(saved(model, tmp_path / "m.h5")), Settings()), tmp_path / "m.keras")
    assert_close(np.asarray(keras.saving.load_model(tmp_path / "m.keras")(PADDED)), model(PADDED))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "loss", "stacked", "tagger"])
def test_padded_sequences_train_as_in_keras_2_and_the_result_converts(tmp_path, name):
    model = masked_model(MASKED[name])
    model.compile("sgd", "mean_squared_error")
    copy = load_as_keras3(identify(saved(model, tmp_path / "m.h5")), Settings())
    copy.compile("sgd", "mean_squared_error")
    for learner in (onnxcl.Trainer(copy), model):
        learner.fit(PADDED, normal(*model.output_shape) * 9, batch_size=2, epochs=3, verbose=0)
    assert_close(on_device(saved(copy, tmp_path / "m.keras"))(*PADDED)[0], model(PADDED))


def test_a_copy_that_masks_otherwise_is_not_trained(tmp_path, monkeypatch):
    monkeypatch.setattr(Keras2Merge, "compute_mask", lambda *_: None)
    with pytest.raises(ConversionError, match="would mask its padded sequences otherwise"):
        onnxcl.Trainer(saved(masked_model(MASKED["sum"]), tmp_path / "m.h5"), loss="mean_squared_error")


@pytest.mark.parametrize("name", slow_but(["local"], NOT_IN_KERAS_3))
def test_a_layer_that_keras_3_lacks_is_not_trained(tmp_path, name):
    with pytest.raises(ConversionError, match="Convert the model to ONNX, and train that"):
        onnxcl.Trainer(saved(model_of(name)[0], tmp_path / "m.h5"), loss="mean_squared_error")


def test_a_live_model_keeps_its_names_and_a_wired_norm_s_batch_statistics():
    x = tf_keras.Input((2, 2, 3), name="image")
    norm = layers.BatchNormalization(name="block/norm")
    y = norm(layers.Dropout(0.5)(x, training=True), training=True)
    source = shaken(tf_keras.Model({"image": x}, y))
    source.add_metric(tf.reduce_mean(y), name="mean")
    model = convert(source)
    assert shapes(model.graph.input) == {"image": ["batch", 2, 2, 3]}
    assert_close(run(model, image=normal(2, 2, 2, 3))["block_norm"], norm(normal(2, 2, 2, 3), training=True))


def test_a_live_layer_remembers_its_input():
    layer = layers.LayerNormalization()
    expected = layer(normal(2, 4))
    model = convert(layer)
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert_close(run(model, inputs=normal(2, 4))["output"], expected)


@pytest.mark.slow
def test_a_saved_model_with_an_optimizer_s_state_converts_in_a_fresh_process(tmp_path):
    model, x = model_of("nested")
    model.compile(tf_keras.optimizers.legacy.Adam(), "mse")
    model.train_on_batch(x, np.zeros((2, 4)))
    python("import onnxcl, sys; onnxcl.convert(*sys.argv[1:])", saved(model, tmp_path / "saved"), tmp_path / "m.onnx")
    assert_close(onnxcl.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})[0], model(x))


@pytest.mark.slow
def test_only_an_old_file_imports_tf_keras_and_keras_3_stays_as_it_was(tmp_path):
    code = """
import os, sys, keras, tensorflow as tf, onnxcl
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.save(sys.argv[2])
onnxcl.convert(sys.argv[2])
assert "tf_keras" not in sys.modules
onnxcl.convert(sys.argv[1])
assert "TF_USE_LEGACY_KERAS" not in os.environ and tf.keras.Model is keras.Model
onnxcl.convert(model)
"""
    python(code, saved(model_of("thresholded")[0], tmp_path / "old.h5"), tmp_path / "new.h5")


def test_without_tf_keras_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(ConversionError, match="pip install tf_keras"):
        convert(write_hdf5(tmp_path / "m.h5", functional([2], entry("ReLU", "y", "x")), "2.4.0"))


@pytest.mark.parametrize(
    ("first", "expected"),
    [(lambda x: x / 127.5 - 1, "raw"), (layers.ZeroPadding2D(3), "torch")],
    ids=["own", "DenseNet"],
)
def test_the_scale_of_pixels_is_found(tmp_path, first, expected):
    x = tf_keras.Input((8, 8, 3))
    y = layers.ReLU(name="conv2_block1_concat")(layers.Conv2D(64, 1, name="conv1/conv")(first(x)))
    model = convert(saved(tf_keras.Model(x, y), tmp_path / "m.h5"))
    assert {item.key: item.value for item in model.metadata_props} == {"onnxcl.preprocess": expected}


def test_an_archive_of_keras_2_13_from_windows_finds_its_weights(tmp_path):
    """It counted each layer with weights twice."""
    model = shaken(tf_keras.Sequential([layers.Dense(3, input_shape=(3,)), *(layers.Dense(3) for _ in range(6))]))
    with h5py.File(weights := io.BytesIO(), "w") as file:
        for index, layer in enumerate(model.layers):
            group = "_layer_checkpoint_dependencies\\dense" + (f"_{2 * index}" if index else "")
            file[f"{group}/vars/0"], file[f"{group}/vars/1"] = layer.get_weights()
    with (
        zipfile.ZipFile(saved(model, tmp_path / "new.keras")) as new,
        zipfile.ZipFile(tmp_path / "m.keras", "w") as old,
    ):
        old.writestr("metadata.json", '{"keras_version": "2.13.1"}')
        old.writestr("config.json", new.read("config.json"))
        old.writestr("model.weights.h5", weights.getvalue())
    assert_close(result(tmp_path / "m.keras", normal(2, 3)), model(normal(2, 3)))


@pytest.mark.slow
def test_a_sequential_of_keras_2_0_has_that_release_s_gru(tmp_path):
    gru = layers.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid")
    expected = shaken(tf_keras.Sequential([tf_keras.Input((3, 2)), gru]))(normal(2, 3, 2))
    settings = {"units": 2, "recurrent_activation": "hard_sigmoid", "implementation": 0}
    config = {"class_name": "Sequential", "config": [entry("GRU", "gru", batch_input_shape=[None, 3, 2], **settings)]}
    path = write_hdf5(tmp_path / "m.keras", config, "2.0.8", gru=gru.get_weights())  # HDF5, as that name once meant
    assert_close(run(convert(path), gru_input=normal(2, 3, 2))["gru"], expected)


def test_a_sequential_s_description_may_be_a_list(tmp_path):
    first = entry("Dense", "y", units=1, use_bias=False, batch_input_shape=[None, 2])
    path = write_hdf5(tmp_path / "m.h5", {"class_name": "Sequential", "config": [first]}, "2.2.0", y=[[[1.0], [10.0]]])
    assert run(convert(path), y_input=np.float32([[1, 2]])) == {"y": 21}


@pytest.mark.slow
def test_an_lstm_for_cudnn_runs_anywhere(tmp_path):
    kernel, recurrent, bias = normal(1, 4), normal(4, 1).T / 2, normal(8)
    config = functional([3, 1], entry("CuDNNLSTM", "y", "x", units=1))
    lstm = layers.LSTM(1, weights=[kernel, recurrent, bias[:4] + bias[4:]])
    path = write_hdf5(tmp_path / "m.h5", config, "2.2.4", y=[kernel, recurrent, bias])
    assert_close(result(path, normal(2, 3, 1)), lstm(tf.constant(normal(2, 3, 1))))


@pytest.mark.parametrize(("version", "expected"), [("2.2.4", [0, 2, 4, 4]), ("2.4.0", [0, 1, 3, 4])])
def test_bilinear_upsampling_places_pixels_as_its_release_did(tmp_path, version, expected):
    config = functional([1, 2, 1], entry("UpSampling2D", "y", "x", size=[1, 2], interpolation="bilinear"))
    x = np.float32([0, 4]).reshape(1, 1, 2, 1)
    assert result(write_hdf5(tmp_path / "m.h5", config, version), x).ravel().tolist() == expected


def test_theano_s_kernels_are_mirrored(tmp_path):
    config = functional([2, 1], entry("Conv1D", "y", "x", filters=1, kernel_size=[2], use_bias=False))
    path = write_hdf5(tmp_path / "m.h5", config, "2.1.2", "theano", y=[np.float32([[[1]], [[10]]])])
    assert result(path, np.float32([[[1], [2]]])).item() == 12


def test_the_merge_layer_of_keras_2_0_converts(tmp_path):
    product = entry("Merge", "square", "x", "x", mode="mul")
    config = functional([1], product, entry("Merge", "y", "x", "square", mode="concat", concat_axis=-1))
    assert result(write_hdf5(tmp_path / "m.h5", config, "2.0.8"), np.float32([[3]])).tolist() == [[3, 9]]


def operation(op, *sources, constants, **attributes):
    node = {"name": op, "op": op, "input": ["a"] * (len(sources) + len(constants)), "attr": attributes}
    return entry("TensorFlowOpLayer", f"tf_op_layer_{op}", *sources, node_def=node, constants=constants)


def test_operations_of_tensorflow_2_0_keep_the_types_of_their_constants(tmp_path):
    single, double = {"type": "DT_FLOAT"}, {"type": "DT_DOUBLE"}
    config = functional(
        [1],
        operation("Cast", "x", constants={}, SrcT=single, DstT=double),
        operation("Sub", "tf_op_layer_Cast", constants={"0": 0.1}, T=double),
        operation("ConcatV2", "tf_op_layer_Sub", "tf_op_layer_Cast", constants={"2": -1}, T=double, N={"i": "2"}),
    )
    model = convert(write_hdf5(tmp_path / "m.h5", config, "2.3.0-tf"))
    assert run(model, x=np.float32([[3]]))["tf_op_layer_ConcatV2"].tolist() == [[0.1 - 3, 3]]


@pytest.mark.parametrize("first", [0, 1])
def test_a_nested_model_s_calls_may_be_counted_from_0_or_1(tmp_path, first):
    inner = entry("Model", "inner", "x") | functional([1], entry("Add", "twice", "x", "x"))
    inner["inbound_nodes"].append([["inner", first, 0, {}]])
    config = functional([1], inner)
    config["config"]["output_layers"] = [["inner", first + 1, 0]]
    assert result(write_hdf5(tmp_path / "m.h5", config, "2.2.4"), np.float32([[3]])) == 12


def test_layers_that_wait_for_each_other_are_refused(tmp_path):
    config = functional([1], entry("ReLU", "a", "b"), entry("ReLU", "b", "a"))
    with pytest.raises(ConversionError, match="the inputs of the layer 'a' are missing"):
        convert(write_hdf5(tmp_path / "m.h5", config, "2.4.0"))


CODE = {"function": ["", None, None], "function_type": "lambda"}


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (entry("TFOpLambda", "y", "x", function="io.write_file"), "tf.io.write_file"),
        (entry("SlicingOpLambda", "y", "x", function="numpy_function"), "tf.numpy_function"),
        (operation("ReadFile", "x", constants={}), "tf.raw_ops.ReadFile"),
        (operation("ImmutableConst", "x", constants={}), "tf.raw_ops.ImmutableConst"),
        (operation("PyFuncStateless", "x", constants={}), "tf.raw_ops.PyFuncStateless"),
        (entry("ClassMethod", "y", "x", cls_symbol="io.gfile.GFile", method_name="read"), "ClassMethod"),
        (entry("Lambda", "y", "x", **CODE), "Python code"),
        (entry("TimeDistributed", "y", "x", layer=entry("Lambda", "inner", **CODE)), "Python code"),
    ],
)
def test_safe_mode_keeps_a_file_to_arithmetic(tmp_path, layer, cause):
    with pytest.raises(ConversionError, match=f"{re.escape(cause)}.*safe mode"):
        convert(write_hdf5(tmp_path / "m.h5", functional([2, 2], layer), "2.4.0"))


HIDDEN = entry("Lambda", "y", batch_input_shape=[None, 2], **CODE)


@pytest.mark.parametrize(
    "members",
    [
        [{"type": "ndarray", "value": HIDDEN}],
        {"type": "ndarray", "value": [HIDDEN]},
        {"class_name": "__numpy__", "config": {"value": [HIDDEN], "dtype": "object"}},
        [HIDDEN | {"class_name": {"class_name": "function", "config": "Lambda"}}],
    ],
)
def test_a_layer_cannot_pass_for_a_constant(tmp_path, members):
    path = write_hdf5(tmp_path / "m.h5", {"class_name": "Sequential", "config": {"layers": members}}, "2.4.0")
    with pytest.raises(ConversionError, match="it is damaged, or was cut short"):
        convert(path)


def test_a_module_that_a_file_names_is_not_imported(tmp_path):
    layer = entry("Zen", "y", "x") | {"module": "this", "registered_name": "Zen"}
    with pytest.raises(ConversionError, match="'Zen', which is not part of Keras"):
        convert(write_hdf5(tmp_path / "m.h5", functional([2], layer), "2.15.0"))
    assert "this" not in sys.modules


def test_a_lambda_runs_outside_safe_mode(tmp_path):
    model = tf_keras.Sequential([layers.Lambda(lambda x: tf.square(x), input_shape=(1,))])
    assert result(saved(model, tmp_path / "m.h5"), np.float32([[3]]), safe_mode=False) == 9


def test_a_lambda_of_another_python_can_be_given_again(tmp_path):
    path = write_hdf5(tmp_path / "m.h5", functional([1], entry("Lambda", "y", "x", **CODE)), "2.2.4")
    with pytest.raises(ConversionError, match=r"(?s)another version of Python.*'y_function'"):
        convert(path, safe_mode=False)
    assert result(path, np.float32([[3]]), custom_objects={"y_function": tf.square}) == 9


def custom_layers(package):
    class Block(package.layers.Layer):
        def __init__(self, units, **options):
            super().__init__(**options)
            self.units = units
            self.first = package.layers.Dense(units)
            self.others = [package.layers.Dense(units), package.layers.Dense(units)]

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(self.units,))

        def call(self, x, mask=None):
            return self.others[1](self.others[0](self.first(x))) * self.gain * tf.cast(mask[..., None], x.dtype)

        def get_config(self):
            return super().get_config() | {"units": self.units}

    class Memory(package.layers.LSTM):
        pass

    return {"Block": Block, "Memory": Memory, "cube": cube}


def cube(x):
    return x**3


@pytest.mark.slow
@pytest.mark.parametrize("package", [keras, tf_keras])
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_custom_objects_may_be_written_for_either_keras(tmp_path, package, name):
    old, x = custom_layers(tf_keras), tf_keras.Input((3,))
    y = layers.Dense(2, cube)(old["Block"](2)(layers.Embedding(3, 2, mask_zero=True)(x)))
    with tf_keras.saving.custom_object_scope(old):
        y = layers.Bidirectional(old["Memory"](2, recurrent_activation="hard_sigmoid"))(y)
    model = shaken(tf_keras.Model(x, y))
    x, custom = np.float32([[1, 2, 0], [2, 0, 1]]), custom_layers(package)
    assert_close(result(saved(model, tmp_path / name), x, custom_objects=custom), model(x))


def subclassed(package):
    class Net(package.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.blocks = [package.layers.Dense(3), package.layers.Dense(3)]
            self.top = package.layers.Dense(3)

        def call(self, x):
            return self.top(self.blocks[1](self.blocks[0](x)))

    return Net


@pytest.mark.slow
@pytest.mark.parametrize("package", [keras, tf_keras])
def test_a_subclassed_model_s_archive_converts(tmp_path, package):
    model, x = subclassed(tf_keras)(), normal(2, 3)
    expected = model(x)
    assert_close(result(saved(model, tmp_path / "m.keras"), x, custom_objects={"Net": subclassed(package)}), expected)
