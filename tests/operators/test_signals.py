import numpy as np
import pytest

from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree_with_both,
    assert_give,
    assert_serve_other_sizes,
    normal,
    pack,
)
from tests.support import assert_close, open_session


def spectrum(x):
    y = np.fft.fft(x[..., 0].astype(np.float64) + 1j * x[..., 1])
    return np.stack([y.real, y.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [None, *(pytest.param(Fixed(n), marks=pytest.mark.slow) for n in (5, 16))])
def test_transforms_go_both_ways(length):
    real, both = normal(2, 9, 3, 1), normal(2, 9, 3, 2)
    cases = [
        Case("DFT", real, length, Fixed(1), onesided=1),
        Case("DFT", real, length, Fixed(0), inverse=1),
        Case("DFT", both, length),
        Case("DFT", both, length, Fixed(-3), inverse=1),
    ]
    assert_agree_with_both(cases)


@pytest.mark.parametrize("length", [None, 5, 21])
def test_half_a_spectrum_gives_a_real_signal(length):
    """When bins must be dropped, onnxruntime disagrees with both NumPy and the reference."""
    x = normal(2, 9, 2)
    expected = np.fft.irfft(x[..., 0] + 1j * x[..., 1], length)[..., None].astype(np.float32)
    assert_give((Case("DFT", x, length and Fixed(length), inverse=1, onesided=1), expected))


@pytest.mark.parametrize("length", [500, *(pytest.param(n, marks=pytest.mark.slow) for n in (1031, 48_000))])
def test_long_transforms_stay_accurate(length):
    x = normal(2, length, 2)
    assert_give((Case("DFT", x), spectrum(x)), opset=17, tolerance=2e-6)


@pytest.mark.slow
def test_a_session_transforms_signals_of_any_length():
    session = open_session(pack([Case("DFT", normal(1, 1, 2))], 20)[0])
    for length in (7, 9, 700, 900):
        (name,) = (value.name for value in session.get_inputs())
        assert_close(session.run(None, {name: normal(1, length, 2)}), [spectrum(normal(1, length, 2))])


def test_frames_take_their_length_from_the_window_or_the_input():
    cases = [
        Case("STFT", normal(2, 50, 1), Fixed(3), normal(12)),
        Case("STFT", normal(2, 50, 1), np.array(7), None, np.array(9), onesided=0),
    ]
    assert_agree_with_both(cases)


def test_one_graph_frames_signals_of_other_lengths():
    assert_serve_other_sizes(lambda n: [Case("STFT", normal(2, n, 1), Fixed(2), normal(4))])


def test_windows_and_filter_banks_agree_with_other_runtimes():
    names = ["HannWindow", "HammingWindow", "BlackmanWindow"]
    cases = [Case(name, np.array(size), periodic=size % 2) for name in names for size in (10, 401)]
    for bands, size, rate, low, high in [
        (8, 16, 8192, 0, 4096),
        (80, 400, 16000, 20, 7600),
        (128, 2048, 44100, 0, 22050),
    ]:
        cases.append(Case("MelWeightMatrix", *map(Fixed, [bands, size, rate, np.float32(low), np.float32(high)])))
    assert_agree_with_both(cases)


def test_the_hamming_window_has_the_usual_coefficients_from_opset_29():
    assert_give((Case("HammingWindow", np.array(9), periodic=0), np.hamming(9).astype(np.float32)), opset=29)
