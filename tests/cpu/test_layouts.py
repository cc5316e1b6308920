"""Elementwise kernels and sums select a copy loop and a tile shape from the operands' strides.

The values are small integers, so every sum and product is exact.
"""

import numpy as np
import pytest

from backendops.backend import DropoutMask
from backendops.backend.numpy_backend import NumpyBackend
from backendops.cpu import isa
from tests.cpu.machine import get_cpu_backend, limit_threads

REFERENCE = NumpyBackend()
ROWS = 531  # several tiles or row groups, and a remainder
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 17, 64, 65, 128, 131]
LAYOUTS = {
    "contiguous": lambda x: x,
    "sliced": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "every second column": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "every third column": lambda x: np.repeat(x, 3, 1)[:, ::3],
    "reversed": lambda x: x[:, ::-1],
    "transposed": np.asfortranarray,
    "broadcast row": lambda x: np.broadcast_to(x[:1], x.shape),
    "broadcast column": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "broadcast scalar": lambda x: np.broadcast_to(x[:1, :1], x.shape),
}


def run_ops(backend, x, y):
    mask = DropoutMask(0.5, seed=1)
    return [
        backend.copy(x),
        backend.add(y, x),
        *backend.mul_grad(x, y, x),
        backend.activate_grad(x, y, "relu"),
        backend.dropout(x, mask),
        backend.concat([x, y, x], 1),
        backend.sum(x, 0),
        backend.sum(x, 1),
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_are_exact(layout, dtype):
    rng = np.random.default_rng(0)
    for width in WIDTHS:
        x, y = rng.integers(-99, 99, (2, ROWS, width)).astype(dtype)
        x = LAYOUTS[layout](x)
        expected = run_ops(REFERENCE, x, y)
        for name in isa.available():
            with limit_threads(2):
                results = run_ops(get_cpu_backend(name), x, y)
            for index, (actual, reference) in enumerate(zip(results, expected, strict=True)):
                assert np.array_equal(actual, reference), f"result {index}, width {width}, {name}"
