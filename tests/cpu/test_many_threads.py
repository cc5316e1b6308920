"""Scratch memory is bounded on many threads, and the schedules that bound it are correct."""

import multiprocessing

import numpy as np
import pytest

from backendops.backend import DropoutMask
from backendops.backend.numpy_backend import NumpyBackend
from backendops.cpu import isa
from backendops.testing.context import CheckContext
from tests.arrays import MIB
from tests.cpu.machine import get_cpu_backend, limit_threads
from tests.process.child import linux_only, read_process_status, run_function, without_sanitizer
from tests.properties.calls import CASE_SAMPLERS, Sampler

REFERENCE = NumpyBackend()

# (batch, query heads, KV heads, queries, keys), the shape of the bias, and keyword arguments.
ATTENTION_CASES = {
    "one head": ((1, 1, 1, 700, 2100), None, {}),
    "causal group": ((1, 5, 1, 200, 2100), None, {"causal": True, "offset": 1900}),
    "queries before the keys": ((1, 1, 1, 2200, 2100), None, {"causal": True, "offset": -150}),
    "dropout": ((1, 4, 2, 200, 2100), None, {"dropout": DropoutMask(0.3, 1, 2)}),
    "more heads than slots": ((3, 7, 7, 200, 1100), (7, 1, 1100), {}),
    "full bias": ((1, 2, 1, 300, 2100), (1, 2, 300, 2100), {}),
    "bias shared by heads": ((2, 10, 10, 150, 1100), (150, 1100), {}),
    "bias shared by keys": ((1, 2, 1, 300, 2100), (300, 1), {}),
    "many blocks": ((1, 130, 1, 14, 9000), None, {}),
    "several key chunks": ((1, 4, 1, 40, 33000), None, {}),
}
LARGEST_CASES = "many blocks", "more heads than slots"


def run_attention(backend, dy, q, k, v, bias, **options):
    y = backend.attention(q, k, v, bias=bias, **options)
    return y, *backend.attention_grad(dy, q, k, v, bias=bias, **options)


@pytest.mark.parametrize(
    ("case", "is_masked"),
    [(case, True) for case in ATTENTION_CASES]
    + [(case, False) for case in ATTENTION_CASES if case not in LARGEST_CASES],
)
def test_attention_is_correct_and_deterministic(case, is_masked):
    (batch, heads, kv_heads, queries, keys), bias_shape, options = ATTENTION_CASES[case]
    rng = np.random.default_rng(0)
    q, dy = (rng.normal(size=(batch, heads, queries, n)) for n in (20, 7))
    k, v = (rng.normal(size=(batch, kv_heads, keys, n)) for n in (20, 7))
    bias = rng.normal(size=bias_shape) if bias_shape else None
    if is_masked:
        mask = rng.random((queries, keys)) < 0.7
        mask[:, 300:701] = mask[3] = False
        options = options | {"mask": mask}
    expected = run_attention(REFERENCE, dy, q, k, v, bias, **options)
    if is_masked:
        k[..., 300:701, :] = v[..., 300:701, :] = q[..., 3, :] = np.nan

    # The masked and unmasked tests together cover each build in both dtypes.
    for index, name in enumerate(reversed(isa.available())):
        is_float32 = (index + is_masked) % 2 == 1
        dtype, thread_count, tolerance = ("f4", 40, 3e-5) if is_float32 else ("f8", 11, 1e-12)
        inputs = [None if x is None else x.astype(dtype) for x in (dy, q, k, v, bias)]
        with limit_threads(thread_count):
            first = run_attention(get_cpu_backend(name), *inputs, **options)
            second = first
            if index == 0:  # every build has the same synchronization
                second = run_attention(get_cpu_backend(name), *inputs, **options)
        for actual, repeated, reference in zip(first, second, expected, strict=True):
            max_error = tolerance * max(1, abs(reference).max())
            np.testing.assert_allclose(actual, reference, 0, max_error, equal_nan=False)
            np.testing.assert_array_equal(actual, repeated)


def test_threads_share_bfloat16_operands():
    rng = np.random.default_rng(0)
    q, dy, k, v = (rng.standard_normal((n, 64), np.float32) for n in (700, 700, 2101, 2101))
    expected = run_attention(REFERENCE, dy, q, k, v, None)
    with limit_threads(40):
        outputs = run_attention(get_cpu_backend(), dy, q, k, v, None, precision="bfloat16")
    for actual, reference in zip(outputs[:4], expected[:4], strict=True):
        assert np.linalg.norm(actual - reference) < 0.01 * np.linalg.norm(reference)


def test_sum_reduces_slices_in_parallel():
    x = np.random.default_rng(0).random((300, 20_000), np.float32)
    with limit_threads(16):
        actual = get_cpu_backend().sum(x, axis=0)
    np.testing.assert_allclose(actual, x.sum(axis=0, dtype=np.float64), rtol=3e-7)


@pytest.mark.parametrize("thread_count", [2, 16])
@pytest.mark.parametrize("table_rows", [1, 5, 513, 5000])
def test_embedding_grad_partitions_skewed_ids(table_rows, thread_count):
    rng = np.random.default_rng(0)
    low_ids = rng.zipf(1.2, 9000) % table_rows
    dy = rng.integers(-9, 9, (len(low_ids), 35)).astype(np.float32)  # so that each sum is exact
    for ids in (low_ids, table_rows - 1 - low_ids):
        expected = np.zeros((table_rows, 35), np.float32)
        np.add.at(expected, ids, dy)
        with limit_threads(thread_count):
            assert np.array_equal(get_cpu_backend().embedding_grad(dy, ids, table_rows), expected)


@pytest.mark.parametrize("op", CASE_SAMPLERS)
def test_every_op_on_64_threads(op):
    ctx = CheckContext(get_cpu_backend(), "float32", 0)
    with limit_threads(64):
        for seed in range(2):
            ctx.verify_twice(CASE_SAMPLERS[op](Sampler(seed, "float32", 400_000)))


def measure_peak_memory(op):
    """Return how far one call raises the peak resident set size, outputs included, in bytes."""
    backend = get_cpu_backend()
    q, kv = np.ones((8, 1024, 64), np.float32), np.ones((1, 2048, 64), np.float32)
    long_kv = np.ones((1, 8192, 64), np.float32)
    narrow, bias = np.ones((64, 512, 4), np.float32), np.zeros((512, 512), np.float32)
    rows = np.broadcast_to(np.ones(400_000, np.float32), (2, 400_000))
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(400_127, np.float32), 400_000)
    wide, stats = np.ones((64, 50_000), np.float32), np.ones((64, 2))
    calls = {
        "forward": lambda: backend.attention(q, long_kv, long_kv),
        "backward": lambda: backend.attention_grad(q, q, kv, kv),
        "dbias": lambda: backend.attention_grad(narrow, narrow, narrow, narrow, bias=bias),
        "sum": lambda: backend.sum(windows, axis=0),
        "norm": lambda: backend.add_rmsnorm_grad(wide, wide, None, wide[0], stats),
    }
    with limit_threads(128):
        backend.add(rows, rows)  # starts the threads
        before = read_process_status("VmHWM")
        calls[op]()
    return read_process_status("VmHWM") - before


def check_peak_memory():
    max_mib = {"forward": 130, "backward": 45, "dbias": 30, "sum": 30, "norm": 40}
    get_cpu_backend()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for op in max_mib:  # each in a new process, which has its own peak
            peak_bytes = pool.apply(measure_peak_memory, (op,))
            assert peak_bytes < max_mib[op] * MIB, f"{op} allocated {peak_bytes} bytes"


@linux_only
@without_sanitizer
def test_scratch_is_bounded_on_128_threads():
    run_function(check_peak_memory)
