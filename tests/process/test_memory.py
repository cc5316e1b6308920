"""Impossible sizes, a cap on memory, and long runs.

BACKENDOPS_TEST_STEPS=10000 lengthens the training run.
"""

import gc
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from tests.arrays import MIB
from tests.graph.model import TinyTransformer, random_tokens
from tests.process.child import (
    linux_only,
    memory_cap,
    read_process_status,
    run_function,
    without_sanitizer,
)
from tests.process.work import assert_training_works

STEPS = int(os.environ.get("BACKENDOPS_TEST_STEPS") or 400)
pytestmark = [linux_only, without_sanitizer]


def ones(*shape):
    """Return a broadcast view, which takes four bytes at any size."""
    return np.broadcast_to(np.float32(1), shape)


def run_backward_of_a_slice(n):
    with bo.Graph() as graph:
        y = bo.Tensor(ones(n, n // 16), requires_grad=True, copy=False)[0, 0]
    graph.backward(y)


def run_backward_of_attention(n):
    query, keys = ones(1, 1), ones(n * n // 16, 1)
    bo.get_backend().attention_grad(query, query, keys, keys)


# Each needs n * n / 16 elements or more.
TOO_LARGE = [
    lambda n: bo.Tensor(ones(n, n // 16)),
    lambda n: bo.add(ones(n, 1), ones(n)),
    lambda n: bo.mul(ones(n, 1), ones(n)),
    lambda n: bo.mul_mul_add(ones(n, 1), 1, ones(n), 1),
    lambda n: bo.gemm(ones(n, 1), ones(1, n)),
    lambda n: bo.gemm(ones(n, 0), ones(0, n)),
    lambda n: bo.addmm_batch(ones(n, 1, 1, 1), ones(n, 1, 1)),
    lambda n: bo.get_backend().prepare_gemm(ones(n, n // 16)),
    lambda n: bo.get_backend().prepare_gemm(ones(n * n // 16, 1)),
    lambda n: bo.gelu(ones(n, n // 16)),
    lambda n: bo.softmax(ones(n, n // 16), 0),
    lambda n: bo.dropout(ones(n, n // 16), 0.5, training=True),
    lambda n: bo.add_layernorm(ones(n * n // 16, 1), None, [1], [0]),
    lambda n: bo.attention(ones(2, 1), ones(1, 1), ones(1, n * n // 16)),
    lambda n: bo.embedding(ones(1, n * n // 16), [0, 0]),
    lambda n: bo.get_backend().embedding_grad(ones(1, 16), [0], n * n // 16),
    lambda n: bo.cross_entropy(ones(1, n * n // 16), [0]),
    lambda n: bo.concat([ones(n * n // 16)] * 64),
    lambda n: bo.stack([ones(n * n // 16)] * 64),
    lambda n: bo.Adam([bo.Tensor(ones(n, n // 16), requires_grad=True, copy=False)]),
    run_backward_of_a_slice,
    run_backward_of_attention,
]


def reject_sizes(*sizes):
    for index, call in enumerate(TOO_LARGE):
        for n in sizes:
            print(index, n, flush=True)
            with pytest.raises((MemoryError, ValueError)):
                call(n)
    assert_training_works()


def reject_impossible_sizes():
    reject_sizes(2**27, 2**31, 2**32)  # past any address space, and where byte counts overflow
    with memory_cap(256 * MIB):
        reject_sizes(2**16, 2**18)


@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_impossible_sizes_are_rejected(name):
    run_function(reject_impossible_sizes, BACKENDOPS_BACKEND=name)


def exhaust_memory_at_each_point():
    model, tokens = TinyTransformer(width=128, dropout=0), random_tokens(16, 128)
    model.backward(tokens)
    wide = bo.Tensor(ones(4 * MIB), requires_grad=True)  # so that backward needs the most memory
    grads, phases = [param.grad.copy() for param in model.params], set()
    for headroom in range(0, 200 * MIB, MIB // 2):
        bo.get_backend().empty_cache()
        try:
            with memory_cap(headroom):
                phase = "forward"
                with bo.Graph() as graph:
                    loss = wide[0] + model.loss(tokens)
                phase = "backward"
                graph.backward(loss)
            break
        except MemoryError:
            phases.add(phase)
        for param, grad in zip(model.params, grads, strict=True):
            assert_array_equal(param.grad, grad)
    assert phases == {"forward", "backward"}
    for param, grad in zip(model.params, grads, strict=True):
        assert_array_equal(param.grad, 2 * grad)


def test_running_out_of_memory_within_a_step_changes_no_gradient():
    run_function(exhaust_memory_at_each_point, OMP_NUM_THREADS="1")


def start_threads_under_a_cap(headroom):
    bo.get_backend()
    x, out = np.ones((2, 4 * MIB), np.float32)
    with memory_cap(headroom * MIB):
        bo.get_backend().add(x, x, out=out)
    assert_array_equal(out, 2)
    assert_array_equal(bo.get_backend().add(x, out), 3)


@pytest.mark.parametrize(("headroom", "bind"), [(1, "false"), (20, "false"), (2000, "true")])
def test_a_cap_that_leaves_no_room_for_the_threads_stacks(headroom, bind):
    variables = {"OMP_NUM_THREADS": "32", "OMP_STACKSIZE": "256M", "OMP_PROC_BIND": bind}
    run_function(start_threads_under_a_cap, headroom, **variables)


def train_with_changing_shapes(steps):
    gc.disable()
    model, rng = TinyTransformer(width=32), np.random.default_rng(0)
    optimizer, resident, objects = bo.Adam(model.params, max_grad_norm=1), [], []

    def run_step():
        model.backward(random_tokens(rng.integers(1, 17), rng.integers(1, 129)))
        optimizer.step()

    for _ in range(300):  # fills the fixed-size caches of shape tuples
        run_step()
    gc.collect()
    for _ in range(4):
        sizes = []
        for _ in range(steps // 4):
            run_step()
            sizes.append(read_process_status("VmRSS"))
        resident.append(max(sizes) / MIB)
        del sizes
        assert gc.collect() == 0  # it also empties Python's free lists, which count as blocks
        objects.append(sys.getallocatedblocks())
    print("MiB resident, peak in each quarter:", resident, "Python blocks:", objects)
    assert resident[-1] - resident[0] < 8
    assert objects[-1] - objects[0] < 200 + steps // 20  # one leaked each step would show


def test_memory_stays_flat_with_the_cycle_collector_off():
    print(run_function(train_with_changing_shapes, STEPS))
