"""Advanced indexing, compared with NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from backendops.graph import indexing
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal

SHAPE = 3, 4, 2, 5
MASK = sample_normal(3, 4) > 0
KEYS = [
    [2, 0, 2],
    np.array([[-1, 0], [1, -3]], np.int8),
    np.array(1),
    np.array([2], np.uint64),
    [],
    np.s_[:, [3, 3]],
    np.s_[..., [[0], [4]]],
    np.s_[[0, 1], [[2], [3], [0]]],
    np.s_[:, [0, 1], [1, 1], 1:3],
    np.s_[:, [0, 1], :, [1, 1]],
    np.s_[1, :, [0, 1, 1]],
    np.s_[::-1, 2, [0, 1, 1]],
    np.s_[None, [0, 2], None, ..., 0],
    np.s_[:, [0], ..., [1], :],
    np.s_[[0, 1], [1, 2], [0, 1], [4, 4]],
    np.s_[:0, [1]],
    MASK,
    np.s_[MASK, 1:, 0],
    np.s_[:, [True, False, True, True]],
]


@pytest.fixture(autouse=True, params=["dense", "sparse"])
def gather_path(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(indexing, "_is_sparse", lambda _, row_count, size: row_count * size > 0)


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_values_and_gradients(key):
    values = sample_normal(*SHAPE)
    x, dy, expected = make_leaf(values), sample_normal(*values[key].shape, seed=1), np.zeros(SHAPE)
    np.add.at(expected, key, dy)
    assert_array_equal(run_graph(x.__getitem__, key, dy=dy), values[key], strict=True)
    assert_allclose(get_grad(x), expected, atol=1e-12)


def test_loss_that_selects_one_class_per_row(check):
    check(
        lambda x: -bo.log_softmax(x)[np.arange(3), [1, 0, 1]].mean(),
        lambda x: -x.log_softmax(-1)[np.arange(3), [1, 0, 1]].mean(),
        (3, 4),
    )


def test_gradients_of_several_lookups_accumulate(check):
    check(lambda x: x[[2, 2], 1:] * x[1:, [0, 3], 0].sum() + x[0, 1:] * x.sum(), None, (3, 4, 2))


def test_key_mutated_before_backward():
    x, rows, start = make_leaf(np.zeros((2, 3))), np.array([1, 1]), np.array(1)
    with bo.Graph() as graph:
        y = x[rows, start:].sum()
    rows -= 1
    start -= 1
    graph.backward(y)
    assert_array_equal(get_grad(x), [[0, 0, 0], [0, 2, 2]])


def test_indices_of_the_backend(current_backend):
    x = make_leaf([-1, 2, 3])
    assert_array_equal(x[x > 0].numpy(), [2, 3])
    assert_array_equal(x[current_backend.asarray(np.array([2, 0]))].numpy(), [3, -1])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ([2], IndexError, "index 2 is out of bounds for an axis of length 2"),
        (([0], [-4]), IndexError, "index -4 is out of bounds for an axis of length 3"),
        (np.array([2**64 - 1], np.uint64), IndexError, "out of bounds"),
        (([0], [0], [0]), IndexError, "too many indices"),
        (([0, 1], [0, 1, 2]), IndexError, "must broadcast"),
        ((..., [0], ...), IndexError, "only one"),
        ([True], IndexError, r"boolean index must have shape \(2,\)"),
        ([0.0], TypeError, "got list of float64"),
        ("a", TypeError, "got str"),
    ],
    ids=range(9),
)
def test_error_messages(key, error, message):
    with pytest.raises(error, match=message):
        make_leaf(sample_normal(2, 3))[key]
