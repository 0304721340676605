"""Every command line in the manual is parsed. Those in blocks also run, unless `NOT_RUN` says why not."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import onnx
import pytest
import typer

from onnxcl.bench.matrix.file import read_matrix
from onnxcl.cli import app, main
from tests.docs.manual import PAGES, blocks, code_spans
from tests.docs.scenes import make_plain_files, make_tensorflow_files
from tests.training.small_models import classifier

COMMANDS = typer.main.get_command(app).commands
NOT_RUN = {
    r"^(\w+=\S* )*onnxcl bench": "takes minutes to hours; tests/bench runs small cases",
    "^python -m": "takes minutes to hours",
    "^onnxcl serve": "tests/bridges/test_serve.py runs this line",
    "^onnxcl compile": "tests/inference/test_service.py runs this line",
    "--test$": "tests/tools/test_selftest.py runs it",
    "--device gpu": "needs a GPU",
    "-- piper": "needs a published voice; tests/published runs it",
}
NEEDS_TENSORFLOW = r"\.keras|\.pb|saved/|trained\.onnx"
SLOW = rf"{NEEDS_TENSORFLOW}|onnxcl (tune|exec)"
COMMAND = re.compile(r"(?:^|\| )((?:\w+=\S* )*(?:onnxcl|python -m onnxcl\S*)(?: .*?)?)(?: +#.*)?$", re.MULTILINE)


def lines_of(page):
    return [line for block in blocks(page, "sh") for line in COMMAND.findall(block.replace("\\\n", ""))]


def split(line):
    """The variables that it sets, and its words."""
    settings = re.match(r"(\w+=\S* )*", line)[0]
    return dict(word.split("=") for word in settings.split()), shlex.split(line.removeprefix(settings))


def sessions():
    """A page's lines run in order, in one folder."""
    for page in PAGES:
        if page == "docs/getting-started.md":  # test_getting_started.py runs it, on the files that it makes itself
            continue
        lines = [line for line in lines_of(page) if not any(re.search(pattern, line) for pattern in NOT_RUN)]
        if quick := [line for line in lines if not re.search(SLOW, line)]:
            yield pytest.param(quick, id=page)
        if slow := [line for line in lines if line not in quick]:
            yield pytest.param(slow, id=f"{page}-slow", marks=pytest.mark.slow)


def parse_a_recipe(module, arguments, monkeypatch):
    monkeypatch.setattr(module, "train", lambda *given: sys.exit("parsed"))
    with pytest.raises(SystemExit, match="parsed"):
        module.main(arguments)


def parse_a_load_test(module, arguments, monkeypatch):
    (program := typer.Typer()).command()(module.measure)
    typer.main.get_command(program).make_context("serving", arguments)


PARSERS = {"onnxcl.models.recipes": parse_a_recipe, "onnxcl.bench.serving": parse_a_load_test}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Some options look for their file as they are parsed."""
    with chdir(folder := tmp_path_factory.mktemp("files")):
        make_plain_files()
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_no_line_that_calls_onnxcl_is_overlooked(page):
    code = [line.partition(" #")[0] for block in blocks(page, "sh") for line in block.splitlines()]
    assert len(lines_of(page)) == sum(bool(re.search(r"(^| )onnxcl([ .]|$)", line)) for line in code)


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in lines_of(page)}))
def test_a_line_parses(line, files, monkeypatch):
    monkeypatch.chdir(files)
    _, (program, name, *arguments) = split(line)
    if program == "onnxcl":
        COMMANDS[name].make_context(name, arguments)
    else:
        PARSERS[arguments[0]](importlib.import_module(arguments[0]), arguments[1:], monkeypatch)


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_text_have_the_options_that_they_are_given(page):
    """They stand with placeholders, or without their arguments, so they cannot be parsed."""
    for span in code_spans(page):
        if found := re.match(r"onnxcl ([a-z]+)(.*)", span):
            known = {flag for option in COMMANDS[found[1]].params for flag in option.opts}
            assert set(re.findall(r" (--?[a-z][\w-]*)", found[2].partition(" -- ")[0])) <= known, span


@pytest.mark.parametrize("lines", list(sessions()))
def test_the_lines_of_a_page_succeed(lines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))  # one of them clears it
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
    make_plain_files()
    if re.search(NEEDS_TENSORFLOW, " ".join(lines)):
        make_tensorflow_files()
    for line in lines:
        settings, words = split(line)
        if settings or words[1] == "exec":
            status = subprocess.run([sys.executable, "-m", *words], env=os.environ | settings).returncode
        else:
            with pytest.raises(SystemExit) as stop:
                main(words[1:])
            status = stop.value.code
        assert status == 0, line


def test_the_example_of_a_matrix_is_valid(tmp_path):
    (example,) = blocks("docs/benchmarking.md", "toml")
    (tmp_path / "matrix.toml").write_text(example)
    (tmp_path / "models").mkdir()
    onnx.save(classifier(), tmp_path / "models/mine.onnx")
    assert len(read_matrix(tmp_path / "matrix.toml")) == 2 * 2 * 2 * 4
