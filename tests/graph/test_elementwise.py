import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph

SHAPES = [
    [(3, 5), (3, 5)],
    [(3, 5), (5,)],
    [(5,), (3, 5)],
    [(3, 1), (1, 5)],
    [(1, 5), (5,)],
    [(2, 1, 4), ()],
    [(), ()],
    [(0, 3), (3,)],
]
OPERATORS = [operator.add, operator.sub, operator.mul]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("op", OPERATORS)
def test_operators(check, op, shapes):
    check(op, None, *shapes)


@pytest.mark.parametrize("op", OPERATORS)
def test_one_tensor_on_both_sides(check, op):
    check(lambda x: op(x, x) * x, None, (3, 4))


def test_numbers_on_either_side(check):
    check(lambda x: (2 - x) * (x - 0.5) + (3 * -x + 1) / 4 + (1 + x * 2), None, (3, 4))


@pytest.mark.parametrize(
    "shapes", [[(3, 19)] * 4, [(3, 4), (4,), (3, 1), ()], [(4,), (4,), (2, 4), (1,)]], ids=str
)
def test_mul_mul_add(check, shapes):
    check(bo.mul_mul_add, lambda a, b, c, d: a * b + c * d, *shapes)


def test_mul_mul_add_with_repeated_operands(check):
    check(lambda a, b: bo.mul_mul_add(a, a, b, a), lambda a, b: a * a + b * a, (3, 4), (3, 4))


def test_mul_mul_add_with_a_number(check):
    check(lambda a, b: bo.mul_mul_add(a, 3, b, a), lambda a, b: a * 3 + b * a, (3, 4), (4,))


@pytest.mark.parametrize("op", OPERATORS)
def test_ndarray_on_the_left_returns_tensor(op):
    y = op(np.array([5.0, 7.0]), make_leaf([2, 3]))
    assert isinstance(y, bo.Tensor)
    assert_array_equal(y.numpy(), op(np.array([5.0, 7.0]), [2, 3]))


def test_stride_zero_operand():
    a = make_leaf(np.ones((2, 3)))
    run_graph(bo.mul, a, np.broadcast_to([1.0, 2.0, 3.0], (2, 3)))
    assert_array_equal(get_grad(a), [[1, 2, 3]] * 2)


@pytest.mark.parametrize("dtype", [bool, np.int64, np.uint8])
def test_integer_mask_is_cast_to_tensor_dtype(dtype):
    h, mask = make_leaf([[1, 3, 7]], np.float32), np.array([[1, 1, 0]], dtype)
    pooled = run_graph(lambda: (mask * h).sum(1) / mask.sum(1))
    assert pooled.dtype == np.float32
    assert_array_equal([*pooled, *get_grad(h)[0]], [2, 0.5, 0.5, 0])
    assert_array_equal(
        run_graph(lambda: h * (h > mask) - mask + bo.where(mask, 0, h)), [[-1, 2, 14]]
    )
