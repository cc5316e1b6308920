"""Which cuBLAS calls a GEMM makes, its size limits, and its precision."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.gpu.backend import GpuBackend
from backendops.testing import matmul, precision
from backendops.testing.context import CheckContext, make_case
from tests.gpu.emulator import cublas, state


@pytest.fixture
def ctx(emulated):
    return CheckContext(emulated, "float32", 0)


def record_calls(ctx, call, **arrays):
    state.calls.clear()
    ctx.verify(call, **arrays)
    return state.list_launches()


@pytest.mark.parametrize("a", ["contiguous", "transposed", "padded", "offset"])
@pytest.mark.parametrize("b", ["contiguous", "transposed", "padded", "offset"])
def test_readable_layouts_are_one_call_with_no_copy(a, b, ctx):
    call = make_case(matmul.gemm, a=ctx.normal(5, 7), b=ctx.normal(7, 3), alpha=2)
    assert record_calls(ctx, call.with_layouts(a=a, b=b)) == ["matmul"]
    call = make_case(matmul.addmm_batch, a=ctx.normal(4, 5, 7), b=ctx.normal(4, 7, 3), alpha=2)
    assert record_calls(ctx, call.with_layouts(a=a, b=b)) == ["gemmStridedBatched"]


def test_accumulating_is_one_call(ctx):
    c = ctx.normal(5, 3)
    call, out = (
        make_case(matmul.gemm, a=ctx.normal(5, 7), b=ctx.normal(7, 3), c=c),
        ctx.to_device(c),
    )
    assert record_calls(ctx, call.replace(beta=3), c=out, out=out) == ["matmul"]


@pytest.mark.parametrize("layout", ["contiguous", "offset"])
def test_a_bias_is_added_in_the_gemm_epilogue(layout, ctx):
    call = make_case(matmul.gemm, a=ctx.normal(5, 7), b=ctx.normal(7, 3), c=ctx.normal(3))
    assert record_calls(ctx, call.with_layouts(c=layout)) == ["matmul"]
    assert record_calls(ctx, call.replace(beta=2)) == ["copy", "matmul"]


@pytest.mark.parametrize("heuristic_fails", [True, False])
def test_cublas_is_the_fallback_for_cublaslt(heuristic_fails, ctx):
    state.has_algorithms, state.rejects_matmul = not heuristic_fails, not heuristic_fails
    call = make_case(matmul.gemm, a=ctx.normal(5, 7), b=ctx.normal(7, 3), c=ctx.normal(3))
    assert record_calls(ctx, call) == ["copy", "gemm"]
    assert record_calls(ctx, call.replace(c=ctx.normal(5, 3), beta=2)) == ["copy", "gemm"]
    assert record_calls(ctx, call.replace(c=None)) == ["gemm"]


def test_bias_and_activation_are_one_pass(ctx):
    call = matmul.make_gemm_bias_activation_case(ctx, 5, 8)
    assert record_calls(ctx, call) == ["matmul", "add_activate"]


def test_irregular_batches_are_read_in_place(ctx):
    call = make_case(matmul.addmm_batch, a=ctx.normal(2, 3, 5, 7), b=ctx.normal(2, 3, 7, 4))
    for irregular in (call.with_layouts(a="interleaved"), call.replace(b=ctx.normal(7, 4))):
        assert record_calls(ctx, irregular) == ["fill_batch_pointers", "gemmBatched"]


@pytest.mark.parametrize("sizes", [(21, 3, 4), (3, 21, 4), (3, 4, 21), (17, 19, 23)])
def test_sizes_past_the_limit_are_split(sizes, ctx, monkeypatch):
    """With a limit of 8 instead of 2**31 - 1, for the backend and for cuBLAS alike."""
    monkeypatch.setattr("backendops.gpu.cublas.INT_MAX", 8)
    monkeypatch.setattr(cublas, "INT_MAX", 8)
    rows, inner, columns = sizes
    for batch in ((), (3,)):
        a, b = ctx.normal(*batch, rows, inner), ctx.normal(*batch, inner, columns)
        call = make_case(matmul.addmm_batch, a=a, b=b, c=ctx.normal(columns), alpha=-2, beta=3)
        ctx.verify(call)
        ctx.verify(call.replace(c=None).with_layouts(a="transposed", b="transposed"))


def square_scaled_identity(backend, **options):
    """Return (1 + 2**-20)**2 from a GEMM. TF32 rounds that operand to 1."""
    x = backend.asarray(np.eye(256, dtype="float32") * np.float32(1 + 2**-20))
    return backend.to_numpy(backend.gemm(x, x, **options))[0, 0]


def test_tf32_is_used_only_on_request(gpu, monkeypatch):
    skip_without_tensor_cores(gpu)
    monkeypatch.delenv("BACKENDOPS_GPU_TF32", raising=False)
    assert square_scaled_identity(GpuBackend()) == 1 + 2**-19
    assert square_scaled_identity(GpuBackend(tf32=True)) == 1
    assert square_scaled_identity(gpu) == 1 + 2**-19
    monkeypatch.setenv("BACKENDOPS_GPU_TF32", "1")
    assert square_scaled_identity(GpuBackend()) == 1
    assert square_scaled_identity(pickle.loads(pickle.dumps(gpu))) == 1 + 2**-19


@pytest.fixture
def force_bfloat16_conversion(monkeypatch):
    monkeypatch.setattr("backendops.gpu.matmul._is_bfloat16_profitable", lambda *sizes: True)


def skip_without_tensor_cores(backend):
    if float(backend.describe()["compute capability"]) < 8:
        pytest.skip("this GPU has no TF32 or bfloat16")


def test_bfloat16_allows_tf32_for_that_call_alone(gpu):
    skip_without_tensor_cores(gpu)
    assert square_scaled_identity(gpu, precision="bfloat16") == 1
    assert square_scaled_identity(gpu) == 1 + 2**-19


def test_the_low_precision_backend_is_constructed_once_and_pickles(emulated):
    emulated.scores_per_block = 4096
    backend = emulated._at_precision("bfloat16")
    assert backend is emulated._at_precision("bfloat16")
    assert backend.scores_per_block == 4096
    restored = pickle.loads(pickle.dumps(backend))
    assert (type(restored), restored.tf32, restored.allow_bfloat16) == (GpuBackend, True, True)
    assert (emulated.tf32, emulated.allow_bfloat16) == (False, False)


def test_an_override_of_gemm_runs_at_every_precision(emulated):
    allowed = []

    class Recording(GpuBackend):
        def _gemm(self, *arguments):
            allowed.append(self.allow_bfloat16)
            super()._gemm(*arguments)

    backend = Recording(tf32=False)
    assert square_scaled_identity(backend, precision="bfloat16") == 1
    assert square_scaled_identity(backend) == 1 + 2**-19
    assert allowed == [True, False]


def test_a_pickle_with_only_the_tf32_argument_loads(emulated):
    backend = pickle.loads(b"cbackendops.gpu.backend\nGpuBackend\n(I01\ntR.")
    assert (backend.tf32, backend.allow_bfloat16) == (True, False)


def test_an_older_gpu_stays_in_float32(emulated):
    state.major = 7
    assert square_scaled_identity(emulated, precision="bfloat16") == 1 + 2**-19


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded", "offset", "reversed"])
@pytest.mark.parametrize("sizes", [(5, 7, 3), (64, 40, 24), (1, 9, 1)])
def test_bfloat16_conversion_rounds_to_nearest(sizes, layout, gpu, force_bfloat16_conversion):
    skip_without_tensor_cores(gpu)
    ctx, (rows, inner, columns) = CheckContext(gpu, "float32", 0), sizes
    a, b, c = ctx.normal(rows, inner), ctx.normal(inner, columns), ctx.normal(columns)
    a[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    call = make_case(matmul.gemm, a=a, b=b, c=c, precision="bfloat16").with_layouts(
        a=layout, b=layout
    )
    ctx.verify(
        call,
        call.replace(
            a=precision.round_to_bfloat16(a), b=precision.round_to_bfloat16(b)
        ).compute_expected(),
    )


def test_bfloat16_conversion_preserves_nan_and_infinity(gpu, force_bfloat16_conversion):
    skip_without_tensor_cores(gpu)
    low_bits_nan = np.uint32(0x7F800001).view("float32")
    column = np.array([[np.nan], [low_bits_nan], [-np.inf], [2]], "float32")
    result = gpu.gemm(gpu.asarray(column), gpu.asarray([[3.0]]), precision="bfloat16")
    assert_array_equal(gpu.to_numpy(result), [[np.nan], [np.nan], [-np.inf], [6]])


def test_a_bad_tf32_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("BACKENDOPS_GPU_TF32", "false")
    with pytest.raises(bo.BackendError, match="BACKENDOPS_GPU_TF32 must be 0 or 1"):
        GpuBackend()


@pytest.mark.parametrize("mode", [cublas.DEFAULT_MATH, cublas.TF32_MATH])
def test_the_shared_handle_keeps_its_mode(mode, emulated, monkeypatch):
    state.has_algorithms = False
    monkeypatch.setitem(cublas.math_modes, cublas.get_handle(), mode)
    assert square_scaled_identity(emulated) == 1 + 2**-19
    assert square_scaled_identity(GpuBackend(tf32=True)) == 1
    assert cublas.math_modes[cublas.get_handle()] == mode


def test_tf32_is_disabled_for_misaligned_pointer_arrays(gpu):
    backend, a = GpuBackend(tf32=True), np.arange(45, dtype="float32").reshape(5, 3, 3)
    result = backend.addmm_batch(backend.asarray(a), backend.asarray(a[0]))
    assert_array_equal(backend.to_numpy(result), a @ a[0])
