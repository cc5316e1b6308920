"""The loops that are specialized for short rows, scalars and few rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from backendops.cpu import isa
from tests.cpu.machine import get_cpu_backend, limit_threads

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=isa.available())
def cpu_backend(request):
    with limit_threads(2):
        yield get_cpu_backend(request.param)


def sample_integers(shape, dtype):
    """Return small integers, whose sums and products are exact."""
    return np.random.default_rng(0).integers(-99, 100, shape).astype(dtype)


@pytest.mark.parametrize("row_count", [5, 3000])
def test_copies_of_every_short_width(cpu_backend, dtype, row_count):
    base, ids = sample_integers((row_count, 12), dtype), np.arange(row_count)[::-1]
    for width in range(1, 11):
        x = base[:, 1 : 1 + width]
        assert_array_equal(cpu_backend.copy(x), x)
        assert_array_equal(cpu_backend.embedding(x, ids), x[ids])
        assert_array_equal(cpu_backend.concat([x, base, x], 1), np.hstack([x, base, x]))


def test_gradients_of_every_row_tail(cpu_backend, dtype):
    base = sample_integers((5, 3, 131), dtype)
    for width in range(1, 131):
        dy, a, b, c, d = base[..., :width]
        actual = cpu_backend.mul_mul_add_grad(dy, a, b, c, d)
        assert_array_equal(actual, [dy * b, dy * a, dy * d, dy * c])


@pytest.mark.parametrize("size", [1, 7, 77, 100_003])
def test_scalar_operands_in_any_position(cpu_backend, dtype, size):
    x, y = sample_integers((2, size), dtype)
    scalar = np.full((1,), 3, dtype)
    assert_array_equal(cpu_backend.add(scalar, x), 3 + x)
    assert_array_equal(cpu_backend.divide(x, 4.0), x / 4)
    assert_array_equal(cpu_backend.mul_mul_add(x, 2.0, scalar, y), 2 * x + 3 * y)


@pytest.mark.parametrize("shape", [(64, 3000), (65, 3000), (60, 1024)], ids=str)
def test_sums_of_few_wide_rows(cpu_backend, dtype, shape):
    x = sample_integers(shape, dtype)
    assert_allclose(cpu_backend.sum(x, 0), x.sum(0))
    assert_allclose(cpu_backend.sum(x[:, :-5]), x[:, :-5].sum())
    assert_allclose(cpu_backend.sum(x[:, :-5].T), x[:, :-5].sum())
