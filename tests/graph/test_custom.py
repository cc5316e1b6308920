import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, torch


def test_softplus(check, current_backend):
    xp = current_backend.xp
    softplus = bo.custom_op(
        lambda x, beta: xp.logaddexp(beta * x, 0) / beta,
        lambda dy, y, x, beta: (dy * -xp.expm1(-beta * y),),
        name="softplus",
    )
    check(
        lambda x: softplus(x, beta=2) * x, lambda x: torch.nn.functional.softplus(x, 2) * x, (3, 4)
    )


def test_operands_of_every_kind():
    masked = bo.custom_op(
        lambda x, mask, scale, shift, unused: x * mask * scale + shift,
        lambda dy, y, x, mask, scale, *_: (dy * mask * scale, None, None, None, None),
    )
    x, mask = make_leaf([1, 2]), np.array([True, False])
    with bo.Graph() as graph:
        y = masked(x, mask, 3, [10, 20], None)
    mask[:] = True
    graph.backward(y, [1, 1])
    assert_array_equal([y.numpy(), get_grad(x)], [[13, 20], [3, 0]])


def test_a_scalar_result_and_its_name():
    total = bo.custom_op(lambda x: x.sum(), lambda dy, y, x: (x * 0 + dy,), name="total")
    x = make_leaf([1, 2])
    with bo.Graph() as graph:
        y = total(x) * 2
    graph.backward(y)
    assert_array_equal(get_grad(x), [2, 2])
    assert r'"total\n()"' in graph.to_dot()


def test_forward_that_returns_its_input_does_not_alias_weight():
    identity = bo.custom_op(lambda x: x, lambda dy, y, x: (dy,))
    w = make_leaf([1, 2])
    run_graph(lambda: bo.dropout(identity(w)[:], 1) + bo.cross_entropy(identity(w), 0))
    bo.dropout(identity(w), 1, inplace=True, training=True)
    assert_array_equal(w.numpy(), [1, 2])


def test_a_backward_that_returns_dy_twice():
    add = bo.custom_op(lambda a, b: a + b, lambda dy, y, a, b: (dy, dy))
    a, b = make_leaf([1, 2]), make_leaf([3, 4])
    run_graph(lambda: a * 10 + add(a, b) * 2)
    assert_array_equal([get_grad(a), get_grad(b)], [[12, 12], [2, 2]])


def test_functions_may_overwrite_their_arguments():
    def forward(x):
        x[...] = x * 2
        return x

    def backward(dy, y, x):
        dy[...] = dy * 2
        y.fill(0)
        x.fill(0)
        return (dy,)

    w, other = make_leaf([1, 2]), make_leaf([0, 0])
    with bo.Graph() as graph:
        doubled = bo.custom_op(forward, backward)(w)
        y = other + doubled
    graph.backward(y, [1, 1])
    assert_array_equal([w.numpy(), doubled.numpy()], [[1, 2], [2, 4]])
    assert_array_equal([get_grad(w), get_grad(other)], [[2, 2], [1, 1]])


def test_functions_that_reuse_one_buffer(current_backend):
    buffer = current_backend.zeros((2,), np.float64)

    def multiply(x, multiplier):
        buffer[...] = x * multiplier[0]
        return buffer

    scale = bo.custom_op(multiply, lambda dy, y, x, multiplier: (multiply(dy, multiplier),))
    a, b, multiplier = make_leaf([1, 2]), make_leaf([1, 2]), [2]

    def forward():
        first = scale(a, multiplier=multiplier)
        multiplier[0] = 3
        return first + scale(b, multiplier=multiplier)

    assert_array_equal(run_graph(forward), [5, 10])
    assert_array_equal([get_grad(a), get_grad(b)], [[2, 2], [3, 3]])


def test_none_gradient_is_skipped():
    a, b = make_leaf(1), make_leaf(2)
    run_graph(bo.custom_op(lambda a, b: a + b, lambda dy, y, a, b: (None, dy)), a, b)
    assert (a.grad, get_grad(b)) == (None, 1)


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda dy, y, x: dy, TypeError, r"f's backward must return a tuple, such as \(dx,\)"),
        (lambda dy, y, x: (dy, dy), ValueError, "each of its 1 operands, got 2"),
        (lambda dy, y, x: (dy[0],), ValueError, r"gradient 0 must have .* \(2, 2\), got \(2,\)"),
        (lambda dy, y, x: (dy.astype("f4"),), TypeError, "gradient 0 must be float64"),
        (lambda dy, y, x: (1.0,), TypeError, "gradient 0 must be a .*, got float"),
    ],
)
def test_invalid_gradient_is_rejected(backward, error, message):
    w = make_leaf(np.ones((2, 2)))
    with pytest.raises(error, match=message):
        run_graph(lambda: bo.custom_op(lambda x: x, backward, name="f")(w) + w)
    assert w.grad is None


@pytest.mark.parametrize(
    ("forward", "message"),
    [(lambda x: (x, x), "got tuple"), (lambda x: x < 0, "got bool"), (bo.tanh, "got Tensor")],
)
def test_invalid_result_is_rejected(forward, message):
    with pytest.raises(TypeError, match=f"f's result must be .*{message}"):
        bo.custom_op(forward, lambda *_: (None,), name="f")(make_leaf([1]))


def test_tensor_setting_is_rejected():
    with pytest.raises(TypeError, match="setting w is a Tensor"):
        bo.custom_op(lambda x, w: x, lambda *_, w: (None,))(make_leaf(1), w=make_leaf(2))


def test_settings_inside_containers(current_backend):
    scaled = bo.custom_op(lambda x, by: x * by["all"][0], lambda dy, y, x, by: (dy * by["all"][0],))
    w, multiplier = make_leaf([1]), current_backend.asarray([3], np.float64)
    with bo.Graph() as graph:
        y = scaled(w, by={"all": (multiplier,)})
    current_backend.add(multiplier, multiplier, out=multiplier)
    graph.backward(y)
    assert_array_equal(get_grad(w), [3])
    with pytest.raises(TypeError, match="setting by is a Tensor or holds one"):
        scaled(w, by={"all": [w]})
