"""The choice of an attention algorithm, and each one's launches and memory use."""

import re

import numpy as np
import pytest

from tests.gpu.attention_algorithms import force_attention_algorithm
from tests.gpu.check_selection import select_checks
from tests.gpu.emulator import memory, state

CHECKS = [x for x in select_checks() if re.match(r"attention\..*float32", x.name) and not x.large]


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_blocked_algorithm_conforms(check, gpu):
    """Other runs of the conformance suite use the fused kernels at these sizes."""
    with force_attention_algorithm("blocked"):
        check(gpu)


@pytest.mark.parametrize("algorithm", ["fused", "blocked"])
def test_masked_nan_does_not_propagate(algorithm, gpu):
    zeros, ones = gpu.zeros((3, 1), "float32"), gpu.asarray([[1.0]] * 3)
    v, q = gpu.asarray([[1], [3], [np.nan]]), gpu.asarray([[np.nan], [2], [4]])
    with force_attention_algorithm(algorithm):
        y = gpu.attention(zeros, zeros, v, causal=True)
        # Query 0 is fully masked, query 1 attends to one key, and query 2 to two equal keys.
        _, dk, _ = gpu.attention_grad(ones, q, zeros, v, causal=True, offset=-1)
    np.testing.assert_array_equal(gpu.to_numpy(y), [[1], [2], [np.nan]])
    np.testing.assert_allclose(gpu.to_numpy(dk), [[-2], [2], [0]], 1e-6)


TILED = ["attention", "attention_query_grad", "attention_key_grad"]
TENSOR_CORES = [
    *("pack_attention_rows", "mma_attention"),
    *("pack_attention_rows", "mma_attention_query_grad", "mma_attention_key_grad"),
]


@pytest.mark.parametrize(
    ("precision", "major", "expected"),
    [("float32", 9, TILED), ("bfloat16", 8, TENSOR_CORES), ("bfloat16", 7, TILED)],
)
@pytest.mark.parametrize(
    "options", [{}, {"cu_seqlens": [0, 3, 9, 20]}, {"window": 5}, {"offset": [0, -3]}], ids=str
)
def test_launches_do_not_depend_on_positions(options, precision, major, expected, emulated):
    state.major, state.max_blocks = major, 1
    q, k = emulated.zeros((2, 6, 20, 16), "float32"), emulated.zeros((2, 2, 20, 16), "float32")
    options = {**options, "causal": True, "precision": precision}
    state.calls.clear()
    y, stats = emulated.attention(q, k, k, **options, return_stats=True)
    emulated.attention_grad(q, q, k, k, **options, y=y, stats=stats)
    assert (state.list_launches(), state.sync_count) == (expected, 0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [(100, ["decode_attention"]), (4000, ["decode_attention", "merge_attention_splits"])],
)
def test_one_query_reads_a_kv_cache_in_place(keys, expected, dtype, emulated):
    cache = emulated.zeros((1, 2, 5000, 16), dtype)[:, :, :keys]
    q = emulated.zeros((1, 6, 1, 16), "float32")
    state.memory_limit = memory.count_allocated_bytes() + 6000
    state.calls.clear()
    emulated.attention(q, cache, cache)
    assert state.list_launches() == expected


def test_outputs_keep_the_sequence_major_layout_of_q(emulated):
    x = emulated.zeros((2, 9, 3, 4), "float32").swapaxes(1, 2)
    for result in (emulated.attention(x, x, x), *emulated.attention_grad(x, x, x, x)):
        assert result.swapaxes(1, 2).flags.c_contiguous


@pytest.mark.parametrize("algorithm", ["fused", "blocked"])
def test_memory_is_linear_in_the_length(algorithm, emulated):
    emulated.scores_per_block, length = 2**16, 1024
    x = emulated.asarray(np.ones((length, 4), "float32"))
    state.memory_limit = memory.count_allocated_bytes() + length**2  # a quarter of the scores
    with force_attention_algorithm(algorithm):
        y = emulated.attention(x, x, x, causal=True)
        dv = emulated.attention_grad(x, x, x, x, causal=True)[2]
    tolerance = length * 2.0**-24  # equal summands may all round in the same direction
    np.testing.assert_allclose(emulated.to_numpy(y), 1, rtol=tolerance)
    harmonic_tails = np.cumsum(1 / np.arange(length, 0, -1))[::-1]
    np.testing.assert_allclose(emulated.to_numpy(dv)[:, 0], harmonic_tails, rtol=tolerance)
