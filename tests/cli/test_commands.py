import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from PIL import Image

import onnxcl
from onnxcl.cli import main
from onnxcl.models.demo import CLASS_NAMES, MODEL_PATH, load_images
from tests.support import make_model

X = np.float32([[-1, 2, 3]])


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Ran(stop.value.code, *capsys.readouterr())

    return run


def in_new_process(*arguments, **environment):
    command = [sys.executable, "-m", "onnxcl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    return Ran(done.returncode, done.stdout, done.stderr)


def save(path, nodes, shape=("n", 3), outputs=("y",)):
    model = make_model(nodes, {"x": X}, outputs)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    onnx.save(model, path)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("relu.onnx", [make_node("Relu", ["x"], ["y"], "rectify")])
    np.save("x.npy", X)


@pytest.fixture
def host_model():
    save("host.onnx", [make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")])
    model = onnx.load("host.onnx")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(model, "host.onnx")
    return "host.onnx"


def test_the_version_is_printed(cli):
    assert cli("--version") == (0, f"onnxcl {onnxcl.__version__}\n", "")


def test_devices_are_listed_best_first(cli):
    names = [device.name for device in onnxcl.devices()]
    assert [row["name"] for row in json.loads(cli("devices", "--json").out)] == names
    assert names[0] in cli("devices").out.splitlines()[1]


def test_run_prints_the_result_the_times_and_the_error(cli):
    status, out, err = cli("run", "relu.onnx", "-i", "x.npy", "--check", "-o", "out.npz", "--threads", 1)
    assert (status, err) == (0, "Wrote out.npz.\n")
    assert all(part in out for part in ("[[0. 2. 3.]]", "first call", "warm call", "OK", "error 0"))
    with np.load("out.npz") as stored:
        assert stored["y"].tolist() == [[0, 2, 3]]


def test_random_data_is_announced_and_repeats(cli):
    first, second = (cli("run", "relu.onnx", "--shape", "x=4,3", "--json") for _ in range(2))
    assert "random data" in first.err
    assert json.loads(first.out)["outputs"] == json.loads(second.out)["outputs"]
    assert json.loads(first.out)["outputs"]["y"]["shape"] == [4, 3]


def test_json_stays_valid_with_nan(cli):
    save("root.onnx", [make_node("Sqrt", ["x"], ["y"])])
    result = json.loads(cli("run", "root.onnx", "-i", "x.npy", "--json", "--check").out, parse_constant=pytest.fail)
    assert result["outputs"]["y"]["values"][0][0] == "nan" and result["check"]["ok"]


@pytest.mark.parametrize("batch", ["n", 2])
def test_a_folder_of_images_is_classified_despite_strays(cli, batch):
    save("colour.onnx", [make_node("GlobalAveragePool", ["x"], ["y"])], (batch, 3, 8, 8))
    folder = Path("my photos")
    (folder / "older").mkdir(parents=True)
    for size, name in enumerate(["blue.PNG", "green.jpg", "red.bmp"], 10):
        Image.new("RGB", (size, 20), Path(name).stem).save(folder / name)
    for stray in ("._red.jpg", "Thumbs.db"):
        (folder / stray).write_bytes(b"\0")
    Path("labels.txt").write_bytes(b"\xef\xbb\xbfred\r\ngreen\r\nblue\r\n\r\n")
    arguments = ("run", "colour.onnx", "-i", folder, "--labels", "labels.txt", "--preprocess", "unit")
    status, out, err = cli(*arguments, "--top", 2, "--json", "--check")
    result = json.loads(out)
    assert status == 0 and "Thumbs.db" in err and "preprocessing unit" in err
    assert [Path(path).stem for path in result["images"]] == ["blue", "green", "red"]
    assert [best[0]["label"] for best in result["top"]] == ["blue", "green", "red"]
    assert [len(best) for best in result["top"]] == [2, 2, 2]
    assert re.search(r"red\.bmp +0 +1 +red\n", cli(*arguments).out)


def test_check_exits_with_0_on_agreement(cli):
    status, out, _ = cli("check", "relu.onnx", "--json", "--device", "cpu")
    assert status == 0 and json.loads(out)["errors"] == {"y": 0}


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_lower_precision_loosens_the_tolerance_and_says_so(cli, precision):
    report = json.loads(cli("check", "relu.onnx", "--json", "--precision", precision).out)
    assert report["ok"] and report["tolerance"] == 1e-2 and precision in report["tolerance_reason"]


@pytest.mark.parametrize("command", [["check"], ["run", "--check"]])
def test_a_mismatch_exits_with_1(cli, command):
    save("noise.onnx", [make_node("RandomUniformLike", ["x"], ["r"], "noise"), make_node("Relu", ["r"], ["y"])])
    with pytest.MonkeyPatch.context() as patch:
        # Two runtimes could share a seed, so the reference is given an answer that no uniform draw can be.
        patch.setattr("onnxcl.tools.check.cross_check.Reference.run", lambda self, feed, like: dict.fromkeys(like, X))
        status, out, _ = cli(*command, "noise.onnx", "--fallback", "allow")
    assert status == 1 and "MISMATCH" in out and "node 'noise'" in out


def test_explain_lists_each_node(cli):
    assert "rectify" in cli("explain", "relu.onnx").out
    (node,) = json.loads(cli("explain", "relu.onnx", "--json").out)["nodes"]
    assert (node["name"], node["launches"], node["fallback"]) == ("rectify", [0], None)


def test_the_fallback_is_one_plain_line_or_silent_or_refused(cli, host_model):
    status, _, err = cli("run", host_model, "-i", "x.npy", "--check")
    assert status == 0 and err.startswith("warning: ") and "Binarizer" in err and err.count("\n") == 1
    assert cli("run", host_model, "-i", "x.npy", "--fallback", "allow").err == ""
    status, _, err = cli("run", host_model, "-i", "x.npy", "--fallback", "error")
    assert status == 2 and "--fallback warn" in err


@pytest.mark.parametrize("command", ["run", "check", "explain"])
def test_names_from_a_model_stay_text(cli, command):
    name = "[red]\x1b[2J\ny"
    save("odd.onnx", [make_node("Relu", ["x"], [name], name)], outputs=[name])
    status, out, _ = cli(command, "odd.onnx")
    assert status == 0 and r"[red]\x1b[2J\ny" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("run gone.onnx", "no file 'gone.onnx'", "Check the path"),
        ("run gone.keras", "does not exist", "Check the path"),
        ("check x.npy", "not an ONNX model", "Pass an .onnx file"),
        ("run relu.onnx -i gone.npy", "no file 'gone.npy'", "Check the path"),
        ("run relu.onnx -i x=gone.npy", "no file 'gone.npy'", "Check the path"),
        ("run relu.onnx -i xx=x.npy", "no input 'xx'", "Did you mean 'x'"),
        ("run relu.onnx -i double.npy", "has type float64", "astype('float32')"),
        ("run relu.onnx -i flat.npy", "has shape (3,)", "batch axis"),
        ("run relu.onnx -i x.npy -i x.npy", "given twice", "one array"),
        ("run relu.onnx -i relu.onnx", "does not look like an image", ".npy"),
        ("run relu.onnx -i x.npy --preprocess tf", "applies to image files", "leave it out"),
        ("run relu.onnx -i x.npy --shape x=2,3", "has shape (1, 3)", "Leave out --shape"),
        ("run relu.onnx -i x.npy -o nowhere/out.npz", "does not exist", "Create it"),
        ("run relu.onnx -i x.npy -o relu.onnx", "Cannot write", ".npz"),
        ("explain relu.onnx --shape x=a,3", "'x=a,3'", "such as"),
        ("explain relu.onnx --device nonesuch", "'nonesuch'", "Choose one"),
        ("convert relu.onnx -o out.onnx", "ONNX already", "Run it"),
        ("convert m.keras -o m.keras", "Cannot write", "m.onnx"),
    ],
)
def test_a_failure_is_a_short_message_with_the_fix(cli, line, cause, fix):
    np.save("double.npy", X.astype(np.float64))
    np.save("flat.npy", X[0])
    status, out, err = cli(*line.split())
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and cause in err and fix in err and "Traceback" not in err


@pytest.mark.parametrize("line", ["--debug run gone.onnx", "run gone.onnx --debug"])
def test_debug_adds_the_traceback(cli, line):
    status, _, err = cli(*line.split())
    assert status == 2 and "Traceback" in err


@pytest.mark.skipif(sys.platform == "win32", reason="no variable hides the drivers in Windows's registry")
@pytest.mark.parametrize("line", ["devices", "demo", "run relu.onnx"])
def test_without_a_driver_the_error_says_what_to_install(line, tmp_path):
    (tmp_path / "vendors").mkdir()
    status, out, err = in_new_process(*line.split(), OCL_ICD_VENDORS=str(tmp_path / "vendors"), OCL_ICD_FILENAMES="")
    assert (status, out) == (2, "")
    assert err.startswith("error: No OpenCL device") and "install" in err and err.count("\n") == 1


def test_the_demo_classifies_and_cross_checks(cli):
    status, out, _ = cli("demo")
    assert status == 0 and "30 of 32" in out and "OK: agrees" in out


def test_a_keras_model_runs_on_an_image(cli):
    images, labels = load_images()
    Image.fromarray(images[0, ..., 0].astype(np.uint8)).resize((56, 56)).convert("RGB").save("boot.jpg")
    Path("labels.txt").write_text("\n".join(CLASS_NAMES))
    status, out, err = cli("run", MODEL_PATH, "-i", "boot.jpg", "--labels", "labels.txt", "--top", 1, "--check")
    assert status == 0 and CLASS_NAMES[labels[0]] in out and "from the model's metadata" in err


def test_convert_writes_a_valid_model(cli):
    status, out, _ = cli("convert", MODEL_PATH, "-o", "out.onnx", "--json")
    assert status == 0 and json.loads(out)["inputs"][0]["shape"] == ["batch", 28, 28, 1]
    onnx.checker.check_model("out.onnx")


def test_profile_names_the_nodes_and_writes_a_trace(cli):
    status, out, err = cli("profile", "relu.onnx", "-i", "x.npy", "--trace", "trace.json")
    assert (status, err) == (0, "Wrote trace.json.\n") and "rectify" in out
    (event,) = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert event["args"]["nodes"] == ["rectify"] and event["dur"] > 0
    result = json.loads(cli("profile", "relu.onnx", "-i", "x.npy", "--json").out)
    (kernel,) = result["kernels"]
    assert (kernel["bytes"], kernel["seconds"]) == (2 * X.nbytes, result["seconds"])
    assert "does not exist" in cli("profile", "relu.onnx", "--trace", "absent/trace.json").err


def test_tune_stores_its_results_and_says_where(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    x = np.ones((48, 64), np.float32)
    onnx.save(make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, constants={"w": x.T}), "product.onnx")
    status, out, err = cli("tune", "product.onnx", "--shape", "x=48,64", "--seconds", 0.001)
    (stored,) = (tmp_path / "cache" / "tuning").iterdir()
    assert status == 0 and str(stored) in out and "Tuning" in err and "100%" in err
    assert len(json.loads(stored.read_text())["results"]) == 1
    result = json.loads(cli("tune", "product.onnx", "--shape", "x=48,64", "--seconds", 1, "--json").out)
    assert result["path"] == str(stored) and result["rounds"] > 1 and 0 < result["after"] <= result["before"]
    assert cli("check", "product.onnx", "--shape", "x=48,64").status == 0


def test_tune_says_when_there_is_nothing_to_tune_or_no_time(cli):
    assert "no matrix product" in cli("tune", "relu.onnx", "-i", "x.npy").out
    assert cli("tune", "relu.onnx", "--seconds", 0) == (2, "", "error: --seconds must be more than 0, not 0.\n")
