"""Random graphs on square matrices, compared with the same ops in NumPy.

The reference uses the complex-step method: a tiny imaginary part carries a directional derivative.
It therefore shares no backward function with the library, and has no truncation error.
"""

import numpy as np
from hypothesis import event, given
from hypothesis import strategies as st
from scipy.special import erf

import backendops as bo
from backendops.testing.dropout import compute_multipliers
from tests.cpu.machine import limit_threads
from tests.properties.settings import (
    EXAMPLES,
    deterministic_settings,
    get_test_backend,
    graph_backends,
    seeds,
    thread_counts,
)

COMPLEX_STEP = 1e-40
MAX_MAGNITUDE = 100  # a graph ends above this, where rounding error dominates its gradient
LEAF_COUNT = 3


class Reference:
    """The graph functions that the steps use, on complex arrays."""

    tanh, concat, stack = np.tanh, staticmethod(np.concatenate), staticmethod(np.stack)

    def __init__(self, seed):
        self.seed, self.dropout_offset = seed, 0

    def dropout(self, x, p, shared_axes=(), inplace=False):
        if not p:
            return x
        mask = bo.DropoutMask(p, self.seed, self.dropout_offset)
        self.dropout_offset += 1
        shape = tuple(1 if axis in shared_axes else size for axis, size in enumerate(x.shape))
        return np.multiply(x, compute_multipliers(mask, shape), out=x if inplace else None)

    def relu(self, x):
        return x * (x.real > 0)

    def sigmoid(self, x):
        return (1 + np.tanh(x / 2)) / 2

    def gelu(self, x):
        return x * (1 + erf(x / 2**0.5)) / 2

    def softmax(self, x, axis):
        exponentials = np.exp(x - x.real.max(axis, keepdims=True))
        return exponentials / exponentials.sum(axis, keepdims=True)

    def mul_mul_add(self, a, b, c, d):
        return a * b + c * d

    def addmm_batch(self, a, b, c, alpha, beta=1):
        return alpha * a @ b + beta * c

    def gemm(self, a, b, c, alpha, trans_a=False, trans_b=False, activation=None):
        y = self.addmm_batch(a.T if trans_a else a, b.T if trans_b else b, c, alpha)
        return getattr(self, activation)(y) if activation else y

    def add_layernorm(self, x, residual, gamma, beta, eps, dropout=0, return_sum=False):
        residual_sum = self.dropout(x, dropout) + residual
        centered = residual_sum - residual_sum.mean(-1, keepdims=True)
        y = gamma * centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + eps) + beta
        return (y, residual_sum) if return_sum else y

    def attention(self, q, k, v, scale, dropout):
        return self.dropout(self.softmax(scale * q @ k.T, -1), dropout) @ v

    def embedding(self, table, ids):
        return table[ids]

    def cross_entropy(self, logits, targets):
        return -np.log(self.softmax(logits, -1)[range(len(logits)), targets]).mean()


def _make_ids(x):
    return np.arange(len(x)) // 2


STEPS = {
    "add": lambda lib, a, b, c: a + b,
    "add a row": lambda lib, a, b, c: a[:1] + b,
    "subtract": lambda lib, a, b, c: a - b,
    "mul": lambda lib, a, b, c: a * b,
    "scale": lambda lib, a, b, c: a * 0.5,
    "mul by a column": lambda lib, a, b, c: a * b[:, -1:],
    "mul_mul_add": lambda lib, a, b, c: lib.mul_mul_add(a, b, c, a[0]),
    "transpose": lambda lib, a, b, c: a.T,
    "reverse": lambda lib, a, b, c: a[::-1],
    "reshape": lambda lib, a, b, c: a[::-1, ::-1].reshape(1, -1).reshape(a.shape),
    "concat": lambda lib, a, b, c: lib.concat([a[:, 1:], b[:, :1]], 1),
    "stack": lambda lib, a, b, c: lib.stack([a, b], 1).sum(1),
    "mean": lambda lib, a, b, c: a + b.mean(0),
    "tanh": lambda lib, a, b, c: lib.tanh(a),
    "sigmoid": lambda lib, a, b, c: lib.sigmoid(a),
    "gelu": lambda lib, a, b, c: lib.gelu(a),
    "relu": lambda lib, a, b, c: lib.relu(a + 0.137),  # not differentiable at dropout's zeros
    "softmax": lambda lib, a, b, c: lib.softmax(a, 0),
    "gemm": lambda lib, a, b, c: lib.gemm(a, b, c, alpha=0.3),
    "gemm, tanh": lambda lib, a, b, c: lib.gemm(a, b, c, alpha=1, trans_a=True, activation="tanh"),
    "gemm, gelu": lambda lib, a, b, c: lib.gemm(a, b, 1, alpha=1, trans_b=True, activation="gelu"),
    "addmm_batch": lambda lib, a, b, c: lib.addmm_batch(a, b, c[0], alpha=-0.3, beta=2),
    "layernorm": lambda lib, a, b, c: lib.add_layernorm(a, b, c[0], c[-1:], eps=0.1),
    "layernorm, dropout, sum": lambda lib, a, b, c: lib.add_layernorm(
        a, b, c[0], c[-1], eps=0.1, dropout=0.3, return_sum=True
    ),
    "attention": lambda lib, a, b, c: lib.attention(a, b, c, scale=0.2, dropout=0.3),
    "embedding": lambda lib, a, b, c: lib.embedding(a, _make_ids(a)),
    "cross_entropy": lambda lib, a, b, c: b + lib.cross_entropy(a, _make_ids(a)),
    "dropout": lambda lib, a, b, c: lib.dropout(a, 0.3),
    "shared dropout": lambda lib, a, b, c: lib.dropout(a, 0.3, shared_axes=(0,)),
    "in-place dropout": lambda lib, a, b, c: lib.dropout(a, 0.3, inplace=True),
    "in-place dropout of a sum": lambda lib, a, b, c: lib.dropout(a + b, 0.3, inplace=True),
}

# A program is a list of (step name, code). Each base-6 digit of a code selects an earlier value.
operand_codes = st.integers(0, 6**3 - 1)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), operand_codes), min_size=2, max_size=14)


def evaluate_program(program, tensors, arrays, reference):
    """Run `program` on tensors and on the reference. Return each one's sum of alternate values."""
    for name, code in program:
        indices = [-1 - code // 6**digit % 6 % len(arrays) for digit in range(3)]
        actual = STEPS[name](bo, *(tensors[index] for index in indices))
        expected = STEPS[name](reference, *(arrays[index] for index in indices))
        if not isinstance(actual, tuple):
            actual, expected = (actual,), (expected,)
        tensors += actual
        # Strides decide whether reshape returns a view, so the reference needs the same strides.
        for tensor, array in zip(actual, expected, strict=True):
            is_view = any(np.may_share_memory(array, other) for other in arrays)
            arrays.append(array if is_view else _copy_with_layout_of(tensor, array))
        if abs(arrays[-1]).max() > MAX_MAGNITUDE:
            break
    return sum(tensors[::-2]), sum(arrays[::-2])


def _copy_with_layout_of(tensor, array):
    order = np.argsort([-abs(stride) for stride in tensor._array.strides], kind="stable")
    copy = np.empty(array.transpose(order).shape, complex).transpose(np.argsort(order))
    copy[...] = array
    return copy


setting_strategies = {
    "requires_grad": st.sampled_from([(1, 1, 1), (0, 1, 1), (0, 0, 1), (1, 0, 0)]),
    "backend": graph_backends,
    "thread_count": thread_counts,
    "seed": seeds,
}


@deterministic_settings(max_examples=max(EXAMPLES, 400))
@given(program=programs, size=st.sampled_from([1, 2, 3, 5, 17, 49]), **setting_strategies)
def test_gradients_match_reference_or_raise(program, size, **setting):
    verify_program(program, size, **setting)


@deterministic_settings(max_examples=max(EXAMPLES // 40, 12))
@given(
    recomputed_step=st.sampled_from(["gelu", "layernorm", "layernorm, dropout, sum"]),
    between=st.lists(
        st.tuples(st.sampled_from(["in-place dropout", "tanh"]), operand_codes), max_size=1
    ),
    code=operand_codes,
    **setting_strategies,
)
def test_large_results_are_recomputed_in_backward(recomputed_step, between, code, **setting):
    distance = len(between) + ("sum" in recomputed_step)
    gemm_step = "gemm, tanh", code - code % 6 + distance  # its `a` is the recomputed result
    verify_program([("add", code), (recomputed_step, code), *between, gemm_step], 363, **setting)


def verify_program(program, size, requires_grad, backend, thread_count, seed):
    rng = np.random.default_rng(seed)
    values, directions = rng.standard_normal((2, LEAF_COUNT, size, size))
    directions *= np.reshape(requires_grad, (LEAF_COUNT, 1, 1))
    arrays = [
        x + COMPLEX_STEP * 1j * direction for x, direction in zip(values, directions, strict=True)
    ]
    dy = rng.standard_normal((size, size))
    bo.seed(seed)
    with bo.use_backend(get_test_backend(backend)), limit_threads(thread_count):
        leaves = [bo.Tensor(x, flag) for x, flag in zip(values, requires_grad, strict=True)]
        try:
            with bo.Graph() as graph:
                y, expected = evaluate_program(program, list(leaves), arrays, Reference(seed))
            if y.requires_grad:
                graph.backward(y, dy)
        except bo.GraphError:
            assert any(name == "in-place dropout" for name, _ in program)
            event("GraphError")
            return
    np.testing.assert_allclose(y.numpy(), expected.real, rtol=1e-8, atol=1e-8)
    pairs = zip(leaves, directions, strict=True)
    terms = [x.backend.to_numpy(x.grad) * d for x, d in pairs if x.grad is not None]
    derivative = (expected.imag * dy).sum() / COMPLEX_STEP
    assert abs(np.sum(terms) - derivative) <= 1e-8 * (1 + np.abs(terms).sum())
