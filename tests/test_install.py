"""onnxcl as a user installs it: in a new environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OCL_ICD_FILENAMES")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path
    shutil.rmtree(tmp_path / "environment", ignore_errors=True)  # 3 GB, which pytest would keep


def assert_demo_works(requirement, folder):
    venv.create(folder / "environment", with_pip=True)
    programs = folder / "environment" / ("Scripts" if sys.platform == "win32" else "bin")
    run(programs / "python", "-m", "pip", "install", "--no-compile", requirement, cwd=folder)
    assert "OK: agrees with onnxruntime" in run(programs / "onnxcl", "demo", cwd=folder)


def test_the_demo_works_from_a_built_wheel(folder):
    # From a clone, so that leftovers in the checkout cannot make up for what the package forgets.
    run("git", "clone", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=folder)
    (wheel,) = (folder / "dist").glob("*.whl")
    assert_demo_works(f"{wheel}[cpu,tf]", folder)


def test_the_demo_works_from_a_git_url(folder):
    url = ROOT.as_uri().replace("file:///", "file://localhost/")  # older versions of pip insist on a host
    assert_demo_works(f"onnxcl[cpu,tf] @ git+{url}", folder)
