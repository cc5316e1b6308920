"""Small recorded calls run as one ATen op, with the backend's results and errors."""

# ruff: noqa: E402 - the module is skipped without PyTorch

import re
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close

import backendops as bo
import backendops.torch as bt
from tests.torch.op_cases import Case, CpuSubclass, compute_results_and_grads

# Each function, with the shapes of its operands.
CALLS = {
    "add": (bt.add, [(3, 4), (4,)]),
    "mul": (bt.mul, [(3, 4), (3, 1)]),
    "relu": (bt.relu, [(3, 4)]),
    "sigmoid": (bt.sigmoid, [(3, 4)]),
    "tanh": (bt.tanh, [(3, 4)]),
    "softmax": (partial(bt.softmax, axis=0), [(3, 4)]),
    "embedding": (partial(bt.embedding, ids=[2, 0, 2]), [(3, 4)]),
    "gemm": (partial(bt.gemm, trans_b=True), [(3, 4), (5, 4), (5,)]),
    "addmm_batch": (bt.addmm_batch, [(2, 3, 4), (2, 4, 5), (3, 1)]),
}


def create_tensor(*shape):
    return torch.ones(shape, requires_grad=True)


def is_computed_by_backend(y):
    return y.grad_fn.name().startswith("Backendops")


@pytest.mark.parametrize("value", [0.0, torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_the_backends(name, value):
    function, shapes = CALLS[name]
    operands = Case(shapes, function, None).create_operands(requires_grad=False)
    operands[0][..., 0, 0] = value
    operands[0] = operands[0].mT.contiguous().mT
    for x in operands:
        x.requires_grad_()
    actual = compute_results_and_grads(function, operands)
    with bo.use_backend(CpuSubclass()):
        expected = compute_results_and_grads(function, operands)
    assert is_computed_by_backend(expected[0])
    assert not is_computed_by_backend(actual[0])
    assert actual[0].stride() == expected[0].stride()
    assert_close(actual, expected, equal_nan=True)


def test_large_half_precision_and_autocast_calls_run_on_the_backend():
    x = create_tensor(3, 3)
    assert is_computed_by_backend(bt.tanh(create_tensor(200, 100)))
    for function in bt.mul, bt.gemm:  # small operands with a large result
        assert is_computed_by_backend(function(create_tensor(600, 1), create_tensor(1, 600)))
    assert is_computed_by_backend(bt.tanh(x.half()))
    assert is_computed_by_backend(bt.gemm(x, x, alpha=0.0))
    with torch.autocast("cpu"):
        assert bt.gemm(x, x).dtype == torch.float32


def test_the_size_limit_is_lower_for_strided_and_broadcast_operands():
    x = create_tensor(300, 300)
    for other in x, create_tensor(), create_tensor(1, 1):
        assert not is_computed_by_backend(bt.add(other, x))
    for other in x.T, create_tensor(300), create_tensor(300, 1):
        assert is_computed_by_backend(bt.add(x, other))
        assert is_computed_by_backend(bt.add(other, x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: bt.add(x, x.T),
        lambda x: bt.add(x, x.double()),
        lambda x: bt.mul(x, None),
        lambda x: bt.softmax(x, 2),
        lambda x: bt.softmax(x.sum()),
        lambda x: bt.embedding(x, [-1]),
        lambda x: bt.embedding(x, x),
        lambda x: bt.embedding(x[None], [0]),
        lambda x: bt.gemm(x, x),
        lambda x: bt.gemm(x, x.T, x[None, :, :2]),
        lambda x: bt.addmm_batch(x[None], x.T[None], x),
    ],
)
def test_invalid_arguments_raise_the_backends_error(call):
    error_types = IndexError, TypeError, ValueError
    with bo.use_backend(CpuSubclass()), pytest.raises(error_types) as expected:
        call(create_tensor(2, 3))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        call(create_tensor(2, 3))
