"""Full training steps: their results, launch counts and synchronizations."""

import subprocess
import sys

import numpy as np
import pytest
from lstm import LayerNormLSTM
from numpy.testing import assert_allclose
from transformer import Transformer

import backendops as bo
from tests.gpu.emulator import state

each_model = pytest.mark.parametrize(
    "create_model",
    [
        lambda: Transformer(11, 16, layers=2, heads=2, max_length=12, dropout=0.1),
        lambda: LayerNormLSTM(11, 8),
    ],
    ids=["transformer", "lstm"],
)


def train(create_model, steps=3):
    bo.seed(0)
    model, ids = create_model(), np.random.default_rng(0).integers(0, 11, (3, 10))
    optimizer, losses = bo.Adam(model.params, 1e-2, weight_decay=0.1, max_grad_norm=0.5), []
    for _ in range(steps):
        with bo.Graph() as graph:
            losses.append(model.loss(ids[:, :-1], ids[:, 1:]))
        graph.backward(losses[-1])
        optimizer.step()
    return losses


@each_model
def test_training_matches_the_numpy_backend(create_model, gpu):
    losses = list(map(float, train(create_model)))
    with bo.use_backend("numpy"):
        assert_allclose(losses, list(map(float, train(create_model))), rtol=1e-4)


@each_model
def test_steps_never_synchronize(create_model, emulated):
    train(create_model)
    assert state.sync_count == 0


@each_model
def test_steps_run_ahead_of_a_busy_gpu(create_model, on_device):
    train(create_model)  # compiles the kernels, and fills the pool
    model, cupy = create_model(), on_device.xp
    delay, done = cupy.ones((16384, 16384), "float32"), cupy.cuda.Event()
    for _ in range(5):
        on_device.gemm(delay, delay)
    done.record()
    train(lambda: model, steps=2)
    assert not done.done


@pytest.mark.parametrize("ids", [[0, 3], [-1, 0]])
def test_a_bad_id_from_the_host_raises_before_any_launch(ids, emulated):
    table, dy = emulated.zeros((3, 2), "float32"), emulated.zeros((2, 2), "float32")
    state.calls.clear()
    with pytest.raises(IndexError, match="ids must be at least 0 and below 3"):
        emulated.embedding_grad(dy, np.array(ids), 3, add_to=table)
    with pytest.raises(IndexError, match="targets must be at least 0 and below 2"):
        emulated.cross_entropy(dy, np.array(ids))
    assert (state.calls, state.sync_count) == ([], 0)


@pytest.mark.parametrize("tensors", [1, 200])
def test_adam_takes_the_same_launches_for_any_number_of_tensors(tensors, emulated):
    params = [bo.Tensor(np.ones(3, "float32"), requires_grad=True) for _ in range(tensors)]
    optimizer = bo.Adam(params, lr=0.5, max_grad_norm=1.0)
    for _ in range(2):
        for param in params:
            param.grad = np.ones(3, "float32")
        state.calls.clear()
        optimizer.step()
    assert state.calls == ["copy to device", "adam_sum_squares", "adam_norm", "adam_step"]
    assert_allclose([param.numpy() for param in params], 0, atol=1e-5)


def test_launch_counts_of_the_benchmarked_steps(request):
    pytest.importorskip("cupy")
    tool = [sys.executable, request.config.rootpath / "tools" / "gpu_host_time.py", "--rounds=1"]
    rows = subprocess.run(tool, check=True, capture_output=True, text=True).stdout.splitlines()
    counts = {name.strip(): int(count) for _, name, _, count, _ in (x.split("|") for x in rows[2:])}
    assert counts["mul by a scalar"] == counts["gemm with a bias"] == counts["attention"] == 1
    assert counts["Tiny transformer step"] <= 78
    assert counts["Small transformer step"] <= 160
    assert counts["LSTM step"] <= 500
