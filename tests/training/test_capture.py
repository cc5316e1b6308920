"""`capture` on a host backend. tests/gpu has its tests on the GPU."""

import numpy as np
import pytest

import backendops as bo


def test_a_host_backend_calls_the_function_every_time():
    calls = []

    @bo.capture
    def append_sum(x, *, labels):
        """Sum x."""
        calls.append(float(bo.Tensor(x + 1).sum()))
        return labels

    labels = {"unhashable"}
    with bo.use_backend("cpu"):
        for value in range(4):
            assert append_sum(np.full(2, value, "float32"), labels=labels) is labels
    assert calls == [2, 4, 6, 8]
    assert (append_sum.__name__, append_sum.__doc__) == ("append_sum", "Sum x.")


def test_invalid_arguments():
    with pytest.raises(TypeError, match="function must be callable, got int"):
        bo.capture(1)
    with pytest.raises(ValueError, match="max_graphs"):
        bo.capture(print, max_graphs=0)
