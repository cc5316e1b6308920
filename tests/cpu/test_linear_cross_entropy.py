"""The online softmax over blocks of classes."""

import numpy as np
import pytest

import backendops as bo
from backendops.cpu import isa, linear_cross_entropy
from backendops.cpu.runtime import memory
from backendops.testing import checks
from backendops.testing.linear_cross_entropy import linear_cross_entropy_grad
from tests.cpu.machine import get_cpu_backend, limit_threads

CHECKS = [
    check
    for check in checks()
    if check.name.startswith("linear_cross_entropy.")
    and any(word in check.name for word in ("option", "alone", "ignored", "extreme", "prepared"))
]


@pytest.fixture
def small_blocks(monkeypatch):
    """Run the online softmax on small inputs too, in blocks of 1,024 classes."""
    monkeypatch.setattr(linear_cross_entropy, "_MAX_SMALL_LOGITS", 0)
    monkeypatch.setattr(linear_cross_entropy, "_MIN_BLOCK_ELEMENTS", 0)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("check", CHECKS, ids=str)
@pytest.mark.parametrize("isa_name", isa.available())
def test_conformance(isa_name, check):
    check(get_cpu_backend(isa_name))


@pytest.mark.parametrize("isa_name", isa.available())
def test_int8_gradient_of_confident_predictions(isa_name):
    """`p - 1` is about -1e-3 here, which is less than the weights' quantization error."""
    rng, backend = np.random.default_rng(0), get_cpu_backend(isa_name)
    weight = rng.standard_normal((3000, 128), np.float32)
    weight /= np.linalg.norm(weight, axis=1, keepdims=True)
    targets = rng.integers(0, 3000, 50)
    x = 16 * weight[targets]
    layer = backend.prepare_gemm(weight, trans_b=True, precision="int8")
    dx = backend.linear_cross_entropy_grad(1.0, x, layer, targets)[1]
    expected = linear_cross_entropy_grad(np.ones(()), x, weight, targets=targets)[0].value
    assert np.linalg.norm(dx - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", None])
def test_memory_is_a_small_fraction_of_the_logits(precision):
    """A `precision` of None selects a trainable weight, whose gradient stays allocated.

    That takes a larger block of logits. The GEMMs' scratch grows with L2 and the vector width.
    """
    max_bytes = (0.1 if precision else 0.15) * 600 * 49152 * 4
    rng, backend = np.random.default_rng(0), get_cpu_backend()
    x, weight = (rng.standard_normal((rows, 8), np.float32) for rows in (600, 49152))
    targets = np.where(np.arange(600) < 360, 7, -100)
    if precision:
        weight = backend.prepare_gemm(weight, trans_b=True, precision=precision)
    with limit_threads(2):
        backend.empty_cache()
        baseline_bytes = memory.get_cached_bytes()
        results = backend.linear_cross_entropy_grad(1.0, x, weight, targets)
        assert 0 < memory.get_cached_bytes() - baseline_bytes < max_bytes
    assert results[1].shape == x.shape


@pytest.mark.usefixtures("small_blocks")
def test_a_layer_prepared_by_another_host_backend():
    rng, targets = np.random.default_rng(0), np.array([0, 1999, 5])
    x, weight = rng.standard_normal((3, 8)), rng.standard_normal((2000, 8))
    layer = bo.get_backend("numpy").prepare_gemm(weight, trans_b=True)
    dx = get_cpu_backend().linear_cross_entropy_grad(1.0, x, layer, targets)[1]
    expected = linear_cross_entropy_grad(np.ones(()), x, weight, targets=targets)[0].value
    np.testing.assert_allclose(dx, expected, atol=1e-12)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("row_count", [1, 12, 13])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("x_grad", [True, False])
def test_probabilities_stored_in_the_weight_gradient(row_count, smoothing, x_grad):
    """They fit if `row_count` is at most the width, 12."""
    rng, backend = np.random.default_rng(0), get_cpu_backend()
    x, weight = rng.standard_normal((row_count, 12)), rng.standard_normal((2500, 12))
    dloss, bias = rng.standard_normal(row_count), np.linspace(0, 9, 2500)
    targets = np.resize([2499, 0, 1023, 1024, 1024], row_count)
    options = {"bias": bias, "label_smoothing": smoothing, "reduction": "none"}
    _, *grads = backend.linear_cross_entropy_grad(
        dloss, x, weight, targets, x_grad=x_grad, **options
    )
    logits = x @ weight.T + bias
    dlogits = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - smoothing / 2500
    dlogits[np.arange(row_count), targets] -= 1 - smoothing
    dlogits *= dloss[:, None]
    if x_grad:
        np.testing.assert_allclose(grads[0], dlogits @ weight, atol=1e-12)
    np.testing.assert_allclose(grads[1], dlogits.T @ x, atol=1e-12)
    np.testing.assert_allclose(grads[2], dlogits.sum(0), atol=1e-12)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("class_count", [3, 2000])
def test_gradients_have_no_subnormals(class_count):
    backend, rng = get_cpu_backend(), np.random.default_rng(0)
    logits, targets = rng.uniform(-105, -75, (40, class_count)).astype(np.float32), np.ones(40, int)
    logits[:, 0] = 0
    dlogits = backend.cross_entropy_grad(
        1.0, logits, targets, backend.cross_entropy(logits, targets)[1]
    )
    x = rng.standard_normal((20, 32), np.float32)
    weight = np.zeros((class_count, 32), np.float32)
    dbias = backend.linear_cross_entropy_grad(1.0, x, weight, targets[:20], bias=logits[0])[3]
    assert np.allclose(dlogits[:, :2], [1 / 40, -1 / 40])
    for grad in dlogits, dbias:
        assert not ((abs(grad) > 0) & (abs(grad) < np.finfo(np.float32).tiny)).any()
