"""Which backend runs a GEMM's hooks. The conformance suite bounds the errors."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.testing import checks, run_suite
from tests.plugins.low_precision_backends import LowPrecisionBackend

# bfloat16 rounds this to 1, so a result shows whether its operands were rounded.
X = np.full((1, 2, 2), 1 + 2**-10, np.float32)
EYE = np.eye(2, dtype=np.float32)
OPS = {
    "gemm": lambda x: bo.gemm(x, EYE),
    "fused gemm": lambda x: bo.gemm(x, EYE, activation="relu"),
    "addmm_batch": lambda x: bo.addmm_batch(x, EYE[None]),
    "attention": lambda x: bo.attention(0 * X, X, x),
}


def test_a_backend_that_rounds_all_that_it_may_passes():
    selected = [check for check in checks() if check.name.startswith("precision.")]
    assert [
        result.error for result in run_suite(LowPrecisionBackend(), selected) if not result.passed
    ] == []


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [("bfloat16", "float32", X // 1), ("float32", "bfloat16", X)],
)
def test_backward_keeps_forwards_precision(op, forward, backward, expected):
    with bo.use_backend(LowPrecisionBackend()) as backend:
        x = bo.Tensor(X, requires_grad=True)
        with bo.use_precision(forward), bo.Graph() as graph:
            y = OPS[op](x)
        with bo.use_precision(backward):
            graph.backward(y, X)
    assert y.backend is backend
    assert_array_equal(y.numpy(), expected)
    assert_array_equal(x.grad, expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("min_size", "expected"), [(8, X // 1), (9, X)])
def test_a_backend_may_leave_small_gemms_in_float32(op, min_size, expected):
    with bo.use_backend(LowPrecisionBackend()) as backend, bo.use_precision("bfloat16"):
        backend.least_rounded = min_size
        assert_array_equal(OPS[op](X).numpy(), expected)


def test_lstm_rounds_only_inside_the_block():
    def run_lstm(precision):
        with (
            bo.use_backend(LowPrecisionBackend()),
            bo.use_precision(precision),
            bo.Graph() as graph,
        ):
            hidden = bo.Tensor(X[0], requires_grad=True)
            weight = np.tile(X[0], (4, 1))
            y, _ = bo.lstm(np.zeros((2, 1, 8), np.float32), weight, (hidden, X[0]))
        graph.backward(y, np.ones(y.shape, np.float32))
        return y.numpy(), hidden.grad

    for rounded, exact in zip(run_lstm("bfloat16"), run_lstm("float32"), strict=True):
        assert 1e-5 < abs(rounded / exact - 1).max() < 1e-2


def test_the_choice_is_local_to_its_block_and_thread():
    def multiply():
        with bo.use_backend(LowPrecisionBackend()):
            return bo.gemm(X, EYE).numpy().max()

    with bo.use_precision("bfloat16"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(multiply).result() > 1
        with pytest.raises(KeyError), bo.use_precision("float32"):
            assert multiply() > 1
            raise KeyError
        assert multiply() == 1
    assert multiply() > 1


@pytest.mark.parametrize("name", ["int8", "bf16", None])
def test_an_unknown_precision_is_rejected(name):
    with pytest.raises(ValueError, match="'float32', 'bfloat16'"), bo.use_precision(name):
        pass


def test_a_prepared_gemm_keeps_its_precision_in_a_pickle():
    layer = LowPrecisionBackend().prepare_gemm(EYE, precision="bfloat16")
    assert_array_equal(pickle.loads(pickle.dumps(layer))(X), X // 1)


def test_a_prepared_gemms_settings_cannot_be_assigned():
    with pytest.raises(AttributeError):
        LowPrecisionBackend().prepare_gemm(EYE).precision = "int8"
