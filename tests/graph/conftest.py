"""Runs each test on `cpu`, `numpy` and any other backend that loads, such as `gpu`.

A sample also runs on the GPU emulator, which is slow. BACKENDOPS_TEST_EMULATOR=all runs them all.
"""

import os
import zlib

import numpy as np
import pytest

import backendops as bo
from tests.conftest import BACKENDS
from tests.gpu import emulator
from tests.gpu.conftest import host_kernels  # noqa: F401 - a fixture
from tests.graph.checks import check_against_torch, check_finite_differences
from tests.graph.device_math import create_cupy_with_math

EMULATOR = "emulator"
SAMPLING_PERIOD = 1 if os.environ.get("BACKENDOPS_TEST_EMULATOR") == "all" else 8
# The graph is the same on every instruction set, so only the widest is tested.
BACKEND_NAMES = ["cpu", *(name for name in BACKENDS if not name.startswith("cpu-")), EMULATOR]


def pytest_collection_modifyitems(items):
    def is_deselected(item):
        backend_name = getattr(item, "callspec", None) and item.callspec.params.get(
            "current_backend"
        )
        return backend_name == EMULATOR and zlib.crc32(item.name.encode()) % SAMPLING_PERIOD

    items[:] = [item for item in items if not is_deselected(item)]


@pytest.fixture(autouse=True, params=BACKEND_NAMES)
def current_backend(request):
    if request.param != EMULATOR:
        with bo.use_backend(request.param) as backend:
            yield backend
        return
    from backendops.gpu.backend import GpuBackend

    request.getfixturevalue("host_kernels")
    with (
        emulator.install(create_cupy_with_math()),
        bo.use_backend(GpuBackend(tf32=False)) as backend,
    ):
        yield backend


@pytest.fixture
def host_memory(current_backend):
    """For a test that shares memory with a NumPy array, or counts that memory."""
    if current_backend.array_type is not np.ndarray:
        pytest.skip("requires a backend with host memory")


@pytest.fixture(
    params=[check_finite_differences, check_against_torch], ids=["differences", "torch"]
)
def check(request):
    """`check(function, torch_function, *operand_shapes)`."""
    return request.param
