"""The walk-through works as typed in an empty folder, and prints what the page shows."""

import os
import re
import shlex
import subprocess
import sys

import pytest

import onnxcl
from tests.docs.manual import FENCE, PAGES

DEVICE_IN_THE_PAGE = "AMD EPYC"
MEASUREMENT = re.compile(r"\d+\.\d+(e-\d+)?|(?<=error )\S+")


def words_without_measurements(text):
    return MEASUREMENT.sub("#", text).split()


def python_arguments(language, code):
    """What to pass to Python for each step in a block. The installation is left out."""
    if language == "python":
        return [["-c", code]]
    lines = [line for line in code.splitlines() if not line.startswith("pip install")]
    return [["-m", *shlex.split(line, comments=True)] for line in lines]


@pytest.mark.slow
def test_the_steps_print_what_the_page_shows(tmp_path):
    environment = os.environ | {"ONNXCL_CACHE_DIR": str(tmp_path / "cache"), "ONNXCL_DEVICE": "0"}
    environment["PYTHONUNBUFFERED"] = "1"  # keeps stdout and stderr in the order that a terminal shows
    device, printed, compared = onnxcl.devices()[0].name, "", 0
    for language, code in FENCE.findall(PAGES["docs/getting-started.md"]):
        if not language:
            shown = code.replace(DEVICE_IN_THE_PAGE, device)
            assert words_without_measurements(printed) == words_without_measurements(shown)
            compared += 1
            continue
        for arguments in python_arguments(language, code):
            step = subprocess.run(
                [sys.executable, *arguments],
                cwd=tmp_path,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            printed = step.stdout
            assert step.returncode == 0, printed
    assert compared == 5
