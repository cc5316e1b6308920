"""Sums inside other ops, which must neither lose precision nor expand their summands."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import backendops as bo
from backendops.backend import attention, elementwise
from backendops.testing import attention as formulas
from tests.arrays import trace_memory


@pytest.mark.parametrize(("rows", "columns", "step"), [(1, 1, 1), (1, 3, 1), (3, 1, 1), (1, 2, 2)])
def test_a_gemm_with_k_of_a_million(host_backend, rows, columns, step):
    a = np.full((2**20 * step, rows), 0.1, np.float32)[::step].T
    b = np.ones((2**20, columns * step), np.float32)[:, ::step]
    assert_allclose(host_backend.gemm(a, b), 104857.6, rtol=1e-4)


@pytest.mark.parametrize("shape", [(), (7,), (50, 1, 1), (1, 1, 3, 7), (50, 1, 7), (50, 3, 7)])
def test_broadcast_gradients_in_blocks(backend, monkeypatch, shape):
    monkeypatch.setattr(elementwise, "MAX_BROADCAST_GRAD_SIZE", 100)
    rng = np.random.default_rng(0)
    dy, a, b = (rng.standard_normal(each) for each in ((1, 50, 3, 7), (1, 50, 3, 7), shape))
    padded = (1,) * (4 - len(shape)) + shape
    db = (dy * a).sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)
    actual = backend.mul_mul_add_grad(*map(backend.asarray, (dy, a, b, b, a)))
    for grad, expected in zip(actual, (dy * b, db, db, dy * b), strict=True):
        assert_allclose(backend.to_numpy(grad), expected, strict=True)


@pytest.mark.parametrize("bias_shape", [(3, 5), (7, 1, 1, 5)])
@pytest.mark.parametrize("v_batch", [(), (7, 2)])
@pytest.mark.parametrize("outer", [(), (2,)])
def test_shared_keys_in_chunks_of_the_batch(host_backend, monkeypatch, outer, v_batch, bias_shape):
    rng = np.random.default_rng(0)
    shapes = *[(*outer, 7, 4, 3, 6)] * 2, (*outer, 1, 2, 5, 6), (*v_batch, 5, 6), bias_shape
    *operands, bias = (rng.standard_normal(shape) for shape in shapes)
    options = {"mask": rng.random((7, 1, 1, 5)) < 0.8, "bias": bias}
    expected = formulas.attention_grad(*operands, **options)
    monkeypatch.setattr(attention, "MAX_BROADCAST_GRAD_SIZE", 250)  # two rows at a time
    for grad, reference in zip(
        host_backend.attention_grad(*operands, **options), expected, strict=True
    ):
        assert_allclose(grad, reference.value, atol=1e-12, strict=True)


@pytest.mark.parametrize(("batch", "key_batch"), [((128,), ()), ((2, 128), (2, 1, 1))])
def test_the_gradient_of_shared_keys_is_not_expanded(batch, key_batch):
    q, k = np.ones((*batch, 1, 1, 64), np.float32), np.ones((*key_batch, 2048, 64), np.float32)
    (_, _, dv), _, peak = trace_memory(bo.get_backend("numpy").attention_grad, q, q, k, k)
    assert peak < 128 * k.nbytes  # half of the two expanded gradients
    assert_allclose(dv, 128 / 2048)


def test_an_outer_products_gradients_are_not_expanded():
    side = 6000
    dy = np.broadcast_to(np.float32(1), (side, side))
    grads, _, peak = trace_memory(bo.get_backend("numpy").mul_grad, dy, dy[:, :1], dy[0])
    assert peak < dy.nbytes / 3
    assert all((grad == side).all() for grad in grads)
