import numpy as np
import pytest
from numpy.testing import assert_allclose

import backendops as bo
from tests.graph.checks import TORCH_ACTIVATIONS, get_grad, make_leaf, run_graph

FUNCTIONS = {
    "relu": bo.relu,
    "sigmoid": bo.sigmoid,
    "tanh": bo.tanh,
    "silu": bo.silu,
    "gelu": bo.gelu,
    "gelu_tanh": lambda x: bo.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("shape", [(), (3, 19), (0, 2)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_activation(check, name, shape):
    check(FUNCTIONS[name], TORCH_ACTIVATIONS[name], shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_glu(check, name):
    check(
        lambda x: bo.glu(x, name),
        lambda x: TORCH_ACTIVATIONS[name](x[..., :5]) * x[..., 5:],
        (2, 3, 10),
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_shared_gradient_is_not_overwritten(check, name):
    actual_function, reference_function = FUNCTIONS[name], TORCH_ACTIVATIONS[name]
    check(
        lambda x: (actual_function(x) + actual_function(x.T)) * 2,
        lambda x: (reference_function(x) + reference_function(x.T)) * 2,
        (4, 4),
    )


@pytest.mark.parametrize(
    ("name", "values", "slopes"),
    [
        ("sigmoid", [0, 0, 1, 1], [0, 0, 0, 0]),
        ("tanh", [-1, -1, 1, 1], [0, 0, 0, 0]),
        *[(name, [0, 0, 100, np.inf], [0, 0, 1, 1]) for name in ("relu", "gelu", "gelu_tanh")],
    ],
)
def test_saturation(name, values, slopes):
    x = make_leaf([-np.inf, -100, 100, np.inf], np.float32)
    assert_allclose(run_graph(FUNCTIONS[name], x), values, rtol=0, atol=1e-37)
    assert_allclose(get_grad(x), slopes, rtol=0, atol=1e-37)


@pytest.mark.parametrize(
    "up", [np.ones((2, 4)), [[1.0] * 4] * 2, "tensor"], ids=["array", "list", "tensor"]
)
def test_glu_with_two_projections_suggests_concat(up):
    gate = make_leaf(np.ones((2, 4)))
    with pytest.raises(TypeError, match=r"^activation must be a string, got \w+;.*concat"):
        bo.glu(gate, gate * 2 if isinstance(up, str) else up)
