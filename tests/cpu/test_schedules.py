"""GEMM, attention and the LSTM select a schedule from the shapes and the thread count.

Random calls cover each schedule, and are compared with the NumPy backend in float64.
"""

import numpy as np
import pytest

from backendops.backend import DropoutMask
from backendops.backend.numpy_backend import NumpyBackend
from backendops.cpu import isa
from tests.cpu.machine import get_cpu_backend, limit_threads

REFERENCE = NumpyBackend()


def choose(rng, *options):
    return options[rng.integers(len(options))]


def flatten(tree):
    if isinstance(tree, tuple):
        return [leaf for child in tree for leaf in flatten(child)]
    return [] if tree is None else [tree]


def assert_close(results, expected, dtype):
    tolerance = 3e-5 if dtype == "float32" else 1e-12
    for result, reference in zip(flatten(results), flatten(expected), strict=True):
        assert np.isfinite(reference).all()
        np.testing.assert_allclose(result, reference, 0, tolerance * max(1, abs(reference).max()))


def randomize_layout(rng, x, dtype):
    """Return a copy of `x` in which a random one of the last three axes is contiguous."""
    axis = choose(rng, -1, -1, -1, -2, -min(3, x.ndim))
    return np.ascontiguousarray(x.swapaxes(axis, -1), dtype).swapaxes(axis, -1)


def make_random_mask(rng, batch, queries, keys):
    """Return a right-padding, left-padding, sliding-window, block-diagonal or random mask."""
    query, key = np.arange(queries)[:, None] * keys // queries, np.arange(keys)
    ends = rng.integers(0, keys + 1, (batch, 1, 1, 1))
    window = (abs(query - key) < 20) | (key < 2)
    noise = rng.random((queries, keys)) < 0.7
    return choose(rng, key < ends, key >= ends, window, query // 70 == key // 70, noise)


def check_attention(backend, rng):
    batch, key_heads, group = choose(rng, 1, 1, 3), choose(rng, 1, 2), choose(rng, 1, 1, 3)
    queries, keys = choose(rng, 1, 1, 2, 5, 33, 100), choose(rng, 1, 17, 130, 300, 700)
    dim, value_dim = choose(rng, 1, 7, 32, 80), choose(rng, 1, 7, 32, 80)
    scores = batch, key_heads * group, queries, keys
    q, dy = (rng.normal(size=(*scores[:3], n)) for n in (dim, value_dim))
    k, v = (rng.normal(size=(batch, key_heads, keys, n)) for n in (dim, value_dim))
    options, is_unmasked = {"dropout": choose(rng, None, None, DropoutMask(0.3, 1, 2))}, np.True_
    if rng.random() < 0.4:
        options |= {
            "causal": True,
            "offset": int(rng.integers(1 - queries, max(keys - queries, 0) + 1)),
        }
    if rng.random() < 0.5:
        is_unmasked = options["mask"] = randomize_layout(
            rng, make_random_mask(rng, batch, queries, keys), bool
        )
    bias = choose(rng, None, rng.normal(size=[choose(rng, 1, n) for n in scores]))
    if bias is not None and rng.random() < 0.4:
        bias = np.where(make_random_mask(rng, batch, queries, keys), bias, -np.inf)
        is_unmasked = is_unmasked & (bias > -np.inf)

    def run_forward_backward(backend, dy, q, k, v, bias):
        y = backend.attention(q, k, v, bias=bias, **options)
        return y, backend.attention_grad(dy, q, k, v, bias=bias, **options)

    expected = run_forward_backward(REFERENCE, dy, q, k, v, bias)
    is_unmasked = np.broadcast_to(is_unmasked, scores)
    is_fully_masked = ~is_unmasked.reshape(batch, key_heads, -1, keys).any(axis=2)
    k[is_fully_masked] = np.nan
    v[is_fully_masked] = choose(rng, np.nan, np.inf, 0)
    q[~is_unmasked.any(axis=3)] = np.nan
    dtype = choose(rng, "float32", "float32", "float64")
    operands = (None if x is None else randomize_layout(rng, x, dtype) for x in (dy, q, k, v, bias))
    assert_close(run_forward_backward(backend, *operands), expected, dtype)


def check_skinny_gemm(backend, rng):
    small, large = choose(rng, 3, 9, 24, 32, 50, 64), choose(rng, 210, 301)
    (m, n), k = choose(rng, (small, large), (large, small)), choose(rng, 2, 100, 700)
    batch, dtype = choose(rng, (), (), (3,)), choose(rng, "float32", "float32", "float64")
    a, b = (randomize_layout(rng, rng.normal(size=(*batch, *x)), dtype) for x in ((m, k), (k, n)))
    c = rng.normal(size=choose(rng, (n,), (m, 1), (*batch, m, n))).astype(dtype)
    expected = 0.5 * a.astype(float) @ b + 2 * c
    options = {"alpha": 0.5, "beta": 2, "out": c if c.shape == expected.shape else None}
    if batch:
        assert_close(backend.addmm_batch(a, b, c, **options), expected, dtype)
    else:
        assert_close(backend.gemm(a, b, c, activation="relu", **options), expected.clip(0), dtype)


def check_lstm(backend, rng):
    batch, length = choose(rng, 1, 2, 3, 7, 20), choose(rng, 1, 2, 9)
    width = choose(rng, 3, 16, 50, 128, 200, 320)
    options = {"lengths": choose(rng, None, rng.integers(0, length + 1, batch))}
    shapes = [(batch, length, 4 * width), (4 * width, width), (batch, length, width)]
    shapes += [(batch, width)] * 4 + [(4 * width,)] * choose(rng, 0, 2)
    arrays = [rng.normal(size=shape) for shape in shapes]
    arrays[1] /= 2 * width**0.5

    def run_forward_backward(backend, inputs, weight, doutputs, *rest):
        *results, saved = backend.lstm(inputs, weight, rest[:2], norm=rest[4:] or None, **options)
        return *results, backend.lstm_grad(doutputs, rest[2:4], weight, saved)

    dtype = choose(rng, "float32", "float32", "float64")
    operands = (randomize_layout(rng, x, dtype) if x.ndim > 1 else x.astype(dtype) for x in arrays)
    assert_close(
        run_forward_backward(backend, *operands), run_forward_backward(REFERENCE, *arrays), dtype
    )


@pytest.mark.parametrize("thread_count", [2, 5])
@pytest.mark.parametrize("name", isa.available())
@pytest.mark.parametrize(
    ("check_call", "call_count"), [(check_skinny_gemm, 30), (check_attention, 45), (check_lstm, 15)]
)
def test_random_calls(check_call, call_count, name, thread_count):
    rng = np.random.default_rng([thread_count, len(name)])
    with limit_threads(thread_count):
        for _ in range(call_count):
            check_call(get_cpu_backend(name), rng)


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("nan_operand", ["k", "v", "bias"])
def test_nan_propagates_only_to_queries_that_attend_to_it(nan_operand, queries):
    rng, keys = np.random.default_rng(0), 700
    q, k, v = (rng.normal(size=(n, 16)) for n in (queries, keys, keys))
    operands = {"k": k, "v": v, "bias": np.zeros(keys)}
    operands[nan_operand][400] = np.nan
    mask = np.ones((queries, keys), bool)
    mask[::2, 400] = False
    y = get_cpu_backend().attention(q, mask=mask, **operands)
    assert np.isfinite(y[::2]).all()
    assert np.isnan(y[1::2]).all()
