# ruff: noqa: F811  (the fixture that is imported)
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxcl
from onnxcl.models.demo import CLASS_NAMES, IMAGES_PATH, load_images
from tests.cli.test_commands import cli  # noqa: F401
from tests.support import run_onnxruntime
from tests.training.small_models import classifier, points, press_control_c

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier((28, 28, 1), classes=10, hidden=32), "net.onnx")


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def test_a_small_network_learns_fashion_mnist(cli):
    if not FASHION.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    Path("names.txt").write_text("\n".join(CLASS_NAMES))
    options = ["--epochs", 3, "--batch-size", 50, "--lr", 0.003, "--preprocess", "unit", "--labels", "names.txt"]
    ran = cli(
        "train",
        "net.onnx",
        "--data",
        FASHION / "t10k-images-idx3-ubyte.gz",
        "--validation-split",
        0.2,
        *options,
        "--seed",
        0,
        "--json",
    )
    result = json.loads(ran.out)
    assert result["metrics"]["val_accuracy"] > 0.78  # guessing gives 0.1
    losses = json.loads(Path(result["history"]).read_text())["history"]["loss"]
    assert losses == sorted(losses, reverse=True)
    assert Image.open(result["plot"]).format == "PNG"
    images, labels = load_images()
    assert (run_onnxruntime(onnx.load(result["model"]), {"x": images / 255})[0].argmax(1) == labels).mean() > 0.7
    assert metadata(result["model"]) == {"onnxcl.preprocess": "unit", "onnxcl.classes": json.dumps(CLASS_NAMES)}
    assert sorted(path.name for path in Path().glob("*net-*")) == [
        f"net-trained.{x}" for x in ("history.json", "history.png", "onnx")
    ]


def test_the_help_offers_only_the_precisions_that_training_takes(cli):
    text = cli("train", "--help").out
    assert "tf32" in text and "bf16" in text


def test_a_tensor_that_the_file_leaves_open_is_trained_once_it_is_named(cli):
    model = classifier()
    model.graph.node[-1].output[0] = "scores"
    model.graph.node.append(onnx.helper.make_node("Mul", ["scores", "temperature"], ["y"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1.5, np.float32), "temperature"))
    onnx.save(model, "net.onnx")
    np.savez("points.npz", **dict(zip("xy", points(32), strict=True)))
    command = ["train", "net.onnx", "--data", "points.npz", "--epochs", 1, "--lr", 0.1]
    refused = cli(*command)
    assert "temperature" in refused.err and "--trainable" in refused.err
    cli(*command, "--trainable", "temp*")
    trained = onnx.numpy_helper.to_array(onnx.load("net-trained.onnx").graph.initializer[-1])
    assert abs(trained - 1.5) == pytest.approx(0.1, rel=1e-3)  # Adam's first step is its rate


def test_a_keras_file_learns_a_folder_and_run_then_prepares_photos_alike(cli):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, name="base"), keras.layers.Flatten(), keras.layers.Dense(2)]
    keras.Sequential([keras.Input((4, 4, 3)), *layers]).save("net.keras")
    for name in ("red", "blue"):
        Path("photos", name).mkdir(parents=True)
        for n in range(4):
            Image.new("RGB", (9 + n, 9), name).save(f"photos/{name}/{n}.jpg")
    command = ["train", "net.keras", "--data", "photos", "--preprocess", "tf", "--lr", 0.05, "--freeze", "base"]
    assert "--loss cross_entropy" in cli(*command).err
    assert "accuracy 1 " in cli(*command, "--loss", "cross_entropy", "--patience", 2).out
    assert json.loads(metadata("net-trained.onnx")["onnxcl.classes"]) == ["blue", "red"]
    ran = cli("run", "net-trained.onnx", "-i", "photos/red/0.jpg", "--json")
    assert "preprocessing tf" in ran.err
    assert json.loads(ran.out)["top"][0][0]["label"] == "red"


def test_a_keras_output_keeps_its_classes_and_its_preprocessing(cli):
    import keras

    model = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)])
    model.set_weights([np.zeros_like(weights) for weights in model.get_weights()])
    model.save("net.keras")
    for name in ("red", "blue"):
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (9, 9), name).save(f"photos/{name}/0.png")
    Path("names.txt").write_text("Red\nBlue\n")
    options = ["--data", "photos", "--loss", "cross_entropy", "--epochs", 1]
    assert "Pass --preprocess" in cli("train", "net.keras", *options).err
    cli("train", "net.keras", *options, "--crop", "--preprocess", "unit", "--labels", "names.txt", "-o", "a.keras")
    ran = cli("run", "a.keras", "-i", "photos/red/0.png", "--json")
    assert "cropped" in ran.err and "preprocessing unit" in ran.err
    (best, _) = json.loads(ran.out)["top"][0]
    assert (best["index"], best["label"]) == (0, "Red")
    scores = keras.saving.load_model("a.keras")(np.broadcast_to(np.float32([1, 0, 0]), (1, 4, 4, 3)))
    assert best["score"] == pytest.approx(float(scores[0, 0]), rel=1e-4)
    trainer = onnxcl.Trainer("a.keras")
    data = onnxcl.load_dataset("photos", trainer)
    assert (data.y.tolist(), np.max(data.x)) == ([1, 0], 1)
    trainer.export("b.onnx")
    assert metadata("b.onnx") == {"onnxcl.classes": '["Red", "Blue"]', "onnxcl.preprocess": data.preprocess}


@pytest.mark.parametrize("command", ["run", "check", "explain", "profile", "tune"])
def test_every_command_asks_for_the_preprocessing_that_nothing_gives(cli, command):
    Image.new("L", (9, 9)).save("a.png")
    ran = cli(command, "net.onnx", "-i", "a.png")
    assert ran.status == 2 and "Pass --preprocess" in ran.err


@pytest.mark.parametrize(("words", "said"), [(["--crop"], "cover 32 x 32"), (["--crop", 0.5], "cover 56 x 56")])
def test_a_crop_may_come_without_its_share(cli, words, said):
    Image.new("L", (9, 9)).save("a.png")
    assert said in cli("run", *words, "net.onnx", "-i", "a.png", "--preprocess", "raw").err


def test_the_same_command_goes_on_after_control_c(cli, monkeypatch):
    command = ["train", "net.onnx", "--data", IMAGES_PATH, "--preprocess", "unit", "--epochs", 3, "--seed", 0]
    with monkeypatch.context() as patch:
        patch.setattr(onnxcl.EarlyStopping, "on_epoch_end", lambda *_: press_control_c())
        assert cli(*command, "--patience", 9).status == 130
    assert "at epoch 2" in cli(*command).err
    cli(*command, "-o", "whole.onnx")
    assert Path("whole.onnx").read_bytes() == Path("net-trained.onnx").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere"], "There is no 'nowhere'"),
        (["--data", "net.onnx"], "not data that onnxcl reads"),
        (["--data", "."], "no folders of images"),
        (["--data", "x.npz"], "needs targets"),
        (["-o", "net.onnx"], "would replace the model"),
        (["--plot", "curves.pdf"], ".png or .svg"),
        (["--momentum", 0.9], "--optimizer sgd"),
        (["--lr", -1], "learning_rate"),
        (["--image-size", "big"], "224,224"),
        (["--validation-split", 20], "fraction"),
    ],
)
def test_a_mistake_is_told_before_anything_is_written(cli, arguments, message):
    np.savez("x.npz", x=load_images()[0])
    ran = cli("train", "net.onnx", "--data", IMAGES_PATH, "--preprocess", "unit", *arguments)
    assert ran.status == 2
    assert message in ran.err
    assert sorted(path.name for path in Path().iterdir()) == ["net.onnx", "x.npz"]


@pytest.mark.parametrize("option", ["--signature", "--custom-objects"])
def test_an_option_that_training_has_no_use_for_is_refused(option, cli):
    ran = cli("train", "net.onnx", "--data", IMAGES_PATH, option, __file__)
    assert ran.status == 2 and option in ran.err
