"""TensorFlow Lite files: how they are stored, quantised and damaged."""

import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

from onnxcl import ConversionError, convert
from onnxcl.converters.check.reference import reference_session
from onnxcl.converters.handlers import HANDLERS
from onnxcl.converters.lite import interpreter as lite_interpreter
from onnxcl.converters.lite import memory
from onnxcl.inference import exports
from tests.converters.lite_files import File, interpreted, scaled, schema, table
from tests.converters.support import assert_close, normal, on_device, python, run, shapes

SLOW = pytest.mark.slow
INT16 = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8


def lite_file(source, folder, kind):
    source.export(folder / "saved", verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"))
    if kind != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind == "halves":
        converter.target_spec.supported_types = [tf.float16]
    if kind == "int16":
        converter.target_spec.supported_ops = [INT16]
    if kind in ("activations", "int8", "uint8", "int16"):
        converter.representative_dataset = lambda: ([x[None]] for x in normal(16, *source.input_shape[1:]))
    if kind in ("int8", "uint8", "int16"):
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(kind)
    (folder / "m.tflite").write_bytes(converter.convert())
    return folder / "m.tflite"


def check_lite(source, folder, kind):
    path = lite_file(source, folder, kind)
    interpreter = tf.lite.Interpreter(str(path)).get_signature_runner()
    ((name, port),) = interpreter.get_input_details().items()
    x = normal(5, *source.input_shape[1:])
    if kind in ("int8", "uint8", "int16"):
        scale, zero = port["quantization"]
        x = np.clip(np.round(x / scale) + zero, np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
    device = on_device(path)
    ((output, expected),), (result,) = interpreter(**{name: x}).items(), device(x)
    assert [port.name for port in (*device.session.get_inputs(), *device.session.get_outputs())] == [name, output]
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    spread = np.ptp(expected.astype(float))
    assert np.abs(result.astype(float) - expected).max() <= (1e-4 if kind in ("float", "halves") else 5e-2) * spread
    assert spread > 0


@pytest.mark.parametrize(
    "kind",
    [
        "float",
        "int8",
        *(pytest.param(x, marks=SLOW) for x in ["halves", "weights", "activations", "uint8", "int16"]),
    ],
)
def test_a_tflite_file_gives_the_interpreter_s_result(tmp_path, kind):
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(16, 3, 2, "same", activation="relu6"), layers.DepthwiseConv2D(3), layers.MaxPooling2D()]
    stack += [layers.Flatten(), layers.Dense(32, activation="gelu"), layers.Dense(5)]
    check_lite(keras.Sequential([keras.Input((12, 12, 8), name="image"), *stack]), tmp_path, kind)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("MobileNetV2", "int8"), ("MobileNetV3Small", "weights")])
def test_a_whole_network_converts_from_tflite(tmp_path, name, kind):
    from onnxcl.models.keras_networks import randomize

    build = getattr(keras.applications, name)
    check_lite(randomize(build(weights=None, input_shape=(96, 96, 3), classifier_activation=None)), tmp_path, kind)


def test_a_damaged_tflite_file_is_refused(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(range(200)))
    with pytest.raises(ConversionError, match="Cannot load"):
        convert(tmp_path / "m.tflite")


def converted(folder, function, *specs, **settings):
    """What TensorFlow's converter makes of a function."""
    module = tf.Module()
    module.variables_used = getattr(function, "variables", [])
    module.call = tf.function(function, input_signature=specs, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([module.call.get_concrete_function()], module)
    vars(converter).update(settings)
    (folder / "m.tflite").write_bytes(converter.convert())
    return folder / "m.tflite"


def exactly(model, x):
    """onnxruntime's own rewrites would round the data of a product with quantised weights."""
    return reference_session(model).run(None, {"x": x})[0]


def product(file, weights, rows=2, **fields):
    """A file that multiplies its input by the tensor `weights`."""
    units, length = file.graph.tensors[weights].shape
    x, y = file.tensor([rows, length], name="x"), file.tensor([rows, units], name="y")
    file.apply("FULLY_CONNECTED", [x, weights, -1], y, "FullyConnectedOptions", **fields)
    return file.ends([x], [y])


@pytest.mark.parametrize(
    ("name", "ports"),
    [
        (None, ["input_0", "input_1", "output"]),
        ("same", ["same", "same_1", "same_2"]),
        (b"\xff", ["\ufffd", "\ufffd_1", "\ufffd_2"]),
    ],
)
def test_names_may_be_missing_repeated_or_no_text(tmp_path, name, ports):
    file = File()
    a, b, difference, y = (file.tensor([2], name=name) for _ in range(4))
    file.apply("NEG", [file.apply("SUB", [a, b], difference)], y)
    model = convert(file.ends([a, b], [y]).save(tmp_path))
    assert [port.name for port in (*model.graph.input, *model.graph.output)] == ports
    assert run(model, **{ports[0]: np.float32([1, 2]), ports[1]: np.float32([5, 9])})[ports[2]].tolist() == [4, 7]


def test_an_output_may_be_an_input_a_constant_or_another_output(tmp_path):
    file = File()
    x, unused = file.tensor([2], name="x"), file.tensor([1], name="unused")
    y, fixed = file.apply("NEG", [x], file.tensor([2], name="y")), file.constant(np.int32([7]), name="fixed")
    results = run(
        convert(file.ends([x, unused], [y, x, fixed, y]).save(tmp_path)), x=np.float32([1, 2]), unused=normal(1)
    )
    assert [(name, x.tolist()) for name, x in results.items()] == [
        ("y", [-1, -2]), ("x_1", [1, 2]), ("fixed", [7]), ("y_1", [-1, -2])
    ]  # fmt: skip


def sparse(file, weights, block, **fields):
    """Compressed rows of blocks."""
    rows, columns = np.array(weights.shape) // block
    blocks = weights.reshape(rows, block[0], columns, block[1]).transpose(0, 2, 1, 3)
    kept = blocks.any((2, 3))
    compressed = table(
        "DimensionMetadata",
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Uint16Vector,
        arraySegments=table("Uint16Vector", values=[0, *kept.sum(1).cumsum().tolist()]),
        arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
        arrayIndices=table("Uint8Vector", values=kept.nonzero()[1].tolist()),
    )
    blocked = [axis for axis in (0, 1) if block[axis] > 1]
    levels = [table("DimensionMetadata", denseSize=size) for size in (rows, *(block[axis] for axis in blocked))]
    levels.insert(1, compressed)
    layout = table("SparsityParameters", traversalOrder=list(range(len(levels))), blockMap=blocked, dimMetadata=levels)
    return file.constant(blocks[kept], weights.shape, sparsity=layout, **fields)


@pytest.mark.parametrize(
    ("dtype", "block", "steps"),
    [
        ("float32", (1, 1), []),
        ("float32", (1, 4), []),
        ("float32", (2, 4), ["DENSIFY"]),
        ("float16", (2, 1), ["DENSIFY", "DEQUANTIZE"]),
        ("int8", (1, 4), ["DENSIFY", "DEQUANTIZE"]),
    ],
)
def test_sparse_weights_are_filled_in(tmp_path, dtype, block, steps):
    file, x = File(), normal(2, 16)
    dense = np.round(normal(4, 16) * 20) * np.kron(normal(2, 4) > 0, np.ones((2, 4)))
    fields = {"quantization": scaled(1.0)} if dtype == "int8" else {}
    weights = sparse(file, dense.astype(dtype), block, **fields)
    for step in steps:
        result = file.tensor(dense.shape, dtype, **fields) if step == "DENSIFY" else file.tensor(dense.shape)
        weights = file.apply(step, [weights], result)
    assert_close(exactly(convert(product(file, weights).save(tmp_path)), x), x @ dense.T)


def test_weights_of_four_bits_are_unpacked(tmp_path):
    file, x, scales = File(), normal(2, 8), np.float32([0.5, 0.25])
    steps = np.arange(-8, 8, dtype=np.int8)
    packed = (steps[::2] & 15) | (steps[1::2] << 4)
    weights = file.constant(packed, [2, 8], "int4", quantization=scaled(scales))
    result = exactly(convert(product(file, weights).save(tmp_path)), x)
    assert_close(result, x @ steps.reshape(2, 8).T * scales)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_row_of_a_hybrid_product_does_not_depend_on_the_others(tmp_path, dtype):
    file, steps, x = File(), (normal(3, 8) * 30).astype(np.int8), normal(2, 8) * np.float32([[1], [1e4]])
    weights = file.constant(steps, dtype=dtype, quantization=scaled(0.5))
    model = convert(product(file, weights, asymmetricQuantizeInputs=True).save(tmp_path))
    assert_close(exactly(model, x)[0], x[0] @ steps.T * 0.5)


def test_weights_may_lie_behind_the_flatbuffer(tmp_path):
    file, weights, x = File(), normal(3, 4), normal(2, 4)
    product(file, file.constant(weights))
    file.model.buffers[1] = table("Buffer", offset=1024, size=weights.nbytes)
    (path := tmp_path / "m.tflite").write_bytes(file.content().ljust(1024, b"\0") + weights.tobytes())
    assert_close(run(convert(path), x=x)["y"], x @ weights.T)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ConversionError, match="damaged or cut short"):
        convert(path)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("int16", "int8"),
        *(
            pytest.param(*pair.split(), marks=SLOW)
            for pair in ["float32 int16", "int8 int16", "uint8 int8", "int8 uint8", "int16 int32", "int32 int16"]
        ),
    ],
)
def test_quantize_rescales_and_saturates_between_any_types(tmp_path, source, target):
    file, zero_points = File(), {"int8": -7, "uint8": 120}
    x = file.tensor([256], source, quantization=scaled(0.9, zero_points.get(source, 0)))
    y = file.tensor([256], target, quantization=scaled(0.37, zero_points.get(target, 0)))
    path = file.ends([x], [file.apply("QUANTIZE", [x], y)]).save(tmp_path)
    values = (np.arange(-128, 128) ** 3 // 97).astype(source)
    (result,), (expected,) = on_device(path)(values), interpreted(path, values)
    assert result.dtype == expected.dtype
    assert np.abs(result.astype(np.int64) - expected).max() <= 1


def test_a_bias_may_have_the_axis_of_its_weights(tmp_path):
    file = File()
    x, y = (file.tensor([1, 1, 1, 2], "int8", name=name, quantization=scaled(1.0)) for name in "xy")
    fields = {"quantization": scaled([1.0, 2.0], axis=3)}
    weights = [file.constant(np.int8([[[[3, 4]]]]), **fields), file.constant(np.int32([5, 6]), **fields)]
    file.apply("DEPTHWISE_CONV_2D", [x, *weights], y, "DepthwiseConv2DOptions", strideW=1, strideH=1, depthMultiplier=1)
    assert exactly(convert(file.ends([x], [y]).save(tmp_path)), np.int8([[[[1, 2]]]])).ravel().tolist() == [8, 28]


def test_a_bias_of_64_bits_has_the_scale_of_the_product(tmp_path):
    file, steps, bias = File(), (normal(2, 3) * 30).astype(np.int8), np.int64([70_000, -40_000])
    x, y = (
        file.tensor([1, 1, 1, 3], "int16", quantization=scaled(0.5)),
        file.tensor([1, 1, 1, 2], "int16", quantization=scaled(8.0)),
    )
    weights = file.constant(steps.reshape(2, 1, 1, 3), quantization=scaled([0.25, 0.5]))
    file.apply("CONV_2D", [x, weights, file.constant(bias)], y, "Conv2DOptions", strideW=1, strideH=1)
    values = np.int16([900, -3000, 20])
    (result,) = on_device(file.ends([x], [y]).save(tmp_path))(values.reshape(1, 1, 1, 3))
    assert np.abs(result.ravel() - (steps.astype(int) @ values + bias) * [0.25, 0.5] * 0.5 / 8).max() <= 0.51


def test_inputs_of_16_bits_are_checked_over_their_whole_range(tmp_path, monkeypatch):
    file = File()
    x, y = (file.tensor([64], "int16", quantization=scaled(1e-3)) for _ in range(2))
    path = file.ends([x], [file.apply("RELU6", [x], y)]).save(tmp_path)
    convert(path)
    monkeypatch.setitem(HANDLERS, "Relu6", lambda graph, node: setattr(node, "type", "Relu"))
    with pytest.raises(ConversionError, match="disagrees"):
        convert(path)


def test_the_shape_of_a_transposed_convolution_may_be_an_input(tmp_path):
    file = File()
    sizes, x, y = file.tensor([4], "int32"), file.tensor([1, 2, 20, 3]), file.tensor([1, 4, 42, 7])
    options = {"strideW": 2, "strideH": 1, "padding": schema.Padding.VALID}
    file.apply("TRANSPOSE_CONV", [sizes, file.constant(normal(7, 3, 4, 3)), x], y, "TransposeConvOptions", **options)
    path, inputs = file.ends([sizes, x], [y]).save(tmp_path), (np.int32([1, 4, 42, 7]), normal(1, 2, 20, 3))
    assert_close(on_device(path)(*inputs)[0], interpreted(path, *inputs)[0])


def test_a_concatenation_ignores_its_activation(tmp_path):
    file, x = File(), normal(2, 3) * 4
    data, y = file.tensor([2, 3], name="x"), file.tensor([4, 3], name="y")
    relu = {"fusedActivationFunction": schema.ActivationFunctionType.RELU}
    file.apply("CONCATENATION", [data, data], y, "ConcatenationOptions", **relu)
    path = file.ends([data], [y]).save(tmp_path)
    assert_close(run(convert(path), x=x)["y"], interpreted(path, x)[0])


def test_a_cast_and_a_reshape_ignore_scales(tmp_path):
    file = File()
    x = file.tensor([1, 2], "uint8", name="x", quantization=scaled(0.5, 128))
    flat = file.tensor([2], "uint8", quantization=scaled(3.0, 1))
    file.apply("RESHAPE", [x, file.constant(np.int32([2]))], flat)
    y = file.apply("CAST", [flat], file.tensor([2], name="y"))
    assert run(convert(file.ends([x], [y]).save(tmp_path)), x=np.uint8([[3, 250]]))["y"].tolist() == [3, 250]


def test_rearranging_16_bit_values_takes_no_arithmetic(tmp_path):
    file = File()
    x, y = (file.tensor(shape, "int16", quantization=scaled(0.1)) for shape in ([2, 3], [3, 2]))
    file.apply("TRANSPOSE", [x, file.constant(np.int32([1, 0]))], y)
    assert [node.op_type for node in convert(file.ends([x], [y]).save(tmp_path)).graph.node] == ["Transpose"]


def test_the_stored_shapes_of_an_open_file_are_not_baked_in(tmp_path):
    file = File()
    x = file.tensor([1, 4], name="x", shapeSignature=[-1, -1])
    negated = file.apply("NEG", [x], file.tensor([1, 4]))
    sizes = file.apply("SHAPE", [negated], file.tensor([2], "int32", name="sizes"), "ShapeOptions", outType=2)
    model = convert(file.ends([x], [sizes]).save(tmp_path))
    assert run(model, x=normal(5, 7))["sizes"].tolist() == [5, 7]
    assert shapes(model.graph.output) == {"sizes": [2]}


@SLOW
def test_an_image_of_open_size_stays_open(tmp_path):
    def function(x):
        features = tf.nn.max_pool2d(tf.nn.conv2d(x, normal(3, 3, 2, 4), 2, "VALID"), 2, 2, "SAME")
        return tf.image.resize(features, tf.shape(x)[1:3])

    device = on_device(converted(tmp_path, function, tf.TensorSpec((None, None, None, 2))))
    for x in (normal(2, 9, 14, 2), normal(1, 21, 8, 2)):
        assert_close(device(x)[0], function(x))


def test_a_stored_shape_that_depends_on_the_data_is_not_baked_in(tmp_path):
    file = File()
    x = file.tensor([4], "bool", name="x")
    found = file.apply("WHERE", [x], file.tensor([1, 1], "int64"))
    sizes = file.apply("SHAPE", [found], file.tensor([2], "int32", name="sizes"), "ShapeOptions", outType=2)
    assert run(convert(file.ends([x], [sizes]).save(tmp_path)), x=np.ones(4, bool))["sizes"].tolist() == [4, 1]


def test_a_composite_is_its_decomposition(tmp_path):
    file = File()
    x, y = file.tensor([2], name="x"), file.tensor([2], name="y")
    file.apply(
        "STABLEHLO_COMPOSITE",
        [x],
        y,
        "StableHLOCompositeOptions",
        name="my.square",
        decompositionSubgraphIndex=1,
        compositeAttributes=[0],
    )
    file.ends([x], [y]).begin()
    x = file.tensor([2], name="x")
    file.ends([x], [file.apply("SQUARE", [x], file.tensor([2], name="y"))])
    assert run(convert(file.save(tmp_path)), x=np.float32([2, -3]))["y"].tolist() == [4, 9]


def test_flex_operators_are_checked_by_tensorflow(tmp_path):
    def function(x):
        return tf.math.erf(tf.math.sinh(x * 2) + x) * x

    spec = tf.lite.TargetSpec([tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS])
    path = converted(tmp_path, function, tf.TensorSpec((None, 3)), target_spec=spec)
    assert b"FlexErf" in path.read_bytes()
    assert_close(on_device(path)(normal(4, 3))[0], function(normal(4, 3)))


@pytest.mark.filterwarnings("ignore:The model keeps state")
def test_a_later_operator_reads_the_state_that_an_earlier_one_left(tmp_path):
    file, x = File(), normal(1, 2)
    data, state, y = file.tensor([1, 2], name="x"), file.tensor([1, 2], isVariable=True), file.tensor([1, 2], name="y")
    weights = [file.constant(normal(2, 2)), file.constant(normal(2, 2) * 2), file.constant(normal(2))]
    for result in (file.tensor([1, 2]), y):
        file.apply("RNN", [data, *weights, state], result, "RNNOptions")
    first = x @ normal(2, 2).T + normal(2)
    assert_close(run(convert(file.ends([data], [y]).save(tmp_path)), x=x)["y"], first + first @ normal(2, 2).T * 2)


def accumulator(kind):
    total = tf.Variable([1.0, 2.0])

    def add(x):
        total.assign_add(x)
        return 0

    def function(x):
        before = total * 10
        if kind == "plain":
            add(x)
        elif kind == "loop":
            tf.while_loop(lambda turn: turn < 3, lambda turn: [turn + 1 + add(x)], [0])
        else:
            tf.cond(x[0] > 0, lambda: add(x), lambda: 0)
        return before + total

    function.variables = [total]
    return function


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("plain", [14, 26]), pytest.param("loop", [20, 34], marks=SLOW), pytest.param("branch", [14, 26], marks=SLOW)],
)
def test_every_run_starts_from_the_variables_first_values(tmp_path, kind, expected):
    path = converted(tmp_path, accumulator(kind), tf.TensorSpec((2,)))
    assert b"AssignVariable" in path.read_bytes() or b"ReadVariable" in path.read_bytes()
    with pytest.warns(UserWarning, match="stream=True"):
        device = on_device(path)
    assert [device(np.float32([3, 4]))[0].tolist() for _ in range(2)] == [expected] * 2


def test_a_stream_carries_its_state_from_run_to_run(tmp_path):
    session = on_device(converted(tmp_path, accumulator("plain"), tf.TensorSpec((2,))), stream=True).session
    assert [port.name for port in session.get_outputs()] == ["output_0", "next_state_0"]
    first, state = session.run(None, {"x": np.float32([3, 4])})
    second, state = session.run(None, {"x": np.float32([1, 1]), "state_0": state})
    assert (first.tolist(), second.tolist(), state.tolist()) == ([14, 26], [45, 67], [5, 7])


def recurrent_file(folder):
    file = File()
    x, state, y = file.tensor([1, 1], name="x"), file.tensor([1, 1], isVariable=True), file.tensor([1, 1], name="y")
    weights = [file.constant(np.float32(value)) for value in ([[1]], [[2]], [0])]
    return file.ends([x], [file.apply("RNN", [x, *weights, state], y, "RNNOptions")]).save(folder)


def test_a_cached_export_warns_of_lost_state_again(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="stream=True"):
        first = exports.cached_export(path := recurrent_file(tmp_path))
    monkeypatch.delattr(exports, "convert_with")
    with pytest.warns(UserWarning, match="stream=True"):
        assert exports.cached_export(path) == first


@SLOW
def test_the_command_line_converts_a_stream(tmp_path):
    code = "import runpy; runpy.run_module('onnxcl', run_name='__main__')"
    result = python(code, "convert", recurrent_file(tmp_path), "--stream", "-o", tmp_path / "m.onnx")
    assert "keeps state" not in result.stderr
    results = run(onnx.load(tmp_path / "m.onnx"), x=np.float32([[1]]), state_0=np.float32([[3]]))
    assert results == {"y": 7, "next_state_0": 7}


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("ethos-u", r"custom operator ethos-u \(at 'y'\)"), ("SKIP_GRAM", "SKIP_GRAM"), (999, "operator number 999")],
)
def test_an_unknown_operator_is_named(tmp_path, kind, pattern):
    file = File()
    x, scratch = file.tensor([2]), file.tensor([2])
    with pytest.raises(ConversionError, match=f"no ONNX translation for .*{pattern}"):
        convert(file.ends([x], [file.apply(kind, [x, scratch], file.tensor([2], name="y"))]).save(tmp_path))


def test_an_operator_that_aborts_the_interpreter_is_named(tmp_path):
    """The kernel asserts that it can rescale the sum by a factor below 1."""
    file = File()
    x, larger = (file.tensor([4], "int8", quantization=scaled(1.0)) for _ in range(2))
    total, y = (file.tensor([4], "int8", name=name, quantization=scaled(1e-12)) for name in ("total", "y"))
    file.apply("MAXIMUM", [x, x], larger)
    file.apply("MAXIMUM", [file.apply("ADD", [larger, x], total, "AddOptions"), total], y)
    with pytest.raises(ConversionError, match=r"interpreter crashes in ADD \(at 'total'\)"):
        convert(file.ends([x], [y]).save(tmp_path))
    file = File()
    assert convert(product(file, file.constant(normal(3, 4))).save(tmp_path)).graph.node


def doubling(limit):
    """A loop that doubles its input while that is below `limit`."""
    file = File()
    x, y = file.tensor([1], name="x"), file.tensor([1], name="doubled")
    file.ends([x], [file.apply("WHILE", [x], y, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)]).begin()
    x = file.tensor([1])
    file.ends(
        [x], [file.apply("LESS_EQUAL", [x, file.constant(np.float32([limit]))], file.tensor([1], "bool"))]
    ).begin()
    x = file.tensor([1])
    return file.ends([x], [file.apply("ADD", [x, x], file.tensor([1]), "AddOptions")])


def test_a_loop_that_never_ends_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(lite_interpreter, "_LEAST_SECONDS", 0.3)
    with pytest.raises(ConversionError, match=r"no result in \d+ s, perhaps because WHILE \(at 'doubled'\) never ends"):
        convert(doubling(np.inf).save(tmp_path))


@SLOW
def test_a_loop_that_ends_for_some_inputs_converts(tmp_path):
    assert run(convert(doubling(100).save(tmp_path)), x=np.float32([3]))["doubled"] == 192


@SLOW
def test_a_frozen_program_runs_the_interpreter_itself(tmp_path):
    code = "import sys, onnxcl; sys.frozen = True; print(onnxcl.convert(sys.argv[1]).graph.output[0].name)"
    file = File()
    assert python(code, product(file, file.constant(normal(3, 4))).save(tmp_path)).stdout == "y\n"


def test_the_interpreter_s_complaint_names_the_operator(tmp_path):
    file = File()
    a, b = file.tensor([2]), file.tensor([3])
    with pytest.raises(ConversionError, match=r"Cannot load .*not broadcastable.*\(MUL\)"):
        convert(file.ends([a, b], [file.apply("MUL", [a, b], file.tensor([3]))]).save(tmp_path))


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    file = File()
    content = product(file, file.constant(normal(3, 4))).content()
    for length in range(8, len(content) - 4, 16):
        (tmp_path / "m.tflite").write_bytes(content[:length])
        with pytest.raises(ConversionError, match="Cannot load"):
            convert(tmp_path / "m.tflite")


def oversized(kind, side):
    """A tiny file with a tensor of at least `side` squared elements."""
    file = File()
    if kind == "computed":
        x, sizes = file.tensor([1, 1]), file.constant(np.int32([side, side]))
        return file.ends([x], [file.apply("TILE", [x, sizes], file.tensor([1, 1], name="huge"))])
    if kind == "sparse":
        weights = sparse(file, np.ones((1, 1), np.float32), (1, 1), name="huge")
        file.graph.tensors[weights].shape = [side, side]
        return product(file, weights)
    if kind == "open":
        x = file.tensor([1, 1, 1, side**2 // 1024], name="huge", shapeSignature=[-1, -1, -1, side**2 // 1024])
    else:
        x = file.tensor([side, side], name="huge", isVariable=kind == "variable")
    return file.ends([] if kind == "variable" else [x], [file.apply("NEG", [x], file.tensor([1]))])


@pytest.mark.parametrize("kind", ["input", "open", "variable", "sparse", "computed"])
def test_a_tensor_that_memory_cannot_hold_is_named(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(memory, "_memory", lambda: 2**20)
    with pytest.raises(ConversionError, match=r"tensor 'huge' has the shape .* GB of memory"):
        convert(oversized(kind, 256).save(tmp_path))


@SLOW
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_huge_shape_is_refused_under_a_limit_on_memory(tmp_path):
    code = """
import resource, sys, onnxcl, pytest
resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
with pytest.raises(onnxcl.ConversionError, match="tensor 'huge' has the shape"):
    onnxcl.convert(sys.argv[1])
"""
    python(code, oversized("input", 40_000).save(tmp_path))
