import pytest

from tests.random_graphs import RandomGraph
from tests.support import assert_close, open_session, run_onnxruntime

# The device, and the backend forced on it. None is the best device and its own backend.
TARGETS = [(None, None), ("pocl", "cpu"), ("pocl", "gpu")]


def compare(seed, device, backend, batches, **options):
    graph = RandomGraph(seed)
    session = open_session(graph.model, device, backend=backend, **options)
    for batch in batches or graph.shape[:1]:
        feed = graph.feed(batch)
        assert_close(session.run(None, feed), run_onnxruntime(graph.model, feed), 1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_agrees_with_onnxruntime(seed):
    compare(seed, *TARGETS[seed % 3], batches=None)


@pytest.mark.parametrize("seed", range(100, 109))
def test_a_random_graph_agrees_at_every_batch_size(seed):
    compare(seed, *TARGETS[seed % 3], batches=(2, 5, 3, 7))


@pytest.mark.parametrize("switch", ["sink_permutes", "fold_scales", "fuse", "reuse_memory"])
def test_an_optimisation_can_be_switched_off(switch):
    compare(200, None, None, batches=None, **{switch: False})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1150))
@pytest.mark.parametrize(("device", "backend"), TARGETS, ids=["best", "pocl", "pocl-as-gpu"])
def test_many_random_graphs_agree(seed, device, backend):
    compare(seed, device, backend, batches=(2, 5, 1, 9) if seed % 3 == 0 else None)
