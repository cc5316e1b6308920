"""Random programs must match PyTorch's gradients, or raise GraphError for a known cause.

A program creates views and results before its graph, ties weights and updates values inside it, and
updates, overwrites or freezes weights between forward and backward.
"""

import operator

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

import backendops as bo
from tests.properties.settings import (
    EXAMPLES,
    deterministic_settings,
    get_test_backend,
    graph_backends,
    seeds,
)

torch = pytest.importorskip("torch")

SIZE = 3
ROWS = [2, 0, 2]


def _apply_augmented_op(lib, in_place, out_of_place, a, b):
    """On a non-leaf Tensor, `h += x` is equivalent to `h = h + x`."""
    return (in_place if lib is bo else out_of_place)(a * 1, b)


STEPS = {
    "transpose": lambda lib, a, b: a.T,
    "slice": lambda lib, a, b: a[:],
    "reshape": lambda lib, a, b: a.reshape(-1).reshape(SIZE, SIZE),
    "detach": lambda lib, a, b: a.detach(),
    "add": lambda lib, a, b: a + b[0],
    "mul": lambda lib, a, b: lib.tanh(a * b),
    "divide": lambda lib, a, b: a / (b * b + 1),
    "matmul": lambda lib, a, b: lib.tanh(a @ b),
    "tied head": lambda lib, a, b: lib.tanh((a[ROWS] + b) @ a.T),
    "tied twice": lambda lib, a, b: lib.tanh(a.T @ b @ a.T.T),
    "broadcast matmul": lambda lib, a, b: lib.tanh(a @ b[..., None])[..., 0],
    "rows": lambda lib, a, b: lib.stack([row * other for row, other in zip(a, b.T, strict=True)]),
    "columns": lambda lib, a, b: a[:, :1] * b + a[:, 1:].sum() * a[:, 2],
    "+=": lambda lib, a, b: _apply_augmented_op(lib, operator.iadd, operator.add, a, b),
    "*=": lambda lib, a, b: _apply_augmented_op(lib, operator.imul, operator.mul, a, lib.tanh(b)),
}
MUTATIONS = ["update", "write", "freeze"]

indices = st.integers(0, 11)


def make_steps_strategy(names, **sizes):
    return st.lists(st.tuples(st.sampled_from(names), indices, indices), **sizes)


class PairedTensors:
    """The same values as backendops and PyTorch tensors: two weights, and then a constant."""

    def __init__(self, seed):
        arrays = np.random.default_rng(seed).standard_normal((3, SIZE, SIZE))
        self.tensors = [bo.Tensor(x, index < 2) for index, x in enumerate(arrays)]
        self.torch_tensors = [
            torch.tensor(x, requires_grad=index < 2) for index, x in enumerate(arrays)
        ]

    def run_step(self, name, first, second):
        for lib, values in ((bo, self.tensors), (torch, self.torch_tensors)):
            a, b = (values[-1 - index % len(values)] for index in (first, second))
            values.append(STEPS[name](lib, a, b))

    def update(self, index):
        weight = self.tensors[index]
        weight -= 0.25
        with torch.no_grad():
            self.torch_tensors[index] -= 0.25


@deterministic_settings(max_examples=max(EXAMPLES, 300))
@given(
    before=make_steps_strategy([*STEPS, "detach", "update"], max_size=3),
    inside=make_steps_strategy(list(STEPS), min_size=1, max_size=6),
    between=make_steps_strategy(MUTATIONS, max_size=2),
    backend=graph_backends,
    seed=seeds,
)
def test_gradients_match_pytorch_or_raise(before, inside, between, backend, seed):
    with bo.use_backend(get_test_backend(backend)) as current:
        paired = PairedTensors(seed)
        for name, first, second in before:
            paired.update(first % 2) if name == "update" else paired.run_step(name, first, second)
        unrecorded = any(x.requires_grad for x in paired.torch_tensors[3:])
        try:
            with bo.Graph() as graph:
                for step in inside:
                    paired.run_step(*step)
                y = (paired.tensors[-1] * paired.tensors[0]).sum()
        except bo.GraphError:
            assert unrecorded
            return event("GraphError in forward")
        (paired.torch_tensors[-1] * paired.torch_tensors[0]).sum().backward()
        for name, first, _ in between:
            if name == "update":
                paired.update(first % 2)
            elif name == "write":
                paired.tensors[first % len(paired.tensors)].data.fill(7)
            else:
                paired.tensors[first % 2].requires_grad = False
                paired.torch_tensors[first % 2].grad = None
        try:
            graph.backward(y)
        except bo.GraphError:
            assert any(name == "update" for name, _, _ in between)
            return event("GraphError in backward")
    for actual, expected in zip(paired.tensors[:2], paired.torch_tensors, strict=False):
        assert (actual.grad is None) == (expected.grad is None)
        if actual.grad is not None:
            np.testing.assert_allclose(current.to_numpy(actual.grad), expected.grad, 1e-9, 1e-9)
