"""`recompute` must equal the direct call bit for bit, or raise."""

import gc
import itertools
import threading
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal

DIFFERENCE_MESSAGE = "behaved differently"


def call_directly(function, *args):
    return function(*args)


def assert_equals_direct_call(model, size=6, dtype=np.float32):
    """Compare `model(call, x, w)` and its gradients, with and without checkpointing in `call`."""
    runs = []
    for call in (call_directly, bo.recompute):
        leaves = [make_leaf(sample_normal(size, size, seed=seed), dtype) for seed in range(2)]
        y = run_graph(model, call, *leaves)
        next_mask = bo.dropout(np.ones(64), 0.5, training=True).numpy()
        runs.append([y, next_mask, *map(get_grad, leaves)])
    for expected, actual in zip(*runs, strict=True):
        assert_array_equal(actual, expected, strict=True)


def apply_block(x, w):
    h = bo.add_layernorm(x, x, w[0], w[1], dropout=0.2)
    h = bo.attention(h, h @ w.T, h, causal=True, dropout=0.2)
    return x + bo.dropout(bo.gemm(h, w, w[2], activation="gelu"), 0.3)


def test_gradients_match_references(check):
    check(
        lambda x, w: bo.recompute(lambda h: bo.tanh(h @ w) * x, x + 1),
        lambda x, w: ((x + 1) @ w).tanh() * x,
        (3, 3),
        (3, 3),
    )


class Pair(NamedTuple):
    first: bo.Tensor
    second: float


def chain_blocks(call, x, w):
    for _ in range(3):
        x = call(apply_block, x, w)
    return x


def close_over_parameter_and_result(call, x, w):
    memory = bo.tanh(x @ w)
    return call(lambda: apply_block(memory, w)) * call(lambda h: h * memory, x) + memory


def return_several_results(call, x, w):
    def split(h, absent, scale, mode):
        assert (absent, mode) == (None, "mode")
        return h, None, {"used": h @ w * scale, "unused": bo.tanh(h)}, 7

    same, absent, results, number = call(split, x * w, None, 0.5, "mode")
    assert (absent, number) == (None, 7)
    return same * results["used"]


def pass_containers(call, x, w):
    def combine(pair, items, params):
        assert pair.first is items[0]
        return pair.first @ params["w"] * pair.second + items[1]

    h = bo.tanh(x)
    items = [h, x * 2]
    y = call(combine, Pair(h, 3.0), items, {"w": w})
    items.clear()
    return y


def nest_calls(call, x, w):
    def apply_outer(h):
        h = bo.dropout(h, 0.1) @ w
        return bo.dropout(call(lambda g: chain_blocks(call, g, w) * h, h * 2), 0.1)

    return call(apply_outer, call(apply_outer, x))


def assign_to_argument_later(call, x, w):
    h = x * 1
    for _ in range(2):
        h += call(apply_block, h, w)
    return h


def assign_to_argument_inside(call, x, w):
    def add_residual(h):
        h += apply_block(h, w)
        return h

    return call(add_residual, call(add_residual, x * 1))


def overwrite_arguments_later(call, x, w):
    constant, array = bo.Tensor(sample_normal(6, 6).astype(x.dtype)), np.ones(6, x.dtype)
    ids, h = np.arange(6) // 2, x * 2
    arrays = ids, np.broadcast_to(array, (6, 6)), x.backend.asarray(array, copy=True)
    y = call(lambda g, c, i, a, b: bo.embedding(g * c * a * b, i) @ w, h, constant, *arrays)
    for written in (constant.data, h.data, array, ids, arrays[2]):
        written[...] = written * 0
    return y


def use_leaked_intermediate(call, x, w):
    penalties = []

    def apply_layer(h):
        h = h @ w
        penalties.append((h * h).mean())
        return bo.tanh(h)

    return call(apply_layer, x) + penalties[0]


def use_no_grad_inside(call, x, w):
    def apply_layer(h):
        with bo.no_grad():
            scale = bo.dropout(h @ w, 0.5, training=True)
        return bo.dropout(h @ w, 0.5) * scale

    return call(apply_layer, x)


def use_lstm_state(call, x, w):
    def run_lstm(h, lengths):
        return bo.lstm(h[:4].reshape(2, 3, 4), w[:4, :1], lengths=lengths)

    return call(run_lstm, x, np.array([2, 3]))[1][1]


def catch_forward_exception(call, x, w):
    leaked = []

    def fail(h):
        leaked.append(apply_block(h, w))
        raise KeyError("expected")

    with pytest.raises(KeyError, match="expected"):
        call(fail, x)
    return call(apply_block, leaked[0], w)


def transpose_weight(call, x, w):
    return call(lambda h: h @ w.T, x) @ call(lambda: w.T) * w


def read_values_later(call, x, w):
    y = call(lambda h: apply_block(h, w), x * 2)
    for tensor in (x, w, y):
        tensor.numpy()
    return y


@pytest.mark.parametrize(
    "model",
    [
        chain_blocks,
        close_over_parameter_and_result,
        return_several_results,
        pass_containers,
        nest_calls,
        assign_to_argument_later,
        assign_to_argument_inside,
        overwrite_arguments_later,
        use_leaked_intermediate,
        use_no_grad_inside,
        use_lstm_state,
        catch_forward_exception,
        transpose_weight,
        read_values_later,
    ],
)
def test_equals_direct_call(model):
    assert_equals_direct_call(model)


@pytest.mark.usefixtures("host_memory")
@pytest.mark.parametrize("read_argument", [False, True])
def test_large_activations_that_gemm_recomputes(read_argument):
    def model(call, x, w):
        h = bo.gelu(x)
        y = call(lambda g: bo.gelu(bo.gelu(g @ w) @ w), h)
        if read_argument:
            h.numpy()
        return y @ w

    assert_equals_direct_call(model, size=512)


def test_precision_and_backend_are_replayed(current_backend):
    settings = []

    def apply_layer(h):
        settings.append((bo.get_backend(), bo.backend.precision.get_current_precision()))
        return h @ h

    x = make_leaf(sample_normal(4, 4), np.float32)
    with bo.Graph() as graph, bo.use_precision("bfloat16"):
        y = bo.recompute(apply_layer, x).sum()
    with bo.use_backend("numpy"):
        thread = threading.Thread(target=graph.backward, args=(y,))
        thread.start()
        thread.join()
    assert settings == [(current_backend, "bfloat16")] * 2


def test_masks_are_replayed_while_another_thread_creates_masks():
    def apply_dropout_twice(h):
        h = bo.dropout(h, 0.5)
        thread = threading.Thread(target=bo.dropout, args=([1.0], 0.5), kwargs={"training": True})
        thread.start()
        thread.join()
        return bo.dropout(h, 0.5)

    x = make_leaf(np.ones(200))
    y = run_graph(bo.recompute, apply_dropout_twice, x)
    assert set(y) == {0, 4}
    assert_array_equal(get_grad(x), y)


@pytest.mark.usefixtures("host_memory")
@pytest.mark.parametrize(("call", "live_count"), [(call_directly, 3), (bo.recompute, 0)])
def test_intermediate_arrays_are_freed(call, live_count):
    references = []

    def count_live_arrays():
        return sum(reference() is not None for reference in references)

    def apply_layer(h):
        assert count_live_arrays() <= 2 * live_count  # one segment is replayed at a time
        for _ in range(3):
            h = bo.tanh(h)
            references.append(weakref.ref(h._array))
        return h + 1

    gc.disable()
    try:
        with bo.Graph() as graph:
            y = call(apply_layer, call(apply_layer, make_leaf(np.ones(8)))).sum()
        assert count_live_arrays() == 2 * live_count
        graph.backward(y)
        assert count_live_arrays() == 0
    finally:
        gc.enable()


def test_graph_without_backward_is_freed_by_reference_counting():
    with bo.Graph() as graph:
        y = bo.recompute(bo.tanh, make_leaf([1.0]))
    reference = weakref.ref(graph)
    del graph
    assert reference() is None
    assert not y.requires_grad


def test_function_runs_once_if_no_gradient_reaches_it():
    calls = []

    def double(h):
        calls.append(h)
        return h * 2

    x = make_leaf([1.0])
    assert bo.recompute(double, x).item() == 2
    with bo.Graph() as graph:
        bo.recompute(double, x)
        with bo.no_grad():
            bo.recompute(double, x)
        y = x * bo.recompute(double, bo.Tensor(np.ones(1)))
        graph.backward(y)
    assert len(calls) == 4
    assert_array_equal(get_grad(x), [2])


def test_backward_inside_the_with_block():
    x = make_leaf([3.0])
    with bo.Graph() as graph:
        y = bo.recompute(lambda h: h * h, x * 1)
        graph.backward(y)
        assert not (x * y).requires_grad
    assert_array_equal(get_grad(x), [6])


def _update_in_place(w):
    w -= np.eye(1, w.size, 1).reshape(w.shape)


def _write_to_data(w):
    w.data[0, 1] += 1


def _replace_data(w):
    w.data = w.backend.asarray(w.numpy() + np.eye(1, w.size, 1).reshape(w.shape))


@pytest.mark.parametrize("change", [_update_in_place, _write_to_data, _replace_data])
@pytest.mark.parametrize("is_nested", [False, True])
def test_changed_parameter_raises_though_the_results_are_equal(change, is_nested):
    """As in a new LoRA adapter, a zero operand hides the change, which is of a single element."""
    w, zeros = make_leaf(sample_normal(100, 100)), make_leaf(np.zeros((100, 100)))
    with bo.Graph() as graph:
        outer_call = bo.recompute if is_nested else call_directly
        y = outer_call(bo.recompute, lambda h: h @ w, zeros).sum()
    change(w)
    with pytest.raises(bo.GraphError, match=DIFFERENCE_MESSAGE):
        graph.backward(y)
    assert w.grad is None
    assert zeros.grad is None


def test_overwritten_argument_raises():
    with bo.Graph() as graph:
        y = bo.recompute(lambda h: bo.dropout(h, 0.5, inplace=True), make_leaf(np.ones(4)) * 2)
    with pytest.raises(bo.GraphError, match="argument of recompute was overwritten"):
        graph.backward(y, np.ones(4))


UNREPEATABLE_FUNCTIONS = {
    "op 0 is sigmoid, not tanh": lambda n, x, w: (bo.tanh, bo.sigmoid)[n](x),
    "op count is 2, not 1": lambda n, x, w: (x * 1).reshape(-1) if n else x * 1,
    "op 0, tanh, has other operands": lambda n, x, w: bo.tanh((x, w)[n]),
    "op 0, mul, reads other values": lambda n, x, w: (x * n) * 0,
    "op 1, mul, reads other values": lambda n, x, w: (x + np.full(4, n)) * w * 0,
    "its results differ": lambda n, x, w: x + n,
    "no matching dropout with p=0.5": lambda n, x, w: bo.dropout(x, 0.5 * n) * 1,
    "no matching dropout with p=0.75": lambda n, x, w: bo.dropout(x, 0.25 + 0.5 * n),
}


@pytest.mark.parametrize("message", UNREPEATABLE_FUNCTIONS)
def test_unrepeatable_function_raises(message):
    counter = itertools.count()
    x, w = make_leaf(np.ones(4)), make_leaf(np.ones(4))
    with pytest.raises(bo.GraphError, match=f"{DIFFERENCE_MESSAGE}.*{message}"):
        run_graph(bo.recompute, lambda: UNREPEATABLE_FUNCTIONS[message](next(counter), x, w))
    assert x.grad is None


@pytest.mark.parametrize("index", [0, 5001, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_changed_element_of_a_large_result_raises(index, dtype):
    x, shift = make_leaf(np.zeros(10_003), dtype), np.ones(10_003, dtype)

    def add_shift():
        shift[index] *= -1
        return x + shift

    with pytest.raises(bo.GraphError, match="its results differ"):
        run_graph(bo.recompute, add_shift)


def test_changed_large_saved_array_raises():
    x, counter = make_leaf(np.zeros((100, 1, 101))), itertools.count()
    with pytest.raises(bo.GraphError, match="op 0, mul, reads other values"):
        run_graph(bo.recompute, lambda: x * np.full(x.shape, next(counter), float))


def test_exception_in_replay_releases_the_graph():
    x, items = make_leaf([1.0]), [2.0]
    with bo.Graph() as graph:
        y = bo.recompute(lambda h: h * items.pop(), x) + x
    with pytest.raises(IndexError, match="second time"):
        graph.backward(y)
    assert x.grad is None
    assert not y.requires_grad
    assert_array_equal(bo.dropout([1.0], 0.5).numpy(), [1])


def test_backward_cannot_start_again_during_replay():
    x, results = make_leaf([1.0]), []

    def double(h):
        for result in results:
            graph.backward(result)
        return h * 2

    with bo.Graph() as graph:
        results.append(bo.recompute(double, x))
    with pytest.raises(bo.GraphError, match="released by an earlier backward"):
        graph.backward(results[0])


def test_function_must_be_callable():
    with pytest.raises(TypeError, match="function must be callable, got Tensor"):
        bo.recompute(bo.Tensor([1.0]))
