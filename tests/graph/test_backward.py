"""Backward: gradient accumulation, buffer ownership and invalid use."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.graph.checks import (
    get_grad,
    make_leaf,
    run_graph,
    sample_normal,
    shares_memory,
    to_numpy,
)

ONES, ZEROS = [1] * 3, [0] * 3
PASS_THROUGH_FUNCTIONS = {
    "add": lambda a, b: a + b,
    "add twice": lambda a, b: (a + b) + (b + a),
    "subtract": lambda a, b: a - b,
    "views": lambda a, b: a.reshape(9).reshape(3, 3) + b.T.T,
    "full slices": lambda a, b: a[...] + b[:3],
    "sum": lambda a, b: (a + b).sum(()),
    "concat": lambda a, b: bo.concat([a + b]),
    "stack": lambda a, b: bo.stack([a + b, b]),
    "gemm": lambda a, b: bo.gemm(np.eye(3), np.eye(3), a) + b,
    "addmm_batch": lambda a, b: bo.addmm_batch(np.eye(3), np.eye(3), a) + b,
    "add_layernorm": lambda a, b: bo.add_layernorm(a, b, ONES, ZEROS),
    "add_layernorm of views": lambda a, b: bo.add_layernorm(a.T.T, b.T.T, ONES, ZEROS),
    "returned sum": lambda a, b: bo.add_layernorm(a, b, ONES, ZEROS, return_sum=True)[1],
    "in-place backward": lambda a, b: bo.relu(a) + bo.dropout(b, 0.5),
}


def test_deep_tape(host_memory):
    x = y = make_leaf(1, np.float32)
    with bo.Graph() as graph:
        for _ in range(5000):
            y = y * 1
    graph.backward(y)
    assert get_grad(x) == 1


@pytest.mark.parametrize("scaled", [False, True], ids=["caller's grad", "own grad"])
@pytest.mark.parametrize("name", PASS_THROUGH_FUNCTIONS)
def test_leaf_gradients_do_not_share_memory(name, scaled):
    a, b = make_leaf(sample_normal(3, 3)), make_leaf(sample_normal(3, 3, seed=1))
    with bo.Graph() as graph:
        y = PASS_THROUGH_FUNCTIONS[name](a, b)
        y = y * 2 if scaled else y
    dy = sample_normal(*y.shape, seed=2)
    graph.backward(y, dy)
    assert_array_equal(dy, sample_normal(*y.shape, seed=2))
    for flags in (a.grad.flags, b.grad.flags):
        assert flags.c_contiguous and getattr(flags, "writeable", True)
    for pair in itertools.combinations([a.grad, b.grad, dy, a.data, b.data, y.data], 2):
        assert not shares_memory(*pair)


def test_gradients_accumulate_until_cleared():
    w = make_leaf([1, 2])
    run_graph(lambda: w * 3)
    first = w.grad
    run_graph(lambda: w + 1)
    assert_array_equal(get_grad(w), [4, 4])
    assert_array_equal(to_numpy(first), [3, 3])
    w.grad = None
    run_graph(lambda: w * 5)
    assert_array_equal(get_grad(w), [5, 5])


def test_an_assigned_gradient_is_copied():
    a, b = make_leaf([1, 2]), make_leaf([1, 2])
    run_graph(a.sum)
    b.grad = a.grad
    a.grad *= 2
    assert_array_equal([get_grad(a), get_grad(b)], [[2, 2], [1, 1]])


def test_unused_leaves_get_no_gradient():
    used, unused, detached = make_leaf(1), make_leaf(2), make_leaf(3)
    with bo.Graph() as graph:
        y = used * detached.detach()
        y * unused
    graph.backward(y)
    assert (get_grad(used), unused.grad, detached.grad, y.grad) == (3, None, None, None)


def test_backward_skips_inputs_that_need_no_gradient(current_backend, monkeypatch):
    w = make_leaf(sample_normal(3, 3))
    with bo.Graph() as graph:
        y = bo.gemm(bo.tanh(sample_normal(2, 3)), w)
    gemm_calls, gemm = [], current_backend._gemm
    monkeypatch.setattr(current_backend, "activate_grad", None)
    monkeypatch.setattr(
        current_backend, "_gemm", lambda *args, **kw: gemm_calls.append(args) or gemm(*args, **kw)
    )
    graph.backward(y, np.ones((2, 3)))
    assert len(gemm_calls) == 1


@pytest.mark.parametrize("dy", [[1, 2], np.array([1, 2], ">f8"), np.array([2.0, 0, 1])[::-2]])
def test_grad_has_any_layout(dy):
    x = make_leaf([0, 0])
    run_graph(lambda: x + 1, dy=dy)
    assert_array_equal(get_grad(x), np.array([1.0, 2.0]), strict=True)


@pytest.mark.parametrize(
    ("dy", "error", "message"),
    [
        (None, ValueError, r"grad is required.*\(2,\)"),
        (np.ones(3), ValueError, r"grad must have shape \(2,\)"),
        (np.ones(2, np.float32), TypeError, "grad is float32"),
    ],
)
def test_invalid_grad_leaves_graph_usable(dy, error, message):
    x = make_leaf([1, 2])
    with bo.Graph() as graph:
        y = x * 3
    with pytest.raises(error, match=message):
        graph.backward(y, dy)
    graph.backward(y, [1, 1])
    assert_array_equal(get_grad(x), [3, 3])


def test_backward_releases_graph():
    x = make_leaf(1)
    with bo.Graph() as graph:
        y = x * 3
    graph.backward(y)
    with pytest.raises(bo.GraphError, match="was released"):
        graph.backward(y)
    with pytest.raises(bo.GraphError, match="was released"), graph:
        pass
    assert get_grad(x) == 3


def test_backward_needs_a_result_of_its_own_graph():
    x = make_leaf(1)
    with bo.Graph():
        foreign = x * 2
    with bo.Graph() as graph:
        constant = bo.mul(1, 2)
        x * 3
    for y in (x, x * 2, foreign):
        with pytest.raises(bo.GraphError, match="not a result that this graph recorded"):
            graph.backward(y)
    with pytest.raises(bo.GraphError, match="requires_grad"):
        graph.backward(constant)
    with pytest.raises(TypeError, match="y must be a Tensor"):
        graph.backward(1.0)


def test_result_of_released_graph_is_constant():
    x = make_leaf(2)
    with bo.Graph() as first:
        state = x * 3
    with pytest.raises(bo.GraphError, match="another Graph"):
        run_graph(lambda: state * x)
    first.backward(state)
    run_graph(lambda: state * x)
    assert get_grad(x) == 3 + 6


def test_nested_graphs_record_independently():
    x = make_leaf(2)
    with bo.Graph() as outer:
        y = x * 3
        run_graph(lambda: x * 10)
        y = y * x
    outer.backward(y)
    assert get_grad(x) == 10 + 12


def test_nothing_is_recorded_outside_a_graph():
    assert not (make_leaf(1) * 2).requires_grad
