"""Backward computes the gradient at the values that forward read, or raises."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal

# In each, the gradient of w depends on the values of x.
FUNCTIONS = {
    "mul": lambda w, x: bo.mul(w, x),
    "mul_mul_add": lambda w, x: bo.mul_mul_add(x, w, w, x),
    "gemm a": lambda w, x: bo.gemm(x, w),
    "gemm b": lambda w, x: bo.gemm(w, x),
    "addmm_batch a": lambda w, x: bo.addmm_batch(x, w),
    "addmm_batch b": lambda w, x: bo.addmm_batch(w, x),
    "matrix-vector": lambda w, x: w @ x[0],
    "layernorm x": lambda w, x: bo.add_layernorm(x, w, [1, 2, 3], [0] * 3),
    "layernorm residual": lambda w, x: bo.add_layernorm(w, x, [1, 2, 3], [0] * 3),
    "layernorm gamma": lambda w, x: bo.add_layernorm(w, None, x[0], [0] * 3),
    "attention q": lambda w, x: bo.attention(x, w, w),
    "attention k": lambda w, x: bo.attention(w, x, w),
    "attention v": lambda w, x: bo.attention(w, w, x),
}
INDEX_FUNCTIONS = {
    "ids": (bo.embedding, [0, 2, 2]),
    "targets": (bo.cross_entropy, [0, 2, 2]),
    "mask": (lambda w, mask: bo.attention(w, w, w, mask=mask), [True, False, True]),
}


def compute_gradient(function, x, mutate=lambda: None):
    w = make_leaf(sample_normal(3, 3, seed=1))
    with bo.Graph() as graph:
        y = function(w, x)
    mutate()
    graph.backward(y, sample_normal(*y.shape, seed=2))
    return get_grad(w)


def test_overwritten_input_of_inactive_dropout():
    x = sample_normal(3, 3)
    actual = compute_gradient(lambda w, x: w * bo.dropout(x, 0).T, x, lambda: x.fill(0))
    assert_allclose(actual, sample_normal(3, 3).T * sample_normal(3, 3, seed=2))


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
class TestSavedOperands:
    def test_overwritten_array(self, function):
        x = sample_normal(3, 3)
        assert_allclose(
            compute_gradient(function, x, lambda: x.fill(0)),
            compute_gradient(function, sample_normal(3, 3)),
        )

    def test_overwritten_list(self, function):
        x = sample_normal(3, 3).tolist()
        assert_allclose(
            compute_gradient(function, x, x[0].reverse),
            compute_gradient(function, sample_normal(3, 3)),
        )

    def test_replaced_data(self, function):
        x = bo.Tensor(sample_normal(3, 3))
        actual = compute_gradient(function, x, lambda: setattr(x, "data", np.zeros((3, 3))))
        assert_allclose(actual, compute_gradient(function, sample_normal(3, 3)))

    def test_assigned_data(self, function):
        x, batch = bo.Tensor(np.zeros((3, 3))), sample_normal(3, 3)
        x.data = batch
        assert_allclose(
            compute_gradient(function, x, lambda: batch.fill(0)),
            compute_gradient(function, sample_normal(3, 3)),
        )

    @pytest.mark.parametrize("early", [False, True], ids=["taken after forward", "before it"])
    def test_written_data(self, function, early):
        x = bo.Tensor(sample_normal(3, 3))
        alias = x.data if early else None
        actual = compute_gradient(
            function, x, lambda: (x[0].data if alias is None else alias).fill(0)
        )
        assert_allclose(actual, compute_gradient(function, sample_normal(3, 3)))
        assert not x.numpy()[0].any()

    def test_in_place_dropout(self, function):
        x = bo.Tensor(sample_normal(3, 3))
        with pytest.raises(bo.GraphError, match="overwritten"):
            compute_gradient(function, x, lambda: bo.dropout(x.T, 0.5, inplace=True, training=True))

    def test_optimizer_step(self, function):
        x = make_leaf(sample_normal(3, 3))
        run_graph(x.sum)
        with pytest.raises(bo.GraphError, match="overwritten"):
            compute_gradient(function, x, bo.Adam([x]).step)
        assert x.grad is None


@pytest.mark.parametrize(
    "mutate",
    [
        lambda array: setattr(array, "shape", (-1,)),
        lambda array: setattr(array, "shape", (1, 9)),
        lambda array: setattr(array, "dtype", np.float32),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_shape_or_dtype_change_of_exported_array(host_memory, mutate):
    source = sample_normal(3, 3)
    x, shared = bo.Tensor(source), bo.Tensor(source, copy=False)

    def mutate_all():
        for array in (x.numpy(), x.data, source):
            if array.shape == (3, 3):
                mutate(array)

    actual = compute_gradient(lambda w, x: x @ w + shared @ w, x, mutate_all)
    assert_allclose(actual, 2 * sample_normal(3, 3).T @ sample_normal(3, 3, seed=2))
    assert x.shape == x.numpy().shape == shared.shape == (3, 3)


def test_buffer_overwritten_between_uses(host_memory):
    w, x = make_leaf([1, 1]), bo.Tensor(np.zeros(2))
    row = x.numpy()[:]

    def fill_row(value):
        row.fill(value)
        return x

    run_graph(lambda: sum(w * fill_row(value) for value in (1, 1, 10, 100)))
    assert_array_equal(get_grad(w), [112, 112])


@pytest.mark.parametrize(
    "recomputed_op", [bo.gelu, lambda x: bo.add_layernorm(x, None, [1] * 128, [0] * 128)]
)
def test_recomputed_output_with_overwritten_input(recomputed_op):
    w, x, dy = (
        make_leaf(sample_normal(128, 2)),
        make_leaf(sample_normal(1024, 128)),
        sample_normal(1024, 2),
    )
    forward_values = recomputed_op(x).numpy()
    with bo.Graph() as graph:
        y = recomputed_op(x) @ w
    x.data.fill(0)
    graph.backward(y, dy)
    assert_allclose(get_grad(w), forward_values.T @ dy, atol=1e-10)


@pytest.mark.parametrize("container", [np.array, list])
@pytest.mark.parametrize(("function", "values"), INDEX_FUNCTIONS.values(), ids=INDEX_FUNCTIONS)
def test_overwritten_indices(function, values, container):
    x = container(values)
    actual = compute_gradient(function, x, lambda: x.__setitem__(1, x[0]))
    assert_allclose(actual, compute_gradient(function, values))


@pytest.mark.parametrize("function", [lambda w, i: w[..., i:2], lambda w, i: bo.softmax(w, i)])
def test_zero_dimensional_array_as_index_or_axis(function):
    counter = np.array(0)
    assert_allclose(
        compute_gradient(function, counter, lambda: counter.fill(1)), compute_gradient(function, 0)
    )


@pytest.mark.parametrize(
    "saves_output",
    [
        bo.sigmoid,
        bo.softmax,
        lambda x: bo.gemm(x, x, activation="tanh"),
        lambda x: bo.add_layernorm(x, x, [1] * 3, [0] * 3, return_sum=True)[1],
    ],
)
def test_overwritten_result(saves_output):
    with pytest.raises(bo.GraphError, match="overwritten"):
        run_graph(
            lambda x: bo.dropout(saves_output(x), 0.5, inplace=True), make_leaf(sample_normal(3, 3))
        )


@pytest.mark.parametrize(
    "recomputed_op",
    [lambda x, shift: bo.gelu(x), lambda x, shift: bo.add_layernorm(x, None, [1] * 128, shift)],
    ids=["gelu", "add_layernorm"],
)
@pytest.mark.parametrize("changed", ["x", "shift", "result", "nothing"])
@pytest.mark.parametrize("early", [True, False], ids=["before the gemm", "after it"])
def test_recomputed_output_with_in_place_dropout(recomputed_op, changed, early):
    w, dy = make_leaf(sample_normal(128, 2)), sample_normal(1024, 2)
    with bo.Graph() as graph:
        x, shift = make_leaf(sample_normal(1024, 128)) * 1, bo.Tensor(sample_normal(128))
        h = recomputed_op(x, shift)
        overwritten = {"x": x, "shift": shift, "result": h, "nothing": x * 1}[changed]
        bo.dropout(overwritten, 0.5, inplace=True, training=early)
        forward_values, y = (h * 1).numpy(), h @ w
        bo.dropout(overwritten, 0.5, inplace=True, training=not early)
    try:
        graph.backward(y, dy)
    except bo.GraphError:
        assert changed in ("x", "shift")
    else:
        assert_allclose(get_grad(w), forward_values.T @ dy, atol=1e-10)


def test_optimizer_step_is_allowed_if_weights_are_not_saved():
    w = make_leaf([1, 2])
    run_graph(w.sum)
    with bo.Graph() as graph:
        y = (w * [3, 4]).sum()
    bo.Adam([w]).step()
    graph.backward(y)
    assert_array_equal(get_grad(w), [3, 4])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: bo.attention(x, x, x, causal=True, offset=n),
        lambda x, n: bo.cross_entropy(x, [0, 1, 2], ignore_index=n),
    ],
    ids=["offset", "ignore_index"],
)
def test_zero_dimensional_array_as_setting(function):
    x, expected, n = make_leaf(sample_normal(3, 3)), make_leaf(sample_normal(3, 3)), np.array(0)
    run_graph(lambda x: function(x, 0).sum(), expected)
    with bo.Graph() as graph:
        y = function(x, n).sum()
    n += 1
    graph.backward(y)
    assert_array_equal(get_grad(x), get_grad(expected))
