"""The transposed weights that `apply_gemm_grad` builds, on each build of the kernels."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.backend.prepared import PreparedGemmOps
from backendops.cpu import isa
from backendops.cpu.backend import CpuBackend
from tests.cpu.machine import limit_threads
from tests.cpu.test_precision import BUILDS, make_backend, make_normal
from tests.process.child import linux_only, read_process_status, run_function, without_sanitizer

SHAPES = [(1, 1), (3, 70), (70, 3), (17, 33), (48, 49), (64, 128), (131, 65), (700, 1031)]


def assert_matches_default_hook(backend, dtype, monkeypatch, precision="float32"):
    """The default `_pack_transposed` converts the entire matrix with NumPy."""
    for k, n in SHAPES:
        b, dy = make_normal(k, n).astype(dtype), make_normal(7, n).astype(dtype)
        b[k // 2] *= 100
        layers = [backend.prepare_gemm(b, precision=precision) for _ in range(2)]
        with limit_threads(3):
            actual = backend.apply_gemm_grad(dy, layers[0])
        with monkeypatch.context() as patch:
            hook_owner = type(layers[1]._compute_backend)
            patch.setattr(hook_owner, "_pack_transposed", PreparedGemmOps._pack_transposed)
            with limit_threads(3):
                assert_array_equal(actual, backend.apply_gemm_grad(dy, layers[1]))


@pytest.mark.parametrize(("precision", "build"), BUILDS)
def test_low_precision_transpose_matches_default_hook(precision, build, monkeypatch):
    assert_matches_default_hook(make_backend(precision, build), np.float32, monkeypatch, precision)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("isa_name", isa.available())
def test_transpose_matches_default_hook(isa_name, dtype, monkeypatch):
    assert_matches_default_hook(CpuBackend(isa_name), dtype, monkeypatch)


def train_one_layer(precision, max_fraction):
    """Bound the peak resident memory, which includes temporaries, after forward and backward."""
    backend, weight = bo.get_backend("cpu"), np.ones((8192, 4096), np.float32)
    backend.prepare_gemm(weight[:1], precision=precision)  # imports the kernels
    x = bo.Tensor(make_normal(1, 4096), requires_grad=True)
    baseline = read_process_status("VmRSS")
    layer = backend.prepare_gemm(weight, trans_b=True, precision=precision)
    for copy_count in (1, 2, 2):
        with bo.Graph() as graph:
            loss = bo.apply_gemm(layer, x).sum()
        if copy_count == 2:
            graph.backward(loss)
        fraction = (read_process_status("VmHWM") - baseline) / weight.nbytes
        assert 0.8 < fraction / (copy_count * max_fraction) < 1, (copy_count, fraction)


@linux_only
@without_sanitizer
@pytest.mark.parametrize(
    ("precision", "max_fraction"), [("int8", 0.3), ("bfloat16", 0.54), ("float32", 1.04)]
)
def test_only_backward_allocates_the_transpose(precision, max_fraction):
    run_function(
        train_one_layer, precision, max_fraction, OMP_NUM_THREADS="1", BACKENDOPS_BACKEND="cpu"
    )


def test_an_int8_layer_holds_at_most_55_percent_of_float32():
    backend, weight = bo.get_backend("cpu"), make_normal(960, 576)
    layer = backend.prepare_gemm(weight, trans_b=True, precision="int8")
    backend.apply_gemm_grad(make_normal(1, 960), layer)
    assert layer._state[0].nbytes + layer._transposed.nbytes <= 0.55 * weight.nbytes


def test_a_pickle_omits_the_transpose():
    backend, dy = bo.get_backend("cpu"), make_normal(3, 70)
    layer = backend.prepare_gemm(make_normal(130, 70), precision="int8")
    before = pickle.dumps(layer)
    dx = backend.apply_gemm_grad(dy, layer)
    assert pickle.dumps(layer) == before
    assert_array_equal(backend.apply_gemm_grad(dy, pickle.loads(before)), dx)
