import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal, torch

SHAPES = [(3, 5), (), (0, 2)]
SHAPE_PAIRS = [[(3, 5), (3, 5)], [(3, 1), (5,)], [(), (2, 3)], [(), ()], [(0, 3), (3,)]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "abs"])
def test_functions_of_one_operand(check, name, shape):
    def function(library):
        return lambda x: getattr(library, name)(x if name in ("exp", "abs") else x * x + 0.5)

    check(function(bo), function(torch), shape)


@pytest.mark.parametrize("exponent", [2, 3, 1, 0, 0.5, -1.5, np.float64(2)], ids=repr)
def test_power(check, exponent):
    check(lambda x: (abs(x) + 0.5) ** exponent, None, (3, 5))


@pytest.mark.parametrize("shapes", SHAPE_PAIRS, ids=str)
def test_division(check, shapes):
    check(lambda a, b: a / (b * b + 0.5) + 2 / (a * a + 1) + b / 3, None, *shapes)


@pytest.mark.parametrize("shapes", SHAPE_PAIRS, ids=str)
def test_maximum(check, shapes):
    check(bo.maximum, torch.maximum, *shapes)


@pytest.mark.parametrize("shapes", SHAPE_PAIRS, ids=str)
def test_where(check, shapes):
    check(
        lambda a, b: bo.where(a > b, a * b, b) + bo.where(b <= 0, 2, a),
        lambda a, b: torch.where(a > b, a * b, b) + torch.where(b <= 0, 2, a),
        *shapes,
    )


@pytest.mark.parametrize(("shape", "axis"), [((3, 5), -1), ((4, 2, 3), 0), ((2, 0), 1)], ids=str)
@pytest.mark.parametrize("name", ["log_softmax", "normalize"])
def test_functions_along_an_axis(check, name, shape, axis):
    check(
        lambda x: getattr(bo, name)(x, axis),
        lambda x: getattr(torch.nn.functional, name)(x, dim=axis),
        shape,
    )


def test_normalize_below_eps(check):
    check(
        lambda x: bo.normalize(x, eps=2.0),
        lambda x: torch.nn.functional.normalize(x, eps=2.0),
        (8, 4),
    )


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, -1, (0, 2)], ids=str)
def test_max(check, axis, keepdims):
    check(lambda x: x.max(axis, keepdims), lambda x: x.amax(axis or (), keepdims), (2, 3, 4))


EDGE_CASES = {
    "abs": lambda lib, x: lib.abs(x),
    "log": lambda lib, x: lib.log(x),
    "sqrt": lambda lib, x: lib.sqrt(x),
    "exp": lambda lib, x: lib.exp(x * 1000),
    "power 0": lambda lib, x: x**0,
    "power 2": lambda lib, x: x**2,
    "maximum": lambda lib, x: lib.maximum(x, x * 0),
    "max": lambda lib, x: x.max(),
    "divide by it": lambda lib, x: 2 / x,
    "divide by 0": lambda lib, x: x / 0,
    "log_softmax": lambda lib, x: lib.log_softmax(x * 1000, -1),
}


@pytest.mark.parametrize("function", EDGE_CASES.values(), ids=EDGE_CASES)
def test_zeros_ties_and_overflow(function):
    x = make_leaf([-1, 0, 2, 2])
    torch_x = torch.tensor(x.numpy().tolist(), dtype=torch.float64, requires_grad=True)
    expected = function(torch, torch_x)
    expected.sum().backward()
    assert_allclose(run_graph(function, bo, x), expected.detach().numpy())
    assert_allclose(get_grad(x), torch_x.grad.numpy())


def test_division_is_exact():
    multiples = np.arange(1, 200, dtype=np.float32)
    for n in (41, np.float64(47), np.int64(55), [61]):
        assert_array_equal(
            (bo.Tensor(multiples * np.float32(n)) / n).numpy(), multiples, strict=True
        )


def test_normalize_handles_huge_and_zero_norms():
    x = make_leaf([[3e30, 4e30], [0, 0]], np.float32)
    assert_allclose(run_graph(bo.normalize, x), [[0.6, 0.8], [0, 0]], rtol=1e-6)
    assert_allclose(get_grad(x), [[3.2e-32, -2.4e-32], [1e12, 1e12]], rtol=1e-5)


def test_where_gives_unselected_branch_zero_gradient():
    x = make_leaf([np.nan, 2])
    assert_array_equal(run_graph(bo.where, [False, True], x, 5, dy=[np.inf, 3]), [5, 2])
    assert_array_equal(get_grad(x), [0, 3])


def test_condition_overwritten_before_backward():
    x, condition = make_leaf([1, 2]), np.array([True, False])
    with bo.Graph() as graph:
        y = bo.where(condition, x, 0).sum()
    condition[:] = True
    graph.backward(y)
    assert_array_equal(get_grad(x), [1, 0])


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons_are_elementwise(current_backend, name):
    compare, a, b = getattr(operator, name), np.array([[1.0], [2.0]]), np.array([1.0, 2.0, np.nan])
    for left, right in (
        (make_leaf(a) * 1, bo.Tensor(b)),
        (a, make_leaf(b)),
        (make_leaf(a), b.tolist()),
    ):
        with bo.Graph():
            actual = compare(left, right)
        assert_array_equal(current_backend.to_numpy(actual), compare(a, b), strict=True)


def test_tensors_hash_by_identity():
    a, b = make_leaf([1, 2]), make_leaf([1, 2])
    assert len({a, b, a}) == 2
    assert a not in (None, "a")
    assert 2 in a


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: bo.exp(np.arange(3)), TypeError, "x must be float32 or float64"),
        (lambda x: x**x, TypeError, "exponent must be a real number"),
        (lambda x: x / [1, 2], ValueError, r"a has \(2, 3\), b has \(2,\)"),
        (lambda x: bo.maximum(x, x.T), ValueError, "must broadcast"),
        (lambda x: x < x.T, ValueError, "must broadcast"),
        (lambda x: bo.where(x, x, 0), TypeError, "condition must be boolean"),
        (lambda x: bo.where(np.ones(3), x, 0), TypeError, "condition must be boolean"),
        (lambda x: bo.where([True, False], x, 0), ValueError, r"condition has \(2,\)"),
        (lambda x: bo.log_softmax(x, 2), ValueError, "axis is 2"),
        (lambda x: bo.normalize(x, eps=-1), ValueError, "eps must be"),
        (lambda x: x[:0].max(0), ValueError, "empty axis"),
    ],
)
def test_error_messages(call, error, message):
    with bo.Graph(), pytest.raises(error, match=message):
        call(make_leaf(sample_normal(2, 3)))
