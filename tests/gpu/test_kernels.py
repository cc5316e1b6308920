"""The code paths that depend on how the GPU kernels partition their work."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from backendops.backend import DropoutMask
from backendops.gpu.kernels import INSTANTIATIONS
from backendops.testing import (
    activation,
    adam,
    attention,
    dropout,
    elementwise,
    embedding,
    kv_cache,
    layernorm,
    loss,
    lstm_cell,
    matmul,
    reduction,
    rotary,
    softmax,
    views,
)
from backendops.testing.context import CheckContext, add_error_note, make_case
from tests.gpu.attention_algorithms import force_attention_algorithm
from tests.gpu.emulator import get_host_view, state
from tests.gpu.test_linear_cross_entropy import verify_fused_loss
from tests.gpu.test_prepared import verify_prepared_weights
from tests.properties.calls import CASE_SAMPLERS, Sampler
from tests.properties.layouts import RandomLayout, compute_expected_for_strides
from tests.properties.settings import EXAMPLES

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])

ELEMENTWISE = [
    elementwise.make_add_case,
    elementwise.make_mul_case,
    elementwise.make_divide_case,
    elementwise.make_mul_grad_case,
    elementwise.make_mul_mul_add_case,
    elementwise.make_mul_mul_add_grad_case,
    activation.make_activate_case,
    activation.make_activate_grad_case,
    activation.make_glu_case,
    activation.make_glu_grad_case,
    lstm_cell.make_lstm_cell_case,
    lstm_cell.make_lstm_cell_grad_case,
    rotary.make_rotary_case,
    rotary.make_interleaved_grad_case,
    views.make_concat_case,
    dropout.make_dropout_case,
    embedding.make_embedding_case,
    embedding.make_embedding_grad_case,
    matmul.make_gemm_bias_activation_case,
]
ROWWISE = [
    layernorm.make_add_layernorm_grad_case,
    layernorm.make_add_layernorm_sum_case,
    layernorm.make_add_layernorm_sum_grad_case,
    layernorm.make_add_rmsnorm_case,
    layernorm.make_add_rmsnorm_sum_grad_case,
    softmax.make_softmax_case,
    softmax.make_softmax_grad_case,
    loss.make_cross_entropy_case,
    loss.make_cross_entropy_grad_case,
]


def to_device_with_padded_rows(ctx, x):
    """Return `x` on the device with aligned rows, and NaN padding between them."""
    block = ctx.full(math.nan, len(x), x.shape[1] + 4)
    block[:, :-4] = x
    return ctx.to_device(block)[:, :-4]


def verify_elementwise_layouts(ctx):
    for create_case, (rows, width) in itertools.product(ELEMENTWISE, ((1, 8), (37, 64), (37, 63))):
        call = create_case(ctx, rows, width)
        ctx.verify(call)
        matrices = {name: x for name, x in call.float_arrays.items() if x.ndim == 2}
        ctx.verify(
            call, **{name: to_device_with_padded_rows(ctx, x) for name, x in matrices.items()}
        )


def verify_row_group_sizes(ctx):
    """Widths around one warp, the longest resident row, and two chunks."""
    fragment = 64 // ctx.dtype.itemsize
    widths = [threads * fragment + extra for threads in (32, 512, 1024) for extra in (0, 4)]
    widths += [threads * fragment // 2 + extra for threads in (32, 512) for extra in (-1, 1)]
    for width in widths:
        rows = 5 if width <= 32 * fragment else 2  # a block has up to four short rows
        for create_case in ROWWISE:
            ctx.verify(create_case(ctx, rows, width))
        q, k = ctx.normal(3, 2), ctx.normal(width, 2)
        mask = ctx.rng.random((3, width)) < [[0.5], [0], [1]]
        with force_attention_algorithm("blocked"):
            ctx.verify(make_case(attention.attention_grad, dy=q, q=q, k=k, v=k, mask=mask))
            ctx.verify(
                make_case(attention.attention, q=q, k=k, v=k, causal=True, offset=width // 2)
            )


def verify_attention_tiles(ctx):
    """Sizes around one tile on each axis, with each kind of masking."""
    for queries, keys, dim, value_dim in (5, 7, 4, 3), (70, 130, 68, 8), (64, 64, 5, 65):
        q, dy = ctx.normal(4, queries, dim), ctx.normal(4, queries, value_dim)
        k, v = ctx.normal(2, keys, dim), ctx.normal(2, keys, value_dim)
        options = {"mask": ctx.rng.random(keys) < 0.8, "dropout": dropout.MASK}
        for masking in ({"causal": True, "offset": min(1, keys - queries)}, options):
            with force_attention_algorithm("fused"):
                ctx.verify(make_case(attention.attention, q=q, k=k, v=v, **masking))
                ctx.verify(make_case(attention.attention_grad, dy=dy, q=q, k=k, v=v, **masking))


def verify_attention_algorithms(ctx):
    """Each tensor-core tiling, at bfloat16's machine epsilon, and decoding split over keys."""
    for dim, options in itertools.product((8, 72), ({}, {"dropout": dropout.MASK})):
        forward = attention.make_forward(ctx, 20, 70, dim).replace(**options)
        for call in (forward, attention.make_backward(ctx, forward)):
            expected = [x._replace(tolerance=2**13 * x.tolerance) for x in call.compute_expected()]
            ctx.verify(call.replace(precision="bfloat16"), expected)
    ctx.verify(attention.make_forward(ctx, 1, 300, 8))


def verify_reductions(ctx):
    """Single-launch reductions, and split ones."""
    for rows in (3, 700):
        ctx.verify(layernorm.make_add_layernorm_sum_grad_case(ctx, rows, 100))
    for count, width in itertools.product((5, 3000), (8, 7)):
        ids, dy = ctx.rng.integers(9, size=count), ctx.normal(count, width)
        ctx.verify(make_case(embedding.embedding_grad, dy=dy, ids=ids, rows=9))
    ctx.verify(make_case(reduction.sum, x=ctx.normal(100_000)))
    adam.check_layouts(ctx)


VERIFIERS = (
    verify_elementwise_layouts,
    verify_row_group_sizes,
    verify_attention_tiles,
    verify_attention_algorithms,
    verify_reductions,
    verify_fused_loss,
    kv_cache.check_layouts,
)


@each_dtype
@pytest.mark.parametrize("verify", VERIFIERS)
def test_values(verify, dtype, on_device):
    """compute-sanitizer runs these. The next test runs them on the emulator."""
    verify(CheckContext(on_device, dtype, 0))


def test_every_instantiation_runs_and_is_correct(emulated, monkeypatch):
    monkeypatch.setattr("backendops.gpu.matmul._is_bfloat16_profitable", lambda *sizes: True)
    for dtype in ("float32", "float64"):
        ctx = CheckContext(emulated, dtype, 1)
        for verify in VERIFIERS:
            verify(ctx)
        matmul.check_batch_broadcasting(ctx)
        elementwise.check_broadcasting(ctx)
        for width in (8, 7):
            x = ctx.normal(3, width)
            for array in (ctx.to_device(x), to_device_with_padded_rows(ctx, x)):
                assert_array_equal(ctx.to_host(emulated.copy(array)), x)
            ids, eye = np.arange(3), ctx.to_device(np.eye(width, dtype=dtype))
            assert_array_equal(ctx.to_host(emulated.embedding(array, emulated.asarray(ids))), x)
            assert_allclose(ctx.to_host(emulated.gemm(array, eye, precision="bfloat16")), x, 2**-8)
    verify_prepared_weights(CheckContext(emulated, "float32", 1))
    state.rejects_matmul = True  # the fallback converts bfloat16 operands back to float32
    x = emulated.asarray(np.eye(2, dtype="float32"))
    assert_array_equal(emulated.to_numpy(emulated.gemm(x, x, precision="bfloat16")), np.eye(2))
    listed = {name for names in INSTANTIATIONS.values() for name in names}
    assert listed - set(state.calls) == set()


def to_device_with_random_strides(backend, sampler, x):
    """Return `x` on the device, and its values, which a stride of 0 may have changed."""
    layout = RandomLayout(sampler, x, allow_zero_stride=True)
    layout.dtype, start = x.dtype, sampler.choice([0, 0, 0, 1, x.itemsize])
    block = np.full(start + layout.span, 0xFF, np.uint8)
    layout.view(block, start)[...] = x
    first = backend.asarray(block)[start + layout.origin :]
    array = backend.array_type(x.shape, x.dtype, first.data, tuple(layout.strides))
    return array, layout.view(block, start).copy()


@pytest.mark.parametrize("op", sorted(set(CASE_SAMPLERS) - {"adam_step"}))
def test_random_shapes_and_strides(op, gpu):
    for seed in range(EXAMPLES // 4):  # the default covers each dtype at each size
        sampler = Sampler(
            seed, ("float32", "float64")[seed % 2], (10, 100, 1000, 20_000, 300)[seed % 5]
        )
        call = CASE_SAMPLERS[op](sampler)
        on_device = {
            name: to_device_with_random_strides(gpu, sampler, x) for name, x in call.arrays.items()
        }
        call = call.replace(**{name: values for name, (_, values) in on_device.items()})
        arrays = {name: array for name, (array, _) in on_device.items()}
        ctx = CheckContext(gpu, sampler.dtype, 0)
        with add_error_note(f"{call}, seed {seed}"):
            ctx.compare(ctx.invoke(call, arrays), compute_expected_for_strides(call, arrays))


def test_many_axes_that_cannot_be_merged(gpu):
    x = np.random.default_rng(0).normal(size=(2,) * 14)
    assert_array_equal(gpu.to_numpy(gpu.mul(gpu.asarray(x).T, gpu.asarray(x))), x.T * x)


@each_dtype
@pytest.mark.parametrize("width", [1, 8])
def test_segments_of_equal_ids_that_cross_chunks(width, dtype, gpu):
    ctx = CheckContext(gpu, dtype, 0)
    lengths = [64, 1, 63, 128, 65, 0, 300, 19, 64]
    ids = ctx.rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    dy = ctx.normal(len(ids), width)
    ctx.verify(make_case(embedding.embedding_grad, dy=dy, ids=ids, rows=len(lengths)))


@pytest.mark.parametrize("sm_count", [1, 132])
def test_split_sums_on_small_and_large_devices(sm_count, emulated):
    state.sm_count = sm_count
    ctx = CheckContext(emulated, "float32", 0)
    ctx.verify(layernorm.make_add_layernorm_sum_grad_case(ctx, 2500, 132))
    ctx.verify(loss.make_cross_entropy_case(ctx, 5000, 3))
    for shape in ((1, 3_000_000, 1), (1, 9000, 33), (3, 5000, 2), (70_000, 2, 1)):
        ctx.verify(make_case(reduction.sum, x=ctx.normal(*shape, mean=1), axis=1))


@pytest.mark.parametrize(("scale", "eps"), [(1e20, 1e-5), (1e36, 1e-5), (1e-25, 0)])
def test_layernorm_of_rows_whose_squares_overflow_or_underflow(scale, eps, gpu):
    x, ones = gpu.asarray(np.arange(4, dtype="float32") * scale), gpu.asarray([1.0] * 4)
    y, _ = gpu.add_layernorm(x, None, ones, gpu.zeros((4,), "float32"), eps=eps)
    assert_allclose(gpu.to_numpy(y), (np.arange(4) - 1.5) / math.sqrt(1.25), rtol=1e-6)


def test_dropout_has_the_masks_of_the_cpu(gpu):
    x, mask = np.ones((33, 100), "float32"), DropoutMask(0.4, seed=2**64 - 3, offset=9)
    expected = bo.get_backend("cpu").dropout(x, mask)
    assert_array_equal(gpu.to_numpy(gpu.dropout(gpu.asarray(x), mask)), expected)


@pytest.mark.parametrize("width", [1024, 1025])
def test_the_last_row_of_more_than_2_to_the_31_elements(width, emulated):
    """Only each grid's last blocks run, so only the ends of the arrays take memory."""
    ctx, rows = CheckContext(emulated, "float32", 0), 2**21 + 8
    x, last = emulated.empty((rows, width), "float32"), ctx.normal(1, width)
    get_host_view(x)[-1:] = last
    gamma, beta = ctx.normal(width), ctx.normal(width)
    ids = emulated.zeros((rows,), "int64")
    state.max_blocks = 4

    def compare_last_row(result, expected):
        ctx.compare([result[-1:]], [expected])

    y, _ = emulated.add_layernorm(x, x, ctx.to_device(gamma), ctx.to_device(beta))
    compare_last_row(y, layernorm.add_layernorm(x=last, residual=last, gamma=gamma, beta=beta)[0])
    compare_last_row(emulated.mul(x, x), elementwise.mul(last, last))
    compare_last_row(emulated.mul(x, ctx.to_device(gamma)), elementwise.mul(last, gamma))
    compare_last_row(emulated.softmax(x), softmax.softmax(last))
    compare_last_row(emulated.sum(x, 1), reduction.sum(last, 1))
    scales = dropout.compute_multipliers(
        dropout.MASK, (8, width), first_block=(rows - 8) * width // 8
    )
    assert_allclose(ctx.to_host(emulated.dropout(x, dropout.MASK)[-1]), last[0] * scales[-1], 1e-6)
    losses, _ = emulated._cross_entropy(x, ids, -100, 0.0)  # skips target validation
    compare_last_row(
        losses, loss.cross_entropy(logits=last, targets=np.zeros(1, int), reduction="none")[0]
    )
