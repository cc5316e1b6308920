"""The tensor-core, tiled and decoding kernels against float64, at sizes around their tiles."""

import numpy as np
import pytest

from backendops.backend import DropoutMask
from backendops.testing import attention_reference
from tests.gpu.attention_algorithms import force_attention_algorithm

DROPOUT = DropoutMask(0.25, seed=7)
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-7}  # as a fraction of a result's maximum


def create_normal(rng, *shape):
    """Return values that bfloat16 holds exactly, so that only the kernels' own rounding remains."""
    return (rng.standard_normal(shape, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def create_operands(queries, keys, dim=64, value_dim=None, batch=(), heads=1, kv_heads=1):
    rng, value_dim = np.random.default_rng(0), value_dim or dim
    return {
        "dy": create_normal(rng, *batch, heads, queries, value_dim),
        "q": create_normal(rng, *batch, heads, queries, dim),
        "k": create_normal(rng, *batch, kv_heads, keys, dim),
        "v": create_normal(rng, *batch, kv_heads, keys, value_dim),
    }


def to_device(backend, arguments):
    names = {"dy", "q", "k", "v", "mask", "bias"}
    return {name: backend.asarray(x) if name in names else x for name, x in arguments.items()}


def run_both_passes(backend, precision, **arguments):
    """Return y, dq, dk and dv on the host."""
    arguments = to_device(backend, {"scale": 0.25, **arguments, "precision": precision})
    dy = arguments.pop("dy")
    with force_attention_algorithm("tiled"):
        y, stats = backend.attention(**arguments, return_stats=True)
        grads = backend.attention_grad(dy, **arguments, bias_grad=False, y=y, stats=stats)
    return [backend.to_numpy(x) for x in (y, *grads[:3])]


def assert_close(actual, expected, precision, name="y"):
    tolerance = TOLERANCES[precision] * abs(expected).max()
    np.testing.assert_allclose(actual, expected, 0, tolerance, equal_nan=False, err_msg=name)


@np.errstate(all="ignore")
def compute_expected(dy, scale=0.25, **arguments):
    y = attention_reference.attention(**arguments, scale=scale)
    grads = attention_reference.attention_grad(dy, **arguments, scale=scale)
    return [x.value for x in (y, *grads[:3])]


def assert_all_close(results, expected, precision):
    for name, actual, value in zip(("y", "dq", "dk", "dv"), results, expected, strict=True):
        assert_close(actual, value, precision, name)


def verify_both_passes(backend, precision, **arguments):
    results = run_both_passes(backend, precision, **arguments)
    assert_all_close(results, compute_expected(**arguments), precision)


each_precision = pytest.mark.parametrize("precision", TOLERANCES)
each_padded_dim = pytest.mark.parametrize("dim", [64, 128])


@each_padded_dim
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (200, 200, {"causal": True}),
        (33, 150, {"scale": -0.25}),
        (131, 70, {"causal": True, "offset": -20}),
        (140, 290, {"causal": True, "offset": 150, "window": 101}),
        (72, 136, {"dropout": DROPOUT}),
        (70, 131, {"dropout": DROPOUT, "causal": True, "offset": 60, "window": 50}),
    ],
)
def test_tensor_cores(queries, keys, options, dim, gpu):
    verify_both_passes(gpu, "bfloat16", **create_operands(queries, keys, dim), **options)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (19, 7), (40, 66), (96, 24)])
def test_tensor_cores_pad_the_head_dimension(dim, value_dim, gpu):
    verify_both_passes(gpu, "bfloat16", **create_operands(20, 37, dim, value_dim))


@each_precision
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "window": 9, "dropout": DROPOUT}]
)
def test_packed_sequences(options, precision, gpu):
    cu_seqlens = [0, 0, 1, 131, 131, 136, 200]
    operands = create_operands(200, 200, 16, heads=2)
    verify_both_passes(gpu, precision, **operands, **options, cu_seqlens=cu_seqlens)


@each_precision
@pytest.mark.parametrize("batch", [(), (2,)], ids=["for each head", "for each batch element"])
def test_row_offsets_do_not_read_unused_keys(batch, precision, gpu):
    operands = create_operands(20, 150, 16, batch=batch, heads=2)
    for name in "kv":
        operands[name][..., 130:, :] = operands[name][..., :30, :] = np.nan
    verify_both_passes(gpu, precision, **operands, causal=True, offset=[110, 45], window=16)


def test_more_heads_than_one_scheduling_batch(gpu):
    operands = create_operands(3, 3, 8, batch=(17,), heads=2, kv_heads=2)
    sequence_major = {name: np.asfortranarray(x) for name, x in operands.items()}
    verify_both_passes(gpu, "bfloat16", **sequence_major)


@each_padded_dim
def test_masked_non_finite_and_huge_rows_have_no_effect(dim, gpu):
    operands, rng = create_operands(40, 200, dim, heads=2), np.random.default_rng(1)
    mask, bias = rng.random((2, 40, 200)) < 0.8, create_normal(rng, 40, 200)
    mask[..., 64:140] = mask[:, 5] = False  # entire steps of keys, and a query
    bias[:, 7] = -np.inf
    options = {"mask": mask, "bias": bias, "dropout": DROPOUT}
    expected = compute_expected(**operands, **options)
    for name in "kv":
        operands[name][:, [7, 70, 138, 139]] = [[np.nan], [np.inf], [3e38], [-3.4e38]]
    operands["q"][:, 5] = operands["dy"][:, 5] = bias[5] = np.nan
    results = run_both_passes(gpu, "bfloat16", **operands, **options)
    assert_all_close(results, expected, "bfloat16")


@pytest.mark.parametrize("name", ["q", "k", "v", "dy"])
def test_tensor_cores_propagate_nan_only_within_its_sequence(name, gpu):
    operands, options = create_operands(40, 40, 8), {"cu_seqlens": [0, 19, 40]}
    clean = run_both_passes(gpu, "bfloat16", **operands, **options)
    operands[name][0, 3, 2] = np.nan
    results = run_both_passes(gpu, "bfloat16", **operands, **options)
    for actual, expected in zip(results, clean, strict=True):
        np.testing.assert_array_equal(actual[:, 19:], expected[:, 19:])
    assert all(np.isnan(x[0, 3]).all() for x in results[name == "dy" :])


@pytest.mark.parametrize("magnitude", [1e9, np.finfo(np.float32).max])
def test_a_row_with_a_huge_negative_bias_is_uniform(magnitude, gpu):
    """float32 absorbs the scores, as in a padded row under an additive mask."""
    operands = create_operands(20, 150, 8)
    bias = np.full(150, -magnitude, np.float32)
    y, _, _, dv = run_both_passes(gpu, "bfloat16", **operands, bias=bias)
    assert_close(y, np.broadcast_to(operands["v"].mean(1), y.shape), "bfloat16")
    assert_close(dv, np.broadcast_to(operands["dy"].sum(1) / 150, dv.shape), "bfloat16", "dv")


def test_scores_that_grow_with_each_step(gpu):
    """The row maximum is updated lazily: some steps exceed it a little, and some by far."""
    operands = create_operands(17, 320, 8)
    bias = np.repeat(np.float32([0, 2, 4, 100, 103]), 64) - np.float32(100)
    verify_both_passes(gpu, "bfloat16", **operands, bias=bias)


@each_precision
def test_backward_gives_the_same_bits_without_stats(precision, gpu):
    """The emulator also reverses the order of blocks and warps in alternate launches."""
    arguments = {**create_operands(40, 70, 8, heads=2), "scale": 0.25, "dropout": DROPOUT}
    _, *expected = run_both_passes(gpu, precision, **arguments)
    grads = gpu.attention_grad(**to_device(gpu, arguments), precision=precision)
    for actual, value in zip(grads, expected, strict=True):
        np.testing.assert_array_equal(gpu.to_numpy(actual), value)


def create_cache(dtype, *sizes, **head_counts):
    operands = create_operands(*sizes, **head_counts)
    return {"q": operands["q"], **{name: operands[name].astype(dtype) for name in "kv"}}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim", "heads"),
    [(1, 100, 64, 64, 3), (1, 700, 64, 64, 3), (3, 300, 128, 128, 2), (2, 140, 5, 250, 1)],
)
def test_decoding(queries, keys, dim, value_dim, heads, dtype, gpu):
    operands = create_cache(dtype, queries, keys, dim, value_dim, (2,), heads)
    operands["k"][1, :, 30 + queries :] = operands["v"][1, :, 30 + queries :] = np.nan
    offsets, rng = np.array([keys - queries, 30]), np.random.default_rng(1)
    masking = {
        "mask": rng.random((heads, 1, keys)) < 0.8,
        "bias": create_normal(rng, queries, keys),
    }
    for options in ({}, {"window": 70, **masking}):
        arguments = {**operands, **options, "causal": True}
        expected = attention_reference.attention(**arguments, offset=offsets).value
        y, replayed = (
            gpu.to_numpy(gpu.attention(**to_device(gpu, arguments), offset=offset))
            for offset in (offsets, gpu.asarray(offsets))
        )
        assert_close(y, expected, "float32")
        np.testing.assert_array_equal(replayed, y)


@each_precision
@pytest.mark.parametrize("dim", [64, 7])
def test_many_queries_on_a_float16_cache(dim, precision, gpu):
    arguments = {**create_cache("float16", 40, 100, dim, heads=2), "causal": True, "offset": 50}
    y = gpu.attention(**to_device(gpu, arguments), scale=0.25, precision=precision)
    expected = attention_reference.attention(**arguments, scale=0.25).value
    assert_close(gpu.to_numpy(y), expected, precision)


@each_precision
@each_padded_dim
def test_long_causal_attention_is_correct_and_deterministic(dim, precision, on_device):
    """Many blocks run concurrently, so this can expose a race that the emulator cannot."""
    arguments = {**create_operands(1024, 1024, dim, None, (2,), 4, 2), "causal": True}
    results = run_both_passes(on_device, precision, **arguments)
    assert_all_close(results, compute_expected(**arguments), precision)
    for actual, expected in zip(
        run_both_passes(on_device, precision, **arguments), results, strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
