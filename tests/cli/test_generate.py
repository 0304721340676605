import io
import re

import pytest

import onnxcl
from onnxcl.cli import main
from tests.generation.tiny import continuation, make_folder, reply


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def generate(capsys, monkeypatch):
    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as stop:
            main(["generate", *map(str, arguments), "--fallback", "error"])
        return stop.value.code, *capsys.readouterr()

    return run


def shown(*answers):
    return "".join(answer.replace("\x1b", r"\x1b") + "\n" for answer in answers)


def interrupt_call(number, monkeypatch):
    calls, execute = iter(range(1, 999)), onnxcl.InferenceSession.execute

    def interrupted(*arguments, **keywords):
        if next(calls) == number:
            raise KeyboardInterrupt
        return execute(*arguments, **keywords)

    monkeypatch.setattr(onnxcl.InferenceSession, "execute", interrupted)


def test_a_prompt_is_answered_and_the_speed_goes_to_stderr(generate, folder):
    status, out, err = generate(folder, "hi", "--system", "be kind", "--max-tokens", 9)
    assert (status, out) == (0, shown(reply("<system>be kind<user>hi", 9)))
    assert re.match(r"Tokens: 9, at [\d.]+ tokens a second", err)


def test_a_prompt_is_continued_without_a_template_and_control_characters_are_spelt_out(generate, folder, tmp_path):
    expected = continuation("a cat", 200)
    assert {"\x1b", "\t"} <= set(expected)
    assert generate(folder, "a cat", "--raw", "--max-tokens", 200)[:2] == (0, shown(expected))
    make_folder(tmp_path, tokenizer_config=None)
    assert generate(tmp_path, "a cat", "--max-tokens", 9)[:2] == (0, shown(continuation("a cat", 9)))
    status, _, err = generate(tmp_path)
    assert status == 2 and "no chat template" in err


def test_a_chat_remembers_and_goes_on_after_ctrl_c(generate, folder, monkeypatch):
    interrupt_call(4, monkeypatch)
    first = reply("<user>hi", 3)
    second = reply(f"<user>hi<assistant>{first}<user>more", 9)
    assert generate(folder, "--max-tokens", 9, typed="\ufeffhi\r\n\r\nmore")[:2] == (0, shown(first, second))


def test_ctrl_c_ends_a_single_answer_without_a_traceback(generate, folder, monkeypatch):
    interrupt_call(4, monkeypatch)
    status, out, err = generate(folder, "hi")
    assert (status, out, err.strip()) == (130, shown(reply("<user>hi", 3)), "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "prompt is empty"), (["--raw"], "needs one"), (["hi", "--top-p", 2], "top_p must be")],
)
def test_bad_arguments_are_errors(generate, folder, arguments, message):
    status, out, err = generate(folder, *arguments)
    assert (status, out) == (2, "") and message in err
