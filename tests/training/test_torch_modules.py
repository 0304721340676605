"""PyTorch modules under the Trainer, against the same modules under PyTorch."""

import copy
import random
import sys

import numpy as np
import pytest

import onnxcl
from tests.support import assert_close, run_onnxruntime

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def import_torch(monkeypatch):
    global torch, nn, F, DataLoader, TensorDataset
    import torch
    from torch import nn
    from torch.nn import functional as F
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would take our folder for a package of its own


def module_of(forward, buffers=(), **parts):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    for name, values in dict(buffers).items():
        module.register_buffer(name, values)
    return module


def state_of(module):
    return {name: x.numpy().copy() for name, x in module.state_dict().items()}


def assert_trains_alike(module, batches, loss="cross_entropy", reference=None, rate=0.05):
    """Losses within 1e-4, and updates within 1e-3 of the largest: of the parameters, or of each buffer."""
    reference = reference or (lambda net, x, y: F.cross_entropy(net(x), y))
    twin, before = copy.deepcopy(module), state_of(module)
    optimizer = torch.optim.SGD(twin.parameters(), rate, momentum=0.9)
    trainer = onnxcl.Trainer(module, loss=loss, optimizer=onnxcl.SGD(rate, momentum=0.9))
    for x, y in batches:
        optimizer.zero_grad()
        expected = reference(twin, x, y)
        expected.backward()
        optimizer.step()
        assert float(trainer.step(x, y)) == pytest.approx(expected.item(), abs=1e-4)
    np.testing.assert_equal(state_of(module), before)
    trainer.write_back()
    ours, theirs = state_of(module), state_of(twin)
    moves = {name: np.abs(theirs[name] - x).max() for name, x in before.items()}
    parameters = dict(twin.named_parameters(remove_duplicate=False))
    largest = max(moves[name] for name in parameters)
    for name, move in moves.items():
        is_trained = name in parameters and parameters[name].grad is not None
        limit = 1e-3 * (largest if is_trained else move)
        assert np.abs(ours[name] - theirs[name]).max() <= limit, name
    return trainer, twin


def test_batch_norms_and_frozen_parameters_mean_what_they_do_in_pytorch():
    shared = nn.BatchNorm2d(4, momentum=0.3)
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), shared, nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1), shared, nn.Tanh()),
        *(nn.BatchNorm2d(4).eval(), nn.BatchNorm2d(4, affine=False, track_running_stats=False), nn.Flatten()),
        *(nn.Linear(16, 5), nn.BatchNorm1d(5, momentum=None).requires_grad_(False), nn.Linear(5, 3)),
    )
    batches = [(torch.randn(n, 3, 4, 4) + 1, torch.randint(3, (n,))) for n in (8, 8, 5, 8, 8)]
    trainer, twin = assert_trains_alike(module, batches)
    x, y = batches[0]
    expected = twin.eval()(x).detach()
    assert_close([trainer.predict(x)], [expected.numpy()], 1e-4)
    assert trainer.evaluate(x, y)["loss"] == pytest.approx(F.cross_entropy(expected, y).item(), abs=1e-4)
    assert_close(run_onnxruntime(trainer.export(), {"input": x.numpy()}), [expected.numpy()], 1e-4)
    assert [module.training, module[1].training, module[6].training] == [True, True, False]
    assert module[10].momentum is None


def test_tied_padded_and_detached_tensors_get_pytorchs_gradients():
    def forward(self, tokens):
        x = self.table(tokens).mean(1)
        a, b = self.mix(x).chunk(2, 1)
        with torch.no_grad():
            self.average.lerp_(a.mean(0), 0.5)
            self.teacher.data = self.teacher.data * 0.9 + self.mix.bias.data[:4] * 0.1
            target = b.tanh()
        self.calls = self.calls + 1
        self.seen = a
        return self.head(a * b.detach() + target * a.data + b + self.average + self.teacher) / self.calls

    table, head = nn.Embedding(9, 4, padding_idx=-1), nn.Linear(4, 9)
    head.weight = table.weight
    teacher = nn.Parameter(torch.ones(4), requires_grad=False)
    buffers = {"average": torch.zeros(4), "calls": torch.tensor(0)}
    parts = {"mix": nn.Linear(4, 8), "teacher": teacher, "unused": nn.Linear(2, 2)}
    module = module_of(forward, buffers, table=table, head=head, **parts)
    assert_trains_alike(module, [(torch.randint(9, (8, 5)), torch.randint(9, (8,))) for _ in range(5)])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_embeddings_may_be_padded_weighted_or_empty(mode):
    def forward(self, tokens, offsets):
        weights = self.scores(tokens).flatten() if mode == "sum" else None
        return self.rows(tokens.reshape(-1, 2)).mean(0) + self.bags(tokens, offsets, weights)

    bags = nn.EmbeddingBag(9, 3, mode=mode, padding_idx=-1, include_last_offset=mode == "mean")
    module = module_of(forward, bags=bags, rows=nn.EmbeddingBag(9, 3, mode=mode), scores=nn.Embedding(9, 1))
    batches = []
    for count in (12, 12, 16):
        offsets = torch.tensor([0, 3, 3, 7, count] if mode == "mean" else [0, 3, 3, 7])
        batches.append(((torch.randint(9, (count,)), offsets), torch.randint(3, (4,))))
    assert_trains_alike(module, batches, reference=lambda net, x, y: F.cross_entropy(net(*x), y))


def test_a_bad_token_changes_no_weight_though_tokens_are_masked_at_random():
    module = module_of(
        lambda self, x: self.table(torch.where(torch.rand(x.shape) < 0.1, 0, x)), table=nn.Embedding(5, 3)
    )
    trainer, y = onnxcl.Trainer(module, loss="squared_error", optimizer=onnxcl.SGD(0.1)), torch.ones(2, 8, 3)
    trainer.step(torch.tensor([[1] * 8, [4] * 8]), y)
    before = trainer.weights()
    with pytest.raises(onnxcl.InputError, match="out of range"):
        float(trainer.step(torch.tensor([[1] * 8, [5] * 8]), y))
    np.testing.assert_equal(trainer.weights(), before)


def test_a_branch_on_a_size_is_taken_anew_for_each_batch():
    def forward(self, x):
        return self.head(x.mean(1) if x.shape[1] % 2 else x.sum(1)) * (2 if x.shape[0] > 4 else 1)

    sizes = [(6, 3), (3, 3), (6, 5), (6, 4), (6, 7), (1, 3)]
    batches = [(torch.randn(n, length, 4), torch.randint(3, (n,))) for n, length in sizes]
    assert_trains_alike(module_of(forward, head=nn.Linear(4, 3)), batches)


def test_recurrent_and_attention_layers_train_with_a_loss_function():
    def forward(self, x, mask):
        return {"scores": self.head(self.encoder(self.lstm(x)[0], src_key_padding_mask=mask))}

    def loss(result, y):
        return F.cross_entropy(result["scores"].flatten(0, 1), y.flatten(), label_smoothing=0.1)

    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    head = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3))
    module = module_of(forward, lstm=nn.LSTM(4, 8, batch_first=True), encoder=encoder, head=head)
    mask = torch.arange(5) >= torch.randint(2, 6, (6, 1))
    batches = [((torch.randn(6, 5, 4), mask), torch.randint(3, (6, 5)).masked_fill(mask, -100)) for _ in range(3)]
    trainer, twin = assert_trains_alike(module, batches, loss, lambda net, x, y: loss(net(*x), y))
    x = batches[0][0]
    assert_close([trainer.predict(x)["scores"]], [twin.eval()(*x)["scores"].detach().numpy()], 1e-4)


@pytest.mark.parametrize("kind", ["plain", "channels", "attention", "recurrent"])
def test_dropout_draws_anew_in_each_step_and_never_in_inference(kind):
    def forward(self, x):
        x = x * self.gain
        if kind == "attention":
            x = x[:, None]
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3 * self.training)[:, 0]
        return self.layer(x)[0] if kind == "recurrent" else self.layer(x)

    layers = {"channels": nn.Dropout1d(0.3), "recurrent": nn.GRU(4, 4, 2, dropout=0.3)}
    module = module_of(forward, gain=nn.Parameter(torch.ones(4)), layer=layers.get(kind, nn.Dropout(0.3)))
    x = torch.randn(256, 4, 4)
    y = copy.deepcopy(module).eval()(x).detach()
    trainer = onnxcl.Trainer(module, loss="squared_error", optimizer=onnxcl.SGD(0.0))
    losses = [float(trainer.step(x, y)) for _ in range(20)]
    assert len(set(losses)) > 15
    assert np.mean(losses) == pytest.approx(np.mean([F.mse_loss(module(x), y).item() for _ in range(20)]), rel=0.1)
    assert trainer.evaluate(x, y, batch_size=256)["loss"] < 1e-9


def test_workers_take_the_steps_of_one_process():
    from tests.training.test_data_parallel import data_parallel

    module = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3), nn.BatchNorm1d(3))
    setup = {"loss": "cross_entropy", "optimizer": onnxcl.SGD(0.1), "seed": 1}
    single, (shared, workers) = onnxcl.Trainer(module, **setup), data_parallel(module, **setup)
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    for _ in range(3):
        assert float(shared.step(x, y)) == pytest.approx(float(single.step(x, y)), rel=1e-5)
    assert workers.has_gradients


def test_a_run_on_a_shuffling_loader_resumes_to_the_same_bits(tmp_path):
    class Crash(onnxcl.Callback):
        def on_train_batch_end(self, batch, logs):
            if self.trainer.steps == 8:
                raise KeyboardInterrupt

    def run(folder, *callbacks):
        torch.manual_seed(1)
        body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
        module = module_of(lambda self, a, b: self.body(a * b), body=body)
        data = TensorDataset(torch.randn(20, 4), torch.randn(20, 4), torch.randint(3, (20,)))
        trainer = onnxcl.Trainer(module, loss="cross_entropy", optimizer=onnxcl.AdamW(0.01))
        options = {"validation_data": DataLoader(data, 8), "callbacks": callbacks, "checkpoint": tmp_path / folder}
        history = trainer.fit(DataLoader(data, 8, shuffle=True), epochs=4, verbose=0, **options).history
        a, b, y = data.tensors
        assert history["val_loss"][-1] == pytest.approx(F.cross_entropy(module.eval()(a, b), y).item(), abs=1e-4)
        return state_of(module), history

    with pytest.raises(KeyboardInterrupt):
        run("cut", Crash())
    np.testing.assert_equal(run("cut"), run("whole"))


def test_changes_to_the_module_apply_from_the_next_step():
    module = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 3))
    twin, x, y = copy.deepcopy(module), torch.randn(8, 4), torch.randint(3, (8,))
    trainer = onnxcl.Trainer(module, loss="cross_entropy", optimizer=onnxcl.SGD(0.1))
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    changes = [len, lambda net: net[1].eval(), lambda net: nn.init.zeros_(net[1].bias), nn.Module.requires_grad_, len]
    for change in changes:
        change(module), change(twin), optimizer.zero_grad()
        (loss := F.cross_entropy(twin(x), y)).backward()
        optimizer.step()
        assert float(trainer.step(x, y)) == pytest.approx(loss.item(), abs=1e-5)
    module.eval()
    with pytest.warns(UserWarning, match="in eval mode"):
        trainer.step(x, y)


def reversed_gradient(self, x):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: -gradient)

    return Reverse.apply(self.layer(x))


def counting(self, x):
    self.count += 1
    return self.layer(x) * self.count


def remembering(self, x):
    y = self.layer(x) + (0 if self.last is None else self.last)
    self.last = y.detach()
    return y


def clipping(self, x):
    self.layer.weight.data[0].clamp_(-0.1, 0.1)
    return self.layer(x)


@pytest.mark.parametrize(
    ("forward", "named"),
    [
        (reversed_gradient, "ReverseBackward"),
        (counting, "keeps 'count'"),
        (remembering, "keeps 'last'"),
        (clipping, "in place"),
        (lambda self, x: self.layer(x) * random.random(), "random numbers"),
        (lambda self, x: self.layer(x) if x.sum() > 0 else x, "depends on data"),
        (lambda self, x: F.avg_pool2d(self.layer(x)[None], 1, divisor_override=3)[0], "computes another 'output'"),
        (lambda self, x: F.embedding(x[:, 0].long(), self.layer.weight, max_norm=1.0), "max_norm"),
        (lambda self, x: nn.utils.rnn.pack_padded_sequence(x, [1] * 4).data, "Run the padded batch"),
    ],
)
def test_what_an_export_would_lose_is_refused_by_name(forward, named):
    module = module_of(forward, layer=nn.Linear(4, 4), count=0, last=None)
    before = state_of(module)
    with pytest.raises(onnxcl.UnsupportedError, match=named):
        onnxcl.Trainer(module, loss="squared_error", optimizer=onnxcl.SGD()).step(torch.ones(8, 4), torch.ones(8, 4))
    np.testing.assert_equal((state_of(module), module.count, module.last), (before, 0, None))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_resnet18_matches_pytorch(dtype):
    """In float32, rounding tips ReLUs and maxima, which leaves PyTorch's own updates 9e-3 from its float64 ones.

    So the network itself is compared in float64, and a smooth one in float32.
    """
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 10}
    module = ResNetForImageClassification(ResNetConfig(**sizes)).to(getattr(torch, dtype))
    if dtype == "float32":
        module.resnet.embedder.pooler = nn.AvgPool2d(3, 2, 1)
        for name in [name for name, part in module.named_modules() if isinstance(part, nn.ReLU)]:
            module.set_submodule(name, nn.GELU())
    batches = [(torch.randn(8, 3, 64, 64).to(module.dtype), torch.randint(10, (8,))) for _ in range(5)]
    assert_trains_alike(module, batches, reference=lambda net, x, y: F.cross_entropy(net(x).logits, y), rate=1e-4)


@pytest.mark.parametrize("loss", ["cross_entropy", "loss"])
def test_a_small_bert_matches_pytorch(loss):
    from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(**sizes, intermediate_size=64, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    module = BertForMaskedLM(config) if loss == "loss" else BertForSequenceClassification(config)
    batches = []
    for length in (12, 12, 9, 10, 12):
        mask = torch.arange(length) < torch.randint(4, length + 1, (6, 1))
        tokens = torch.randint(1, 50, mask.shape) * mask
        labels = tokens.masked_fill(~mask, -100) if loss == "loss" else torch.randint(2, (6,))
        batches.append(({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}, None))
    trainer, twin = assert_trains_alike(module, batches, loss, lambda net, x, y: net(**x).loss)
    x = batches[0][0]
    assert_close([trainer.predict(x)["logits"]], [twin.eval()(**x).logits.detach().numpy()], 1e-4)
