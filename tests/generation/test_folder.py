import json

import pytest

from onnxcl import InputError
from onnxcl.generation.folder import Folder


def lay_out(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_the_hubs_variants_are_chosen_by_name(tmp_path):
    lay_out(tmp_path, "tokenizer.json", "onnx/model_q4.onnx", "onnx/model_fp16.onnx")
    with pytest.raises(InputError, match=r"several models.*onnx/model_fp16\.onnx, onnx/model_q4\.onnx"):
        Folder(tmp_path, None)
    with pytest.raises(InputError, match=r"no model 'q8\.onnx'.*model_q4"):
        Folder(tmp_path, "q8.onnx")
    for root, file in (("", "model_q4.onnx"), ("", "onnx/model_q4.onnx"), ("onnx", "model_q4.onnx")):
        folder = Folder(tmp_path / root, file)
        assert (folder.model, folder.text("tokenizer.json")) == (tmp_path / "onnx/model_q4.onnx", "tokenizer.json")
    lay_out(tmp_path, "onnx/model.onnx")
    assert Folder(tmp_path, None).model == tmp_path / "onnx/model.onnx"


def test_a_model_in_a_subfolder_takes_the_nearest_parts(tmp_path):
    lay_out(tmp_path, "tokenizer.json", "repo/a.txt", "repo/b.txt", "repo/cpu/int4/b.txt", "repo/cpu/int4/phi.onnx")
    folder = Folder(tmp_path / "repo", None)
    assert [folder.text(x) for x in ("a.txt", "b.txt", "tokenizer.json")] == ["repo/a.txt", "repo/cpu/int4/b.txt", None]


@pytest.mark.parametrize(
    ("name", "settings", "context"),
    [
        ("config", {"n_positions": 1024}, 1024),
        ("config", {"text_config": {"max_position_embeddings": 512}}, 512),
        ("config", {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}, 4096),
        ("genai_config", {"model": {"type": "llama", "context_length": 131072}}, 131072),
        ("genai_config", {"model": {"type": "phi3", "context_length": 131072}}, 4096),
        ("tokenizer_config", {"model_max_length": 1e30}, None),
    ],
)
def test_the_context_is_as_long_as_the_cache_stays_right(name, settings, context, tmp_path):
    lay_out(tmp_path, "model.onnx")
    (tmp_path / f"{name}.json").write_text(json.dumps(settings))
    assert Folder(tmp_path, None).context == context
