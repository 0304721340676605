"""The seeded decoders, and the quantised networks."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxcl.models import decoders, quantised

DEEP = decoders.Sizes(layers=32, width=64, heads=4, kv_heads=2, head_size=16, hidden=96, vocabulary=99, positions=8)


@pytest.mark.parametrize("form", [decoders.FLOAT32, decoders.FLOAT16, decoders.INT4_CPU, decoders.INT4_GPU])
def test_the_signal_lasts_through_all_layers_and_no_two_weights_are_equal(form):
    model = decoders.decoder(DEEP, form)
    empty = np.zeros((1, 2, 0, 16), helper.tensor_dtype_to_np_dtype(form.floats))
    feed = {"input_ids": np.arange(8)[None], "attention_mask": np.ones((1, 8), np.int64)}
    feed |= {port.name: empty for port in model.graph.input[2:]}
    logits, *cache = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert all(0.5 < x.std(dtype=np.float32) < 2 for x in (logits, *cache))
    assert logits.std(axis=1, dtype=np.float32).mean() > 0.3  # the tokens have not become alike
    assert len({x.raw_data for x in model.graph.initializer}) == len(model.graph.initializer)


def test_the_operators_are_those_that_the_builder_writes_for_smollm2():
    model = decoders.decoder(DEEP._replace(layers=30), decoders.INT4_CPU)
    once = ("ReduceSum", "Sub", "Shape", "Gather", "Reshape", "GatherBlockQuantized", "SimplifiedLayerNormalization")
    often = {"MatMulNBits": 151, "SkipSimplifiedLayerNormalization": 60, "Mul": 60, "GroupQueryAttention": 30}
    expected = {**dict.fromkeys(once, 1), **often, "Sigmoid": 30, "Constant": 3, "Cast": 2}
    assert Counter(node.op_type for node in model.graph.node) == expected


def test_a_matrix_that_repeats_its_draw_has_no_two_rows_alike():
    model = decoders.decoder(DEEP._replace(layers=1, vocabulary=32768), decoders.INT4_CPU)
    [head] = (numpy_helper.to_array(x) for x in model.graph.initializer if x.name == "lm_head.MatMul.weight_Q4")
    assert len({row.tobytes() for row in head}) == 32768


def test_a_network_is_quantised_by_channel_and_only_once(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    weights = np.random.default_rng(0).standard_normal((5, 3, 3, 3), np.float32)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        small (float[batch, 3, 6, 6] x) => (float[batch, 5, 4, 4] y) { y = Conv(x, w) }""")
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    first = quantised.quantised(model)
    stored = {x.name: (x.data_type, list(x.dims)) for x in first.graph.initializer}
    assert stored["w_zero_point"] == (onnx.TensorProto.INT8, [5])
    assert stored["x_zero_point"] == (onnx.TensorProto.UINT8, [])
    monkeypatch.delattr("onnxruntime.quantization.quantize_static")
    assert quantised.quantised(model) == first
