"""Files from PyTorch's two exporters, against the modules that they came from."""

import copy
import io

import numpy as np
import pytest
from onnx import numpy_helper

import onnxcl
from onnxcl.training.checkpoint import Checkpoint
from onnxcl.training.source import Progress
from tests.support import assert_close, run_onnxruntime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def import_torch():
    global torch, nn
    import torch
    from torch import nn

    torch.manual_seed(0)


def module_of(forward, buffers=(), **parts):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
    for name, values in dict(buffers).items():
        module.register_buffer(name, values)
    return module


def convolutions(*more):
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), *more, nn.Flatten(), nn.Linear(16, 3)]
    return nn.Sequential(*layers), torch.randn(8, 3, 4, 4) + 1


def tokens():
    def forward(self, x):
        return self.head((self.table(x) + self.positions).sum(1)) * self.scale

    parts = {"table": nn.Embedding(9, 4, padding_idx=0), "head": nn.Linear(4, 3), "scale": torch.tensor(1.5)}
    return module_of(forward, {"positions": torch.randn(1, 5, 4)}, **parts), torch.randint(9, (8, 5))


def attention():
    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).split(8, 2)
        scores = (q @ k.transpose(1, 2) / 8**0.5).masked_fill(self.bias == 0, -torch.inf)
        return self.second(x + scores.softmax(-1) @ v)

    parts = {"qkv": nn.Linear(8, 24), "first": nn.LayerNorm(8), "second": nn.LayerNorm(8)}
    return module_of(forward, {"bias": torch.ones(5, 5).tril()}, **parts), torch.randn(4, 5, 8)


def folded_parameters():
    def forward(self, x):
        return self.head(x + self.gate * self.inner(x.tanh())) * self.temperature.exp()

    parts = {"gate": torch.zeros(1), "temperature": torch.tensor(0.7), "inner": nn.Linear(4, 4)}
    return module_of(forward, head=nn.Linear(4, 3), **parts), torch.randn(8, 4)


def leaky():
    layers = [nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(), nn.Flatten(), nn.Linear(16, 3)]
    return nn.Sequential(*layers), torch.randn(8, 3, 4, 4)


def detached():
    def forward(self, x):
        return self.layer(x) * self.layer(x.tanh()).detach()

    return module_of(forward, layer=nn.Linear(4, 3)), torch.randn(8, 4)


def exported(module, x, way):
    module, file = copy.deepcopy(module), io.BytesIO()
    if way in ("default", "unoptimised"):
        is_default = way == "default"
        return torch.onnx.export(module.train(not is_default), (x,), optimize=is_default, verbose=False).model_proto
    for norm in (layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.register_forward_hook(lambda norm, *_: norm.reset_running_stats())  # which tracing has moved
    options = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING} if way == "script" else {}
    torch.onnx.export(module, (x,), file, dynamo=False, **options)
    return file.getvalue()


def trainer_of(module, x, way, **options):
    return onnxcl.Trainer(exported(module, x, way), loss="squared_error", optimizer=onnxcl.SGD(0.1), **options)


def assert_infers(trainer, module, x):
    expected, model = module.eval()(x).detach().numpy(), trainer.export()
    results = run_onnxruntime(model, {model.graph.input[0].name: x.numpy()})
    assert_close([trainer.predict(x.numpy()), *results], [expected] * 2, 1e-4)


@pytest.mark.parametrize(
    ("make", "way", "options"),
    [
        *((make, "unoptimised", {}) for make in (convolutions, tokens, attention, folded_parameters, detached)),
        *((make, "default", {}) for make in (tokens, attention, leaky)),
        *((make, "script", {}) for make in (convolutions, attention)),
        (tokens, "script", {"trainable": "scale"}),
    ],
)
def test_a_step_is_pytorchs_and_gives_its_parameters_under_their_names(make, way, options):
    module, x = make()
    trainer, y = trainer_of(module, x, way, **options), torch.randn_like(module.eval()(x))
    trainer.step(x.numpy(), y.numpy())
    nn.functional.mse_loss(module.train()(x), y).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    moving = {*dict(module.named_parameters()), *(name for name in module.state_dict() if "running_" in name)}
    weights, state = trainer.weights(), module.state_dict()
    assert weights.keys() >= moving
    assert_close(weights.values(), [state[name].numpy() for name in weights], 1e-4)
    assert_infers(trainer, module, x)
    assert onnxcl.Trainer(trainer.export(), loss="squared_error", **options).weights().keys() == weights.keys()


def test_dropout_of_numbers_and_of_channels_is_left_behind():
    module, x = convolutions(nn.Dropout2d(0.3), nn.Dropout(0.5))
    trainer = trainer_of(module, x, "unoptimised")
    assert_infers(trainer, module, x)
    assert_infers(onnxcl.Trainer(trainer.export()), module, x)


@pytest.mark.parametrize(
    ("make", "way", "cause"),
    [
        (convolutions, "default", "folded batch norm"),
        (convolutions, "folded script", "batch norm has been folded"),
        (folded_parameters, "default", "temperature"),
        (detached, "default", "detach"),
    ],
)
def test_an_export_that_has_lost_what_training_needs_is_refused_with_the_call_that_works(make, way, cause):
    with pytest.raises(onnxcl.ModelError, match=rf"{cause}.*optimize=False"):
        trainer_of(*make(), way)


def test_a_head_can_be_trained_on_a_folded_base_whose_weights_give_up_pytorchs_names():
    module, x = convolutions()
    module(x)
    trainer, state = trainer_of(module, x, "default", trainable="4.*"), module.state_dict()
    assert trainer.gradients(x.numpy(), np.zeros((8, 3), np.float32)).keys() == {"4.weight", "4.bias"}
    assert trainer.weights().keys() & state.keys() == {"4.weight", "4.bias"}


def test_torchscript_does_not_tell_a_parameter_from_a_buffer():
    with pytest.raises(onnxcl.InputError, match="weights or constants: scale, positions"):
        trainer_of(*tokens(), "script")


def test_torchscript_leaves_open_a_matrix_that_belongs_to_no_layer():
    def forward(self, x):
        x = self.plain((x @ self.projection.T).sin())
        return self.attention(x, x, x)[0]

    parts = {"plain": nn.Linear(6, 4, bias=False), "attention": nn.MultiheadAttention(4, 2, bias=False)}
    module, x = module_of(forward, {"projection": torch.randn(6, 4)}, **parts), torch.randn(2, 5, 4)
    with pytest.raises(onnxcl.InputError, match=r"weights or constants: onnx::MatMul_\d+\. Name"):
        trainer_of(module, x, "folded script")
    gradients = trainer_of(module, x, "folded script", frozen="weight").gradients(x.numpy(), x.numpy())
    assert sum(x.size for x in gradients.values()) == sum(x.numel() for x in module.parameters())


def test_torchscripts_equal_group_norms_are_each_trained():
    module, x = nn.Sequential(*leaky()[0][:3], nn.GroupNorm(2, 4)), torch.randn(8, 3, 4, 4)
    gradients = trainer_of(module, x, "folded script").gradients(x.numpy(), np.ones((8, 4, 2, 2), np.float32))
    assert sum(x.size for x in gradients.values()) == sum(x.numel() for x in module.parameters())


def test_a_checkpoint_of_version_1_has_the_names_and_layouts_of_the_file(tmp_path):
    module, x = nn.Linear(4, 3), torch.randn(2, 5, 4)
    model, path = exported(module, x, "default"), tmp_path / "old.safetensors"
    trainer = onnxcl.Trainer(model, loss="squared_error")
    doubled = {tensor.name: numpy_helper.to_array(tensor) * 2 for tensor in model.graph.initializer}
    assert "weight" not in doubled
    Checkpoint(Progress(doubled), 0, None, {}, list(doubled)).write(path)
    trainer.load_checkpoint(path)
    assert_close([trainer.predict(x.numpy())], [module(x).detach().numpy() * 2])
