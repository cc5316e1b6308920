"""A small training run with dropout, and helpers to compare runs and start subprocesses."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from transformer import Transformer

import backendops as bo
from backendops.graph.rng import generator
from tests.process.child import ROOT, TIMEOUT_SECONDS

CLASS_COUNT, LENGTH = 11, 6


class Run:
    def __init__(self, seed=0, dropout=0.2, width=8, lr=0.01):
        self.model = Transformer(CLASS_COUNT, width, 1, 2, LENGTH, dropout, seed)
        self.params = self.model.params
        # The key bias has a gradient of pure rounding noise, which a small eps would amplify.
        self.optimizer = bo.Adam(self.params, lr, eps=1e-3, weight_decay=0.1, max_grad_norm=0.5)

    def backward(self, step, rows=slice(None)):
        batch = np.random.default_rng(step).integers(CLASS_COUNT, size=(2, 5, LENGTH))
        ids, targets = batch[:, rows]
        with bo.Graph() as graph:
            loss = self.model.loss(ids, targets)
        graph.backward(loss)

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
        return self

    def save(self, path, extra=None):
        bo.save_checkpoint(path, self.params, self.optimizer, extra=extra)

    def load(self, path):
        return bo.load_checkpoint(path, self.params, self.optimizer)

    def get_state(self):
        return get_state(self.params, self.optimizer)


def to_host(x):
    return bo.get_backend().to_numpy(x)


def get_state(params, optimizer):
    """Return all the state that the next step depends on, for bitwise comparison."""
    return (
        {name: param.numpy().tobytes() for name, param in params.items()},
        [
            (to_host(state.exp_avg).tobytes(), to_host(state.exp_avg_sq).tobytes(), state.steps)
            for state in optimizer.moments
        ],
        optimizer.settings,
        (generator.seed, generator.position),
    )


def assert_matches_stored_run(weight, bias, optimizer):
    """Check the run that release 0.2.0 wrote to version2.safetensors and adam-0.2.0.pickle.

    It took one step from weight 0..5 with gradient 4, and from bias [1, -1] with gradient -2. The
    bias's group has lr_scale 0.5, betas (0.75, 0.5), eps 1e-9 and no weight decay.
    """
    assert optimizer.settings == bo.AdamSettings(0.5, (0.5, 0.75), 1e-8, 0.1, 100)
    assert (weight.dtype, bias.dtype) == (np.float32, np.float64)
    expected_weight, expected_bias = np.arange(6).reshape(2, 3), np.array([1, -1])
    for step, expected_moments in (1, [(2, 4), (-0.5, 2)]), (2, [(3, 7), (-0.875, 3)]):
        if step == 2:
            weight.grad, bias.grad = np.full((2, 3), 4, np.float32), np.full(2, -2.0)
            optimizer.step()
        # With a constant gradient g, each step is lr * g / (|g| + eps).
        expected_weight = expected_weight * 0.95 - 0.5
        expected_bias = expected_bias + 0.25 * 2 / (2 + 1e-9)
        assert_allclose(weight.numpy(), expected_weight, atol=1e-6)
        assert_allclose(bias.numpy(), expected_bias, rtol=1e-13)
        for state, (exp_avg, exp_avg_sq) in zip(optimizer.moments, expected_moments, strict=True):
            assert_array_equal(to_host(state.exp_avg), exp_avg)
            assert_array_equal(to_host(state.exp_avg_sq), exp_avg_sq)
            assert state.steps == step


def make_environment(**variables):
    """Return the environment for a subprocess that imports the tests' modules and the examples."""
    directories = [str(ROOT), str(ROOT / "examples"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, directories))} | variables


def run_python(*arguments, launcher=(), cwd=None, **variables):
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env=make_environment(**variables),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def get_mpiexec_command():
    """Return the command that starts two ranks, or skip the test if there is no MPI."""
    program = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if program is None or find_spec("mpi4py") is None:
        pytest.skip("needs mpi4py and mpiexec")
    return [program, "-n", "2"]
