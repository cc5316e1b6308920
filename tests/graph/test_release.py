"""Arrays are freed at their last use, and when forward or backward fails."""

import gc
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.backend.numpy_backend import NumpyBackend
from tests.graph.checks import get_grad, make_leaf, run_graph, sample_normal
from tests.graph.model import TinyTransformer


class CountingBackend(NumpyBackend):
    """Tracks its live arrays, and their peak count."""

    def __init__(self):
        self.arrays, self.peak = weakref.WeakValueDictionary(), 0

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        self.arrays[id(array)] = array
        self.peak = max(self.peak, len(self.arrays))
        return array


@pytest.fixture
def current_backend():
    gc.disable()
    with bo.use_backend(CountingBackend()) as backend:
        yield backend
    gc.enable()


@pytest.mark.parametrize(
    ("step", "arrays_per_step"),
    [
        (lambda h: h + h, 0),
        (lambda h: h * 2 - 1, 0),
        (lambda h: bo.dropout(h, 0.1), 0),
        (lambda h: bo.concat([h[:1], h[1:]]).T, 0),
        (lambda h: bo.tanh(h + 1), 1),
        (lambda h: bo.gelu(h + 1), 1),
        (lambda h: bo.softmax(h + 1), 1),
        (lambda h: (h + 1) * (h + 2), 2),
    ],
)
def test_only_arrays_needed_by_backward_are_saved(current_backend, step, arrays_per_step):
    h = x = make_leaf(sample_normal(3, 3) / 100)
    with bo.Graph() as graph:
        for _ in range(20):
            h = step(h) * 0.1
        h = h.sum()
    saved_count = len(current_backend.arrays)
    assert saved_count == 20 * arrays_per_step + 2  # with x and the sum
    current_backend.peak = 0
    graph.backward(h)
    assert current_backend.peak <= saved_count + 5
    assert len(current_backend.arrays) == 3
    assert x.grad is not None


def test_activations_are_freed_during_backward(current_backend, monkeypatch):
    h = make_leaf(sample_normal(3))
    with bo.Graph() as graph:
        for _ in range(20):
            h = bo.tanh(h)
    live_counts, hook = [], current_backend._activate_grad
    monkeypatch.setattr(
        current_backend,
        "_activate_grad",
        lambda *args: live_counts.append(len(current_backend.arrays)) or hook(*args),
    )
    graph.backward(h, np.ones(3))
    assert np.diff(live_counts[1:]).tolist() == [-1] * 18


def test_nothing_is_saved_outside_a_graph(current_backend):
    h = make_leaf(sample_normal(3))
    for _ in range(20):
        h = bo.tanh(h) * h
    assert len(current_backend.arrays) == 1


def test_a_dropped_graph_frees_its_arrays(current_backend):
    with bo.Graph():
        y = bo.tanh(bo.tanh(make_leaf(sample_normal(3)))).sum()
    assert len(current_backend.arrays) == 1
    assert y.shape == ()


def test_long_tape_is_not_tracked_by_cycle_collector():
    h = w = make_leaf(sample_normal(3, 3) / 100)
    gc.collect(1)
    before = len(gc.get_objects())
    with bo.use_backend(NumpyBackend()), bo.Graph():
        for _ in range(200):
            h = bo.dropout(bo.tanh(h @ w.T), 0.1) * w + h
        gc.collect(0)
        gc.collect(1)  # a tuple is untracked only after the tuples in it
        assert len(gc.get_objects()) - before < 50


@pytest.mark.parametrize("cycle_path", ["a leaf", "a backward function"])
def test_a_graph_in_a_cycle_with_its_model_is_collected(current_backend, cycle_path):
    class Model(bo.Tensor):
        def backward(self, dy, y, x):
            return (dy,)

    model = Model(sample_normal(3), requires_grad=True)
    with bo.Graph() as model.graph:
        if cycle_path == "a leaf":
            bo.tanh(model)
        else:
            bo.custom_op(np.copy, model.backward)(make_leaf(sample_normal(3)))
    del model
    gc.collect(0)
    assert not current_backend.arrays


def test_gradient_reuses_memory_of_unreferenced_logits(current_backend):
    x = make_leaf(sample_normal(4, 5))
    with bo.Graph() as graph:
        logits = x + 1
        memory, loss = weakref.ref(logits._array), bo.cross_entropy(logits, [0, 1, 2, 3])
    del logits
    graph.backward(loss)
    assert x.grad is memory()


def interrupt_at_call(count):
    """Raise KeyboardInterrupt as Ctrl-C would, on entering the library's count-th function."""

    def tracer(frame, event, argument):
        nonlocal count
        if frame.f_globals.get("__name__", "").startswith("backendops."):
            count -= 1
            if not count:
                raise KeyboardInterrupt

    sys.settrace(tracer)


def test_interrupt_at_any_call_leaks_nothing(current_backend):
    model, tokens = TinyTransformer(width=4), np.arange(6).reshape(2, 3)
    run_graph(model.loss, tokens)
    grads = [get_grad(param).copy() for param in model.params]
    array_count, previous_tracer, phases = len(current_backend.arrays), sys.gettrace(), set()
    for count in range(1, 100_000, 7):
        graph, loss, phase = bo.Graph(), None, "forward"
        try:
            interrupt_at_call(count)
            with graph:
                loss = model.loss(tokens)
            phase = "backward"
            graph.backward(loss)
            break
        except KeyboardInterrupt:
            phases.add(phase)
        finally:
            sys.settrace(previous_tracer)
        del loss
        assert not (model.params[0] * 2).requires_grad
        for param, grad in zip(model.params, grads, strict=True):
            assert_array_equal(get_grad(param), grad)
        assert len(current_backend.arrays) == array_count, (phase, count)
    assert phases == {"forward", "backward"}


def test_exception_leaving_the_block_releases_graph():
    with pytest.raises(ValueError, match="broadcast"), bo.Graph() as graph:
        y = make_leaf([1, 2]).sum()
        make_leaf([1, 2]) * [1, 2, 3]
    with pytest.raises(bo.GraphError, match="was released"):
        graph.backward(y)


def test_exception_caught_inside_the_block_leaves_graph_usable():
    x = make_leaf([1, 2])
    with bo.Graph() as graph:
        with pytest.raises(ValueError, match="broadcast"):
            x * [1, 2, 3]
        y = (x * x).sum()
    graph.backward(y)
    assert_array_equal(get_grad(x), [2, 4])
