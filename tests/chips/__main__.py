"""Compile models' kernels with other makers' compilers. Nothing is run.

It fails on an error, on a spill in a kernel that does 1% of a model's arithmetic, and where a chip's matrix or dot
instruction is missing from the assembly. What each kernel gave is kept, so only those that changed are built again.
Of a model that runs in stages, only the first is compiled.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import onnx
from onnx.helper import tensor_dtype_to_np_dtype

from onnxcl.compiler import compile_graph
from onnxcl.engine.dot_probe import needs_dot
from onnxcl.graph.dims import hint, names, recording
from onnxcl.graph.primitives import Spec
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from onnxcl.models import NETWORKS, load_network
from onnxcl.runtime.opencl.program import build_options
from onnxcl.targets.dots import PLAIN_BYTES
from tests.chips.chips import CHIPS
from tests.chips.inside import MARK
from tests.chips.small_models import SMALL_MODELS, training_step

FOLDER = Path("build/chips").resolve()
ROOT, INSIDE = FOLDER / "root", Path(__file__).with_name("inside.py")
ENTER = 'for x in dev proc sys; do mount --rbind /$x "$0/$x"; done; exec chroot "$0" /usr/bin/python3 /inside.py "$@"'
OPEN_SIZE = 128  # of an input's open axes, other than its first
PRECISIONS = ["fp32", "fp16", "bf16"]
HOT = 0.01
TRAINING = "training"


@lru_cache(1)
def lowered(name, batch):
    if name in SMALL_MODELS:
        return SMALL_MODELS[name](batch)
    model = Model(load_network(name) if name in NETWORKS else onnx.load(name))
    specs = {}
    for value in model.inputs:
        kind = value.type.tensor_type
        shape = tuple(size.dim_value or (OPEN_SIZE if axis else batch) for axis, size in enumerate(kind.shape.dim))
        specs[value.name] = Spec(shape, tensor_dtype_to_np_dtype(kind.elem_type))
    with recording():
        return lower(model, specs, None, frozenset({"double"})).graph


def build(chip, options, prelude, sources):
    """The facts of each kernel, by name. Those that fail together are tried apart."""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", ENTER, ROOT, CHIPS[chip].compiler, chip, *options]
    done = subprocess.run(command, input=MARK.join([prelude, *sources.values()]), capture_output=True, text=True)
    if not done.returncode:
        return json.loads(done.stdout)
    if len(sources) == 1 and CHIPS[chip].compiler == "asahi" and "non-unwinding panic" in done.stderr:
        return {name: {"unchecked": "the fake GPU cannot be sent tables, such as log's"} for name in sources}
    if len(sources) == 1:
        return {name: {"error": done.stderr.strip()[:1000]} for name in sources}
    return {name: build(chip, options, prelude, {name: text})[name] for name, text in sources.items()}


def facts_of(chip, plan, options):
    setting = hashlib.sha256(f"{options} {plan.prelude} {INSIDE.read_text()}".encode()).hexdigest()[:16]
    (folder := FOLDER / "results" / chip / setting).mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.json" for name in plan.kernels}
    facts = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    if missing := {name: text for name, text in plan.kernels.items() if name not in facts}:
        facts |= build(chip, options, plan.prelude, missing)
    for name in missing:
        (folder / f"{name}.cl").write_text(plan.prelude + plan.kernels[name])
        if "error" not in facts[name]:
            (draft := paths[name].with_suffix(f".{id(plan)}")).write_text(json.dumps(facts[name]))
            draft.replace(paths[name])
    return facts


def check(case):
    """A row of the table, and the faults."""
    name, batch, precision, chip = case
    if name == TRAINING:
        target, graph = CHIPS[chip].target("fp32"), training_step(batch, precision)
    else:
        target, graph = CHIPS[chip].target(precision), lowered(name, batch)
    if needs_dot(graph):
        target = replace(target, dot=CHIPS[chip].dot)
    with recording():
        plan = compile_graph(
            graph, target, tuple(sorted({key for x in graph.nodes for size in x.shape for key in names(size)}))
        )
    facts = facts_of(chip, plan, build_options(plan.prelude, target.rounds_correctly))
    work, launches = Counter(), {launch.kernel: launch for launch in plan.launches}
    for launch in plan.launches:
        work[launch.kernel] += hint(launch.flops) / max(sum(hint(x.flops) for x in plan.launches), 1)
    faults = [f"{kernel}: {x['error']}" for kernel, x in facts.items() if "error" in x]
    spills = [kernel for kernel, x in facts.items() if x.get("spilled")]
    for kernel, x in facts.items():
        launch = launches[kernel]
        if kernel in spills and work[kernel] >= HOT:
            tile = launch.tiling[1] if launch.tiling else ""
            faults.append(f"{kernel} spills {x['spilled']} bytes, and does {work[kernel]:.0%} of the work {tile}")
        if x.get("most_items", launch.group_size) < launch.group_size:
            faults.append(f"{kernel} is limited to {x['most_items']} of its {launch.group_size} work-items")
    on_matrix = [kernel for kernel, x in facts.items() if CHIPS[chip].mnemonic in x.get("matrix", ())]
    faults += [f"{x} lacks its instruction" for x in facts if x.rpartition("_")[0] == "matrix" and x not in on_matrix]
    if CHIPS[chip].mnemonic and precision != "fp32" and name in (*NETWORKS, TRAINING) and not on_matrix:
        faults.append(f"no kernel has {CHIPS[chip].mnemonic}")
    if target.dot not in (None, PLAIN_BYTES):
        products = [kernel for kernel in facts if "dot_add" in plan.kernels[kernel]]
        faults += [f"{x} lacks {target.dot.name}" for x in products if "v_dot4" not in facts[x].get("matrix", ())]
    spilling, matrix = (sum(work[kernel] for kernel in some) for some in (spills, on_matrix))
    figures = f"{len(facts):8}{len(spills):7}{spilling:9.1%}{matrix:11.0%}"
    figures += "".join(
        f"\n    not checked: {kernel}: {x['unchecked']}" for kernel, x in facts.items() if "unchecked" in x
    )
    return f"{Path(name).stem:16}{batch:6}  {precision:10}{chip:9}{figures}", faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=[*NETWORKS, *SMALL_MODELS, TRAINING], help="ONNX files, or built-in ones"
    )
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=CHIPS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()
    for name in ("proc", "sys"):
        (ROOT / name).mkdir(exist_ok=True)
    shutil.copy(INSIDE, ROOT)
    cases, failed = list(product(given.models, given.batches, given.precisions, given.chips)), 0
    print(
        f"{'model':16}{'batch':>6}  {'precision':10}{'chip':9}{'kernels':>8}{'spill':>7}{'of work':>9}{'on matrix':>11}"
    )
    with ProcessPoolExecutor(given.workers) as pool:
        for row, faults in pool.map(check, cases):
            print(row, *(f"\n    FAILED: {fault}" for fault in faults), flush=True)
            failed += bool(faults)
    print(f"{len(cases) - failed} of {len(cases)} pass.")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
