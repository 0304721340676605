"""Gradients of seeded graphs, for the input and every weight, against finite differences in doubles."""

import numpy as np
import pytest
from onnx.helper import make_node

from tests.gradients.test_operators import check
from tests.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
def test_a_random_graph(seed):
    graph = RandomGraph(seed, steps=6)
    outputs = sorted({graph.nodes[-1].output[0], *(value.name for value in graph.model.graph.output)})
    nodes = [*graph.nodes, *(make_node("Flatten", [name], [f"{name} flat"]) for name in outputs)]
    nodes.append(make_node("Concat", [f"{name} flat" for name in outputs], ["y"], axis=1))
    read = {name: graph.constants[name] for node in nodes for name in node.input if name in graph.constants}
    weights = {name: x for name, x in read.items() if x.dtype == np.float32 and x.ndim}
    settings = {name: x for name, x in read.items() if name not in weights}
    options = {"device": "pocl", "backend": "gpu"} if seed % 3 == 2 else {}
    check(nodes, {"x": graph.values["x"], **weights}, settings, **options)
