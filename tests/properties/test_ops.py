"""Every Backend method, compared with its float64 reference on random cases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import backendops as bo
from backendops.cpu import isa
from backendops.testing.context import CheckContext
from tests.cpu.machine import get_cpu_backend, limit_threads
from tests.properties.calls import CASE_SAMPLERS, Sampler
from tests.properties.layouts import verify_random_call
from tests.properties.settings import (
    EXAMPLES,
    deterministic_settings,
    dtypes,
    instruction_sets,
    seeds,
    thread_counts,
)

parametrize_op = pytest.mark.parametrize("op", CASE_SAMPLERS)
element_limits = st.sampled_from([10, 100, 1000, 5000, 50_000])
cpu_strategies = {
    "dtype": dtypes,
    "isa_name": instruction_sets,
    "thread_count": thread_counts,
    "seed": seeds,
}


class BlockBoundarySampler(Sampler):
    """GEMM sizes near the boundaries of micro-tiles, cache blocks and packed panels."""

    SIZES = (1, 2, 3, 5, 7, 12, 13, 24, 31, 33, 49, 65, 97, 130, 257, 511, 513, 1030, 4097, 9001)

    def sample_gemm_sizes(self, max_batch_ndim):
        batch = self.choice([(), (), (), (2,), (3,)])
        while True:
            rows, inner, columns = self.choices(self.SIZES, k=3)
            if 4000 < max(rows * inner, inner * columns, rows * columns) <= self.max_elements:
                return batch, rows, inner, columns


class NonFiniteSampler(Sampler):
    """Operands that often hold one NaN or infinity."""

    def normal(self, shape, std=1.0):
        x = super().normal(shape, std)
        if x.size and self.sample_bool(0.4):
            x.flat[self.randrange(x.size)] = self.choice([np.nan, np.inf, -np.inf])
        return x


class LargerThanCacheSampler(Sampler):
    """Operands larger than the last-level cache, so that kernels use non-temporal stores."""

    def sample_shape(self, min_ndim=0, max_ndim=4):
        return 1031, 2051

    def sample_broadcastable_shape(self, shape):
        return shape


@parametrize_op
@deterministic_settings()
@given(max_elements=element_limits, **cpu_strategies)
def test_any_shape_layout_and_overlap(op, max_elements, dtype, isa_name, thread_count, seed):
    with limit_threads(thread_count):
        verify_random_call(get_cpu_backend(isa_name), op, Sampler(seed, dtype, max_elements))


@parametrize_op
@deterministic_settings(max_examples=max(EXAMPLES // 20, 10))
@given(max_elements=element_limits, dtype=dtypes, seed=seeds)
def test_default_implementations(op, max_elements, dtype, seed):
    verify_random_call(bo.get_backend("numpy"), op, Sampler(seed, dtype, max_elements))


@parametrize_op
@deterministic_settings(max_examples=max(EXAMPLES // 40, 3))
@given(**cpu_strategies)
def test_multithreaded_sizes(op, dtype, isa_name, thread_count, seed):
    with limit_threads(thread_count):
        verify_random_call(get_cpu_backend(isa_name), op, Sampler(seed, dtype, 400_000))


@pytest.mark.parametrize(
    "op", ["addmm_batch", "gemm", "prepare_gemm", "apply_gemm_grad", "attention", "attention_grad"]
)
@deterministic_settings(max_examples=max(EXAMPLES // 8, 25))
@given(**cpu_strategies)
def test_gemm_block_boundaries(op, dtype, isa_name, thread_count, seed):
    with limit_threads(thread_count):
        verify_random_call(
            get_cpu_backend(isa_name), op, BlockBoundarySampler(seed, dtype, 300_000)
        )


@parametrize_op
@deterministic_settings(max_examples=max(EXAMPLES // 20, 20))
@given(
    max_elements=st.sampled_from([10, 100, 1500]),
    dtype=dtypes,
    isa_name=instruction_sets,
    seed=seeds,
)
@np.errstate(all="ignore")
def test_nan_propagation_matches_default_implementation(op, max_elements, dtype, isa_name, seed):
    call = CASE_SAMPLERS[op](NonFiniteSampler(seed, dtype, max_elements))
    if op.startswith("attention"):  # a backend may skip values whose probability is 0
        q, k = (np.where(np.isinf(x), np.nan, x) for x in map(call.arguments.get, "qk"))
        masking = dict.fromkeys(["offset", "window", "cu_seqlens", "mask", "bias"])
        call = call.replace(q=q, k=k, causal=False, **masking)
    actual, expected = (
        CheckContext(backend, dtype, 0).invoke(call, {})[: 1 if op == "cross_entropy" else None]
        for backend in (get_cpu_backend(isa_name), bo.get_backend("numpy"))
    )
    for result, expected_result in zip(actual, expected, strict=True):
        assert np.array_equal(np.isfinite(result), np.isfinite(expected_result)), call


@pytest.mark.parametrize("op", ["copy", "mul", "mul_grad", "dropout"])
def test_operands_larger_than_cache(op):
    call = CASE_SAMPLERS[op](LargerThanCacheSampler(0, "float64", None))
    expected = call.compute_expected()
    for isa_name in isa.available():
        ctx = CheckContext(get_cpu_backend(isa_name), "float64", 0)
        with limit_threads(3):
            ctx.compare(ctx.invoke(call, {}), expected)
