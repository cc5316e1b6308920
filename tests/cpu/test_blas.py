"""Dispatch to BLAS, and that BLAS then behaves like the native GEMM."""

import os
import subprocess
import threading

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.cpu import isa
from backendops.cpu.backend import CpuBackend
from backendops.cpu.blas import dispatch, library
from backendops.testing import checks
from tests.cpu.machine import limit_threads, use_float_mode
from tests.process.child import linux_only, memory_cap, run_function, run_source, without_sanitizer

needs_openblas = pytest.mark.skipif(
    library.get_thread_count() is None, reason="SciPy has another BLAS"
)


@pytest.fixture
def blas_calls(monkeypatch):
    calls, gemm = [], library.gemm
    monkeypatch.setattr(library, "gemm", lambda *operands: calls.append(gemm(*operands)))
    return calls


def should_use_blas(name, m, k, n, dtype="float32"):
    a, out = (np.broadcast_to(np.zeros((), dtype), shape) for shape in ((m, k), (m, n)))
    return dispatch.BlasDispatcher(name, "auto").should_use_blas(a, out)


def make_integer_matrix(*shape):
    """Return small integers, whose dot products are exact in any summation order."""
    return np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize("check", [c for c in checks() if c.name.startswith("matmul.")], ids=str)
def test_conformance(check):
    with threadpoolctl.threadpool_limits(1, user_api="blas"):  # its threads spin on a busy machine
        check(CpuBackend(matmul="blas"))


@pytest.mark.parametrize("name", isa.available())
@pytest.mark.parametrize("method", dispatch.METHODS)
@pytest.mark.parametrize("rows", [130, 8])
def test_the_matmul_setting_selects_the_implementation(monkeypatch, blas_calls, name, method, rows):
    monkeypatch.setenv(dispatch.VARIABLE, f" {method.title()} ")
    a, b = np.ones((rows, 200), np.float32), np.ones((200, 150), np.float32)
    backend = CpuBackend(name)
    assert (backend.gemm(a, b, [-1.0], alpha=0.5, activation="relu") == 99).all()
    is_blas_by_default = name == "baseline" and rows == 130
    assert len(blas_calls) == {"auto": is_blas_by_default, "blas": 1, "tiles": 0}[method]
    assert backend.describe()["matmul"].startswith(method)


def test_an_invalid_setting_raises(monkeypatch):
    with pytest.raises(bo.BackendError, match="matmul is 'mkl', but must be auto, blas or tiles"):
        CpuBackend(matmul="mkl")
    monkeypatch.setenv(dispatch.VARIABLE, "mkl")
    with pytest.raises(bo.BackendError, match=f"{dispatch.VARIABLE} is 'mkl'"):
        CpuBackend()


def test_avx_builds_use_blas_only_where_it_is_as_fast(monkeypatch):
    size = 8192
    monkeypatch.setattr(library, "get_thread_count", lambda: 2)
    monkeypatch.setattr(library, "openblas_core", "haswell")
    with limit_threads(2):
        assert should_use_blas("avx2", size, size, size)
        assert not should_use_blas("avx512", size, size, size)
        assert not should_use_blas("avx2", size, size, size, "float64")
        assert not should_use_blas("avx2", 9 * size, 4095, 9 * size)
        assert not should_use_blas("avx2", size, size, size - 1)
    with limit_threads(3):
        assert not should_use_blas("avx2", 2 * size, size, size)


def test_a_non_default_float_mode_uses_the_native_gemm(blas_calls):
    a, b = np.full((300, 300), 1e-39, np.float32), np.ones((300, 300), np.float32)
    backend = CpuBackend(matmul="blas")
    with use_float_mode("flush to zero"):
        y = backend.gemm(a, b)
    assert not (y.any() or blas_calls)


def test_blas_is_loaded_on_first_use():
    run_source("""
import sys, numpy
from backendops.cpu.backend import CpuBackend
backend = CpuBackend(matmul="blas")
assert backend.describe()["BLAS"] and "scipy.linalg" not in sys.modules
assert backend.gemm(numpy.ones((1, 3)), numpy.ones((3, 1))) == 3 and "scipy.linalg" in sys.modules
""")


def multiply_under_memory_limit():
    a, backend = np.ones((300, 300), np.float32), CpuBackend("baseline", matmul="auto")
    with memory_cap(16 << 20):
        assert (backend.gemm(a, a) == 300).all()


@linux_only
@without_sanitizer
def test_a_memory_limit_too_small_for_blas_buffers():
    run_function(multiply_under_memory_limit)


def multiply_until_done(done, limit, a, expected):
    backend = CpuBackend(matmul="blas")
    with limit_threads(limit):
        while not done.is_set():
            if not np.array_equal(backend.gemm(a, a), expected):
                os._exit(1)


def limit_calls_from_other_threads():
    a, done = make_integer_matrix(300, 300), threading.Event()
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas")  # NumPy may have its own
    pools.limit(limits=3)
    callers = [
        threading.Thread(target=multiply_until_done, args=(done, limit, a, a @ a), daemon=True)
        for limit in (1, 1, 2)
    ]
    for caller in callers:
        caller.start()
    observed_counts = set()
    while not {1, 2} <= observed_counts:
        observed_counts.update(pool["num_threads"] for pool in pools.info())
        assert library.get_thread_count() == 3
    done.set()
    for caller in callers:
        caller.join()
    assert {pool["num_threads"] for pool in pools.info()} == {3}


@needs_openblas
def test_blas_uses_each_callers_thread_limit_and_is_restored():
    run_function(limit_calls_from_other_threads)


def fork_during_blas_calls():
    a, done, backend = make_integer_matrix(400, 400), threading.Event(), CpuBackend(matmul="blas")
    expected = CpuBackend(matmul="tiles").gemm(a, a)
    caller = threading.Thread(target=multiply_until_done, args=(done, 2, a, expected))
    caller.start()
    for _ in range(8):
        assert_array_equal(backend.gemm(a, a), expected)
        if not (child := os.fork()):
            os._exit(not np.array_equal(backend.gemm(a, a), expected))
        assert os.waitpid(child, 0)[1] == 0
        subprocess.run(["true"], user=os.getuid(), check=True)  # a fork without Python's hooks
    done.set()
    caller.join()


def test_fork_during_a_call():
    run_function(fork_during_blas_calls, OPENBLAS_NUM_THREADS="2")
