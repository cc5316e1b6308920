import contextvars
import threading
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from tests.graph.checks import get_grad, make_leaf, sample_normal

FUNCTIONS = {
    "op": bo.tanh,
    "second output": lambda x: bo.lstm_cell(bo.concat([x] * 4, 1), x)[1],
    "transpose": lambda x: x.T,
    "slice": lambda x: x[::-1],
    "reshape": lambda x: x.reshape(3, 3),
    "dropout": lambda x: bo.dropout(x, 0.5),
    "copy": bo.Tensor,
    "shared memory": lambda x: bo.Tensor(x, copy=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("is_leaf", [False, True])
def test_results_are_constants(name, is_leaf):
    w = make_leaf(sample_normal(3, 3))
    with bo.Graph() as graph:
        x = w if is_leaf else w * 1
        op_count = len(graph.ops)
        with bo.no_grad():
            constant = FUNCTIONS[name](x)
        assert len(graph.ops) == op_count
        assert not constant.requires_grad
        y = (x * constant).sum()
    graph.backward(y)
    assert_allclose(get_grad(w), FUNCTIONS[name](w.detach()).numpy())


def test_graph_accepts_a_result_from_before_it():
    w = make_leaf([3.0])
    with bo.no_grad():
        constant = w * 2
    with bo.Graph() as graph:
        y = w * constant
    graph.backward(y)
    assert_array_equal(get_grad(w), [6])


def test_dropout_is_off_unless_training_is_true():
    x = make_leaf(sample_normal(8, 8))
    expected = bo.attention(x, x, x).numpy()
    with bo.Graph(), bo.no_grad():
        assert_array_equal(bo.dropout(x, 1.0).numpy(), x.numpy())
        assert_array_equal(bo.attention(x, x, x, dropout=0.5).numpy(), expected)
        assert not bo.dropout(x, 1.0, training=True).numpy().any()


def test_graph_inside_the_block_records():
    w = make_leaf([3.0])
    with bo.no_grad():
        with bo.Graph() as graph:
            y = bo.recompute(lambda: w * w)
        graph.backward(y)
    assert_array_equal(get_grad(w), [6])


@pytest.mark.parametrize("fails", [False, True])
def test_recording_resumes_after_nested_blocks(fails):
    w = make_leaf([3.0])
    with bo.Graph():
        with pytest.raises(KeyError) if fails else nullcontext(), bo.no_grad():
            with bo.no_grad():
                pass
            assert not (w * 2).requires_grad
            if fails:
                raise KeyError
        assert (w * 2).requires_grad


def test_other_threads_and_later_tasks_do_not_create_constants(current_backend):
    w, results = make_leaf([3.0]), []

    def double():
        with bo.use_backend(current_backend):
            results.append(w * 2)

    with bo.no_grad():
        task_context = contextvars.copy_context()
        thread = threading.Thread(target=double)
        thread.start()
        thread.join()
    task_context.run(double)
    assert len(results) == 2
    for result in results:
        with pytest.raises(bo.GraphError, match="outside this Graph"), bo.Graph():
            result + 1


def test_augmented_assignment_to_a_recorded_result_raises():
    with bo.Graph():
        h = make_leaf([3.0]) * 2
        with bo.no_grad(), pytest.raises(bo.GraphError, match="inside no_grad"):
            h += 1
        assert h.requires_grad
        assert h.item() == 6


def test_parameter_update_invalidates_saved_values():
    w = make_leaf([3.0])
    with bo.Graph() as graph:
        y = w * w
        with bo.no_grad():
            w -= 1
            assert_array_equal(np.asarray(w), [2])
    with pytest.raises(bo.GraphError, match="overwritten"):
        graph.backward(y)
