"""Hugging Face's optimum and sentence-transformers, unedited, give the same results under `onnxcl exec`."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from tests.published.hub import MINILM, SENTENCES
from tests.published.programs import QUIET, run_both_ways

pytestmark = pytest.mark.slow
EMBED = f"""
import sys
import numpy as np
from sentence_transformers import SentenceTransformer

model = SentenceTransformer({MINILM!r}, backend="onnx", device="cpu", model_kwargs={{"file_name": "onnx/model.onnx"}})
np.save(sys.argv[1], model.encode({SENTENCES!r}, batch_size=2))
"""
# A decoder feeds its KV cache back, and with a binding its outputs go straight into PyTorch's tensors.
GENERATE = """
import sys
import numpy as np
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

model = ORTModelForCausalLM.from_pretrained(sys.argv[1], use_io_binding=sys.argv[2] == "bound")
assert model.use_io_binding == (sys.argv[2] == "bound")
prompt = AutoTokenizer.from_pretrained(sys.argv[1])("The ferry leaves the harbour", return_tensors="pt")
made = model.generate(**prompt, max_new_tokens=6, do_sample=False, return_dict_in_generate=True, output_logits=True)
np.savez(sys.argv[3], tokens=made.sequences, logits=np.stack(made.logits))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """optimum needs an older huggingface_hub than the other slow tests do, so it gets an environment of its own."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    python = folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    same = [f"{name}=={version(name).partition('+')[0]}" for name in ("onnxruntime", "torch")]
    # Without optimum first, pip spends minutes on versions of transformers that it will not take.
    wanted = ["optimum-onnx", "sentence-transformers[onnx]", *same, "--editable", f"{Path(__file__).parents[2]}[cpu]"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
    yield python
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.fixture(scope="module")
def decoder(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    export = ["export", "onnx", "--model", "distilbert/distilgpt2", "--task", "text-generation-with-past", folder]
    subprocess.run([python.with_name("optimum-cli"), *export], env=os.environ | QUIET, check=True)
    yield folder
    shutil.rmtree(folder)


def test_sentence_transformers_gives_the_same_embeddings(python, tmp_path):
    ours, theirs = map(np.load, run_both_ways(["-c", EMBED], ".npy", tmp_path, python=python))
    assert ours.shape == (len(SENTENCES), 384)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("passing", ["bound", "fed"])
def test_optimum_generates_the_same_text(python, decoder, passing, tmp_path):
    ours, theirs = map(np.load, run_both_ways(["-c", GENERATE, decoder, passing], ".npz", tmp_path, python=python))
    assert ours["tokens"].tolist() == theirs["tokens"].tolist() and len(ours["logits"]) == 6
    np.testing.assert_allclose(ours["logits"], theirs["logits"], rtol=1e-5)
