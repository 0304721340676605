import numpy as np
import pytest

from onnxcl.errors import ModelError
from tests.operators.packing import Case, assert_give, assert_serve_other_sizes, normal, run

EQUATIONS = {
    "ij->ji": [(2, 3)],
    "bA": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ij": [(3, 2, 3)],
    "iijj->j": [(2, 2, 3, 3)],
    "...ii -> ...i": [(2, 3, 3)],
    "i,i": [(5,), (5,)],
    "i,j": [(2,), (3,)],
    ",ij": [(), (2, 3)],
    "ij,jk": [(2, 1), (4, 3)],
    "ab,bc->ca": [(2, 0), (0, 3)],
    "ij,ij->ij": [(2, 3), (1, 3)],
    "bqhd,bkhd->bhqk": [(2, 3, 4, 5), (2, 6, 4, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "a...b,b...->...": [(2, 3, 4), (4, 3)],
    "ab,cd,bc->ad": [(2, 3), (4, 5), (3, 4)],
    "i,i,i->": [(4,), (4,), (4,)],
}


def with_numpy_result(equation, shapes, dtype):
    inputs = [np.asarray(5 * normal(*shape, seed=seed)).astype(dtype) for seed, shape in enumerate(shapes)]
    return Case("Einsum", *inputs, equation=equation), np.einsum(equation, *inputs)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_einsum_agrees_with_numpy(dtype):
    assert_give(*(with_numpy_result(*row, dtype) for row in EQUATIONS.items()), tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_equations_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    pairs = []
    for _ in range(15):
        sizes = dict(zip("abcDE", rng.integers(1, 5, 5).tolist(), strict=True))
        terms = ["".join(rng.choice(list(sizes), rng.integers(5))) for _ in range(rng.integers(1, 5))]
        output = "".join(letter for letter in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.5)
        shapes = []
        for term in terms:
            own = {letter: size if rng.random() < 0.8 else 1 for letter, size in sizes.items()}
            shapes.append([own[letter] for letter in term])
        pairs.append(with_numpy_result(f"{','.join(terms)}->{output}", shapes, np.int64))
    assert_give(*pairs)


def test_one_graph_serves_other_sizes():
    assert_serve_other_sizes(
        lambda n: [
            Case("Einsum", normal(n, n, 2, 3), normal(n, n, 2, 3, seed=1), equation="bqhd,bkhd->bhqk"),
            Case("Einsum", normal(n, n), equation="ii->i"),
        ]
    )


@pytest.mark.parametrize("equation", ["i", "ijk", "ij,jk", "ij->k", "ij->ii", "ii", "i.j", "i1", "...i...", "ij->i->"])
def test_an_equation_that_does_not_fit_is_an_error(equation):
    with pytest.raises(ModelError, match="Einsum"):
        run(Case("Einsum", normal(2, 3), equation=equation))
