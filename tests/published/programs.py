"""Running a program with and without `onnxcl exec`."""

import os
import subprocess
import sys

import onnxcl

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def run_both_ways(arguments, suffix, folder, text="", python=sys.executable):
    """The files that the program wrote with onnxcl and with onnxruntime. The file's name is its last argument."""
    patched = [python, "-m", "onnxcl", "exec", "--fallback", "error", "--"]
    for name, prefix in (("ours", patched), ("theirs", [])):
        command = [*prefix, python, *arguments, name + suffix]
        done = subprocess.run(command, cwd=folder, env=os.environ | QUIET, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert (f"onnxcl: running on {onnxcl.devices()[0].name}" in done.stderr) == bool(prefix)
    return folder / f"ours{suffix}", folder / f"theirs{suffix}"
