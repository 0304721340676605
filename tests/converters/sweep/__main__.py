"""Sweep some operations, and show each case that fails: `python -m tests.converters.sweep 'Segment*' images`."""

import argparse
import fnmatch
import logging
import sys
import time

from tests.converters.sweep.cases import Cases
from tests.converters.sweep.table import FAMILIES, ROWS
from tests.converters.sweep.verdicts import judge


def main():
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(prog="python -m tests.converters.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of rows or of families")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="use the device only where onnxruntime disagrees")
    parser.add_argument("--faults", type=int, default=3, help="leave a row after so many (default: 3)")
    options = parser.parse_args()
    families = [x.name for name in options.patterns for row in FAMILIES.get(name, ()) for x in row.each()]
    patterns = [*options.patterns, *families]
    rows = [row for row in ROWS if any(fnmatch.fnmatchcase(row.name, pattern) for pattern in patterns)]
    if not rows:
        parser.error("no row matches")
    failed = [row.name for row in rows if not sweep(row, options)]
    print(f"{len(rows) - len(failed)} of {len(rows)} rows pass. Failed: {' '.join(failed) or 'none'}")
    return bool(failed)


def sweep(row, options):
    cases, count, faults, start = Cases(row, options.seed), 0, 0, time.process_time()
    for count, case in enumerate(cases, 1):
        if fault := judge(row, case, quick=options.quick, unaided=count == 1):
            print(f"  {fault.kind.upper()} {row.name} ({case.form})\n    {fault.detail[:500]}", flush=True)
            if (faults := faults + 1) == options.faults:
                break
    if cases.unreached:
        print(f"  TensorFlow took none with {'; '.join(cases.unreached)}: {cases.rejections.most_common(1)}")
    print(f"{row.name}: {count} cases, {faults} faults, {time.process_time() - start:.0f} s", flush=True)
    return count and not faults


if __name__ == "__main__":
    sys.exit(main())
