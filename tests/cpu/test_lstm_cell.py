"""The accuracy of the LSTM's gates, and its paths for shared, narrow and single rows."""

import numpy as np
import pytest
from scipy.special import expit

from backendops.backend.numpy_backend import NumpyBackend
from tests.cpu.machine import get_cpu_backend, limit_threads


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_gates_keep_their_relative_accuracy(dtype):
    """With the other gates saturated, the new cell is sigmoid(f) in row 0 and tanh(g) in row 1."""
    magnitudes = np.r_[np.geomspace(1e-20, 80, 2000), np.linspace(0.1, 10, 2000)]
    x = np.r_[-magnitudes, magnitudes].astype(dtype)
    zeros, saturated = np.zeros_like(x), np.full_like(x, np.inf)
    gates = np.block([[zeros, x, zeros, zeros], [saturated, zeros, x, zeros]])
    _, cell = get_cpu_backend().lstm_cell(gates, np.stack([zeros + 1, zeros]))
    x = x.astype(np.float64)
    errors = abs(cell / [expit(x), np.tanh(x)] - 1) / np.finfo(dtype).eps
    assert (errors[0] < 4 + np.maximum(-x, 0)).all()  # -x bounds the sigmoid's condition number
    assert errors[1].max() < 4


@pytest.mark.parametrize("shape", [(1, 5003), (7, 2001), (700, 3), (300, 9)])
def test_shared_and_narrow_rows(shape):
    rng = np.random.default_rng(0)
    gates, (cell, *grads) = rng.normal(size=(shape[0], 4 * shape[1])), rng.normal(size=(3, *shape))
    with limit_threads(3):
        actual, expected = (
            np.hstack(
                [*backend.lstm_cell(gates, cell), *backend.lstm_cell_grad(*grads, gates, cell)]
            )
            for backend in (get_cpu_backend(), NumpyBackend())
        )
    np.testing.assert_allclose(actual, expected, 0, 1e-14)


@pytest.mark.parametrize("width", [37, 304])
def test_sequence_of_one_row(width):
    """The widths leave columns after the last group of micro-panels, and exceed one block of K."""
    rng = np.random.default_rng(0)
    inputs, dy = rng.normal(size=(1, 30, 4 * width)), rng.normal(size=(1, 30, width))
    weight = rng.normal(size=(4 * width, width)) / width**0.5
    results = []
    for backend in (get_cpu_backend(), NumpyBackend()):
        y, _, saved = backend.lstm(inputs, weight)
        results.append(np.dstack([y, backend.lstm_grad(dy, None, weight, saved)[0]]))
    np.testing.assert_allclose(*results, 0, 1e-13)
