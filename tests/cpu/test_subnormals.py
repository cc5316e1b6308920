"""Kernels built on exp neither produce nor consume subnormals, which are slow on Intel."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from backendops.cpu import isa
from backendops.cpu.runtime.threads import has_default_float_mode
from tests.cpu.machine import get_cpu_backend, limit_threads

ACTIVATIONS = ["gelu", "gelu_tanh", "sigmoid", "silu", "tanh"]


@pytest.fixture(params=isa.available())
def cpu(request):
    with limit_threads(3):
        yield get_cpu_backend(request.param)
    assert has_default_float_mode()


@pytest.fixture(params=[np.float32, np.float64])
def x(request):
    """Values over the entire range of exp, enough of them for several threads."""
    limit = -1.1 * np.log(np.finfo(request.param).tiny)
    return np.random.default_rng(0).uniform(-limit, limit, (256, 256)).astype(request.param)


def count_subnormals(*arrays):
    return sum(np.count_nonzero((x != 0) & (abs(x) < np.finfo(x.dtype).tiny)) for x in arrays)


@pytest.mark.parametrize(("width", "axis"), [(256, 1), (256, 0), (4, 1)])
def test_softmax(cpu, x, width, axis):
    x = x.reshape(-1, width)
    y, expected = cpu.softmax(x, axis), softmax(x.astype(np.float64), axis)
    assert count_subnormals(expected.astype(x.dtype))
    assert not count_subnormals(y, cpu.softmax_grad(x * 1e-6, y, axis))
    np.testing.assert_allclose(y, expected, rtol=2e-5, atol=2 * np.finfo(x.dtype).tiny)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_and_glu(cpu, x, activation):
    dy, y = np.full_like(x, 1e-6), cpu.activate(x, activation)
    saved = y if activation in ("sigmoid", "tanh") else x
    gated = np.concatenate([x, dy], axis=1)
    epilogue = cpu.prepare_gemm(np.eye(256, dtype=x.dtype), activation=activation)(x)
    assert not count_subnormals(y, epilogue, cpu.activate_grad(dy, saved, activation))
    assert not count_subnormals(cpu.glu(gated, activation), cpu.glu_grad(dy, gated, activation))


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_low_precision_gemm_epilogue(cpu, precision):
    x = np.linspace(-104, -80, 64 * 64, dtype=np.float32).reshape(64, 64)
    identity = np.eye(64, dtype=np.float32)
    assert count_subnormals(expit(x.astype(np.float64)).astype(np.float32))
    y = cpu.prepare_gemm(identity, activation="sigmoid", precision=precision)(x)
    assert y.any() and not count_subnormals(y)


def test_lstm_cell(cpu, x):
    cell = np.full((256, 64), 1e-3, x.dtype)
    assert count_subnormals(expit(x[:, 64:128]) * cell)
    assert not count_subnormals(*cpu.lstm_cell(x, cell), *cpu.lstm_cell_grad(cell, cell, x, cell))


def test_subnormal_operands_are_read_as_zero(cpu, x):
    subnormals = np.full_like(x, np.finfo(x.dtype).tiny / 4)
    assert not cpu.activate_grad(np.full_like(x, 1e9), subnormals, "sigmoid").any()


def test_other_kernels_keep_subnormals(cpu, x):
    subnormals = np.full_like(x, np.finfo(x.dtype).tiny / 4)
    cpu.softmax(x)  # the workers must leave its mode too
    np.testing.assert_array_equal(cpu.add(subnormals, subnormals), 2 * subnormals)
    np.testing.assert_array_equal(cpu.activate(subnormals, "relu"), subnormals)
