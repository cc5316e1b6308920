import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_first_mask, get_grad, make_leaf, run_graph, sample_normal, torch


def torch_layernorm(residual_sum, gamma, beta, eps=1e-5):
    width = residual_sum.shape[-1:]
    return torch.nn.functional.layer_norm(residual_sum, width, gamma.flatten(), beta.flatten(), eps)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 19), (3, 19), (19,), (19,)],
        [(2, 3, 7), (2, 3, 7), (1, 7), (7,)],
        [(2, 3, 7), (3, 1), (7,), (1, 7)],
        [(7,), (7,), (7,), (7,)],
        [(0, 7), (7,), (7,), (7,)],
    ],
    ids=str,
)
def test_add_layernorm(check, shapes):
    check(bo.add_layernorm, lambda x, r, *affine: torch_layernorm(x + r, *affine), *shapes)


def test_no_residual(check):
    check(
        lambda x, *affine: bo.add_layernorm(x, None, *affine, eps=0.3),
        lambda x, *affine: torch_layernorm(x, *affine, eps=0.3),
        *[(3, 7), (7,), (7,)],
    )


def test_one_tensor_as_every_operand(check):
    check(lambda x: bo.add_layernorm(x, x, x, x), lambda x: torch_layernorm(x + x, x, x), (7,))


@pytest.mark.parametrize("p", [0.0, 0.4])
def test_reused_non_leaf_inputs(check, p):
    def actual_function(x, r, *affine):
        x, r = bo.tanh(x), bo.tanh(r)
        return x * r + bo.add_layernorm(x, r, *affine, dropout=p)

    def reference_function(x, r, *affine):
        x, r = x.tanh(), r.tanh()
        return x * r + torch_layernorm(x * get_first_mask(x.shape, p) + r, *affine)

    check(actual_function, reference_function, (3, 7), (3, 7), (7,), (7,))


@pytest.mark.parametrize("residual", [(3, 7), (7,)], ids=str)
@pytest.mark.parametrize("p", [0.0, 0.4])
class TestReturnSum:
    def test_both_results_used(self, check, p, residual):
        def reference_function(x, r, *affine):
            residual_sum = x * get_first_mask(x.shape, p) + r
            return torch_layernorm(residual_sum, *affine) * residual_sum

        check(
            lambda *operands: bo.mul(*bo.add_layernorm(*operands, dropout=p, return_sum=True)),
            reference_function,
            *[(3, 7), residual, (7,), (7,)],
        )

    def test_only_the_sum_used(self, check, p, residual):
        check(
            lambda x, r: bo.add_layernorm(x, r, [2] * 7, [1] * 7, dropout=p, return_sum=True)[1],
            lambda x, r: x * get_first_mask(x.shape, p) + r,
            *[(3, 7), residual],
        )

    def test_only_the_normalized_result_used(self, check, p, residual):
        check(
            lambda *operands: bo.add_layernorm(*operands, dropout=p, return_sum=True)[0],
            lambda x, r, *affine: torch_layernorm(x * get_first_mask(x.shape, p) + r, *affine),
            *[(3, 7), residual, (7,), (7,)],
        )


def test_the_sums_gradient_passes_unchanged():
    x, gamma, dy = (
        make_leaf(sample_normal(2, 5)),
        make_leaf(sample_normal(5)),
        sample_normal(2, 5, seed=1),
    )
    run_graph(lambda: bo.add_layernorm(x, 0, gamma, [0] * 5, return_sum=True)[1], dy=dy)
    assert_array_equal(get_grad(x), dy)
    assert gamma.grad is None


def test_constant_row():
    x, beta = make_leaf(np.full((1, 300), 777.7), np.float32), sample_normal(300).astype(np.float32)
    assert_array_equal(
        run_graph(lambda: bo.add_layernorm(x, 0, [1] * 300, beta, eps=1e-9))[0], beta
    )
    assert np.isfinite(get_grad(x)).all()


def test_zero_gamma():
    x, gamma = make_leaf([0, 1, 2], np.float32), make_leaf([0, -1, 1], np.float32)
    run_graph(bo.add_layernorm, x, 0, gamma, [0, 0, 0])
    assert_allclose(get_grad(gamma), [-1.2247, 0, 1.2247], atol=1e-4)
    assert_allclose(get_grad(x), [0.6124, -1.2247, 0.6124], atol=1e-4)


def test_dropout_is_off_outside_a_graph():
    operands = (
        sample_normal(3, 7),
        sample_normal(3, 7, seed=1),
        sample_normal(7),
        sample_normal(7, seed=1),
    )
    expected = bo.add_layernorm(*operands).numpy()
    assert_array_equal(bo.add_layernorm(*operands, dropout=0.9).numpy(), expected)


def torch_rmsnorm(residual_sum, gamma, eps=1e-6):
    return torch.nn.functional.rms_norm(residual_sum, residual_sum.shape[-1:], gamma.flatten(), eps)


@pytest.mark.parametrize(
    "shapes", [[(3, 19), (3, 19), (19,)], [(2, 3, 7), (3, 1), (1, 7)]], ids=str
)
def test_add_rmsnorm(check, shapes):
    check(bo.add_rmsnorm, lambda x, r, gamma: torch_rmsnorm(x + r, gamma), *shapes)


@pytest.mark.parametrize("p", [0.0, 0.4])
def test_add_rmsnorm_with_its_sum(check, p):
    def actual_function(x, r, gamma):
        y, residual_sum = bo.add_rmsnorm(x, r, gamma, eps=0.3, dropout=p, return_sum=True)
        return y * residual_sum

    def reference_function(x, r, gamma):
        residual_sum = x * get_first_mask(x.shape, p) + r
        return torch_rmsnorm(residual_sum, gamma, 0.3) * residual_sum

    check(actual_function, reference_function, (3, 7), (3, 7), (7,))
