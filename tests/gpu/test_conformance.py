"""The conformance suite on the emulator. tests/backend runs it on a real GPU, if there is one."""

from importlib.util import find_spec

import numpy as np
import pytest

import backendops as bo
from backendops.gpu.backend import GpuBackend
from tests.gpu import emulator
from tests.gpu.check_selection import is_float32, select_checks

HAS_CUPY = find_spec("cupy") is not None


def copy_with_huge_stride(backend, values, axis, stride=2**31):
    """Like the suite's helper, which skips devices. The emulator never commits the gaps."""
    slices = np.moveaxis(values, axis, 0)
    block = backend.empty((len(slices), stride), values.dtype)
    strided = block[:, : slices[0].size].reshape(slices.shape)
    emulator.get_host_view(strided)[...] = slices
    order = list(range(1, values.ndim))
    order.insert(axis % values.ndim, 0)
    return strided.transpose(order)


@pytest.mark.parametrize("check", select_checks(), ids=str)
def test_conformance(check, host_kernels, monkeypatch):
    """The small float32 checks run on the views of real CuPy arrays, if CuPy is installed.

    CuPy gives other strides than NumPy to axes of size 1, and copies in other reshapes.
    """
    for module in ("contract", "matmul"):
        monkeypatch.setattr(
            f"backendops.testing.{module}.copy_with_huge_stride", copy_with_huge_stride
        )
    fake_cupy = None
    if HAS_CUPY and is_float32(check) and not check.large:
        fake_cupy = emulator.create_fake_cupy(emulator.arrays.get_cupy_array_type())
    with emulator.install(fake_cupy), bo.use_backend(GpuBackend(tf32=False)) as backend:
        check(backend)
