import itertools
import random

from onnxcl.plan.plan import Scratch
from onnxcl.runtime.plan_memory import plan_memory


def test_tensors_that_are_alive_together_never_overlap_and_arenas_keep_to_the_limit():
    rng = random.Random(0)
    scratch = [Scratch(rng.randint(1, 9000), first, first + rng.randint(0, 12)) for first in range(200)]
    places, arenas = plan_memory(scratch, [tensor.size for tensor in scratch], 16384)
    assert len(arenas) > 1 and max(arenas) <= 16384
    assert all(place.offset + tensor.size <= arenas[place.arena] for tensor, place in zip(scratch, places, strict=True))
    for (a, at), (b, bt) in itertools.combinations(zip(scratch, places, strict=True), 2):
        if b.first <= a.last and at.arena == bt.arena:
            assert at.offset + a.size <= bt.offset or bt.offset + b.size <= at.offset


def test_a_chain_needs_room_for_two_tensors():
    scratch = [Scratch(1024, step, step + 1) for step in range(50)]
    assert plan_memory(scratch, [1024] * 50, 2**30)[1] == [2048]
