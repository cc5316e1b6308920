"""Operands that are not plain arrays: other libraries', mapped files, masked ones and lists."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.arrays import DLPackProducer, measure_peak_bytes

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class OnAnotherDevice(DLPackProducer):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack_device__ = lambda: (2, 0)


def test_dlpack_producers_are_read_in_place(host_backend):
    assert np.shares_memory(host_backend.asarray(DLPackProducer(X)), X)
    assert_array_equal(
        host_backend.gemm(DLPackProducer(X), DLPackProducer(X.T)), X @ X.T, strict=True
    )
    assert_array_equal(
        host_backend.embedding(DLPackProducer(X), DLPackProducer(np.array([2, 0]))), X[[2, 0]]
    )


def test_torch_tensors(host_backend):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X)
    assert_array_equal(host_backend.mul(tensor.T, tensor[:, 0]), X.T * X[:, 0], strict=True)
    with pytest.raises(TypeError, match=r"^b .*detach"):
        host_backend.mul(X, tensor.clone().requires_grad_())
    with pytest.raises(TypeError, match=r"^out "):
        host_backend.mul(X, X, out=tensor)


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16", "float8_e4m3fn", "int32"])
def test_a_torch_tensor_of_another_dtype_gets_a_remedy_that_exists(host_backend, dtype_name):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X).to(getattr(torch, dtype_name))
    with pytest.raises(TypeError, match=rf"^a .*{dtype_name}.*\.float\(\)$"):
        host_backend.mul(tensor, 2)
    assert_array_equal(host_backend.mul(tensor.float(), 2), 2 * X)


def test_glu_of_two_arrays_says_to_concatenate_them(host_backend):
    with pytest.raises(TypeError, match=r"^activation must be a name, got an array;.*concatenate"):
        host_backend.glu(X, X)


def test_a_kernel_reads_torch_tensors_in_place(host_backend, monkeypatch):
    torch = pytest.importorskip("torch")
    x, residual, gamma = torch.randn(2, 3, 8), torch.randn(2, 3, 8), torch.randn(8)
    hook, hook_arguments = host_backend._add_layernorm, []
    monkeypatch.setattr(
        host_backend, "_add_layernorm", lambda *a: hook_arguments.extend(a) or hook(*a)
    )
    y, _ = host_backend.add_layernorm(x, residual, gamma, gamma)
    tensors = x, residual, gamma, gamma, torch.from_dlpack(y)
    addresses = [array.ctypes.data for array in hook_arguments if isinstance(array, np.ndarray)]
    assert addresses == [tensor.data_ptr() for tensor in tensors]


def test_an_array_on_another_device_is_rejected(host_backend):
    with pytest.raises(TypeError, match=r"^b is on another device.*to_numpy"):
        host_backend.mul(X, OnAnotherDevice(X))


def test_memory_maps_as_input_and_as_out(host_backend, tmp_path):
    X.tofile(tmp_path / "x")
    source = np.memmap(tmp_path / "x", np.float32, "r", shape=X.shape)
    out = np.memmap(tmp_path / "y", np.float32, "w+", shape=(3, 3))
    assert type(host_backend.mul(source, source)) is np.ndarray
    assert host_backend.gemm(source, source, trans_b=True, out=out) is out
    out.flush()
    assert_array_equal(np.fromfile(tmp_path / "y", np.float32), (X @ X.T).ravel())


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_does_not_change_what_an_op_means(host_backend):
    square = X[:, :3]
    assert_array_equal(host_backend.mul(np.matrix(square), np.matrix(square)), square * square)


def test_masked_arrays_are_rejected(host_backend):
    masked = np.ma.masked_less(X, 3)
    with pytest.raises(TypeError, match=r"^b is a masked array.*filled"):
        host_backend.mul(X, masked)
    with pytest.raises(TypeError, match=r"^out "):
        host_backend.mul(X, X, out=masked)
    with pytest.raises(TypeError, match=r"^ids is a masked array"):
        host_backend.embedding(X, np.ma.masked_less([0, 1], 1))
    assert_array_equal(masked.data, X)


def test_a_broadcast_out_is_rejected(host_backend):
    out = np.lib.stride_tricks.as_strided(np.zeros(4, np.float32), X.shape, (0, 4))
    with pytest.raises(ValueError, match=r"^out .*share memory"):
        host_backend.mul(X, X, out=out)
    assert not out.any()


@pytest.mark.parametrize("two", [2, 2.0, np.float32(2), [2], (2.0,), [[2] * 4]], ids=repr)
def test_numbers_and_lists(backend, two):
    result = backend.mul(backend.asarray(X), two)
    assert_array_equal(backend.to_numpy(result), 2 * X, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("two", [np.sqrt(4), np.float32(2), np.float16(2), np.int8(2)], ids=repr)
def test_numpy_scalars_take_the_arrays_dtype(backend, dtype, two):
    x = backend.asarray(X.astype(dtype))
    for result in backend.mul(x, two), backend.mul(two, x):
        assert_array_equal(backend.to_numpy(result), 2 * X.astype(dtype), strict=True)


def test_with_no_array_a_float64_scalar_keeps_its_precision(backend):
    assert backend.to_numpy(backend.mul(np.float64(0.1), [1])).tolist() == [0.1]
    assert backend.mul(np.float32(0.1), 1.0).dtype == np.float32


@pytest.mark.parametrize(
    ("invalid", "error"),
    [
        ([[1, 2], [3]], ValueError),
        (["1"], TypeError),
        ([None], TypeError),
        (1j, TypeError),
        (None, TypeError),
        ({1: 2}, TypeError),
        (b"1234", TypeError),
    ],
    ids=repr,
)
def test_other_objects_are_rejected(backend, invalid, error):
    with pytest.raises(error, match=r"^b "):
        backend.mul(backend.asarray(X), invalid)


def test_no_message_recommends_dropping_a_gradient(backend):
    layer = backend.prepare_gemm(backend.asarray(X.T))
    parameter = bo.Tensor(X, requires_grad=True)
    with bo.Graph():
        for tensor in parameter, parameter * 2:
            for call in layer, backend.softmax, backend.copy:
                with pytest.raises(TypeError, match=r"requires a gradient.*graph function") as info:
                    call(tensor)
                assert not re.search(r"\.data|detach|numpy\(", str(info.value))


def test_a_constant_tensor_is_told_to_pass_its_data(backend):
    with pytest.raises(TypeError, match=r"^a .*\.data"):
        backend.mul(bo.Tensor(X), 2)


def test_readable_layouts_are_not_copied(host_backend, monkeypatch):
    x = np.ones((512, 1024), np.float32)[:, :512]
    out, gamma = np.empty(x.shape, x.dtype), x[0]
    monkeypatch.setattr(host_backend, "_copy", lambda *_: pytest.fail("an operand was copied"))
    host_backend.add_layernorm(x, x[::-1], gamma, gamma, out=out)
    host_backend.gemm(x, x, out=out)  # which may import BLAS
    assert measure_peak_bytes(host_backend.gemm, x, x, trans_a=True, out=out) < out.nbytes / 4
    assert measure_peak_bytes(host_backend.mul, out, x[:1], out=out) < out.nbytes / 4
    assert (out == 512).all()
