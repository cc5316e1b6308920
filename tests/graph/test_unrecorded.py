"""A Graph rejects a value that depends on a parameter, unless it is recorded or detached."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph

DERIVED = {
    "transpose": lambda w: w.T,
    "slice": lambda w: w[:],
    "reshape": lambda w: w.reshape(2, 2),
    "mul": lambda w: w * 2,
    "chain": lambda w: bo.tanh(w.T + 1)[::-1],
    "two weights": lambda w: w @ bo.Tensor(np.eye(2), w.requires_grad),
    "second result": lambda w: bo.add_layernorm(w, None, [1, 1], [0, 0], return_sum=True)[1],
    "lookup": lambda w: w[[1, 0]],
    "formula": bo.exp,
    "in a list": lambda w: bo.mul(np.ones((2, 2)), [[w[0, 0], 1]]),
    "augmented": lambda w: bo.Tensor(np.ones((2, 2))).__iadd__(w),
    "dropped out": lambda w: bo.dropout(w * 1, 0.5, inplace=True, training=True),
    "wrapped result": lambda w: bo.Tensor(w.T),
    "wrapped in place": lambda w: bo.Tensor(w, copy=False),
    "copy of a result": lambda w: copy.deepcopy(w.T),
    "unpickled result": lambda w: pickle.loads(pickle.dumps(w * 2)),
}
parametrize_derived = pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)


def make_weight():
    return make_leaf([[1, 2], [3, 4]])


@parametrize_derived
def test_value_computed_before_the_graph_is_rejected(derive):
    w = make_weight()
    unrecorded = derive(w)
    with pytest.raises(bo.GraphError, match=r"outside this Graph.*detach"):
        run_graph(lambda: w * unrecorded)
    run_graph(lambda: w * unrecorded.detach())
    assert_array_equal(get_grad(w), unrecorded.numpy())


@parametrize_derived
def test_a_value_made_from_constants_is_a_constant(derive):
    w, unrecorded = make_weight(), derive(make_weight().detach())
    run_graph(lambda: w * unrecorded)
    assert_array_equal(get_grad(w), unrecorded.numpy())


def test_value_from_another_thread_is_rejected(current_backend):
    def triple(x):
        with bo.use_backend(current_backend):
            return x * 3

    w = make_weight()
    with ThreadPoolExecutor(1) as pool, bo.Graph():
        for x in (w, w * 2):
            with pytest.raises(bo.GraphError, match="another thread"):
                x + pool.submit(triple, x).result()


def test_a_view_follows_its_weight_through_freezing():
    w, x = make_weight(), make_weight()
    w.requires_grad = False
    head = w.T
    w.requires_grad = True
    with pytest.raises(bo.GraphError, match="outside this Graph"):
        run_graph(lambda: x * head)
    w.requires_grad = False
    run_graph(lambda: x * head)
    assert_array_equal(get_grad(x), [[1, 3], [2, 4]])


def test_value_derived_from_a_result_is_constant_after_backward():
    w = make_leaf([1, 2])
    with bo.Graph() as graph:
        h = w * 3
    state = h[::-1] * 2
    with pytest.raises(bo.GraphError, match="outside this Graph"):
        run_graph(lambda: w * state)
    graph.backward(h, [0, 0])
    run_graph(lambda: w * state)
    assert_array_equal(get_grad(w), [12, 6])


def test_a_view_of_a_weight_does_not_become_a_constant_with_its_graph():
    w = make_weight()
    with bo.Graph() as graph:
        head = w.T[:]
    graph.backward(head, np.ones((2, 2)))
    with pytest.raises(bo.GraphError, match="outside this Graph"):
        run_graph(lambda: w * head)


def test_a_dropped_graphs_result_is_a_constant():
    w = make_leaf([1, 2])
    with bo.Graph() as graph:
        h = w * 3
    del graph
    assert not h.requires_grad
    run_graph(lambda: w * h)
    assert_array_equal(get_grad(w), [3, 6])


@pytest.mark.parametrize(
    "drop_gradient",
    [
        bo.Tensor,
        lambda h: bo.Tensor(h, requires_grad=True, copy=False),
        lambda h: setattr(h, "requires_grad", False),
        lambda h: setattr(h, "data", np.zeros(2)),
        lambda h: copy.copy(h) * 2,
    ],
)
def test_gradient_of_recorded_result_cannot_be_dropped(drop_gradient):
    with bo.Graph(), pytest.raises(bo.GraphError, match=r"would be lost|would lose"):
        drop_gradient(make_leaf([1, 2]) * 2)


def test_result_becomes_parameter_only_after_detach_or_copy():
    half = make_weight() * 0.5
    with pytest.raises(bo.GraphError, match="leaf tensors only"):
        half.requires_grad = True
    with pytest.raises(bo.GraphError, match=r"^half is the result of an op"):
        half.require_leaf("half")
    detached, scaled = half.detach(), bo.Tensor(np.ones((2, 2))) * 0.5
    detached.requires_grad = scaled.requires_grad = True
    for param in (detached, scaled, bo.Tensor(half, requires_grad=True)):
        param.require_leaf("param")
        run_graph(bo.mul, param, 3)
        assert_array_equal(get_grad(param), 3)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[:], lambda w: w.detach().T])
@pytest.mark.parametrize("frozen", [False, True])
def test_in_place_dropout_never_overwrites_a_weight(view, frozen):
    w = make_weight()
    w.requires_grad = not frozen
    unrecorded = view(w)
    with pytest.raises(bo.GraphError):
        run_graph(lambda: bo.dropout(unrecorded, 1, inplace=True))
    with pytest.raises(bo.GraphError, match="inplace=False"):
        bo.dropout(unrecorded, 1, inplace=True, training=True)
    assert_array_equal(w.numpy(), [[1, 2], [3, 4]])


def test_a_weight_frozen_since_forward_gets_no_gradient():
    w, x = make_leaf(2), make_leaf(3)
    with bo.Graph() as graph:
        y = w * x
    w.requires_grad = False
    graph.backward(y)
    assert (w.grad, get_grad(x)) == (None, 2)


def test_only_one_of_two_threads_runs_backward(current_backend, monkeypatch):
    w = make_leaf([1, 2])
    with bo.Graph() as graph:
        y = (w * w).sum()
    backward_started, errors, mul_grad = threading.Event(), [], current_backend.mul_grad

    def second_backward():
        backward_started.wait()
        try:
            graph.backward(y)
        except bo.GraphError as error:
            errors.append(error)

    def paused_mul_grad(*arrays):
        if not backward_started.is_set():
            backward_started.set()
            other_thread.join()
        return mul_grad(*arrays)

    monkeypatch.setattr(current_backend, "mul_grad", paused_mul_grad)
    other_thread = threading.Thread(target=second_backward, daemon=True)
    other_thread.start()
    graph.backward(y)
    assert len(errors) == 1
    assert_array_equal(get_grad(w), [2, 4])


def test_a_copy_of_a_weight_is_a_constant_and_a_copy_of_a_result_can_be_trained():
    w = make_weight()
    snapshot, doubled = bo.Tensor(w), bo.Tensor(w * 2, requires_grad=True)
    run_graph(lambda: w * snapshot + doubled)
    assert_array_equal([get_grad(w), get_grad(doubled)], [[[1, 2], [3, 4]], np.ones((2, 2))])
