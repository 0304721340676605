"""Oclgrind finds races and accesses out of bounds, and can play a modest device."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEVICES = {
    "modest": f"--max-wgsize 256 --local-mem-size {2**15} --global-mem-size {2**27}",  # and neither fp16 nor fp64
    "mali": f"--max-wgsize 1024 --local-mem-size {2**15} --global-mem-size {2**27} --compute-units 4",
    "ample": f"--max-wgsize 1024 --local-mem-size {2**18} --global-mem-size {2**30}",
}
# The templates that each function of under_oclgrind.py fails without.
REACHED = {
    "tiles": {"cpu/contraction", "gpu/contraction", "nvidia/tensor_cores", "nvidia/ptx", "common/epilogue"},
    "families": {"gpu/direct", "gpu/parts", "common/unrolled"},
    "instructions": {"gpu/matrix", "gpu/sides"},
    "portable_attention": {"cpu/attention", "gpu/attention"},
    "shared_tiles": {"nvidia/tensor_cores", "nvidia/split_k"},
    "transposed_tiles": {"nvidia/tensor_across"},
    "relays": {"gpu/relay", "gpu/counters"},
    "bundles": {"gpu/bundle"},
    "teams": {"gpu/loops", "common/row", "common/kernel", "common/prelude", "common/elementary", "common/narrow"},
    "quotients": {"common/exact", "common/conversions"},
    "scatters": {"cpu/scatter", "gpu/latest", "gpu/merge"},
    "selections": {"cpu/sort", "cpu/running_sum", "gpu/merge", "cpu/suppress", "gpu/suppress", "common/boxes"},
    "gradients": {"cpu/mixing", "gpu/mixing", "common/square"},
    "attention": {"nvidia/attention"},
    "loops": {"cpu/relay"},
    "packed_weights": {"cpu/panel_product", "gpu/matrix_vector", "common/codes"},
    "integers": {"cpu/contraction", "gpu/contraction", "common/dots"},
    "caches": {"cpu/attention_parts", "gpu/attention_parts", "cpu/softmax"},
    "bad_indices": {"gpu/loops"},
    "graphs": {"cpu/loops", "gpu/loops"},
}
TEMPLATES = {f"{path.parent.name}/{path.stem}" for path in ROOT.glob("kernels/*/*.cl")}
# Those that hold macros, and no kernel.
IMPORTED = {name for name in TEMPLATES if name.startswith("common/")} | {
    "nvidia/ptx",
    "nvidia/split_k",
    "gpu/counters",
    "gpu/parts",
    "gpu/sides",
    "cpu/softmax",
}
IN_ASSEMBLY = {"nvidia/conversions", "nvidia/counters"}  # their twins in plain C are in common/ and gpu/
LONG = ("instructions", "shared_tiles", "transposed_tiles", "relays", "attention")
SOME = [(part, "some", "modest") for part in REACHED if part not in LONG]
ALL = [(part, "all", "modest") for part in ("tiles", "families", "portable_attention", "gradients", "graphs", *LONG)]
ALL += [(part, "all", "modest") for part in ("packed_weights", "integers", "caches")]
SOME += [("teams", "some", "mali")]
ALL += [
    (part, "some", device) for part in REACHED for device in ("ample", "mali") if (part, device) != ("teams", "mali")
]
ALL += [("graphs", "all", "mali"), ("selections", "all", "modest")]
# The simulator is at odds with its own optimiser. It cannot run the reversal of bits that this finds in a swizzle, sees
# a race in the stray lanes of a vector store that was split, and gets some range checks of a remainder wrong.
UNOPTIMISED = {("transposed_tiles", "some"), ("relays", "some")}
UNOPTIMISED |= {(part, "all") for part in ("transposed_tiles", "relays", "graphs", "integers")}


def test_the_cases_between_them_reach_every_template():
    assert set().union(*REACHED.values()) == TEMPLATES - IN_ASSEMBLY


@pytest.mark.parametrize(("part", "extent", "device"), SOME + [pytest.param(*x, marks=pytest.mark.slow) for x in ALL])
def test_kernels_have_no_race_and_stay_in_bounds(part, extent, device, tmp_path):
    assert shutil.which("oclgrind"), "This test needs Oclgrind; on Debian or Ubuntu: sudo apt install oclgrind"
    log = tmp_path / "log"
    command = ["oclgrind", "--data-races", "--max-errors", "1000000", "--log", log, *DEVICES[device].split()]
    command += ["--build-options", "-cl-opt-disable"] * ((part, extent) in UNOPTIMISED) + [sys.executable]
    result = subprocess.run(
        [*command, "-m", "tests.codegen.under_oclgrind", part, extent, device],
        cwd=ROOT,
        env=os.environ | {"OCL_ICD_FILENAMES": "", "ONNXCL_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "finished", result.stderr
    reports = [text for text in re.split(r"\n(?=\S)", log.read_text()) if text.strip()]  # the exit status stays 0
    assert not [text for text in reports if not (part == "relays" and is_between_groups(text))][:3]


def is_between_groups(report):
    """A relay's work-groups wait for each other on a counter, which the simulator does not take for an order."""
    return "data race at global memory" in report and len(set(re.findall(r"Group\(.*?\)", report))) == 2
