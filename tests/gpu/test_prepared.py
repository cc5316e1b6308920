"""Prepared weights in bfloat16 and int8: their storage, the GEMV, and the cuBLASLt path."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import backendops as bo
from backendops.backend import ACTIVATIONS, PreparedGemm
from backendops.backend.prepared import RoundedWeights
from backendops.testing.context import CheckContext, add_error_note, make_case
from backendops.testing.matmul import gemm
from backendops.testing.precision import round_to_bfloat16
from backendops.testing.prepared import apply_gemm_grad, prepare_gemm
from tests.gpu.emulator import state
from tests.gpu.emulator.memory import count_allocated_bytes
from tests.gpu.test_matmul import skip_without_tensor_cores

each_precision = pytest.mark.parametrize("precision", ["bfloat16", "int8"])


@pytest.fixture(autouse=True)
def choose_by_row_count(monkeypatch):
    """Otherwise every GEMM here would be small enough for the GEMV."""
    monkeypatch.setattr("backendops.gpu.prepared._MAX_LAUNCH_BOUND_MULTIPLY_ADDS", 0)


@pytest.fixture
def ctx(gpu):
    skip_without_tensor_cores(gpu)
    return CheckContext(gpu, "float32", 0)


def make_exact_weights(ctx, inner_size, column_count):
    """Return weights that both formats hold exactly, with another scale in each int8 group."""
    values = ctx.rng.integers(-127, 128, (inner_size, column_count))
    values[::64] = 127
    exponents = ctx.rng.integers(-12, -8, (inner_size, column_count))
    return ctx.array(np.ldexp(values, exponents[np.arange(inner_size) // 64]))


def make_exact_case(ctx, precision, rows, inner_size, column_count):
    """Only the accumulation has rounding error, so float32's tolerance applies."""
    a = round_to_bfloat16(ctx.normal(rows, inner_size))
    b = make_exact_weights(ctx, inner_size, column_count)
    return make_case(prepare_gemm, a=a, b=b, c=ctx.normal(column_count), precision=precision)


def verify_prepared_weights(ctx):
    """Sizes around a tile, a chunk and a block's warps, on each side of the GEMV's row limit."""
    sizes = (1, 1, 1), (1, 576, 33), (8, 63, 16), (9, 68, 15), (16, 1731, 17), (32, 3268, 9)
    for precision, size in itertools.product(("bfloat16", "int8"), (*sizes, (33, 131, 40))):
        ctx.verify(make_exact_case(ctx, precision, *size))
    dy, b = round_to_bfloat16(ctx.normal(3, 21)), make_exact_weights(ctx, 131, 21)
    ctx.verify(make_case(apply_gemm_grad, dy=dy, b=b, precision="int8"))


def get_stored_weights(layer):
    return layer.__reduce__()[1][1]


def test_values(ctx):
    """compute-sanitizer runs this."""
    verify_prepared_weights(ctx)


@each_precision
@pytest.mark.parametrize("rows", [3, 40])
def test_operand_layouts(rows, precision, ctx):
    call = make_exact_case(ctx, precision, rows, 132, 20)
    for layout in ("transposed", "padded", "offset", "reversed"):
        ctx.verify(call.with_layouts(a=layout, b=layout))


@each_precision
def test_gemv_epilogue(precision, ctx):
    call = make_exact_case(ctx, precision, 3, 70, 19).replace(alpha=0.7, beta=-1.3)
    addend_shapes = (), (19,), (3, 1), (1, 19), (3, 19), (1, 1)
    for activation, shape in zip(ACTIVATIONS, addend_shapes, strict=True):
        ctx.verify(call.replace(activation=activation, c=ctx.normal(*shape)))
    ctx.verify(call.replace(c=None))


@each_precision
@pytest.mark.parametrize("rows", [1, 40])
def test_gradient(rows, precision, ctx):
    dy, b = round_to_bfloat16(ctx.normal(rows, 21)), make_exact_weights(ctx, 131, 21)
    ctx.verify(make_case(apply_gemm_grad, dy=dy, b=b, alpha=-0.7, precision=precision))


@each_precision
def test_a_gemv_row_does_not_depend_on_the_batch_size(precision, ctx):
    layer = ctx.backend.prepare_gemm(ctx.to_device(ctx.normal(1000, 24)), precision=precision)
    a = ctx.to_device(ctx.normal(16, 1000))
    assert_array_equal(ctx.to_host(layer(a[11:12])), ctx.to_host(layer(a))[11:12])


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_recorded_graph_keeps_its_weights_allocated(rows, precision, ctx):
    backend, b = ctx.backend, make_exact_weights(ctx, 70, 9)
    layers = [backend.prepare_gemm(ctx.to_device(b), precision=precision)]
    apply_layer = bo.capture(lambda a: layers[0](backend.asarray(a)))
    a = round_to_bfloat16(ctx.normal(rows, 70))
    for _ in range(2):
        apply_layer(0 * a)
    layers.clear()
    layers.append(backend.prepare_gemm(ctx.to_device(0 * b), precision=precision))
    ctx.compare([apply_layer(a)], [gemm(a, b)])


def test_int8_quantization(ctx):
    b = ctx.normal(150, 6)
    b[:64, 0], b[70, 1], b[3, 2], b[149, 3], b[0, 4] = 0, 1000, np.nan, -np.inf, 3.4028235e38
    layer = ctx.backend.prepare_gemm(ctx.to_device(b), precision="int8")
    weights = get_stored_weights(layer)
    steps = np.array([abs(b[start : start + 64]).max(axis=0) / 127 for start in (0, 64, 128)])
    steps[np.isinf(steps)] = np.nan
    assert_allclose(weights.scales, steps, rtol=2**-14, atol=2**-126)
    error = abs(weights.dequantize().astype(float) - b)
    assert not (error > 0.5001 * steps.repeat(64, axis=0)[:150]).any()
    y = ctx.to_host(layer(ctx.to_device(ctx.full(0, 1, 150))))
    assert_array_equal(np.isnan(y[0, :4]), [False, False, True, True])


@each_precision
def test_a_pickle_of_float32_weights_with_a_low_precision_loads(precision, ctx):
    """Version 0.2.0 pickled the float32 device array, whatever the precision."""
    a, b = round_to_bfloat16(ctx.normal(2, 70)), make_exact_weights(ctx, 70, 9)

    class ReleasedLayer:
        def __reduce__(self):
            settings = None, 2.0, 1.0, False, "relu", precision
            return PreparedGemm, (ctx.backend, ctx.to_device(b), *settings)

    layer = pickle.loads(pickle.dumps(ReleasedLayer()))
    ctx.compare([layer(ctx.to_device(a))], [gemm(a, b, alpha=2, activation="relu")])
    assert get_stored_weights(layer).format_name == precision


@each_precision
def test_weights_in_another_format_are_packed_again(precision, ctx):
    values = ctx.rng.integers(-127, 128, (40, 5)).astype(np.int8)
    values[0] = 127
    weights = RoundedWeights(values, ctx.full(0.25, 2, 5), 32)
    layer = PreparedGemm(ctx.backend, weights, None, 1.0, 1.0, False, None, precision)
    assert_array_equal(ctx.to_host(layer(ctx.to_device(np.eye(40, dtype="float32")))), values / 4)


@pytest.mark.parametrize(
    ("precision", "fraction"), [("float32", 1), ("bfloat16", 1 / 2), ("int8", 17 / 64)]
)
def test_memory_after_a_gradient(precision, fraction, emulated):
    b, dy = emulated.zeros((128, 64), "float32"), emulated.zeros((2, 64), "float32")
    initial_bytes = count_allocated_bytes()
    layer = emulated.prepare_gemm(b, precision=precision)
    emulated.apply_gemm_grad(dy, layer)
    assert count_allocated_bytes() - initial_bytes <= fraction * b.nbytes + 4


@pytest.mark.parametrize(
    ("precision", "rows", "expected"),
    [
        ("bfloat16", 16, ["gemv"]),
        ("int8", 32, ["gemv"]),
        ("bfloat16", 17, ["to_bfloat16", "matmul, bfloat16"]),
        ("int8", 33, ["dequantize_int8", "to_bfloat16", "matmul, bfloat16"]),
    ],
)
def test_launches(precision, rows, expected, emulated):
    b, c, a = (emulated.zeros(shape, "float32") for shape in ((70, 9), (9,), (rows, 70)))
    layer = emulated.prepare_gemm(b, c, activation="gelu_tanh", precision=precision)
    state.calls.clear()
    layer(a)
    assert (state.list_launches(), state.sync_count) == (expected, 0)


def test_a_small_gemm_of_many_rows_is_one_launch(emulated, monkeypatch):
    monkeypatch.setattr("backendops.gpu.prepared._MAX_LAUNCH_BOUND_MULTIPLY_ADDS", 100 * 64 * 9)
    ctx = CheckContext(emulated, "float32", 0)
    ctx.verify(make_exact_case(ctx, "int8", 100, 64, 9))
    assert [name for name in state.list_launches() if name != "copy"] == ["quantize_int8", "gemv"]


@each_precision
def test_cublas_is_the_fallback_for_cublaslt(precision, emulated):
    state.has_algorithms = False
    ctx = CheckContext(emulated, "float32", 0)
    ctx.verify(make_exact_case(ctx, precision, 33, 70, 9).replace(activation="gelu_tanh"))
    assert state.list_launches().count("from_bfloat16") == 2


@each_precision
def test_an_older_gpu_keeps_float32_weights(precision, emulated):
    ctx = CheckContext(emulated, "float32", 0)
    b = ctx.normal(70, 9)
    pickled = pickle.dumps(emulated.prepare_gemm(ctx.to_device(b), precision=precision))
    state.major = 7
    emulated.cuda.supports_bfloat16.cache_clear()
    state.calls.clear()
    ctx.verify(make_case(prepare_gemm, a=ctx.normal(1, 70), b=b, precision=precision))
    with add_error_note("a layer that a newer GPU pickled"):
        y = pickle.loads(pickled)(ctx.to_device(np.eye(70, dtype="float32")))
        assert_allclose(ctx.to_host(y), b, atol=0.02)
    assert set(state.list_launches()) <= {"copy", "matmul"}
