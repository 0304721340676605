"""Write operators.md from onnxcl's registries: `python docs/make_operators.py`."""

import inspect
import textwrap
from pathlib import Path

import onnx

from onnxcl.engine.drivers import DRIVERS
from onnxcl.operators.registry import LOWERINGS

_OURS = "onnxcl."  # a domain that only our own traces use
PAGE = Path(__file__).with_name("operators.md")
TEXT = """\
# Operators

This page lists the ONNX operators that run on the device. For the nodes of one model, run `onnxcl explain MODEL`.

Of the {total} standard operators in onnx {version}, {lowered} are lowered to kernels, {driven} more are driven
by the host with their data on the device, and {fallen} run on the CPU fallback. `make conformance` runs ONNX's node
tests, and `tests/conformance/exceptions.toml` gives the reason for each one that fails or falls back.
`python docs/make_operators.py` generates this page.

## On the fallback

{fallback}

Operators of other domains (`ai.onnx.ml`, `com.microsoft`) also fall back, unless they are listed below or the model
defines them as functions. A node of a lowered operator falls back if it has string tensors, a type that the
device lacks, an attribute that is not listed, or an opset before the first that is listed.

## Control flow, sequences and optionals

{drivers}

A sequence is passed and returned as a list, and an empty optional as `None`. The host reads back conditions, trip
counts, positions, and the tensors of up to 16 kB that a Loop appends. It cuts and joins those that it already has.
A subgraph compiles once, even if a size changes between iterations.

| operator | runs without the host between iterations |
| --- | --- |
| If | when the condition follows from constants and shapes |
| Scan | from opset 9 |
| Loop | when the condition is constant or compares counters with fixed limits, and the states keep their shapes |

Any other Loop with a short body runs up to 128 iterations between two readings of its condition, if its states keep
their shapes and it only appends to sequences. The host drives the rest one iteration at a time, as it does whenever a
body holds a random draw, a fallback node, another loop (a recurrent layer is one) or a size that depends on data.

## onnxruntime's own operators

The `com.microsoft` operators in the table below, and SimplifiedLayerNormalization, are what onnxruntime's optimisers,
quantiser and model builder write. Save an optimised model at `ORT_ENABLE_EXTENDED` or lower: `ORT_ENABLE_ALL` may add
operators for one CPU's memory layout, which fall back. So do these forms:

| operator | falls back with |
| --- | --- |
| Attention, QAttention, MultiHeadAttention | a past that shares its buffer with the present |
| MultiHeadAttention | `unidirectional`, if it has several queries and another number of new keys |
| RotaryEmbedding | `is_packed_batching`, or caches with more angles than it uses |
| FusedGemm | the activations ScaledTanh and ParametricSoftplus |
| MatMulIntegerToFloat | several zero points for A |
| QGemm | only one of `y_scale` and `y_zero_point` |

A quantised result that lies on a tie may differ from onnxruntime's by one step. DynamicQuantizeLSTM rounds the whole
batch's hidden state with one scale, so with sequences of several lengths it agrees only to within that rounding.

## Lowered to kernels

Where an operator has several lowerings, each holds from its opset up to the next.

| operator | from opset | attributes |
| --- | --- | --- |
{rows}
"""


_CONTEXT = {"opset", "outputs", "evaluate"}  # keywords that are no attributes


def render():
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if s.domain == ""]
    standard = {schema.name for schema in schemas}
    fallen = standard - set(LOWERINGS) - set(DRIVERS)
    first = {name: min(s.since_version for s in schemas if s.name == name) for name in standard}
    return TEXT.format(
        version=".".join(onnx.__version__.split(".")[:2]),
        total=len(standard),
        lowered=len(standard & set(LOWERINGS)),
        driven=len(set(DRIVERS) - set(LOWERINGS)),
        fallen=len(fallen),
        fallback=_listed(fallen),
        drivers=_listed(DRIVERS),
        rows="\n".join(_row(name, first.get(name, 1)) for name in sorted(LOWERINGS) if not name.startswith(_OURS)),
    )


def _listed(names):
    return textwrap.fill(", ".join(sorted(names)) + ".", 116)


def _row(name, first):
    opsets = sorted({max(lowering.since, first) for lowering in LOWERINGS[name]})
    attributes = {
        parameter.name
        for lowering in LOWERINGS[name]
        for parameter in lowering.signature.parameters.values()
        if parameter.kind is inspect.Parameter.KEYWORD_ONLY
    }
    names = sorted(keyword.rstrip("_") for keyword in attributes - _CONTEXT)
    return f"| {name} | {', '.join(map(str, opsets))} | {', '.join(names)} |"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
