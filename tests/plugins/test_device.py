"""A plugin for another device, with only the overrides that docs/plugins.md requires."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from backendops.backend.numpy_backend import NumpyBackend

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class DeviceArray(np.ndarray):
    pass


class DeviceBackend(NumpyBackend):
    array_type = DeviceArray

    def empty(self, shape, dtype):
        return DeviceArray(shape, dtype)

    def to_numpy(self, x):
        return np.asarray(x)

    def _from_host(self, x):
        return x.copy().view(DeviceArray)

    def _adopt(self, name, x):
        if type(x) is not DeviceArray:
            raise TypeError(f"{name} is not on the device")
        return x


def test_operands_must_be_device_arrays_of_one_dtype():
    device = DeviceBackend()
    x = device.asarray(X)
    assert_array_equal(device.gemm(x, x.T, None), X @ X.T)
    assert_array_equal(device.mul(x, 2), 2 * X)
    for invalid in X, None, device.asarray(X, np.float64):
        with pytest.raises(TypeError, match=r"\bb\b"):
            device.mul(x, invalid)
    with pytest.raises(TypeError, match=r"\bout\b"):
        device.mul(x, x, out=X.copy())


def test_out_passed_to_hook_does_not_overlap_inputs():
    class OverlapAssertingBackend(DeviceBackend):
        def _mul(self, a, b, out):
            assert not np.may_share_memory(a, out)
            super()._mul(a, b, out)

    x = OverlapAssertingBackend().asarray(X)
    assert OverlapAssertingBackend().mul(x[::-1], 2, out=x) is x
    assert_array_equal(x, 2 * X[::-1])


def test_host_ids_are_validated_and_copied_to_device():
    device = DeviceBackend()
    assert_array_equal(device.embedding(device.asarray(X), np.array([1, 1])), X[[1, 1]])
    with pytest.raises(IndexError, match=r"\bids\b.*\b2\b"):
        device.embedding(device.asarray(X), [0, 2])
