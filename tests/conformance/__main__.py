"""Run every node test of the onnx package through `onnxcl.backend`: `python -m tests.conformance [PATTERN]`."""

import argparse
import os
import re
import sys
import tempfile
import time
from itertools import groupby

import onnx

from tests.conformance.cases import ON_DEVICE, load_cases, run_case
from tests.conformance.verdict import EXCEPTIONS, read_exceptions, summary, surprises
from tests.conformance.workers import run_batches


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match this expression")
    parser.add_argument("--workers", type=int, default=2, help="processes (default: 2)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a case fails (default: 120)")
    arguments = parser.parse_args()
    start, listed, every = time.monotonic(), read_exceptions(), load_cases()
    cases = [case for case in every if re.search(arguments.pattern, case.name)]
    if not cases:
        parser.error(f"no case matches {arguments.pattern!r}")
    # A case and its expanded forms often share their kernels, which two processes would otherwise build at once.
    batches = [list(batch) for _, batch in groupby(sorted(cases, key=_stem), _stem)]
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("ONNXCL_CACHE_DIR", cache)
        for case, result in run_batches(run_case, batches, arguments.workers, arguments.timeout):
            results[case.name] = result
            if result.outcome != ON_DEVICE:
                print(f"{result.outcome:8} {case.name}: {result.detail}", flush=True)
            if len(results) % 200 == 0:
                print(f"{len(results)} of {len(cases)} after {time.monotonic() - start:.0f} s", file=sys.stderr)
    if unexpected := surprises(results, listed, {case.name for case in every}):
        print(f"\nNot as {EXCEPTIONS.name} has it:", *unexpected, sep="\n  ")
    print(f"\nonnx {onnx.__version__}, {time.monotonic() - start:.0f} s", *summary(results), sep="\n")
    return 1 if unexpected else 0


def _stem(case):
    return case.name.partition("_expanded")[0]


if __name__ == "__main__":
    sys.exit(main())
