"""`backendops.torch`'s functions in eager mode."""

# ruff: noqa: E402 - the module is skipped without PyTorch

import inspect

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad
from torch.testing import assert_close

import backendops as bo
import backendops.torch as bt
from backendops.backend.numpy_backend import NumpyBackend
from backendops.torch.arrays import as_array, as_tensor
from tests.plugins.test_device import DeviceBackend
from tests.torch.op_cases import (
    CASES,
    DROPOUT_CASES,
    CpuSubclass,
    RecordingBackend,
    compute_results_and_grads,
    flatten_results,
)

GRAPH_FUNCTIONS = sorted({*bt.__all__} & {*bo.__all__})


@pytest.fixture(autouse=True, scope="module")
def run_every_call_on_the_backend():
    with bo.use_backend(CpuSubclass()):
        yield


def list_saved_shapes(function, *operands):
    shapes = []

    def pack(x):
        shapes.append(tuple(x.shape))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        function(*operands)
    return shapes


@pytest.mark.parametrize("name", GRAPH_FUNCTIONS)
def test_arguments_are_those_of_the_graph_function(name):
    actual, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(bt, name), getattr(bo, name))
    )
    assert actual == expected


@pytest.mark.parametrize("backend_class", [CpuSubclass, NumpyBackend])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_pytorch(name, backend_class):
    case = CASES[name]
    operands = case.create_operands(torch.float64)
    expected = compute_results_and_grads(case.reference, operands)
    with bo.use_backend(backend_class()):
        assert_close(compute_results_and_grads(case.function, operands), expected)
        with torch.inference_mode():
            results = flatten_results(case.function(*operands))
    assert_close(results, expected[: len(results)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_half_precision_is_computed_in_float32(name, dtype):
    case = CASES[name]
    operands = case.create_operands(dtype)
    results = flatten_results(case.function(*operands))
    assert {y.dtype for y in results} == {torch.float32 if "cross_entropy" in name else dtype}
    exact_operands = [x.detach().float().requires_grad_() for x in operands]
    expected = compute_results_and_grads(case.reference, exact_operands)
    actual = compute_results_and_grads(case.function, operands)
    tolerance = 4 * torch.finfo(dtype).eps
    assert_close(actual, expected, check_dtype=False, rtol=tolerance, atol=2 * tolerance)


def test_mixed_precision_operands_give_float32():
    x, gamma = torch.randn(3, 8).bfloat16(), torch.randn(8)
    expected = torch.nn.functional.rms_norm(x.float(), [8], gamma, 1e-6)
    assert_close(bt.add_rmsnorm(x, None, gamma), expected)


def test_float16_kv_cache_is_not_converted():
    class CacheBackend(NumpyBackend):
        def attention(self, q, k, v, **options):
            addresses.append(k.ctypes.data)
            return super().attention(q, k, v, **options)

    addresses, q, cache = [], torch.randn(2, 1, 4), torch.randn(2, 9, 4).half()[:, :5]
    with bo.use_backend(CacheBackend()):
        y = bt.attention(q, cache, cache)
    assert addresses == [cache.data_ptr()]
    assert_close(y, (q @ cache.float().mT / 2).softmax(-1) @ cache.float())


def test_strided_tensors_reach_the_backend_without_a_copy():
    a, b = torch.randn(6, 8)[1::2, 3:].T, torch.randn(3).expand(5, 3)
    with bo.use_backend(RecordingBackend()) as backend:
        assert_close(bt.mul(a, b), a * b)
    for array, tensor in zip(backend.multiplied[0], (a, b), strict=True):
        assert array.ctypes.data == tensor.data_ptr()
        assert array.strides == tuple(4 * stride for stride in tensor.stride())
    assert a.untyped_storage().resizable()


def test_as_array_shares_memory_and_outlives_a_data_assignment():
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).T)
    array = as_array(weight)
    assert as_tensor(array).data_ptr() == weight.data_ptr()
    weight.data = torch.zeros(3, 2)
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_lazily_negated_tensor_is_read_with_its_sign():
    x = torch.tensor([1 + 2j, 1 - 3j]).conj().imag
    assert x.is_neg()
    assert bt.relu(x).tolist() == [0, 3]


@pytest.mark.parametrize("name", ["gemm", "add_rmsnorm sum", "embedding", "lstm options"])
def test_tensors_are_moved_to_a_device_backend_and_back(name):
    operands = CASES[name].create_operands(torch.float64)
    with bo.use_backend(DeviceBackend()):
        actual = compute_results_and_grads(CASES[name].function, operands)
    assert_close(actual, compute_results_and_grads(CASES[name].reference, operands))


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize(
    "name", ["gemm", "addmm_batch", "attention offset", "lstm", "linear_cross_entropy rows"]
)
def test_backward_uses_the_precision_and_backend_of_forward(name, is_autocast):
    backend, case = RecordingBackend(), CASES[name]
    low_precision = torch.autocast("cpu") if is_autocast else bo.use_precision("bfloat16")
    with bo.use_backend(backend), low_precision:
        y = flatten_results(case.function(*case.create_operands()))[0]
    assert y.dtype == torch.float32
    assert {*backend.precisions} == {"bfloat16"}
    backend.precisions.clear()
    y.sum().backward()
    assert {*backend.precisions} == {"bfloat16"}

    backend.precisions.clear()
    with bo.use_backend(backend):
        y = flatten_results(case.function(*case.create_operands()))[0]
        with bo.use_precision("bfloat16"), torch.autocast("cpu"):
            y.sum().backward()
    assert backend.precisions == []


@pytest.mark.parametrize("trans_b", [False, True])
def test_a_column_major_weight_gets_a_column_major_gradient(trans_b):
    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4).T.requires_grad_()
    dy = torch.randn(3, 4)
    (actual,) = torch.autograd.grad(bt.gemm(x, weight, trans_b=trans_b), weight, dy)
    assert actual.stride() == weight.stride()
    assert_close(actual, dy.T @ x if trans_b else x.T @ dy)


def test_only_what_backward_reads_is_saved():
    x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)
    assert list_saved_shapes(bt.gemm, x, weight) == [(4, 5)]
    assert list_saved_shapes(bt.apply_gemm, bt.prepare_gemm(weight), x) == []
    assert list_saved_shapes(bt.mul, x, weight[:, 0]) == [(4,)]
    assert list_saved_shapes(bt.dropout, x, 0.5) == [()]
    assert list_saved_shapes(bt.linear_cross_entropy, x, weight.T, [0, 1, 2]) == [(3, 4)]


@pytest.mark.parametrize("name", CASES)
def test_a_retained_graph_accumulates_the_same_gradients_again(name):
    operands = CASES[name].create_operands(torch.float64)
    loss, expected_loss = (
        sum(y.square().sum() for y in flatten_results(function(*operands)))
        for function in (CASES[name].function, CASES[name].reference)
    )
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close([x.grad for x in operands], torch.autograd.grad(2 * expected_loss, operands))


@pytest.mark.parametrize("name", ["add_rmsnorm sum", "lstm_cell", "lstm options"])
def test_backward_through_only_the_last_result(name):
    operands = CASES[name].create_operands(torch.float64)
    actual, expected = (
        torch.autograd.grad(
            flatten_results(function(*operands))[-1].sum(), operands, materialize_grads=True
        )
        for function in (CASES[name].function, CASES[name].reference)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("name", CASES | DROPOUT_CASES)
def test_double_backward_raises(name):
    case = (CASES | DROPOUT_CASES)[name]
    operands = case.create_operands()
    y = flatten_results(case.function(*operands))[0]
    with pytest.raises(NotImplementedError, match="create_graph=True"):
        torch.autograd.grad(y.sum(), operands, create_graph=True)


def test_a_gradient_is_never_dropped_silently():
    x, trainable = torch.randn(2, 4), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match="scale must be a Python value"):
        bt.attention(x, x, x, scale=trainable)
    with pytest.raises(NotImplementedError, match="no gradient for cos and sin"):
        bt.rotary(x, trainable, trainable)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        bt.relu(torch._make_dual(x, x, level=0))


def test_modifying_a_saved_tensor_raises_in_backward():
    y = bt.tanh(torch.randn(3, requires_grad=True))
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_invalid_operands_raise():
    x, freed = torch.ones(2, 3), torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="as many columns as b has rows"):
        bt.gemm(x, x)
    with pytest.raises(TypeError, match="b is float64 but a is float32"):
        bt.mul(x, x.double())
    with pytest.raises(TypeError, match="complex64 is not supported"):
        bt.relu(x.cfloat())
    with pytest.raises(IndexError, match="ids must be at least 0 and below 2"):
        bt.embedding(x, np.array([0, 2]))
    with pytest.raises(TypeError, match="layer must be a PreparedGemm"):
        bt.apply_gemm(x, x)
    with pytest.raises(ValueError, match="has no storage"):
        bt.relu(freed)
    with pytest.raises(TypeError, match="takes CPU tensors, got one on meta"):
        as_array(x.to("meta"))
