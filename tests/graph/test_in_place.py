"""Augmented assignment changes the Tensor itself, as in NumPy and PyTorch, or raises."""

import operator
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal

OPERATORS = [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow]
ALL_OPERATORS = [*OPERATORS, operator.imatmul]


@pytest.mark.parametrize("rate", [0.1, np.float64(0.1)], ids=["float", "float64"])
def test_manual_gradient_descent(rate):
    params = [make_leaf([1], np.float32)]
    for expected in (0.8, 0.6):
        run_graph(lambda: params[0] * 2)
        for p in params:
            p -= rate * p.grad
            p.grad = None
        assert_allclose(params[0].numpy(), np.float32([expected]), rtol=1e-6, strict=True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("update", OPERATORS)
def test_a_parameter_changes_in_place(update, frozen):
    p = make_leaf([2, 4])
    p.requires_grad = not frozen
    alias = p.detach()
    assert update(p, np.float64(2)) is p
    assert (p.requires_grad, p.is_leaf) == (not frozen, True)
    assert_allclose(alias.numpy(), update(np.array([2.0, 4.0]), 2))


def test_an_update_may_read_the_parameter():
    p = original = make_leaf([[1, 2], [3, 4]])
    p -= 0.5 * p.T
    p @= [[0, 1], [1, 0]]
    assert_array_equal(original.numpy(), [[0.5, 0.5], [2, 2]])
    run_graph(p.sum)
    assert_array_equal(get_grad(original), 1)


def test_rejected_update_changes_nothing():
    p = make_leaf([1, 2])
    with pytest.raises(ValueError, match=r"keep the tensor's shape \(2,\)"):
        p -= np.ones((3, 2))
    with bo.Graph(), pytest.raises(bo.GraphError, match="after backward"):
        p -= 1
    assert_array_equal(p.numpy(), [1, 2])


def test_an_update_after_backward_may_be_inside_the_block():
    p = original = make_leaf(1)
    with bo.Graph() as graph:
        graph.backward(p * 2)
        p -= p.grad
    assert float(original) == -1


def test_update_before_backward_makes_backward_raise():
    p = make_leaf([1, 2])
    with bo.Graph() as graph:
        y = (p * p).sum()
    p -= 1
    with pytest.raises(bo.GraphError, match="overwritten"):
        graph.backward(y)


@pytest.mark.parametrize("is_recording", [False, True])
@pytest.mark.parametrize("update", ALL_OPERATORS)
@pytest.mark.parametrize(
    "create",
    [
        bo.Tensor,
        lambda values: bo.Tensor(values) * 1,
        lambda values: make_leaf(values) * 1,
        lambda values: (make_leaf(values) * 1).detach(),
        lambda values: (make_leaf(values.T) * 1).T,
    ],
    ids=["constant", "result", "result of a parameter", "detached", "view of a temporary"],
)
def test_non_parameter_changes_in_place(create, update, is_recording):
    values = np.array([[1.0, 2.0], [3.0, 4.0]])
    other = values.T.copy() if update is operator.imatmul else 0.5
    with bo.Graph() if is_recording else nullcontext():
        tensor = create(values)
        assert update(tensor, other) is tensor
    assert_allclose(tensor.numpy(), update(values.copy(), other))


def test_aliases_see_the_update(current_backend):
    array = current_backend.asarray(np.array([1.0, 2.0]))
    shared, tensor, base = bo.Tensor(array, copy=False), bo.Tensor(array), bo.Tensor(array)
    data, view = tensor.data, base[:]
    for x in (shared, tensor, base):
        x *= 0.5
        assert x.is_leaf
    aliases = [current_backend.to_numpy(x) for x in (array, data, view.data)]
    assert_array_equal(aliases, [[0.5, 1]] * 3)


def test_moving_average_of_parameters():
    params, averages = [make_leaf([2, 4])], [bo.Tensor(np.zeros(2))]
    for _ in range(2):
        for average, param in zip(averages, params, strict=True):
            average *= 0.5
            average += 0.5 * param.detach()
    run_graph(lambda: params[0] * averages[0])
    assert_array_equal(get_grad(params[0]), [1.5, 3])


@pytest.mark.parametrize("is_exported", [False, True])
def test_gradients_through_augmented_assignments(check, is_exported):
    def actual_function(x, w):
        h = residual = bo.tanh(x)  # tanh saves its output
        exported = h.data if is_exported else None
        h *= w
        h @= w
        h /= 2 + w * w
        h **= 2
        total = bo.Tensor(np.zeros((3, 3), x.dtype))
        total += h
        total -= 3 * residual
        del exported
        return total

    check(
        actual_function, lambda x, w: -2 * ((x.tanh() * w) @ w / (2 + w * w)) ** 2, (3, 3), (3, 3)
    )


def test_forward_pass_is_the_same_inside_and_outside_a_graph():
    w = make_leaf([1, 2])

    def forward():
        h = residual = w * 1
        h *= 3
        return h + residual

    assert_array_equal([forward().numpy(), run_graph(forward)], [[6, 12]] * 2)
    assert_array_equal([get_grad(w), w.numpy()], [[6, 6], [1, 2]])


@pytest.mark.parametrize("is_recording", [False, True])
@pytest.mark.parametrize("get_view", [lambda x: x[0], lambda x: x.T, bo.Tensor.detach])
@pytest.mark.parametrize("create", [bo.Tensor, make_leaf, lambda values: make_leaf(values) * 1])
def test_update_of_a_view_is_rejected_before_any_write(create, get_view, is_recording):
    with bo.Graph() if is_recording else nullcontext():
        base = create(sample_normal(2, 2))
        view = get_view(base)
        with pytest.raises(bo.GraphError, match="shares h's memory"):
            view *= 2
        with pytest.raises(bo.GraphError, match="shares h's memory"):
            base[0] += 1
    assert_array_equal(base.numpy(), sample_normal(2, 2))


def test_view_cannot_lose_the_gradient_of_an_update():
    w, constant = make_leaf([1, 2]), bo.Tensor(np.zeros(2))
    with bo.Graph():
        h = w * 2
        views = constant[:], h[:]
        with pytest.raises(bo.GraphError, match="shares h's memory"):
            constant += w
        h *= w
        with pytest.raises(bo.GraphError, match="through another view"):
            views[1].sum()


def test_update_after_forward_does_not_change_the_gradient():
    w, x = make_leaf([1, 1]), bo.Tensor(np.array([2.0, 3.0]))
    with bo.Graph() as graph:
        y = (w * x[:]).sum() + (w * x).sum()
    view = x[:]
    x *= 0
    graph.backward(y)
    assert_array_equal([get_grad(w), view.numpy()], [[4, 6], [0, 0]])


@pytest.mark.parametrize(
    "create", [make_leaf, lambda values: make_leaf(values)[:], bo.Tensor, np.array]
)
def test_update_of_inactive_dropout_output_does_not_change_the_input(create):
    x = create(np.array([1.0, 2.0]))
    h = bo.dropout(x, 0.1)
    h += 1
    assert_array_equal([np.asarray(x), h.numpy()], [[1, 2], [2, 3]])
