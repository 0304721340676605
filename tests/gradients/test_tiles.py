"""A large GPU chooses other tiles, splits and methods than the devices of a test do, so here they are drawn by lot."""

import numpy as np
import pytest

from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.compiler import products, winograd
from tests.gradients.test_operators import check, given, one

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(24))
def test_convolution_gradients_hold_for_any_choice(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    size = pick([None, None, 2, 4])
    monkeypatch.setattr(winograd, "choose_size", lambda *_: size)
    monkeypatch.setattr(products, "choose_tile", lambda problem, target, **_: pick(rank_tiles(problem, target)))
    monkeypatch.setattr(products, "choose_parts", lambda problem, counts, target: pick([1, *counts]))
    kernel, stride = (3, 1) if size else (pick([1, 2, 3]), pick([1, 2]))
    channels, features = (pick([16, 48] if size else [3, 4, 20, 64]) for _ in range(2))
    image = pick([(8, 8), (7, 10), (16, 4)])
    options = {"device": "pocl", "backend": "gpu"} if seed % 4 else {}
    session = None
    for batch in (4, 3, 5):  # the plan for the later ones has a symbol for the batch
        feed = given((batch, channels, *image), (features, channels, kernel, kernel))
        case = one("Conv", feed, pads=[kernel // 2] * 4, strides=[stride] * 2)
        session = check(*case, session=session, **options)
