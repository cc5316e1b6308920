import numpy as np
import pytest

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph


@pytest.mark.parametrize("axis", [-1, 0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 19), (1, 1), (0, 3)], ids=str)
def test_softmax(check, shape, axis):
    check(lambda x: bo.softmax(x, axis), lambda x: x.softmax(axis), shape)


def test_nan_propagates():
    x = make_leaf([0, np.nan, 1], np.float32)
    assert np.isnan(run_graph(bo.softmax, x)).all()
    assert np.isnan(get_grad(x)).all()


def test_minus_infinity_has_zero_probability_and_gradient():
    x = make_leaf([1e4, -np.inf, 1e4], np.float32)
    np.testing.assert_array_equal(run_graph(bo.softmax, x, dy=[1, 5, 0]), [0.5, 0, 0.5])
    np.testing.assert_array_equal(get_grad(x), [0.25, 0, -0.25])
