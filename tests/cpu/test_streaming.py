"""Kernels prefetch and use non-temporal stores when operands exceed the last-level cache."""

import numpy as np
import pytest

from backendops.backend import DropoutMask
from backendops.backend.numpy_backend import NumpyBackend
from backendops.cpu import isa
from tests.cpu.machine import get_cpu_backend

REFERENCE = NumpyBackend()
ROWS = 4200  # of 4 KiB, so that an input and a result exceed the assumed 32 MiB cache
SAMPLE = np.r_[0:ROWS:61, -1]


def run_layernorm(backend, x, dy, gamma):
    y, stats = backend.add_layernorm(x, dy, gamma, gamma)
    return y, backend.add_layernorm_grad(dy, x, dy, gamma, stats)[0]


def run_glu(backend, x, dy, gamma):
    return backend.glu(x), backend.glu_grad(dy[:, : len(gamma) // 2], x)


def run_rotary(backend, x, dy, gamma):
    angles = np.split(gamma, 2)
    return backend.rotary(x, *angles), backend.rotary(x, *angles, interleaved=True)


def run_gelu(backend, x, dy, gamma):
    return backend.activate(x, "gelu"), backend.activate_grad(dy, x, "gelu")


def run_softmax_and_loss(backend, x, dy, gamma):
    targets = (abs(dy[:, 0]) * 2000).astype(int)
    losses, stats = backend.cross_entropy(x, targets, reduction="none")
    grad = backend.cross_entropy_grad(dy[:, 1], x, targets, stats, reduction="none")
    return backend.softmax(x) * 100, losses, grad * 10


@pytest.fixture(scope="module")
def values():
    return np.random.default_rng(0).random((2, ROWS * 1034), np.float32) - 0.5


@pytest.mark.parametrize("width", [1024, 1034])
@pytest.mark.parametrize(
    "call", [run_layernorm, run_glu, run_rotary, run_gelu, run_softmax_and_loss]
)
def test_large_operands_match_the_reference(values, call, width):
    x, dy = (array[: ROWS * width].reshape(ROWS, width) for array in values)
    expected = call(REFERENCE, x[SAMPLE], dy[SAMPLE], x[1])
    for name in isa.available():
        outputs = call(get_cpu_backend(name), x, dy, x[1])
        for actual, reference in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual[SAMPLE], reference, atol=2e-6)


@pytest.mark.parametrize("width", [48, 1034])
def test_large_transposed_and_broadcast_operands(values, width):
    x = values[0, : ROWS * 1034 // width * width].reshape(width, -1).T
    column = values[1, : len(x), None]
    expected = x * column
    for name in isa.available():
        backend = get_cpu_backend(name)
        assert np.array_equal(backend.mul(x, column), expected)
        assert np.array_equal(backend.mul(backend.copy(x), column), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [72, 700, 1034, 2047])
def test_broadcast_over_large_rows_of_partial_cache_lines(values, width, dtype):
    x = values[0, : ROWS * 1034 // width * width].reshape(-1, width).astype(dtype)
    row, column = values[1, :width].astype(dtype), values[1, : len(x), None].astype(dtype)
    for name in isa.available():
        backend = get_cpu_backend(name)
        assert np.array_equal(backend.add(x, row), x + row)
        assert np.array_equal(backend.mul(x, column), x * column)


def test_large_dropout_matches_the_reference(values):
    x, mask = values[0, : ROWS * 1024 - 3], DropoutMask(0.3, seed=1, offset=2)
    expected = REFERENCE.dropout(x, mask)
    for name in isa.available():
        assert np.array_equal(get_cpu_backend(name).dropout(x, mask), expected)
