"""Helpers that check a graph function's values and gradients."""

import numpy as np
import pytest

import backendops as bo

STEP = 1e-6
SEED = 7


class _LazyTorch:
    """PyTorch, imported at first use. A test that uses it is skipped where it is missing."""

    def __getattr__(self, name):
        return getattr(pytest.importorskip("torch"), name)


torch = _LazyTorch()

TORCH_ACTIVATIONS = {
    "relu": lambda x: x.relu(),
    "sigmoid": lambda x: x.sigmoid(),
    "tanh": lambda x: x.tanh(),
    "silu": lambda x: torch.nn.functional.silu(x),
    "gelu": lambda x: torch.nn.functional.gelu(x),
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def sample_normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape))


def make_leaf(values, dtype=np.float64, name=None):
    return bo.Tensor(np.asarray(values, dtype), requires_grad=True, name=name)


def get_grad(tensor):
    return tensor.backend.to_numpy(tensor.grad)


def to_numpy(x):
    """Convert a Tensor, or an array of the current backend, to a NumPy array."""
    return x.numpy() if isinstance(x, bo.Tensor) else bo.get_backend().to_numpy(x)


def shares_memory(a, b):
    """Whether two arrays, on the current backend or the host, may overlap."""
    return type(a) is type(b) and bo.get_backend().xp.may_share_memory(a, b)


def run_graph(function, *operands, dy=None):
    """Run forward and backward, with `dy` ones by default. Return the result's values."""
    bo.seed(SEED)
    with bo.Graph() as graph:
        y = function(*operands)
    values = y.numpy().copy()
    graph.backward(y, np.ones_like(values) if dy is None else dy)
    return values


def torch_cell(gates, cell):
    identity = torch.eye(gates.shape[1], dtype=gates.dtype)
    return torch.lstm_cell(gates, (0 * cell, cell), identity, 0 * identity[:, : cell.shape[1]])


def get_first_mask(shape, p):
    """Return the scaled mask of a checked function's first dropout, as a torch tensor."""
    bo.seed(SEED)
    return torch.from_numpy(bo.dropout(np.ones(shape), p, training=True).numpy())


def check_finite_differences(function, _reference, *shapes):
    """Compare each gradient with central differences in float64, along random directions."""
    arrays = _sample_operands(shapes, np.float64)

    def forward(index, shift):
        bo.seed(SEED)
        with bo.Graph():
            shifted = [x + shift if i == index else x for i, x in enumerate(arrays)]
            return function(*map(bo.Tensor, shifted)).numpy()

    dy = sample_normal(*forward(0, 0.0).shape, seed=99)
    for _, grads in _run_with_each_leaf(function, arrays, dy):
        for index, grad in grads.items():
            for seed in (50, 51):
                direction = sample_normal(*grad.shape, seed=seed)
                difference = forward(index, STEP * direction) - forward(index, -STEP * direction)
                slope = (difference * dy).sum() / (2 * STEP)
                assert (grad * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-6)


def check_against_torch(function, reference, *shapes):
    """Compare both float types with PyTorch in float64. `reference=None` reuses `function`."""
    for dtype, tolerance in ((np.float64, 1e-11), (np.float32, 3e-5)):
        arrays = _sample_operands(shapes, dtype)
        torch_inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
        expected = (reference or function)(*torch_inputs)
        dy = sample_normal(*expected.shape, seed=99).astype(dtype)
        expected.backward(torch.tensor(dy, dtype=torch.float64))
        for values, grads in _run_with_each_leaf(function, arrays, dy):
            pairs = [(grad, torch_inputs[index].grad) for index, grad in grads.items()]
            for actual, torch_value in [(values, expected.detach()), *pairs]:
                assert (actual.dtype, actual.shape) == (dtype, torch_value.shape)
                np.testing.assert_allclose(
                    actual, torch_value.numpy(), rtol=tolerance, atol=tolerance
                )


def _sample_operands(shapes, dtype):
    return [sample_normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def _run_with_each_leaf(function, arrays, dy):
    """Yield the result and gradients, with all operands trainable and then each one alone."""
    all_indices = tuple(range(len(arrays)))
    for trainable in dict.fromkeys([all_indices, *[(index,) for index in all_indices]]):
        tensors = [bo.Tensor(x, requires_grad=i in trainable) for i, x in enumerate(arrays)]
        dy_copy = dy.copy()
        values = run_graph(function, *tensors, dy=dy_copy)
        np.testing.assert_array_equal(dy_copy, dy)
        for index, (tensor, x) in enumerate(zip(tensors, arrays, strict=True)):
            np.testing.assert_array_equal(tensor.numpy(), x)
            assert tensor.grad.shape == x.shape if index in trainable else tensor.grad is None
        yield values, {index: get_grad(tensors[index]) for index in trainable}
