import numpy as np
import pytest

from tests.graph.checks import get_grad, make_leaf, run_graph


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), [2, 1]], ids=str)
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_reduction(check, name, axis, keepdims):
    check(lambda x: getattr(x, name)(axis, keepdims=keepdims), None, (2, 3, 4))


@pytest.mark.parametrize("shape", [(), (1, 1), (0, 3)], ids=str)
def test_sum_of_few_elements(check, shape):
    check(lambda x: x.sum(), None, shape)


def test_empty_axis_tuple_is_identity():
    x = make_leaf([1, 2])
    np.testing.assert_array_equal(run_graph(x.sum, ()), [1, 2])
    np.testing.assert_array_equal(get_grad(x), [1, 1])


def test_mean_of_empty_axis_is_nan():
    np.testing.assert_array_equal(run_graph(make_leaf(np.ones((0, 2))).mean, 0), [np.nan, np.nan])


@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 41), (np.float64, 49)])
def test_a_mean_divides_exactly(dtype, count):
    x = make_leaf(np.ones(count), dtype)  # count times 1 / count is below 1
    assert run_graph(lambda: x.mean() * count) == count
    assert (get_grad(x) == 1).all()
