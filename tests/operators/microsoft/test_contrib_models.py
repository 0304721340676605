"""Small networks as onnxruntime's optimisers and quantisers rewrite them. Nothing falls back, and the results agree."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxcl.models.bert import Sizes, bert, bert_feed
from tests.operators.microsoft.contrib_cases import normal
from tests.support import assert_close, run_onnxcl, run_onnxruntime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
WIDTH, HEADS = 32, 2


def small_bert(path):
    sizes = Sizes(layers=1, width=WIDTH, heads=HEADS, vocabulary=50, positions=16)
    onnx.save(bert(sizes=sizes), path)
    return bert_feed(2, 8, sizes)


def small_gpt2(path):
    """One block, spelt as the exports are that onnxruntime's fusions were written for."""
    import torch
    from torch import nn

    class Dense(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
            self.bias = nn.Parameter(torch.randn(outputs) / 10)

        def forward(self, x):
            rows = torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight)
            return rows.view(*x.size()[:-1], len(self.bias))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(50, WIDTH), nn.Embedding(16, WIDTH)
            self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
            self.qkv, self.merge = Dense(WIDTH, 3 * WIDTH), Dense(WIDTH, WIDTH)
            self.up, self.down = Dense(WIDTH, 4 * WIDTH), Dense(4 * WIDTH, WIDTH)
            self.register_buffer("causal", torch.ones(1, 1, 16, 16, dtype=torch.uint8).tril())
            for norm in self.norms:
                nn.init.normal_(norm.weight, 1, 0.1)
                nn.init.normal_(norm.bias, 0, 0.1)

        def forward(self, ids, positions, mask, past):
            padding = (1.0 - mask.view(ids.size(0), -1)[:, None, None].float()) * -10000.0
            x = self.words(ids) + self.places(positions)
            parts = self.qkv(self.norms[0](x)).split(WIDTH, 2)
            q, k, v = (y.view(*y.size()[:-1], HEADS, WIDTH // HEADS).permute(0, 2, 1, 3) for y in parts)
            k, v = torch.cat((past[0], k), -2), torch.cat((past[1], v), -2)
            scores = q @ k.transpose(-1, -2) / (WIDTH // HEADS) ** 0.5
            queries, keys = scores.size(-2), scores.size(-1)
            scores = torch.where(self.causal[:, :, keys - queries : keys, :keys].bool(), scores, -10000.0) + padding
            heads = (scores.softmax(-1) @ v).permute(0, 2, 1, 3).contiguous()
            x = self.merge(heads.view(*heads.size()[:-2], WIDTH)) + x
            y = self.up(self.norms[1](x))
            y = 0.5 * y * (1.0 + torch.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3.0)))
            return self.norms[2](x + self.down(y)), torch.stack((k, v))

    feed = {
        "input_ids": np.array([[3, 9, 4], [7, 1, 2]]),
        "position_ids": np.array([[4, 5, 6], [3, 4, 5]]),
        "attention_mask": np.array([[1] * 7, [0] + [1] * 6]),
        "past_0": normal(2, 2, HEADS, 4, WIDTH // HEADS),
    }
    axes = {name: {0: "batch", 1: "tokens"} for name in feed}
    axes |= {"attention_mask": {0: "batch", 1: "total"}, "past_0": {1: "batch", 3: "past"}}
    torch.manual_seed(0)
    export(Block(), feed, path, output_names=["hidden", "present_0"], dynamic_axes=axes)
    return feed


def small_cnn(path):
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
            self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.LeakyReLU(0.13), nn.AvgPool2d(3, 1, 1))
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
            self.head = nn.Sequential(nn.Flatten(), nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 5))

        def forward(self, x):
            x = self.stem(x)
            y = self.branch(x) + x
            scores = self.head(torch.cat([y * self.gate(y), x], 1))
            return scores, scores.softmax(1)

    torch.manual_seed(0)
    feed = {"image": normal(2, 3, 8, 8)}
    export(Net(), feed, path)
    return feed


def small_lstm(path):
    import torch

    torch.manual_seed(0)
    feed = {"x": normal(5, 2, 6)}
    export(torch.nn.LSTM(6, 8, bidirectional=True), feed, path)
    return feed


def export(module, feed, path, **options):
    import torch

    inputs = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(module.eval(), inputs, path, input_names=list(feed), opset_version=17, dynamo=False, **options)


def extended(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])


def fused(kind, *, multi_head=False):
    def rewrite(path, feed):
        from onnxruntime.transformers import optimizer
        from onnxruntime.transformers.fusion_options import FusionOptions

        options = FusionOptions(kind)
        options.use_multi_head_attention = multi_head
        optimizer.optimize_model(str(path), kind, HEADS, WIDTH, options, opt_level=0).save_model_to_file(str(path))

    return rewrite


def dynamic(path, feed):
    from onnxruntime import quantization

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, path, per_channel=True, reduce_range=True, extra_options=options)


def static(form):
    def rewrite(path, feed):
        from onnxruntime import quantization

        class Samples(quantization.CalibrationDataReader):
            feeds = iter([feed])

            def get_next(self):
                return next(self.feeds, None)

        options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
        quantization.quantize_static(path, path, Samples(), quantization.QuantFormat[form], **options)

    return rewrite


QLINEAR = "QGemm QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat QLinearSoftmax QLinearAveragePool"


@pytest.mark.parametrize(
    ("network", "rewrites", "operators"),
    [
        (small_bert, [extended], "BiasGelu FusedMatMul"),
        (small_bert, [fused("bert")], "Attention BiasGelu SkipLayerNormalization"),
        (small_bert, [fused("bert", multi_head=True)], "MultiHeadAttention"),
        (small_bert, [fused("bert"), dynamic], "QAttention"),
        (small_bert, [dynamic, extended], "DynamicQuantizeMatMul MatMulIntegerToFloat"),
        (small_gpt2, [extended], "FastGelu FusedMatMul"),
        (small_gpt2, [fused("gpt2")], "Attention EmbedLayerNormalization FastGelu"),
        (small_gpt2, [fused("gpt2"), dynamic], "QAttention"),
        (small_cnn, [extended], "FusedConv FusedGemm"),
        (small_cnn, [static("QOperator")], QLINEAR),
        (small_cnn, [static("QDQ"), extended], QLINEAR),
        (small_lstm, [dynamic], "DynamicQuantizeLSTM"),
    ],
)
def test_a_rewritten_network_stays_on_the_device(tmp_path, network, rewrites, operators):
    path = tmp_path / "model.onnx"
    feed = network(path)
    for rewrite in rewrites:
        rewrite(path, feed)
    model = onnx.load(path)
    assert {node.op_type for node in model.graph.node if node.domain == "com.microsoft"} >= set(operators.split())
    # The fusions narrow the inputs to int32.
    types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input}
    feed = {name: feed[name].astype(dtype) for name, dtype in types.items()}
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed))
