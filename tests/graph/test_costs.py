"""Memory use and backend calls of common model code."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from backendops.backend.numpy_backend import NumpyBackend
from tests.arrays import MIB, measure_peak_bytes, trace_memory
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal


@pytest.fixture
def current_backend():
    """tracemalloc traces this backend's allocations."""
    with bo.use_backend(NumpyBackend()) as backend:
        yield backend


@pytest.fixture
def calls(current_backend, monkeypatch):
    """The names of the backend's accumulate, concat, copy and zeros calls, in order."""
    names = []

    def spy(name):
        method = getattr(current_backend, name)
        return lambda *args: names.append(name) or method(*args)

    for name in ("accumulate", "concat", "copy", "zeros"):
        monkeypatch.setattr(current_backend, name, spy(name))
    return names


@pytest.mark.parametrize(
    ("w_shape", "x_shape"),
    [((64, 64), (512, 64, 1)), ((2, 1, 64, 64), (256, 64, 1)), ((1, 2, 64, 64), (256, 1, 64, 1))],
    ids=str,
)
def test_broadcast_matrix_allocates_no_per_batch_gradients(w_shape, x_shape):
    w, x = make_leaf(sample_normal(*w_shape)), bo.Tensor(sample_normal(*x_shape))
    assert measure_peak_bytes(run_graph, lambda: w @ x) < 2 * MIB  # per-batch gradients take 16 MiB
    assert_allclose(get_grad(w), np.broadcast_to(x.numpy().reshape(-1, 64).sum(0), w_shape))


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x, constant: x * constant, sample_normal(512)),
        (lambda x, constant: x / constant, 1 / sample_normal(512)),
        (lambda x, constant: bo.where(np.broadcast_to(True, constant.shape), x, 0), 1),
    ],
    ids=["mul", "divide", "where"],
)
def test_saved_broadcast_constant_is_not_materialized(function, slope):
    x, constant = (
        make_leaf(sample_normal(512, seed=1)),
        np.broadcast_to(sample_normal(512), (512, 512)),
    )
    with bo.Graph() as graph:
        y, retained_bytes, _ = trace_memory(lambda: function(x, constant).sum())
    assert retained_bytes < MIB / 10
    graph.backward(y)
    assert_allclose(get_grad(x), 512 * slope)


@pytest.mark.parametrize(
    "recomputed_op",
    [
        bo.gelu,
        bo.silu,
        lambda x: bo.add_layernorm(x, None, [1] * 128, [0] * 128),
        lambda x: bo.add_rmsnorm(x, None, [1] * 128),
    ],
    ids=["gelu", "silu", "add_layernorm", "add_rmsnorm"],
)
def test_large_activation_or_norm_is_recomputed_for_gemm_backward(recomputed_op):
    x, w, dy = (
        make_leaf(sample_normal(1024, 128)),
        make_leaf(sample_normal(128, 2)),
        sample_normal(1024, 2),
    )
    forward_values = recomputed_op(x).numpy()
    with bo.Graph() as graph:
        y, retained_bytes, _ = trace_memory(lambda: recomputed_op(x) @ w)
    assert retained_bytes < forward_values.nbytes / 4
    graph.backward(y, dy)
    assert_allclose(get_grad(w), forward_values.T @ dy, atol=1e-10)


def test_large_glu_is_recomputed_for_gemm_backward():
    gate_up, dy = sample_normal(1024, 256), sample_normal(1024, 2)
    x, w = make_leaf(gate_up), make_leaf(sample_normal(128, 2))
    expected = gate_up[:, :128] / (1 + np.exp(-gate_up[:, :128])) * gate_up[:, 128:]
    with bo.Graph() as graph:
        y, retained_bytes, _ = trace_memory(lambda: bo.glu(x) @ w)
    assert retained_bytes < expected.nbytes / 4
    graph.backward(y, dy)
    assert_allclose(get_grad(w), expected.T @ dy, atol=1e-10)


def test_transposed_table_accumulates_gradient_in_place(calls):
    table = make_leaf(sample_normal(50, 4))
    calls.clear()
    run_graph(lambda: bo.tanh(bo.embedding(table, [1]) @ table.T) @ table @ table.T)
    assert calls == []


@pytest.mark.parametrize(
    "get_slices",
    [
        lambda x: [x[:, item] for item in range(3)],
        lambda x: [x[..., 2:], x[..., :1], x[..., 1:2]],
        lambda x: [x[-1, None], x[None, 0]],
        list,
        lambda x: list(x.transpose(1, 0, 2)),
    ],
)
def test_slices_that_partition_a_value_use_one_concat(calls, get_slices):
    x = make_leaf(sample_normal(2, 3, 4))
    with bo.Graph() as graph:
        y = sum(item.sum() for item in get_slices(x))
    calls.clear()
    graph.backward(y)
    assert calls == ["concat"]
    assert_array_equal(get_grad(x), 1)


def test_pending_slices_keep_no_larger_gradient_alive():
    x, wide = make_leaf(sample_normal(32, 1)), bo.Tensor(sample_normal(MIB // 8))
    peak = measure_peak_bytes(
        run_graph, lambda: sum((bo.concat([row, wide]) * 2).sum() for row in x)
    )
    assert peak < 4 * MIB
    assert_array_equal(get_grad(x), 2)


def test_weight_is_copied_only_while_an_alias_is_referenced(calls):
    w, h = make_leaf(sample_normal(3, 3)), make_leaf(sample_normal(2, 3))
    aliases = [w.numpy()[1:]]
    for copy_count in (1, 0):
        calls.clear()
        with bo.Graph():
            h @ w @ w @ w
        assert calls == ["copy"] * copy_count
        aliases.clear()


INDEX_KEYS = {
    "rows": lambda i: [i],
    "middle axis": lambda i: np.s_[:, [i % 8, 5]],
    "last axis": lambda i: np.s_[..., [i % 64]],
    "sliced": lambda i: np.s_[[i], 1:],
    "large slice": lambda i: np.s_[1:, [i % 8], 3],
    "separated arrays": lambda i: np.s_[[i], :, [0, 1]],
    "integer and array": lambda i: np.s_[i, [0, 1]],
    "mask": lambda i: np.arange(1024) == i,
    "integer": lambda i: i,
    "element": lambda i: (i, 0, 0),
    "strided slice": lambda i: np.s_[i::512],
}


@pytest.mark.parametrize("get_key", INDEX_KEYS.values(), ids=INDEX_KEYS)
def test_indexing_memory_is_proportional_to_the_result(get_key):
    x, key = make_leaf(np.zeros((1024, 8, 64))), get_key(3)  # 4 MiB
    for source in (x, x.transpose(0, 2, 1).reshape(1024, 8, 64), x[::-1, ::-1]):
        assert (
            measure_peak_bytes(source.__getitem__, key) < 2 * source.numpy()[key].nbytes + MIB / 8
        )


VIEWS = {
    "itself": lambda x: x,
    "transpose": lambda x: x.transpose(0, 2, 1),
    "reshape": lambda x: x.reshape(1024, 64, 8),
    "chain": lambda x: x.reshape(8, 1024, 64).transpose(1, 0, 2)[::-1],
}


@pytest.mark.parametrize(
    ("view_name", "key_name"),
    [
        *(("itself", name) for name in INDEX_KEYS if name != "middle axis"),
        *itertools.product([*VIEWS][1:], ["integer", "element", "sliced"]),
    ],
)
def test_indexing_backward_does_not_touch_the_full_gradient(
    current_backend, monkeypatch, view_name, key_name
):
    x, expected = make_leaf(np.zeros((1024, 8, 64))), np.zeros((1024, 8, 64))
    get_view, keys = VIEWS[view_name], [INDEX_KEYS[key_name](i) for i in range(20)]
    with bo.Graph() as graph:
        y = sum(get_view(x)[key].sum() for key in keys)
    sizes = []

    def spy(method):
        return lambda *args: sizes.append((result := method(*args)).size) or result

    for method in ("accumulate", "add", "copy", "zeros"):
        monkeypatch.setattr(current_backend, method, spy(getattr(current_backend, method)))
    graph.backward(y)
    assert sum(sizes) < 2 * x.size
    for key in keys:
        get_view(expected)[key] += 1
    assert_array_equal(get_grad(x), expected)
