import json
from dataclasses import replace
from types import SimpleNamespace

from onnxcl.codegen.cost_model import is_relayed
from onnxcl.codegen.tile_rules import choose_tile, rank_tiles
from onnxcl.engine.tuning import load_tiles, store_tiles
from onnxcl.graph.tiles import Problem, Tile
from onnxcl.plan.target import Options
from onnxcl.targets import traits_of
from onnxcl.tools.tune import Search
from tests.targets.devices import DEVICES, described_target

H100, A100 = (
    SimpleNamespace(name=name, platform="CUDA", _traits=traits_of(DEVICES[name])) for name in ("h100", "a100")
)
HOPPER = described_target("h100", with_units=True, tuned={})
MODEST = described_target("unknown gpu", cores=4, group_size=64, local_bytes=16 * 1024)


def test_every_tile_that_ships_for_hopper_is_used_there_and_nowhere_else():
    tiles = load_tiles(H100)
    assert len(tiles) > 50
    assert all(choose_tile(problem, replace(HOPPER, tuned=tiles)) == tile for problem, tile in tiles.items())
    assert load_tiles(A100) == {}


def test_no_tile_ships_for_a_step_of_a_relay_since_tuning_times_kernels_apart():
    assert not any(is_relayed(choose_tile(problem, HOPPER), problem, HOPPER) for problem in load_tiles(H100))
    small = Problem(1, 128, 3072, 1, 768, "fp16")
    assert is_relayed(choose_tile(small, HOPPER), small, HOPPER)
    assert choose_tile(small, replace(HOPPER, options=Options(relays=False))) == choose_tile(small, HOPPER)


def test_the_owners_results_win_and_are_stored_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    shipped = load_tiles(H100)
    problem, tile = next(iter(shipped.items()))
    path = store_tiles(H100, own := {problem: tile._replace(rows=4)})
    assert load_tiles(H100) == shipped | own
    assert len(json.loads(path.read_text())["results"]) == 1


def test_a_search_on_a_modest_device_tries_each_tile_once_and_keeps_the_fastest():
    ranked = rank_tiles(Problem(1, 500, 300, 9, 64), MODEST)
    assert len(ranked) >= 8 and all(
        MODEST.work_items(tile) <= 64 and MODEST.staged_bytes(tile) <= 16384 for tile in ranked
    )
    seconds = {tile: 2.0 if number != 5 else 1.0 for number, tile in enumerate(ranked)}
    search, tried = Search(ranked, ranked[0], 2.0), [ranked[0]]
    while search.untried:
        tried.append(tile := search.propose())
        search.record(tile, seconds[tile])
    assert sorted(tried) == sorted(ranked) and search.leader == ranked[5]


def test_a_tile_that_was_tuned_wins_on_a_gpu_whose_calibration_never_timed_it():
    problem, tile = Problem(1, 500, 300, 9, 64), Tile(64, 128, 16, 8, 8)
    assert choose_tile(problem, described_target("unknown gpu", tuned={problem: tile})) == tile
