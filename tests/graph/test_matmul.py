import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.graph.checks import TORCH_ACTIVATIONS, get_grad, make_leaf, run_graph, torch


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("batch", [(), (2,), (2, 1)], ids=str)
def test_gemm(check, batch, trans_a, trans_b):
    check(
        lambda *abc: bo.gemm(*abc, alpha=0.7, beta=-1.3, trans_a=trans_a, trans_b=trans_b),
        lambda a, b, c: 0.7 * (a.mT if trans_a else a) @ (b.T if trans_b else b) - 1.3 * c,
        (*batch, 4, 3) if trans_a else (*batch, 3, 4),
        (5, 4) if trans_b else (4, 5),
        (5,),
    )


def test_gemm_flags_are_any_truthy_value(check):
    check(
        lambda a, b: bo.gemm(a, b, trans_a=2, trans_b="yes"), lambda a, b: a.T @ b.T, *[(3, 3)] * 2
    )


def test_gemm_of_a_vector_ignores_trans_a(check):
    check(lambda a, b: bo.gemm(a, b, trans_a=True), operator.matmul, (4,), (4, 5))


@pytest.mark.parametrize("c", [(), (1,), (3, 1), (3, 5), (2, 1, 5), (2, 3, 5)], ids=str)
def test_gemm_addend_broadcasts(check, c):
    check(bo.gemm, lambda a, b, c: a @ b + c, (2, 3, 4), (4, 5), c)


@pytest.mark.parametrize("name", TORCH_ACTIVATIONS)
def test_gemm_activation(check, name):
    check(
        lambda *abc: bo.gemm(*abc, activation=name),
        lambda a, b, c: TORCH_ACTIVATIONS[name](a @ b + c),
        *[(3, 4), (4, 5), (3, 5)],
    )


def test_gemm_activation_with_no_addend(check):
    check(
        lambda a, b: bo.gemm(a, b, activation="silu"),
        lambda a, b: TORCH_ACTIVATIONS["silu"](a @ b),
        *[(3, 4), (4, 5)],
    )


@pytest.mark.parametrize("matmul", [bo.gemm, bo.addmm_batch])
def test_matmuls_accumulate_into_existing_gradients(check, matmul):
    check(
        lambda x, w: matmul(matmul(x, w, x, alpha=0.5), w, w) + matmul(x, x),
        lambda x, w: (0.5 * x @ w + x) @ w + w + x @ x,
        *[(4, 4)] * 2,
    )


def test_matmuls_accumulate_into_transposed_gradient(check):
    check(lambda x, w: x @ w + (x.T * 2) @ (w.T * 3), None, (4, 4), (4, 4))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 4), (2, 4, 5), (2, 3, 5)],
        [(2, 1, 3, 4), (3, 4, 5), (5,)],
        [(3, 4), (2, 4, 5), (3, 1)],
        [(2, 3, 4), (4, 5), ()],
        [(2, 3, 0), (2, 0, 4), (4,)],
        [(0, 3, 4), (4, 5), (5,)],
        [(3, 1, 4, 5), (2, 1, 2, 5, 1), (1,)],
        [(2, 1, 3, 1, 4), (2, 1, 4, 5), (5,)],
        [(1, 2, 3), (4, 3, 6), (6,)],
    ],
    ids=str,
)
def test_addmm_batch(check, shapes):
    check(
        lambda *abc: bo.addmm_batch(*abc, alpha=-0.6, beta=1.7),
        lambda a, b, c: -0.6 * a @ b + 1.7 * c,
        *shapes,
    )


@pytest.mark.parametrize("b", [(4,), (4, 5), (2, 4, 5)], ids=str)
@pytest.mark.parametrize("a", [(4,), (3, 4), (2, 3, 4)], ids=str)
def test_matmul_operator(check, a, b):
    check(operator.matmul, lambda a, b: torch.matmul(a, b), a, b)


@pytest.mark.parametrize("other", [[1, 2], [[1, 2], [3, 4]], [[[1, 2], [3, 4]]]], ids=str)
def test_matmul_casts_list_to_tensor_dtype(other):
    values = np.arange(8.0).reshape(2, 2, 2) / 3
    np.testing.assert_allclose((make_leaf(values) @ other).numpy(), values @ other, rtol=1e-14)
    np.testing.assert_allclose((other @ make_leaf(values)).numpy(), other @ values, rtol=1e-14)


@pytest.mark.parametrize("matmul", [bo.gemm, bo.addmm_batch])
class TestEdgeCases:
    @pytest.mark.parametrize(("shape", "dc"), [((), 36), ((3, 1), 12), ((3, 3), 4)])
    def test_broadcast_bias(self, matmul, shape, dc):
        c = make_leaf(np.zeros(shape), np.float32)
        run_graph(lambda: matmul(np.ones((2, 3, 4), "f4"), np.ones((4, 3), "f4"), c, beta=2))
        assert_array_equal(get_grad(c), np.full(shape, dc))

    def test_beta_zero_does_not_read_c(self, matmul):
        a, c = make_leaf(np.ones((2, 3, 3))), make_leaf(np.full((3, 3), np.nan))
        assert_array_equal(run_graph(lambda: matmul(a, np.ones((3, 3)), c, beta=0)), 3)
        assert_array_equal(get_grad(a), 3)
        assert_array_equal(get_grad(c), 0)

    def test_alpha_zero_reads_neither_operand(self, matmul):
        a, b, c = (
            make_leaf(np.full((3, 3), np.nan)),
            make_leaf(np.full((3, 3), np.nan)),
            make_leaf(np.ones(3)),
        )
        assert_array_equal(run_graph(lambda: matmul(a, b, c, alpha=0, beta=2)), 2)
        assert_array_equal([get_grad(a), get_grad(b)], 0)
        assert_array_equal(get_grad(c), 6)

    def test_empty_inner_axis(self, matmul):
        a, b, c = make_leaf(np.ones((2, 3, 0))), make_leaf(np.ones((0, 4))), make_leaf(np.ones(4))
        assert_array_equal(run_graph(lambda: matmul(a, b, c, beta=3)), np.full((2, 3, 4), 3))
        assert (a.grad.shape, b.grad.shape) == (a.shape, b.shape)
        assert_array_equal(get_grad(c), 18)

    def test_empty_batch(self, matmul):
        b, c = make_leaf(np.ones((3, 4))), make_leaf(np.ones(4))
        assert run_graph(matmul, np.ones((0, 3)), b, c).shape == (0, 4)
        assert_array_equal(get_grad(b), np.zeros((3, 4)))
        assert_array_equal(get_grad(c), np.zeros(4))
