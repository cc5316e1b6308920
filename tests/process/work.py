"""A training step that is large enough for threads, and a check that it is correct."""

import functools
import os

import numpy as np

import backendops as bo
from tests.graph.model import TinyTransformer, random_tokens


def compute_gradients(seed=0, batch=4, length=96, dropout=0.0):
    model = TinyTransformer(width=128, dropout=dropout)
    model.backward(random_tokens(batch, length, seed))
    return np.concatenate([param.grad.ravel() for param in model.params])


@functools.cache
def _compute_reference(*arguments):
    with bo.use_backend("numpy"):
        return compute_gradients(*arguments)


def assert_gradients_match(actual, *arguments):
    """`actual` must be `compute_gradients(*arguments)`, as the `numpy` backend computes them."""
    expected = _compute_reference(*arguments)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * abs(expected).max())


def assert_training_works():
    assert_gradients_match(compute_gradients())


def start_workers():
    """Make a call large enough for every thread. Returns the ids of those that it starts."""
    backend, x = bo.get_backend(), np.arange(1 << 21, dtype=np.float32)
    before = set(os.listdir("/proc/self/task"))
    assert np.array_equal(backend.add(x, x), 2 * x)
    return {int(thread) for thread in os.listdir("/proc/self/task") if thread not in before}


def assert_thread_count(count, source):
    """`describe` reports that many for that reason, and a call starts the workers that it needs."""
    description = bo.get_backend().describe()
    assert (description["threads"], description["threads set by"]) == (count, source)
    started = start_workers()
    assert len(started) >= count - 1 if count > 1 else not started
