import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import zip_longest

import numpy as np
import onnx
import pytest
from onnx.helper import make_node, make_tensor_value_info

import onnxcl
from onnxcl import InputError, ModelError, UnsupportedError
from tests.generation.tiny import (
    CONTEXT,
    WIDTH,
    continuation,
    decoder,
    expected_tokens,
    make_folder,
    reply,
    tokenizer,
)
from tests.support import make_model

PROMPT = "a cat sat"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def generator(folder):
    with onnxcl.Generator(folder, fallback="error") as opened:
        yield opened


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each call. It holds the generator to the rules of donation."""
    sizes, execute = [], onnxcl.InferenceSession.execute

    def watched(session, feed, donate=()):
        assert sorted(donate) == sorted(name for name in feed if name.startswith("past"))
        sizes.append(feed["input_ids"].shape[1])
        outputs = execute(session, feed, donate)
        for name in donate:
            if isinstance(feed[name], onnxcl.Array):
                feed[name].free()
        return outputs

    monkeypatch.setattr(onnxcl.InferenceSession, "execute", watched)
    return sizes


def user(text):
    return {"role": "user", "content": text}


def test_a_text_is_continued_with_onnxruntimes_tokens(generator):
    for prompt in (PROMPT, "a", "the dog", "why not"):
        expected = continuation(prompt, 20)
        assert generator.generate(prompt, max_tokens=20) == expected
        pieces = list(generator.stream(prompt, max_tokens=20))
        assert "".join(pieces) == expected and len(pieces) > 10


def test_a_continuation_keeps_its_leading_space(generator):
    prompt = next(text for text in (f"{PROMPT} {x}" for x in "abcdefgh") if continuation(text, 1).startswith(" "))
    assert generator.generate(prompt, max_tokens=5) == continuation(prompt, 5)


def test_no_second_bos_is_added(generator):
    assert generator.generate(f"<s> {PROMPT}", max_tokens=9) == continuation(PROMPT, 9)
    assert generator.generate([user("hi")], max_tokens=9) == reply("<user>hi", 9)


def test_a_chat_feeds_only_what_is_new(generator, fed):
    first = generator.generate([user("tell me a story")], max_tokens=1)
    fed.clear()
    chat = [user("tell me a story"), {"role": "assistant", "content": "so"}, user("more")]
    assert generator.generate(chat, max_tokens=8) == reply("<user>tell me a story<assistant>so<user>more", 8)
    assert fed == [len(["s", "o", "<user>", *"more", "<assistant>"])] + [1] * 7
    fed.clear()
    assert generator.generate(chat[:1], max_tokens=1) == first
    assert generator.generate([user("tell me a stop")], max_tokens=8) == reply("<user>tell me a stop", 8)
    assert fed == [1, len(["p", "<assistant>"])] + [1] * 7


def test_a_long_prompt_is_fed_in_chunks_and_the_answer_ends_with_the_context(generator, fed):
    prompt = "abcde" * 62  # a token for each letter, and the BOS
    assert generator.generate(prompt, max_tokens=99) == continuation(prompt, CONTEXT - 311)
    assert fed[:3] == [256, 55, 1]
    with pytest.raises(InputError, match="has 321 tokens, but the model's context holds 320"):
        generator.stream("abcde" * 64)


def test_an_answer_ends_before_a_stop_string_or_an_end_token(generator, tmp_path):
    whole = continuation(PROMPT, 20)
    for stop in (whole[7:11], [whole[7:11], "never"]):
        assert generator.generate(PROMPT, max_tokens=20, stop=stop) == whole[: whole.index(whole[7:11])]
    _, answer = expected_tokens(f"<s> {PROMPT}", 20)
    end = next(token for token in answer[3:] if token not in answer[:3])
    for settings in (
        {"generation_config": {"eos_token_id": [1, end]}},
        {"genai_config": {"model": {"eos_token_id": end}}},
        {"tokenizer_config": {"eos_token": {"content": tokenizer().id_to_token(end)}}},
    ):
        ending = onnxcl.Generator(make_folder(tmp_path / next(iter(settings)), **settings))
        assert ending.generate(PROMPT) == continuation(PROMPT, answer.index(end))


def test_abandoned_and_interleaved_streams_and_threads_leave_each_other_alone(generator, fed):
    prompts = [PROMPT, f"{PROMPT} on", "a dog", "a cat"]
    expected = [continuation(prompt, 12) for prompt in prompts]
    abandoned = generator.stream(PROMPT, max_tokens=12)
    start = next(abandoned)
    rows = zip_longest(*(generator.stream(prompt, max_tokens=12) for prompt in prompts), fillvalue="")
    assert ["".join(pieces) for pieces in zip(*rows, strict=True)] == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: generator.generate(prompt, max_tokens=12), prompts * 2)) == expected * 2
    assert start + "".join(abandoned) == expected[0]


def test_a_generator_works_after_ctrl_c_in_a_call(generator, fed, monkeypatch):
    execute = onnxcl.InferenceSession.execute

    def interrupted(*arguments, **keywords):
        outputs = execute(*arguments, **keywords)
        if len(fed) == 3:
            raise KeyboardInterrupt
        return outputs

    monkeypatch.setattr(onnxcl.InferenceSession, "execute", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generator.generate(PROMPT, max_tokens=9)
    assert generator.generate(PROMPT, max_tokens=9) == continuation(PROMPT, 9)


def test_sampling_follows_the_seed_and_the_folders_defaults(generator, tmp_path):
    greedy = continuation(PROMPT, 30)
    drawn = generator.generate(PROMPT, max_tokens=30, temperature=3, top_k=9, seed=1)
    assert drawn not in (greedy, generator.generate(PROMPT, max_tokens=30, temperature=3, top_k=9, seed=2))
    assert generator.generate(PROMPT, max_tokens=30, top_p=0.99, seed=1) != greedy
    defaults = {"do_sample": True, "temperature": 3.0, "top_k": 9, "top_p": None, "max_new_tokens": 30}
    sampling = onnxcl.Generator(make_folder(tmp_path / "a", generation_config=defaults))
    assert sampling.generate(PROMPT, seed=1) == drawn
    assert sampling.generate(PROMPT, temperature=0) == greedy
    search = defaults | {"do_sample": False, "top_k": 1}
    genai = {"model": {"decoder": {"filename": "net.onnx", "head_size": WIDTH}}, "search": search}
    plain = onnxcl.Generator(make_folder(tmp_path / "b", "net.onnx", config=None, genai_config=genai))
    assert plain.generate(PROMPT) == greedy != plain.generate(PROMPT, temperature=3, seed=1)


def test_a_merged_decoder_gets_one_token_at_a_time_once_it_has_a_cache(tmp_path, monkeypatch):
    (model := deepcopy(decoder())).graph.input.append(
        make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )
    calls, execute = [], onnxcl.InferenceSession.execute

    def watched(session, feed, donate):
        calls.append((feed["input_ids"].size, feed["use_cache_branch"].item()))
        return execute(session, feed, donate)

    monkeypatch.setattr(onnxcl.InferenceSession, "execute", watched)
    merged = onnxcl.Generator(make_folder(tmp_path, "onnx/decoder_model_merged.onnx", model))
    assert [merged.generate(x, max_tokens=1) for x in ("abc", "abcde")] == [
        continuation(x, 1) for x in ("abc", "abcde")
    ]
    assert calls == [(4, False), (1, True), (1, True)]


def test_files_with_a_bom_and_a_tokenizer_that_truncates_read_like_clean_ones(tmp_path):
    make_folder(tmp_path)
    (cutting := tokenizer()).enable_truncation(3)
    cutting.enable_padding(length=9)
    cutting.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% if 1 %}\n<system>{{ messages[0].content }}{% endif %}\n<assistant>\n"
    )
    for path in tmp_path.glob("*.j*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert onnxcl.Generator(tmp_path).generate([user("hi")], max_tokens=9) == reply("<system>hi", 9)


def test_a_start_from_the_cache_does_not_import_onnx(generator, folder):
    expected = generator.generate(PROMPT, max_tokens=9)
    program = (
        "import json, sys, onnxcl\n"
        f"text = onnxcl.Generator(sys.argv[1], fallback='error').generate({PROMPT!r}, max_tokens=9)\n"
        "print(json.dumps([text, 'onnx' in sys.modules]))"
    )
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, check=True)
    assert json.loads(done.stdout) == [expected, False]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (user("hi"), {}, "a string or a list of messages, not dict"),
        (["hi"], {}, "A message is like"),
        ([{"role": "user"}], {}, "A message is like"),
        ([user(b"hi")], {}, "only what JSON can"),
        ("caf\udce9", {}, "not text"),
        ("a", {"max_tokens": 0}, "max_tokens must be a positive"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_k": 0.5}, "top_k must be"),
        ("a", {"top_p": 90}, "top_p must be"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty must be"),
        ("a", {"seed": "1"}, "seed must be"),
        ("a", {"stop": ""}, "stop must be"),
        ("a", {"stop": [2]}, "stop must be"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_piece(generator, prompt, options, message):
    with pytest.raises(InputError, match=message):
        generator.stream(prompt, **options)


def test_models_that_are_not_decoders_with_a_cache_are_refused(tmp_path):
    ids = np.int64([[1]])
    for feed, message in (
        ({"input_ids": ids}, "not a decoder with a KV cache"),
        ({"input_ids": ids, "encoder_hidden_states": ids}, "needs encoder_hidden_states"),
    ):
        model = make_model([make_node("Neg", ["input_ids"], ["logits"])], feed, ["logits"])
        with pytest.raises(UnsupportedError, match=message):
            onnxcl.Generator(make_folder(tmp_path / str(len(feed)), model=model))
    with pytest.raises(UnsupportedError, match="an encoder and a decoder"):
        onnxcl.Generator(make_folder(tmp_path / "whisper", config={"is_encoder_decoder": True}))
    with pytest.raises(UnsupportedError, match="does not give its open sizes"):
        onnxcl.Generator(make_folder(tmp_path / "sizeless", config=None))


def test_a_missing_or_damaged_part_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="There is no folder"):
        onnxcl.Generator(tmp_path / "gone")
    with pytest.raises(ModelError, match=r"no \.onnx file"):
        onnxcl.Generator(tmp_path)
    make_folder(tmp_path, tokenizer_config=None)
    with pytest.raises(InputError, match="Pass its folder"):
        onnxcl.Generator(tmp_path / "model.onnx")
    with pytest.raises(InputError, match="no option 'top_k'"):
        onnxcl.Generator(tmp_path, top_k=1)
    with pytest.raises(ModelError, match="no chat template"):
        onnxcl.Generator(tmp_path).generate([user("hi")])
    with monkeypatch.context() as patch, pytest.raises(UnsupportedError, match=r"onnxcl\[text\]"):
        patch.setitem(sys.modules, "tokenizers", None)
        onnxcl.Generator(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(UnsupportedError, match=r"this one is 1\.0\.1.*onnxcl\[text\]"):
        patch.setattr("tokenizers.__version__", "1.0.1")
        onnxcl.Generator(tmp_path)
    for name, content, message in (
        ("tokenizer.json", b"version https", "tokenizer.json is damaged"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"[]", "config.json must hold a JSON object"),
        ("config.json", "{}".encode("utf-16"), "not UTF-8"),
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ModelError, match=message):
            onnxcl.Generator(tmp_path)
    (make_folder(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        onnxcl.Generator(tmp_path)
