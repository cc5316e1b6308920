"""The schedules of segmented attention, against the default attention with an explicit mask."""

import numpy as np
import pytest

from backendops.backend import DropoutMask
from backendops.backend.dropout import generate_random_bits
from backendops.backend.dtypes import BFLOAT16_BITS
from backendops.backend.numpy_backend import NumpyBackend
from tests.arrays import measure_peak_bytes
from tests.cpu.machine import get_cpu_backend, limit_threads

# (batch, queries, keys), and keyword arguments.
CASES = {
    "short sequences and a long one": ((1, 600, 600), {"cu_seqlens": [*range(0, 300, 23), 600]}),
    "several batches of segments": ((2, 400, 400), {"cu_seqlens": [*range(0, 400, 3), 400]}),
    "rows with several key chunks": ((14, 1, 700), {"offset": list(range(1, 700, 50))}),
    "window in waves": ((1, 150, 3000), {"offset": [2800], "window": 2101}),
}


def create_mask(queries, keys, offset=(0,), window=np.inf, cu_seqlens=None):
    distances = np.reshape(offset, (-1, 1, 1, 1)) + np.arange(queries)[:, None] - np.arange(keys)
    mask = (distances >= 0) & (distances < window)
    if cu_seqlens is None:
        return mask
    sequence_ids = np.repeat(np.arange(len(cu_seqlens) - 1), np.diff(cu_seqlens))
    return mask & (sequence_ids[:, None] == sequence_ids)


def run_attention(backend, dy, q, k, v, **options):
    """Return y, the gradients from forward's stats, and those without them."""
    y, stats = backend.attention(q, k, v, return_stats=True, **options)
    grads = backend.attention_grad(dy, q, k, v, y=y, stats=stats, **options)
    if stats is None:
        return y, *grads, *grads
    return y, *grads, *backend.attention_grad(dy, q, k, v, **options)


@pytest.mark.parametrize("case", CASES)
def test_schedules_are_correct_and_deterministic(case):
    (batch, queries, keys), positions = CASES[case]
    rng, dropout = np.random.default_rng(0), DropoutMask(0.3, 1, 2)
    dy, q = rng.standard_normal((2, batch, 4, queries, 32), np.float32)
    k, v = rng.standard_normal((2, batch, 2, keys, 32), np.float32)
    mask = create_mask(queries, keys, **positions)
    expected = run_attention(NumpyBackend(), dy, q, k, v, mask=mask, dropout=dropout)
    options = positions | {"causal": True, "dropout": dropout}
    for thread_count, precision, tolerance in (
        (2, "float32", 3e-5),
        (40, "float32", 3e-5),
        (3, "bfloat16", 3e-2),
    ):
        with limit_threads(thread_count):
            first, second = (
                run_attention(get_cpu_backend(), dy, q, k, v, precision=precision, **options)
                for _ in range(2)
            )
        for actual, repeated, reference in zip(first, second, expected, strict=True):
            np.testing.assert_allclose(actual, reference, 0, tolerance * abs(reference).max())
            np.testing.assert_array_equal(actual, repeated)


@pytest.mark.parametrize(("queries", "thread_count"), [(1, 3), (9, 3), (400, 40)])
def test_float16_cache_on_many_threads(queries, thread_count):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, queries, 64), np.float32)
    cache = rng.standard_normal((2, 1, 2101, 64)).astype(np.float16)
    expected = NumpyBackend().attention(q, *cache.astype(np.float32))
    with limit_threads(thread_count):
        np.testing.assert_allclose(get_cpu_backend().attention(q, *cache), expected, 0, 1e-5)


@pytest.mark.parametrize("cache_dtype", [np.float16, np.float32])
@pytest.mark.parametrize("dim", [17, 35, 67, 92])
@pytest.mark.parametrize("head_count", [1, 5])
def test_cache_rows_that_end_inside_a_vector(cache_dtype, dim, head_count):
    """The masked keys divide the others into two ranges, whose results are accumulated."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((head_count, 1, dim), np.float32)
    cache = rng.standard_normal((2, 1, 230, dim)).astype(cache_dtype)
    mask = abs(np.arange(230) - 128) > 70
    expected = NumpyBackend().attention(q, *cache.astype(np.float32), mask=mask)
    np.testing.assert_allclose(get_cpu_backend().attention(q, *cache, mask=mask), expected, 0, 2e-6)


def test_aligned_operands_are_read_in_place_and_not_modified():
    """Backward zeroes its copy of the rows of q and dy whose keys are all masked."""
    rng, backend = np.random.default_rng(0), get_cpu_backend()
    original = rng.standard_normal((4, 2, 20, 64), np.float32)
    original[:2, 0, 7] = np.nan
    mask = np.ones((2, 20, 20), bool)
    mask[0, 7] = False
    operands = backend.copy(original)
    actual = run_attention(backend, *operands, mask=mask)
    np.testing.assert_array_equal(operands, original)
    expected = run_attention(NumpyBackend(), *np.nan_to_num(original), mask=mask)
    np.testing.assert_allclose(actual, expected, 0, 1e-5)


def test_dropout_counter_carries_into_its_high_word():
    """With equal scores and values of 1, y is the scaled fraction of the window that is kept."""
    dropout, first_counter, key_count = DropoutMask(0.5, 1, 2), 2**32 - 21, 2**35 + 104
    counters = np.arange(first_counter, key_count // 8, dtype=np.uint64)
    is_kept = generate_random_bits(np, dropout, counters) >= dropout.threshold
    q, cache = np.zeros((1, 1)), np.broadcast_to(1.0, (key_count, 1))
    for window in range(1, len(is_kept), 7):
        y = get_cpu_backend().attention(
            q, cache, cache, causal=True, offset=key_count - 1, window=window, dropout=dropout
        )
        assert y.item() == pytest.approx(2 * is_kept[-window:].mean())


def test_decoding_does_not_copy_a_float16_cache():
    q, cache = np.ones((6, 1, 64), np.float32), np.ones((2, 100_000, 64), np.float16)
    with limit_threads(1):
        assert measure_peak_bytes(get_cpu_backend().attention, q, cache, cache) < cache.nbytes / 4


@pytest.mark.parametrize(("dtype", "low", "high"), [(np.float32, 75, 110), (np.float64, 695, 750)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 600), (40, 40), (200, 300)])
def test_no_result_is_subnormal(dtype, low, high, queries, keys):
    """Key 0 has a score of 0, and the others have probabilities around the smallest normal."""
    bias = np.tile(-np.linspace(low, high, keys, dtype=dtype), (queries, 1))
    bias[:, 0] = 0
    dy, q = np.full((2, queries, keys), 0.1, dtype)
    k, v = np.zeros((keys, keys), dtype), np.eye(keys, dtype=dtype)  # y is the probabilities
    results = run_attention(get_cpu_backend(), dy * v[0], q, k, v, bias=bias)
    tiny = np.finfo(dtype).tiny
    assert not any(((x != 0) & (abs(x) < tiny)).any() for x in results)
    expected = np.exp(bias.astype(np.float64))
    np.testing.assert_allclose(results[0], expected, 1e-4, 2 * tiny)
    assert tiny / 4 > 0, "the caller's floating-point mode was not restored"


@pytest.mark.parametrize("hook", ["_attention", "_attention_forward"])
def test_a_subclass_gets_a_bfloat16_cache_as_float32(hook):
    cpu_type, dtypes = type(get_cpu_backend()), []

    def record_dtypes(self, q, k, v, *arguments):
        dtypes.extend([k.dtype, v.dtype])
        return getattr(cpu_type, hook)(self, q, k, v, *arguments)

    backend = type("Recording", (cpu_type,), {hook: record_dtypes})()
    q, cache = np.ones((1, 2), np.float32), np.array([[0x3F80, 0xC020]], BFLOAT16_BITS)
    assert backend.attention(q, cache, cache).tolist() == [[1, -2.5]]
    assert dtypes == [np.float32, np.float32]
    with pytest.raises(TypeError, match="uint16"):
        backend.attention(q, cache.view(np.uint16), cache.view(np.uint16))


def test_a_subclass_that_overrides_the_unsegmented_hooks_gets_every_call():
    calls = []

    class Recording(type(get_cpu_backend())):
        def _attention(self, *arguments):
            calls.append("forward")
            return super()._attention(*arguments)

        def _attention_grad(self, *arguments):
            calls.append("backward")
            return super()._attention_grad(*arguments)

    x = np.random.default_rng(0).standard_normal((5, 4))
    actual = run_attention(Recording(), x, x, x, x, cu_seqlens=[0, 2, 5])
    assert calls == ["forward"] * 2 + ["backward"] * 2
    np.testing.assert_allclose(
        actual, run_attention(NumpyBackend(), x, x, x, x, cu_seqlens=[0, 2, 5])
    )
