"""Worker processes, and the objects that are pickled for them."""

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from backendops.cpu import isa
from tests.cpu.machine import get_cpu_backend
from tests.process.child import run_function, run_source
from tests.process.work import assert_gradients_match, assert_training_works, compute_gradients


def generate_mask_bytes():
    return bo.dropout(np.ones(256), 0.5, training=True).numpy().tobytes()


def run_in_worker(method, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(function, *arguments).result()


def compute_mask_and_grandchild_gradients(method):
    compute_gradients()
    return generate_mask_bytes(), run_in_worker(method, compute_gradients)


def train_in_workers(method):
    assert_training_works()
    mask, actual = run_in_worker(method, compute_mask_and_grandchild_gradients, method)
    assert_gradients_match(actual)
    assert len({mask, run_in_worker(method, generate_mask_bytes), generate_mask_bytes()}) == 3
    assert_training_works()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_train_and_get_masks_of_their_own(method):
    run_function(train_in_workers, method, OMP_NUM_THREADS="3")


def fork_beside_a_busy_thread():
    expected, done = compute_gradients(), threading.Event()

    def train_until_done():
        while not done.is_set():
            compute_gradients(dropout=0.1)

    threading.Thread(target=train_until_done, daemon=True).start()
    for _ in range(15):
        if not (child := os.fork()):
            generate_mask_bytes()
            os._exit(not np.array_equal(compute_gradients(), expected))
        assert os.waitpid(child, 0)[1] == 0
    done.set()


def test_fork_while_another_thread_is_in_a_kernel():
    # Threads that are left running also show that they cannot break the interpreter's exit.
    run_function(fork_beside_a_busy_thread, OMP_NUM_THREADS="3")


FORK_DURING_AN_IMPORT = """
import os, sys, threading
import backendops as bo

def make_first_call():
    with bo.use_backend({backend!r}):
        assert float(bo.gelu(0.0)) == 0

class PausingFinder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            midway.set()
            assert forking.wait(60)

midway, forking = threading.Event(), threading.Event()
sys.meta_path.insert(0, PausingFinder())
threading.Thread(target=make_first_call).start()
assert midway.wait(60)
os.register_at_fork(before=forking.set)  # the latest hook runs first
if not (child := os.fork()):
    import signal
    signal.alarm(60)
    make_first_call()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize(
    ("backend", "module"),
    [("cpu", "backendops.cpu.runtime.threads"), ("numpy", "scipy.special._ufuncs")],
)
def test_fork_during_another_threads_first_call(backend, module):
    run_source(FORK_DURING_AN_IMPORT.format(backend=backend, module=module))


def fork_after_seeding():
    bo.seed(3)
    assert run_in_worker("fork", generate_mask_bytes) == generate_mask_bytes()


def test_a_seed_outlives_a_fork():
    run_function(fork_after_seeding)


def train_with_joblib():
    from joblib import Parallel, delayed

    assert_training_works()
    x = np.random.default_rng(0).standard_normal((600, 300))  # so large that joblib maps it
    prepared, w = bo.get_backend().prepare_gemm(x.T), bo.Tensor(x.T)
    for kind in ("loky", "multiprocessing", "threading"):
        jobs = [delayed(compute_gradients)(), delayed(prepared)(x), delayed(bo.gemm)(x, w)]
        actual, result, tensor = Parallel(2, backend=kind)(jobs)
        assert_gradients_match(actual)
        assert_allclose([result, tensor.numpy()], [x @ x.T] * 2, atol=1e-10)


def test_joblib():
    pytest.importorskip("joblib")
    run_function(train_with_joblib)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("shape", [(37, 1), (37, 101), (0, 5)])
@pytest.mark.parametrize("packed_by", isa.available())
def test_a_prepared_gemm_pickles_for_any_instruction_set(packed_by, shape, protocol):
    rng = np.random.default_rng(0)
    a, b, c = rng.random((3, shape[0])), rng.random(shape), rng.random(shape[1])
    prepared = get_cpu_backend(packed_by).prepare_gemm(
        b.T, c, beta=2, trans_b=True, activation="relu"
    )
    assert_allclose(pickle.loads(pickle.dumps(prepared, protocol))(a), a @ b + 2 * c)


def test_a_tensor_unpickles_as_a_writable_leaf_from_read_only_buffers():
    w, buffers = bo.Tensor(np.arange(3.0), requires_grad=True), []
    w.grad = np.ones(3)
    stream = pickle.dumps(w, 5, buffer_callback=buffers.append)
    loaded = pickle.loads(stream, buffers=[bytes(buffer) for buffer in buffers])
    bo.Adam([loaded], lr=1, eps=0).step()
    assert_allclose(loaded.numpy(), [-1, 0, 1], atol=1e-12)
    assert_array_equal(w.numpy(), [0, 1, 2])
