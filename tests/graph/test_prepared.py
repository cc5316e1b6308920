import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from backendops.backend.numpy_backend import NumpyBackend
from tests.graph.checks import (
    TORCH_ACTIVATIONS,
    get_grad,
    make_leaf,
    run_graph,
    sample_normal,
    torch,
)

WEIGHT, BIAS = sample_normal(5, 4), sample_normal(5)


def prepare_layer(weight=WEIGHT, bias=BIAS, dtype=np.float64, **options):
    backend = bo.get_backend()
    constants = (backend.asarray(x, dtype) for x in (weight, bias))
    return backend.prepare_gemm(*constants, trans_b=True, **options)


def apply_layer(x, **options):
    return bo.apply_gemm(prepare_layer(dtype=x.dtype, **options), x)


def apply_torch_layer(x, alpha=1.0, beta=1.0):
    return alpha * x @ torch.from_numpy(WEIGHT).T + beta * torch.from_numpy(BIAS)


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 3)], ids=str)
def test_scalars_and_ranks(check, batch, trans_a):
    is_transposed = trans_a and batch
    check(
        lambda x: apply_layer(x, alpha=0.7, beta=-1.3, trans_a=trans_a),
        lambda x: apply_torch_layer(x.mT if is_transposed else x, 0.7, -1.3),
        (*batch[:-1], 4, batch[-1]) if is_transposed else (*batch, 4),
    )


@pytest.mark.parametrize("name", TORCH_ACTIVATIONS)
def test_activation(check, name):
    check(
        lambda x: apply_layer(x, activation=name),
        lambda x: TORCH_ACTIVATIONS[name](apply_torch_layer(x)),
        (3, 4),
    )


@pytest.mark.parametrize("alpha", [0, 0.7])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
def test_accumulates_into_an_existing_gradient(check, batch, alpha):
    check(
        lambda x: apply_layer(x, alpha=alpha) * apply_layer(x),
        lambda x: apply_torch_layer(x, alpha) * apply_torch_layer(x),
        (*batch, 4),
    )


def test_a_shared_gradient_is_not_overwritten(check):
    weight = sample_normal(4, 4)
    check(
        lambda x: bo.apply_gemm(prepare_layer(weight, np.zeros(4), x.dtype), x) + x,
        lambda x: x @ torch.from_numpy(weight).T + x,
        (3, 4),
    )


def test_lora_branch(check):
    check(
        lambda x, down, up: bo.gemm(
            bo.gemm(x, down, trans_b=True), up, apply_layer(x), trans_b=True
        ),
        lambda x, down, up: x @ down.T @ up.T + apply_torch_layer(x),
        *[(2, 3, 4), (2, 4), (5, 2)],
    )


@pytest.mark.parametrize(("precision", "max_error"), [("bfloat16", 0.004), ("int8", 0.015)])
def test_gradient_uses_the_precision_of_the_layer(current_backend, precision, max_error):
    weight, dy = sample_normal(70, 130), sample_normal(9, 70).astype(np.float32)
    layer = prepare_layer(weight, np.zeros(70), np.float32, precision=precision)
    x = make_leaf(sample_normal(9, 130), np.float32)
    run_graph(lambda x: bo.apply_gemm(layer, x), x, dy=dy)
    assert np.linalg.norm(get_grad(x) - dy @ weight) < max_error * np.linalg.norm(dy @ weight)
    dx = current_backend.apply_gemm_grad(current_backend.asarray(dy), layer)
    assert_array_equal(get_grad(x), current_backend.to_numpy(dx))


@pytest.mark.usefixtures("host_memory")
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_the_input_is_not_saved(activation):
    layer, x = prepare_layer(activation=activation), make_leaf(sample_normal(3, 4))
    with bo.Graph() as graph:
        hidden = x * 2
        reference = weakref.ref(hidden.data)
        y = bo.apply_gemm(layer, hidden)
        del hidden
    gc.collect()
    assert reference() is None
    graph.backward(y, np.ones((3, 5)))
    assert get_grad(x).any()


def test_a_constant_input_gives_a_constant():
    x = sample_normal(3, 4)
    with bo.Graph():
        y = bo.apply_gemm(prepare_layer(activation="silu"), x)
    z = x @ WEIGHT.T + BIAS
    assert not y.requires_grad
    assert_allclose(y.numpy(), z / (1 + np.exp(-z)))


def test_invalid_operands_are_named():
    layer, x = prepare_layer(), make_leaf(sample_normal(3, 4))
    with bo.Graph():
        with pytest.raises(TypeError, match=r"^layer must be a PreparedGemm.*prepare_gemm"):
            bo.apply_gemm(WEIGHT, x)
        with pytest.raises(TypeError, match=r"^layer must be a PreparedGemm, got Tensor"):
            bo.apply_gemm(x, layer)
        with pytest.raises(ValueError, match=r"^x must have length 4 on axis -1"):
            bo.apply_gemm(layer, x.T)
        with pytest.raises(TypeError, match=r"layer.*float64"):
            bo.apply_gemm(layer, make_leaf(np.ones((3, 4)), np.float32))
        with pytest.raises(TypeError, match=r"backendops\.apply_gemm\(layer, x\)"):
            layer(x)


def test_a_layer_on_another_device_is_rejected(current_backend):
    if current_backend.array_type is np.ndarray:
        pytest.skip("requires a backend with device arrays")
    with pytest.raises(TypeError, match=r"^layer was prepared by NumpyBackend"):
        bo.apply_gemm(NumpyBackend().prepare_gemm(WEIGHT.T), make_leaf(sample_normal(3, 4)))
