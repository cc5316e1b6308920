"""Replays with host arrays, device arrays and Tensors as arguments."""

from collections import namedtuple

import numpy as np
import pytest

import backendops as bo
from backendops.gpu.backend import GpuBackend
from tests.gpu import emulator
from tests.gpu.replay import (
    CLASSES,
    Trainer,
    assert_replays_match_calls,
    create_batch,
)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_views_and_dtypes_of_host_arguments(reduction, gpu):
    def run(wrap):
        table = bo.Tensor(np.random.default_rng(0).normal(size=(CLASSES, CLASSES)))

        @wrap
        def evaluate(batch, weights):
            ids, targets = batch
            logits = bo.embedding(table, ids.T[::-1].reshape(-1)) * weights[0] + weights.T[:, 1]
            loss = bo.cross_entropy(logits, targets.ravel(), reduction=reduction)
            rows = table[ids[0]], table[1:, ids[1, 1]], table[[2, 0]]
            return loss, rows, bo.embedding(table, [1, 2]), weights.T @ table[:2], ids[0]

        weights = np.random.default_rng(1).normal(size=(4, 2, CLASSES))
        return [evaluate(np.array(create_batch(i), "int16"), weights[i]) for i in range(4)]

    assert_replays_match_calls(run, 2)


def test_ids_on_the_device(gpu):
    def run(wrap):
        trainer = Trainer()
        step = wrap(lambda ids, targets: trainer.step(ids, gpu.asarray(targets)[::-1]))
        batches = [(gpu.asarray(ids, "int32"), x) for ids, x in map(create_batch, range(4))]
        return [step(*batch) for batch in batches], trainer.get_state()

    assert_replays_match_calls(run, 2)


def test_device_arguments_that_overlap_and_are_written(gpu):
    def run(wrap):
        @wrap
        def update(first, second, total, empty):
            gpu.mul(first, 2.0, out=first)
            total += gpu.sum(second)
            return gpu.add(first[:, 0], second[:, -1]), first, empty

        results, total = [], bo.Tensor(0.0)
        for x in np.random.default_rng(0).normal(size=(4, 3, 5)):
            x = gpu.asarray(x, "float32")
            results += x, update(x[:, 1:], x[::-1, :-1], total, x[:0])
        return results, total

    assert_replays_match_calls(run, 2)


def test_an_argument_that_the_function_also_closes_over_gets_eager_calls(gpu):
    def run(wrap):
        state = gpu.asarray([1.0, 2.0])
        update = wrap(lambda x: gpu.add(gpu.mul(state, 2.0, out=state), x))
        return [update(x) for x in (gpu.copy(state), gpu.copy(state), state, state)], state

    assert_replays_match_calls(run, 0)


def test_a_result_fed_back_as_an_argument(gpu):
    state_type = namedtuple("State", "hidden step")

    def run(wrap):
        w = bo.Tensor(np.eye(2, dtype="float32") + 0.5, requires_grad=True)
        advance = wrap(lambda h, scale: {"state": state_type(bo.tanh(h @ w) * scale, 1), "w": w})
        results = [{"state": state_type(bo.Tensor([[1.0, -2.0]]), 0)}]
        for scale in (2.0, 2.0, 2.0, 2.0, 3.0, 2.0):
            results.append(advance(results[-1]["state"].hidden, scale=scale))
        assert results[-1]["w"] is w
        with pytest.raises(bo.GraphError, match="outside this Graph"), bo.Graph():
            results[-1]["state"].hidden.sum()
        return results

    assert_replays_match_calls(run, 2)


def test_with_real_cupy_arrays(host_kernels):
    pytest.importorskip("cupy")
    cupy = emulator.create_fake_cupy(emulator.arrays.get_cupy_array_type())
    with emulator.install(cupy), bo.use_backend(GpuBackend(tf32=False)) as backend:
        test_views_and_dtypes_of_host_arguments("mean", backend)
        test_device_arguments_that_overlap_and_are_written(backend)
        test_ids_on_the_device(backend)
