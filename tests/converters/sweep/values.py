"""The kinds of values that every case is run on. Each feed has one scale, so that no error hides behind another."""

import numpy as np

KINDS = ("ordinary", "ties", "tiny", "large", "huge", "special", "empty")


def draw(rng, kind, shape, dtype, low=None, high=None):
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < {"tiny": 0, "huge": 1}.get(kind, 0.5))
    if dtype.kind == "c":
        real, imaginary = (draw(rng, kind, shape, np.dtype(np.float32), low, high) for _ in range(2))
        return np.stack([real, imaginary], -1).view(dtype)[..., 0]
    values = np.asarray((_integers if dtype.kind in "iu" else _floats)(rng, kind, shape, dtype))
    if low is not None or high is not None:
        lowest, highest = -np.inf if low is None else low, np.inf if high is None else high
        start = low if low is not None else high - 8
        others = rng.uniform(start, min(highest, start + 8) if high is None else high, shape)
        values = np.where((values >= lowest) & (values <= highest), values, np.asarray(others).astype(values.dtype))
    return values.astype(dtype)


def _floats(rng, kind, shape, dtype):
    if kind == "ties":
        return rng.integers(-5, 6, shape) / 2
    scales = {"tiny": 1e-3, "large": 8} if dtype == np.float16 else {"tiny": 1e-8, "large": 100, "huge": 1e12}
    values = np.asarray(rng.standard_normal(shape) * scales.get(kind, 1))
    if kind == "special":
        return np.where(rng.random(shape) < 0.25, rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape), values)
    return values


def _integers(rng, kind, shape, dtype):
    limits = np.iinfo(dtype)
    small = np.asarray(rng.integers(max(limits.min, -9), 10, shape)).astype(dtype)
    if kind in ("ties", "tiny"):
        return rng.integers(max(limits.min, -2), 3, shape)
    if kind == "large":  # neighbours, which a float cannot tell apart
        return small + dtype.type(limits.max // 5 * 4)
    if kind == "huge":
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    if kind == "special":
        return np.where(rng.random(shape) < 0.3, rng.choice(np.array([limits.min, limits.max], dtype), shape), small)
    return small
