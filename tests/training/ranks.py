"""The program that each rank runs under mpiexec. It pickles its results for test_parallel.py."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

import backendops as bo
from tests.training.run import Run


def train(ranks, run, steps):
    """Rank 0 takes three of a batch's five rows, and rank 1 two."""
    for step in steps:
        run.backward(step, slice(ranks.rank, None, ranks.size))
        ranks.average_gradients(run.params, weight=3 - ranks.rank)
        run.optimizer.step()
    return run


def train_on_global_batch(ranks):
    run = Run(seed=ranks.rank, dropout=0)
    ranks.broadcast(run.params)
    return {name: x.numpy() for name, x in train(ranks, run, range(4)).params.items()}


def average_missing_gradients(ranks):
    params = {
        "both": bo.Tensor(np.zeros((2, 2), np.float32), True),
        "first": bo.Tensor(np.zeros((), np.float64), True),
        "neither": bo.Tensor(np.zeros(2, np.float32), True),
        "second": bo.Tensor(np.zeros(2, np.float32), True),
    }
    params["both"].grad = np.arange(4, dtype=np.float32).reshape(2, 2).T + 2 * ranks.rank
    if ranks.rank == 0:
        params["first"].grad = 1 + 2.0**-40
    else:
        params["second"].grad = [4.0, 6.0]
    ranks.average_gradients(params)
    return {name: x.grad for name, x in params.items()}


def average_with_empty_shard(ranks):
    w = bo.Tensor([0.0], True)
    w.grad = [np.nan if ranks.rank else 3.0]  # the mean over no targets
    ranks.average_gradients([w], weight=1 - ranks.rank)
    return w.grad


def average_large_gradient(ranks):
    w = bo.Tensor(np.zeros(2**23 + 5, np.float32), True)
    w.grad = np.full(w.shape, 1 + 2 * ranks.rank, np.float32)
    ranks.average_gradients([w])
    return w.grad.min(), w.grad.max()


def sample_dropout_mask(ranks):
    bo.seed(0)
    return bo.dropout(np.ones(4000, np.float32), 0.5, training=True).numpy()


def resume_from_checkpoint(ranks):
    run = Run()
    for _ in range(ranks.rank):  # so that the ranks' positions differ
        bo.dropout([1.0], 0.5, training=True)
    train(ranks, run, range(2))
    path = f"seen-by-rank-{ranks.rank}.safetensors"
    ranks.save_checkpoint(path, run.params, run.optimizer, extra=2)
    uninterrupted = train(ranks, run, range(2, 4)).get_state()
    bo.seed(5)
    run = Run(seed=1 + ranks.rank)
    step = ranks.load_checkpoint(path, run.params, run.optimizer)
    return uninterrupted, train(ranks, run, range(step, 4)).get_state()


def collect_errors(ranks):
    params, errors = {"w": bo.Tensor(np.zeros(2 + ranks.rank))}, []
    for call in (
        lambda: ranks.load_checkpoint("absent", params),
        lambda: ranks.save_checkpoint("absent/file", params),
        lambda: ranks.broadcast(params),
        lambda: ranks.average_gradients(params),
    ):
        try:
            call()
        except (FileNotFoundError, RuntimeError) as error:
            errors.append(f"{type(error).__name__}: {error}")
    return errors


def get_rank_indices(ranks):
    return ranks.rank, ranks.size, ranks.local_rank, ranks.gather(10 + ranks.rank)


def get_thread_counts(ranks):
    thread_counts = [bo.get_backend("cpu").describe()["threads"]]
    for _ in range(2):
        bo.DataParallel(share_cores=True)
        thread_counts.append(bo.get_backend("cpu").describe()["threads"])
    return thread_counts


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    ranks = bo.DataParallel()
    scenarios = [
        train_on_global_batch,
        average_missing_gradients,
        average_with_empty_shard,
        average_large_gradient,
        sample_dropout_mask,
        resume_from_checkpoint,
        collect_errors,
        get_rank_indices,
        get_thread_counts,
    ]
    results = {scenario.__name__: scenario(ranks) for scenario in scenarios}
    Path(f"{ranks.rank}.pickle").write_bytes(pickle.dumps(results))
