"""Oclgrind finds races and accesses out of bounds, and has the limits of a modest device."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOME = [(part, "some") for part in ("tiles", "teams", "scatters", "gradients", "bad_indices", "graphs")]
ALL = [pytest.param(part, "all", marks=pytest.mark.slow) for part in ("tiles", "graphs")]


@pytest.mark.parametrize(("part", "extent"), SOME + ALL)
def test_kernels_have_no_race_and_stay_in_bounds(part, extent, tmp_path):
    assert shutil.which("oclgrind"), "This test needs Oclgrind; on Debian or Ubuntu: sudo apt install oclgrind"
    log = tmp_path / "log"
    command = ["oclgrind", "--data-races", "--max-wgsize", "256", "--log", log, sys.executable]
    result = subprocess.run(
        [*command, "-m", "tests.codegen.under_oclgrind", part, extent],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OCL_ICD_FILENAMES": ""},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "finished", result.stderr
    assert not log.read_text()[:4000]  # the simulator's exit status stays 0
