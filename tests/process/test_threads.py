"""Python threads that share the library."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.cpu.kernels import FAMILIES
from backendops.testing.context import CheckContext
from tests.cpu.machine import limit_threads
from tests.process.work import assert_gradients_match, compute_gradients
from tests.properties.calls import CASE_SAMPLERS, Sampler

CALLERS = 8


def run_concurrently(function, thread_count=3):
    """`function(index)` in each of eight threads that start at once and switch often."""
    start, interval = threading.Barrier(CALLERS), sys.getswitchinterval()

    def call(index):
        with bo.use_backend("cpu"), limit_threads(thread_count):
            start.wait()
            return function(index)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(CALLERS) as pool:
            return list(pool.map(call, range(CALLERS)))
    finally:
        sys.setswitchinterval(interval)


def test_gemms_with_mixed_transposes_match_serial_ones(cpu):
    a, b = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)
    prepared, flags = cpu.prepare_gemm(b), list(itertools.product((False, True), repeat=2))

    def multiply(index):
        trans_a, trans_b = flags[index % 4]
        scaled = a * (index + 1)
        return [
            (cpu.gemm(scaled, b, trans_a=trans_a, trans_b=trans_b), prepared(scaled))
            for _ in range(20)
        ]

    pools = threadpoolctl.threadpool_info()
    results = run_concurrently(multiply)
    assert threadpoolctl.threadpool_info() == pools
    with limit_threads(3):
        for index, actual in enumerate(results):
            assert np.array_equal(actual, multiply(index))


def test_each_thread_records_a_graph_of_its_own():
    for seed, runs in enumerate(
        run_concurrently(lambda seed: [compute_gradients(seed % 2) for _ in range(3)])
    ):
        assert_gradients_match(runs[0], seed % 2)
        assert_array_equal(runs[1:], [runs[0]] * 2)


def test_a_graph_does_not_record_other_threads():
    w = bo.Tensor([1.0], requires_grad=True)
    with bo.Graph() as graph:
        results = run_concurrently(lambda _: bo.dropout(w * 2, 1.0))
    assert [(float(y), y.requires_grad) for y in results] == [(2, False)] * CALLERS
    assert not graph.ops


def test_no_gradient_is_lost_when_threads_train_one_weight():
    w = bo.Tensor(np.ones(100_000, np.float32), requires_grad=True)

    def train(_):
        for _ in range(25):
            with bo.Graph() as graph:
                y = w.sum()
            graph.backward(y)

    run_concurrently(train)
    assert_array_equal(w.grad, 25 * CALLERS)


def test_no_two_threads_get_one_mask():
    ones = np.ones(128, np.float32)

    def generate_masks(count):
        return {bo.dropout(ones, 0.5, training=True).numpy().tobytes() for _ in range(count)}

    bo.seed(5)
    actual = set().union(*run_concurrently(lambda _: generate_masks(100)))
    bo.seed(5)
    assert actual == generate_masks(100 * CALLERS)


@pytest.mark.parametrize("op", CASE_SAMPLERS)
def test_the_gil_is_released(cpu, op, monkeypatch):
    """With a long switch interval, the watcher runs only if a kernel of `op` releases the GIL."""
    random_calls = (
        CASE_SAMPLERS[op](Sampler(seed, "float32", 50_000)) for seed in itertools.count()
    )
    call = next(
        call
        for call in random_calls
        if call.arguments.get("alpha", 1)
        and all(x.size > 100 for name, x in call.float_arrays.items() if name != "dloss")
        and any(x.size > 20_000 for x in call.float_arrays.values())  # a short kernel holds the GIL
    )
    ctx, modules_at_wakeup, wakeup_lock = CheckContext(cpu, "float32", 0), set(), threading.Lock()
    caller, interval, done = threading.get_ident(), sys.getswitchinterval(), False
    name = "_packed_gemm" if op in ("prepare_gemm", "apply_gemm") else op
    method, is_inside = getattr(cpu, name), False
    # In any other module, NumPy released the GIL. A compiled call has no frame of its own.
    callers_of_kernels = {
        __name__,
        *(f"backendops.cpu.{family}" for family in (*FAMILIES, "prepared")),
    }

    def call_method(*arguments, **options):
        """Sets `is_inside`, which excludes the forward call that precedes a gradient's."""
        nonlocal is_inside
        is_inside = True
        results = method(*arguments, **options)
        is_inside = False
        return results

    def watch():
        while not done:
            if is_inside:
                modules_at_wakeup.add(sys._current_frames()[caller].f_globals["__name__"])
            wakeup_lock.acquire()

    monkeypatch.setitem(vars(cpu), name, call_method)
    watcher = threading.Thread(target=watch)
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        for _ in range(100_000):
            if wakeup_lock.locked():
                wakeup_lock.release()
            ctx.invoke(call, {})
            if modules_at_wakeup & callers_of_kernels:
                break
    finally:
        done = True
        if wakeup_lock.locked():
            wakeup_lock.release()
        sys.setswitchinterval(interval)
        watcher.join()
    assert modules_at_wakeup & callers_of_kernels
