"""Random graphs, with random nested ranges of steps under `recompute`, against the direct calls."""

import operator
from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import backendops as bo
from tests.cpu.machine import limit_threads
from tests.properties.settings import EXAMPLES, deterministic_settings, dtypes, get_test_backend
from tests.properties.test_graphs import LEAF_COUNT, STEPS, operand_codes, setting_strategies


def _run_lstm(lib, a, b, c):
    weight, lengths = lib.concat([b] * 4), np.arange(len(a)) % 3
    inputs = lib.stack([a, c], 1)
    options = {"lengths": lengths, "norm": (weight[:, 0], weight[:, -1])}
    return lib.lstm(inputs, weight, projection=(weight, None), **options)[1]


def _add_in_place(lib, a, b, c):
    h = lib.tanh(a)
    h += b
    return h


def _scale_by_constant(lib, a, b, c):
    with lib.no_grad():
        scale = lib.tanh(lib.dropout(b, 0.3))
    return a * scale


CHECKPOINTED_STEPS = STEPS | {
    "lstm": _run_lstm,
    "+=": _add_in_place,
    "no_grad": _scale_by_constant,
    "rmsnorm": lambda lib, a, b, c: lib.add_rmsnorm(a, b, c[0], eps=0.1),
    "gather": lambda lib, a, b, c: a[np.arange(len(a)) // 2],
    "max": lambda lib, a, b, c: lib.where(a > b, a, c.max(0)),
    "ignored rows": lambda lib, a, b, c: (
        b * lib.cross_entropy(a, np.arange(len(a)), ignore_index=0, reduction="none")
    ),
}

# An item is (step name, operand code), or (items, whether they close over the earlier values).
steps = st.tuples(st.sampled_from(list(CHECKPOINTED_STEPS)), operand_codes)
items = st.recursive(
    steps,
    lambda item: st.tuples(st.lists(item, min_size=1, max_size=4), st.booleans()),
    max_leaves=6,
)


def evaluate_items(call, program, *earlier_values):
    """Return `earlier_values` and the results of `program`, whose blocks run through `call`."""
    values = list(earlier_values)
    for item, parameter in program:
        if isinstance(item, str):
            operands = [values[-1 - parameter // 6**digit % 6 % len(values)] for digit in range(3)]
            result = CHECKPOINTED_STEPS[item](bo, *operands)
            values += result if isinstance(result, tuple) else [result]
        elif parameter:
            values = call(partial(evaluate_items, call, item, *values))
        else:
            values = call(evaluate_items, call, item, *values)
    return values


@deterministic_settings(max_examples=max(EXAMPLES, 200))
@given(
    program=st.lists(items, min_size=1, max_size=4),
    size=st.sampled_from([2, 1, 5, 17, 49]),
    dtype=dtypes,
    precision=st.sampled_from(["float32", "bfloat16"]),
    **setting_strategies,
)
def test_results_and_gradients_equal_the_direct_call(
    program, size, dtype, precision, requires_grad, backend, thread_count, seed
):
    dy, *arrays = (
        np.random.default_rng(seed).normal(size=(1 + LEAF_COUNT, size, size)).astype(dtype)
    )
    runs = []
    for call in (operator.call, bo.recompute):
        bo.seed(seed)
        with bo.use_backend(get_test_backend(backend)), limit_threads(thread_count):
            leaves = [bo.Tensor(x, flag) for x, flag in zip(arrays, requires_grad, strict=True)]
            try:
                with bo.Graph() as graph, bo.use_precision(precision):
                    y = sum(call(evaluate_items, call, program, *leaves)[::-2])
                if y.requires_grad:
                    graph.backward(y, dy)
            except bo.GraphError:
                assert "'in-place dropout'" in repr(program)  # it overwrites an earlier value
                return
        grads = [None if x.grad is None else x.backend.to_numpy(x.grad) for x in leaves]
        runs.append([y.numpy(), *grads])
    for expected, actual in zip(*runs, strict=True):
        assert_array_equal(actual, expected, strict=True)
