"""The micro-tiles of the float GEMM. The operands are small integers, so results are exact."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from backendops.cpu import isa
from tests.cpu.guard_pages import allocate_guarded_block
from tests.cpu.machine import get_cpu_backend, limit_threads

pytestmark = [
    pytest.mark.parametrize("isa_name", isa.available()),
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
]


def make_guarded_integers(shape, dtype, is_transposed=False):
    """Return an array that ends at a guard page."""
    if is_transposed:
        return make_guarded_integers((*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2)
    values = np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)
    x = allocate_guarded_block(values.nbytes, "end").view(dtype).reshape(shape)
    x[...] = values
    return x


def test_every_remainder_of_the_unrolled_loop(isa_name, dtype):
    backend = get_cpu_backend(isa_name, matmul="tiles")
    for k, is_a_transposed in itertools.product(range(1, 13), (False, True)):
        a = make_guarded_integers((11, k), dtype, is_a_transposed)  # tiles of 6 and 5 rows
        b = make_guarded_integers((k, 80), dtype)
        assert_array_equal(backend.gemm(a, b), a @ b)
        assert_array_equal(backend.gemm(a[::-1, ::-1], b[::-1]), (a @ b)[::-1])
        assert_array_equal(backend.prepare_gemm(b)(a), a @ b)


@pytest.mark.parametrize("addend", ["none", "separate", "out", "row"])
def test_batches_whose_rows_end_within_a_vector(isa_name, dtype, addend):
    """A row's last vector may overwrite later rows, but not those of another thread's chunk."""
    backend = get_cpu_backend(isa_name, matmul="tiles")
    shapes = [(3, 1, 2, 1), (3, 1, 4, 5), (3, 7, 3, 13), (150, 13, 27, 21), (5, 9, 6, 75)]
    for (batch, m, k, n), is_b_transposed in itertools.product(shapes, (False, True)):
        a = make_guarded_integers((2, batch, m, k), dtype)
        b = make_guarded_integers((batch, k, n), dtype, is_b_transposed)
        out = make_guarded_integers((2, batch, m, n), dtype)
        separate = make_guarded_integers(out.shape, dtype)
        c = {"none": None, "separate": separate, "out": out, "row": separate[-1, -1, -1]}[addend]
        expected = a @ b + (0 if c is None else 2 * c)
        with limit_threads(3):
            backend.addmm_batch(a, b, c, beta=2, out=out)
        assert_array_equal(out, expected)


@pytest.mark.parametrize("thread_count", [2, 3])
def test_partitions_that_are_sliced_along_either_axis(isa_name, dtype, thread_count):
    """The result accumulates in place, so an element that two slices computed would differ."""
    backend = get_cpu_backend(isa_name, matmul="tiles")
    for m, k, n in (1501, 70, 19), (67, 90, 1027), (5, 130, 2050), (20, 40_000, 131):
        a, b, c = (make_guarded_integers(x, dtype) for x in ((m, k), (k, n), (m, n)))
        expected, out = a @ b + c, c.copy()
        with limit_threads(thread_count):
            assert_array_equal(backend.gemm(a, b, out, out=out), expected)
            assert_array_equal(backend.prepare_gemm(b, c)(a), expected)


@pytest.mark.parametrize("m", [1, 2, 4, 5, 24])
def test_few_rows(isa_name, dtype, m):
    """K covers the GEMVs' remainders and several blocks, and N an odd count of micro-panels."""
    backend = get_cpu_backend(isa_name, matmul="tiles")
    shapes = [(9, 135), (131, 13), (1031, 3), (1031, 150)]
    for (k, n), is_a_transposed in itertools.product(shapes, (False, True)):
        a = make_guarded_integers((m, k), dtype, is_a_transposed)
        b, c = make_guarded_integers((k, n), dtype), make_guarded_integers((n,), dtype)
        expected = (a @ b + c).clip(0)
        assert_array_equal(backend.gemm(a, b, c, activation="relu"), expected)
        assert_array_equal(backend.prepare_gemm(b, c, activation="relu")(a), expected)


@pytest.mark.parametrize("m", [1, 3, 7])
def test_dot_tiles_whose_columns_are_far_apart(isa_name, dtype, m):
    """N has every remainder of four quarters. The transposed call has the tall operand as A."""
    backend = get_cpu_backend(isa_name, matmul="tiles")
    for k, n in (259, 160), (259, 161), (300, 162), (4099, 59):
        a, c = make_guarded_integers((m, k), dtype), make_guarded_integers((m, n), dtype)
        b = make_guarded_integers((k, n), dtype, is_transposed=True)
        expected, out = a @ b + c, c.copy()
        assert_array_equal(backend.gemm(a, b, out, out=out), expected)
        assert_array_equal(backend.gemm(b.T, a.T, c.T), expected.T)


def test_prepared_weights_with_few_columns(isa_name, dtype):
    backend = get_cpu_backend(isa_name, matmul="tiles")
    for k, n, is_a_transposed in itertools.product((3, 300), range(1, 6), (False, True)):
        a = make_guarded_integers((2, 41, k), dtype, is_a_transposed)
        b, c = make_guarded_integers((k, n), dtype), make_guarded_integers((n,), dtype)
        layer = backend.prepare_gemm(b, c)
        assert_array_equal(layer(a), a @ b + c)
        assert_array_equal(layer(a[1]), a[1] @ b + c)


def test_batches_of_tiny_matrices(isa_name, dtype):
    """Each lane computes one matrix, in micro-tiles and transposes that overlap at the edges."""
    backend = get_cpu_backend(isa_name, matmul="tiles")
    for m, n, k, is_transposed in itertools.product((1, 3, 5), (1, 2, 3, 9), (1, 3), (False, True)):
        a = make_guarded_integers((35, m, k), dtype, is_transposed)
        b, c = make_guarded_integers((35, k, n), dtype), make_guarded_integers((35, m, n), dtype)
        expected = 3 * a @ b + c
        assert_array_equal(backend.addmm_batch(a, b, c, alpha=3, out=c), expected)


def test_tall_results_whose_rows_end_within_a_vector(isa_name, dtype):
    """A row's last vector may overwrite later rows, but not the guard page after them."""
    backend = get_cpu_backend(isa_name, matmul="tiles")
    for m, n in itertools.product((9, 1501), (2, 5, 13, 19)):
        a, b = make_guarded_integers((m, 3), dtype), make_guarded_integers((3, n), dtype)
        layer, out = backend.prepare_gemm(b), make_guarded_integers((m, n), dtype)
        assert_array_equal(layer(a, out=out), a @ b)
