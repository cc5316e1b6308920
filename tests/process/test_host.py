"""The pool follows its host process's settings: float modes, signals and affinity."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.testing.context import CheckContext
from tests.cpu.machine import limit_threads, use_float_mode
from tests.process.child import (
    linux_only,
    requires_two_cores,
    run_function,
    run_source,
    without_sanitizer,
)
from tests.process.work import compute_gradients, start_workers
from tests.properties.calls import CASE_SAMPLERS, Sampler


@pytest.mark.parametrize("mode", ["flush to zero", "round upward"])
def test_workers_use_the_float_mode_of_each_caller(cpu, mode):
    x = np.full(1 << 20, 1e-39 if mode == "flush to zero" else 1 + 2**-23, np.float32)
    scale = np.float32(1 + 2**-23)
    default_result = x * scale
    with limit_threads(3):
        cpu.mul(x, scale)
        with use_float_mode(mode):
            expected, actual = x * scale, [cpu.mul(x, scale) for _ in range(10)]
        afterwards = [cpu.mul(x, scale) for _ in range(10)]
    assert expected[0] != default_result[0]
    assert all(np.array_equal(y, expected) for y in actual)
    assert all(np.array_equal(y, default_result) for y in afterwards)


def wait_for_a_blocked_signal():
    start_workers()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)  # a worker that took it would end the process
    assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM


@linux_only
def test_workers_take_no_signals():
    run_function(wait_for_a_blocked_signal, OMP_NUM_THREADS="3")


def multiply_in_a_pinned_thread():
    cpu, cores, results = bo.get_backend(), os.sched_getaffinity(0), []
    a = np.random.default_rng(0).standard_normal((16, 50_000), np.float32)  # threads share each sum
    count = cpu.describe()["threads"]

    def run_pinned():
        os.sched_setaffinity(0, [min(cores)])
        results.extend([cpu.describe()["threads"], start_workers(), cpu.gemm(a, a, trans_b=True)])

    thread = threading.Thread(target=run_pinned)
    thread.start()
    thread.join()
    assert results[0] == count
    assert_array_equal(cpu.gemm(a, a, trans_b=True), results[2])
    for mask in (cores, {max(cores)}):
        os.sched_setaffinity(0, mask)
        while sum(os.sched_getaffinity(worker) == mask for worker in results[1]) < count - 1:
            with limit_threads(count + 1):
                start_workers()  # a worker reads the mask after a call
            time.sleep(0.02)


@requires_two_cores
def test_the_pool_follows_the_affinity_mask_of_the_process_not_of_a_thread():
    run_function(multiply_in_a_pinned_thread)


def start_worker_on_the_caller_core():
    cpu, cores, a = bo.get_backend(), os.sched_getaffinity(0), np.ones((256, 256), np.float32)
    worker = max(start_workers())  # with OpenMP, the team's idle leader starts first

    def get_worker_core():
        return int(
            Path(f"/proc/self/task/{worker}/stat").read_text().rpartition(")")[2].split()[36]
        )

    def run_pinned():
        os.sched_setaffinity(0, [min(cores)])
        os.sched_setaffinity(worker, [min(cores)])
        assert_array_equal(cpu.gemm(a, a), 256)
        os.sched_setaffinity(worker, cores)
        while get_worker_core() == min(cores) or os.sched_getaffinity(worker) != cores:
            assert_array_equal(cpu.gemm(a, a), 256)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_pinned).result()


@requires_two_cores
def test_a_worker_leaves_the_caller_core_and_keeps_its_affinity_mask():
    run_function(start_worker_on_the_caller_core, OMP_NUM_THREADS="2")


def call_every_op_on_a_small_stack():
    cpu = bo.get_backend()
    calls = [
        sample_case(Sampler(seed, "float64", 30_000))
        for sample_case in CASE_SAMPLERS.values()
        for seed in range(12)
    ]
    ctx = CheckContext(cpu, "float64", 0)
    threading.stack_size(64 << 10)
    with ThreadPoolExecutor(1) as pool:
        for call in calls:
            arrays = {name: x.array for name, x in ctx.allocate_operands(call).items()}
            pool.submit(ctx.invoke, call, arrays).result()
        assert_array_equal(pool.submit(compute_gradients).result(), compute_gradients())


@linux_only
@without_sanitizer
def test_a_small_stack():
    run_function(call_every_op_on_a_small_stack, OMP_STACKSIZE="64K")


def test_a_python_with_the_gil_disabled_is_rejected():
    source = """
import sys, types
sys.flags = types.SimpleNamespace(gil=0, verbose=0, optimize=0)
try:
    import backendops
except ImportError as error:
    print(error)
"""
    assert "without PYTHON_GIL=0" in run_source(source)
