"""Stateless random numbers"""

from tests.converters.sweep.rows import Data, Param, Row

SHAPE = Param([3, 5], [2, 0], [7], [])
SEEDED = dict(seed=Data("2"), shape=SHAPE)
KEYED = dict(key=Data("1"), counter=Data("2"), shape=SHAPE, alg=Param(1, 3, constant=True))
BOUNDS = dict(minval=Data("", high=3), maxval=Data("", low=4))
ALPHAS = [0.2, 0.9, 1, 1.1, 7, 1e4]
GAMMA = dict(
    shape=Param([3, 5], [0, 5], [40, 3, 5]),
    alpha=tuple(Data(sizes, values=lambda s, shape: s.rng.choice(ALPHAS, shape)) for sizes in ("", "5")),
)

ROWS = [
    Row("StatelessRandomGetKeyCounter", seed=Data("2")),
    Row("StatelessRandomUniform StatelessRandomNormal", **SEEDED),
    Row("StatelessRandomUniformV2 StatelessRandomNormalV2", **KEYED),
    Row("StatelessTruncatedNormal", **SEEDED),
    Row("StatelessTruncatedNormalV2", **KEYED),
    Row("StatelessRandomGammaV2", **(SEEDED | GAMMA)),
    Row("StatelessRandomGammaV3", **(KEYED | GAMMA)),
    Row("StatelessRandomUniformInt", **SEEDED, **BOUNDS),
    Row("StatelessRandomUniformIntV2", **KEYED, **BOUNDS),
]
