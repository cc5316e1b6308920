"""Each build of the bfloat16 and int8 GEMMs that this processor supports."""

import copy
import importlib
import itertools
import pickle

import numpy as np
import pytest

import backendops as bo
from backendops.cpu import isa
from backendops.cpu.backend import CpuBackend
from backendops.cpu.runtime import processor
from backendops.testing.linear_cross_entropy import linear_cross_entropy_grad
from backendops.testing.precision import round_to_bfloat16
from tests.cpu.guard_pages import allocate_guarded_block
from tests.cpu.machine import limit_threads

PRECISIONS = "bfloat16", "int8"
BUILDS = {
    (precision, build): name
    for precision, name in itertools.product(PRECISIONS, isa.available())
    for build in isa.list_gemm_builds(name, precision)
}


def make_backend(precision, build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processor, "dot_products", {x: x == build for x in processor.dot_products})
        backend = CpuBackend(BUILDS[precision, build])
        assert backend.describe()[f"{precision} products"] == build
        assert backend._at_precision(precision).build == build
    return backend


@pytest.fixture(params=BUILDS, ids="-".join)
def prepare(request):
    precision, _ = request.param
    backend = make_backend(*request.param)
    return lambda *args, **options: backend.prepare_gemm(*args, precision=precision, **options)


def make_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def make_exact_values(rows, k, seed=0):
    """Return values that are exact in both formats, because every int8 scale is 1.

    A scale may cover the sum of two values 16 apart, so those have opposite signs. On AVX2 each
    subgroup has its own scale, so it holds one 127, and its magnitudes sum to at most 248.
    """
    rng, k_index = np.random.default_rng([seed, rows, k]), np.arange(k)
    x = rng.integers(0, 18, (rows, k))
    x[:, k_index & 0b10011 == 0] = 127
    signs = rng.choice([-1, 1], (rows, k))[:, k_index & ~16] * np.where(k_index & 16, -1, 1)
    return (x * signs).astype(np.float32)


def copy_guarded(x, layout):
    """Return a copy of `x` that ends at a guard page."""
    if layout == "transposed":
        return copy_guarded(x.T, "contiguous").T
    if layout == "strided":
        return copy_guarded(x[::-1, ::-1].repeat(2, axis=1), "contiguous")[::-1, ::-2]
    result = allocate_guarded_block(x.nbytes, "end").view(x.dtype).reshape(x.shape)
    result[...] = x
    return result


def assert_matches_gemm(y, a, b, c=0):
    a, b = a.astype(float), b.astype(float)
    assert (abs(y - (a @ b + c)) <= 1e-6 * (abs(a) @ abs(b) + abs(c))).all()


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
def test_every_tile_shape_and_tail(prepare, layout):
    k_values = itertools.cycle([1, 2, 3, 15, 31, 33, 63, 64, 65, 128, 131])
    for cols, k in zip(
        [1, 3, 4, 7, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 150], k_values, strict=False
    ):
        b, c = make_exact_values(cols, k, seed=1).T, make_normal(cols)
        layer = prepare(copy_guarded(b, layout), c)
        for rows in (*range(1, 10), 17, 50):
            a = make_exact_values(rows, k)
            out = copy_guarded(np.zeros((rows, cols), np.float32), "contiguous")
            assert_matches_gemm(layer(copy_guarded(a, layout), out=out), a, b, c)


@pytest.mark.parametrize("shape", [(1, 2000, 700), (30, 3100, 70), (1500, 1600, 70), (3, 70000, 5)])
def test_blocking_and_partitioning(prepare, shape):
    rows, k, cols = shape
    a, b, c = (
        make_exact_values(rows, k),
        make_exact_values(cols, k, seed=1).T,
        make_normal(cols) * 1e5,
    )
    assert_matches_gemm(prepare(b, c, alpha=-1, beta=-1)(a), a, -b, -c)
    expected = np.maximum(prepare(b, c)(a), 0)
    np.testing.assert_array_equal(prepare(b, c, activation="relu")(a), expected)


@pytest.mark.parametrize("thread_count", [1, 12])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 131, 129),
        (2, 1024, 1000),
        (2, 1023, 1015),
        (8, 700, 500),
        (20, 3100, 200),
        (197, 1600, 360),
    ],
    ids=str,
)
def test_streamed_weights_and_shared_input(prepare, shape, thread_count):
    """Two panels at once for 1 or 2 rows, blocks of rows, and one packed A for many partitions."""
    rows, k, cols = shape
    a, b = make_exact_values(rows, k), make_exact_values(cols, k, seed=1).T
    c, out = make_normal(rows, 1) * 1e4, copy_guarded(make_normal(rows, cols), "contiguous")
    with limit_threads(thread_count):
        prepare(b, c)(copy_guarded(a, "contiguous"), out=out)
        activated = prepare(b, c, activation="relu")(copy_guarded(a, "transposed"))
    assert_matches_gemm(out, a, b, c)
    np.testing.assert_allclose(activated, np.maximum(out, 0), atol=1e-6 * abs(out).max())


def test_an_odd_k_is_not_overrun_when_split(prepare):
    a, b = make_exact_values(3, 40_001), make_exact_values(5, 40_001, seed=1).T
    assert_matches_gemm(prepare(b)(copy_guarded(a, "contiguous")), a, b)


@pytest.mark.parametrize("rows", [1, 7])
def test_weights_with_the_signs_of_the_input_do_not_overflow(prepare, rows):
    """Column i has the largest possible dot product with row i, and with each part of it."""
    rng = np.random.default_rng(0)
    for density in 0.2, 0.4, 0.7, 1:
        a = rng.uniform(0.5, 1, (rows, 1024)) * rng.choice([-1, 1], (rows, 1024))
        a = (a * (rng.random(a.shape) < density)).astype(np.float32)
        b = np.resize(np.vstack([np.sign(a), -np.sign(a)]), (140, 1024)).T
        exact = a.astype(float) @ b
        assert abs(prepare(b)(a) - exact).max() < 0.003 * exact.max()


@pytest.mark.parametrize("signs", list(itertools.product([1, -1], repeat=2)))
def test_maximum_quantized_values_do_not_saturate(prepare, signs):
    a, b = np.full((7, 4096), signs[0], np.float32), np.full((4096, 65), signs[1], np.float32)
    a[:, np.arange(4096) & 16 > 0] *= np.linspace(0, 1, 7, dtype=np.float32)[:, None]
    # On AVX2, half a step is at most 1/62 of the mean magnitude of a subgroup.
    np.testing.assert_allclose(prepare(b)(a), a.astype(float) @ b, rtol=1 / 61)


@pytest.mark.parametrize(("a_scale", "b_scale"), [(7e37, 1e-30), (1e-30, 5e37), (1e-16, 1e-16)])
def test_scales_far_from_1(prepare, a_scale, b_scale):
    a, b = make_normal(7, 200) * np.float32(a_scale), make_normal(200, 40) * np.float32(b_scale)
    exact = a.astype(float) @ b.astype(float)
    assert abs(prepare(b)(a) - exact).max() < 0.02 * abs(exact).max()


def test_an_outlier_affects_only_its_group(prepare):
    a, b = make_normal(9, 256), make_normal(256, 40)
    a[:, 0], b[:64] = 1e6, 0
    assert abs(prepare(b)(a) - a @ b).max() < 0.02 * abs(a @ b).max()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_values_propagate_only_to_their_row_or_column(prepare, value):
    a, b = make_normal(9, 131), make_normal(131, 70)
    before = prepare(b)(a)
    a[2, 130], b[5, 66] = value, value
    is_affected = (np.arange(9) == 2)[:, None] | (np.arange(70) == 66)
    after = prepare(b)(a)
    np.testing.assert_array_equal(np.isfinite(after), ~is_affected)
    np.testing.assert_array_equal(after[~is_affected], before[~is_affected])


@pytest.mark.parametrize(("precision", "build"), BUILDS)
def test_stored_weights_are_compact_and_identical_across_builds(precision, build):
    b, max_size_ratio = make_normal(511, 255) * np.logspace(-42, 37, 255, dtype=np.float32), 0.27
    b[70, 3], b[:64, 200] = np.nan, 0
    layer = make_backend(precision, build).prepare_gemm(b, precision=precision)
    weights = layer.__reduce__()[1][1].dequantize()
    if precision == "bfloat16":
        np.testing.assert_array_equal(weights, round_to_bfloat16(b))
        max_size_ratio = 0.51
    else:
        assert np.nanmax(abs(weights - b) / (abs(b).max(axis=0) / 250 + 2.0**-126)) <= 1
    stored = pickle.dumps(layer)
    packed = layer._state[0]
    assert max(len(stored), packed.nbytes) < max_size_ratio * b.nbytes
    for loaded in (pickle.loads(stored), copy.copy(layer)):  # pickle loads the widest build
        np.testing.assert_array_equal(loaded.__reduce__()[1][1].dequantize(), weights)


LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda x: x[::-1, ::-1].repeat(2, axis=1)[::-1, ::-2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (63, 5), (64, 16), (131, 49), (200, 1030)])
@pytest.mark.parametrize(("precision", "build"), BUILDS)
def test_stored_weights_pack_like_their_float32_values(precision, build, shape, layout):
    kernel = importlib.import_module(f"backendops.cpu.kernels.{build}.{precision}")
    (k, n), rng = shape, np.random.default_rng(0)
    if precision == "bfloat16":
        b = round_to_bfloat16(make_normal(k, n))
        pack, stored = kernel.pack_bits, [(b.view(np.uint32) >> 16).astype(np.uint16)]
    else:
        values = rng.integers(-127, 128, shape, np.int8)
        values[::64] = 127
        scales = rng.integers(1, 1 << 16, (len(values[::64]), n)).astype(np.float32) / 2**20
        b = values * scales.repeat(64, axis=0)[:k]
        pack, stored = kernel.pack_quantized, [values, scales]
    with limit_threads(3):
        panels = pack(*map(LAYOUTS[layout], stored))
    actual, expected = (
        np.hstack(x.view(np.uint32))[:, :n] for x in (panels, kernel.pack_panels(b))
    )
    np.testing.assert_array_equal(actual, expected)
    a, out = make_exact_values(7, k), np.empty((7, n), np.float32)
    kernel.packed_gemm(a, panels, None, 1, 0, None, out)
    assert_matches_gemm(out, a, b)


@pytest.mark.parametrize(
    ("values", "scales", "message"),
    [
        (np.ones((65, 3), np.int8), np.ones((1, 3), np.float32), r"scales must have shape \(2, 3"),
        (np.ones((5, 3), np.int8), np.ones((1, 3)), "scales must be a 2-D float32 array"),
        (np.ones(5, np.int8), np.ones((1, 1), np.float32), "values must be a 2-D int8 array"),
        (np.ones((5, 0), np.int8), np.ones((1, 0), np.float32), "empty matrix"),
    ],
)
def test_invalid_quantized_weights_raise(values, scales, message):
    kernel = importlib.import_module(f"backendops.cpu.kernels.{isa.available()[-1]}.int8")
    with pytest.raises(ValueError, match=message):
        kernel.pack_quantized(values, scales)


class CustomPacking(CpuBackend):
    def _pack(self, b):
        return super()._pack(b * 2)

    def _packed_gemm(self, a, packed, c, alpha, beta, activation, out):
        super()._packed_gemm(a, packed, c, alpha / 2, beta, activation, out)

    def _unpack(self, packed, shape):
        return super()._unpack(packed, shape) / 2


class CustomPackedGemm(CpuBackend):
    def _packed_gemm(self, a, packed, c, alpha, beta, activation, out):
        self._gemm(a, self._unpack(packed, (a.shape[1], out.shape[1])), c, alpha, beta, out)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("plugin", [CustomPacking, CustomPackedGemm])
def test_a_plugins_packing_is_never_mixed_with_the_low_precision_kernels(plugin, precision):
    a, b = make_normal(20, 100), make_normal(100, 70)
    low_precision = CpuBackend().prepare_gemm(b, precision=precision)(a)
    for name, expected in ("float32", a @ b), (precision, low_precision):
        layer = plugin().prepare_gemm(b, precision=name)
        for prepared in (layer, pickle.loads(pickle.dumps(layer))):
            np.testing.assert_allclose(prepared(a), expected, atol=1e-4)


class TransposedPacking(CpuBackend):
    def _pack(self, b):
        return b.T.copy()

    def _packed_gemm(self, a, packed, c, alpha, beta, activation, out):
        self._gemm(a, packed.T, c, alpha, beta, out)

    def _unpack(self, packed, shape):
        return packed.T


def test_a_plugins_packing_is_never_read_as_micro_panels():
    backend, x, weight = TransposedPacking(), make_normal(3, 8), make_normal(1100, 8)
    layer, targets = backend.prepare_gemm(weight, trans_b=True), np.array([0, 1099, 5])
    dx = backend.linear_cross_entropy_grad(1.0, x, layer, targets)[1]
    expected = linear_cross_entropy_grad(np.ones(()), x, weight, targets=targets)[0].value
    np.testing.assert_allclose(dx, expected, atol=1e-5)


@pytest.fixture
def cpu():
    """The backend, if it also runs unprepared GEMMs in bfloat16."""
    backend = CpuBackend(matmul="auto")
    if backend.describe()["bfloat16 products"] == backend.isa:
        pytest.skip("this processor has no fast bfloat16 dot-product instruction")
    return backend


def assert_has_bfloat16_error(results, exact):
    for result, expected in zip(results, exact, strict=True):
        assert 1e-5 < abs(result - expected).max() / abs(expected).max() < 0.02


@pytest.mark.parametrize("b_layout", ["contiguous", "transposed", "strided"])
@pytest.mark.parametrize("a_layout", ["contiguous", "transposed", "strided"])
@pytest.mark.parametrize("shape", [(67, 131, 99), (33, 801, 300), (700, 35, 65), (49, 9001, 47)])
def test_gemm_rounds_both_operands_to_nearest(cpu, shape, a_layout, b_layout):
    rows, k, cols = shape
    a, b, c = make_normal(rows, k), make_normal(k, cols, seed=1), make_normal(rows, 1)
    y = cpu.gemm(
        copy_guarded(a, a_layout), copy_guarded(b, b_layout), c, beta=2, precision="bfloat16"
    )
    expected = round_to_bfloat16(a).astype(float) @ round_to_bfloat16(b) + 2 * c
    np.testing.assert_allclose(y, expected, atol=1e-5 * k**0.5)


@pytest.mark.parametrize("name", isa.available())
def test_float32_is_used_where_bfloat16_is_not_faster(name):
    backend = CpuBackend(name)
    shapes = [(16, 16, 16), (1, 300, 300), (300, 300, 4)]
    if backend.describe()["bfloat16 products"] == name:
        shapes.append((128, 128, 128))
    for rows, k, cols in shapes:
        a, b = make_normal(rows, k), make_normal(k, cols)
        np.testing.assert_array_equal(backend.gemm(a, b, precision="bfloat16"), backend.gemm(a, b))


@pytest.mark.parametrize("keys", [77, 601])
@pytest.mark.parametrize("kind", ["unmasked", "causal", "negative offset", "masked"])
def test_attention(cpu, kind, keys):
    q, dy = make_normal(4, 70, 65), make_normal(4, 70, 67)
    k, v = make_normal(2, keys, 65), make_normal(2, keys, 67)
    options = {"causal": True, "offset": keys - 70} if kind == "causal" else {}
    if kind == "negative offset":  # the first queries and the last keys are fully masked
        options = {"causal": True, "offset": -21}
        q[:, :21] = k[:, 49:] = v[:, 49:] = np.nan
    if kind == "masked":  # masked and unmasked keys or queries share packed lanes
        mask = options["mask"] = np.ones((70, keys), bool)
        mask[:, 5] = mask[:, 64:129] = mask[33] = False
        k[:, ~mask[0]] = v[:, ~mask[0]] = q[:, 33] = dy[:, 33] = np.nan

    def run(precision):
        grads = cpu.attention_grad(dy, q, k, v, precision=precision, **options)[:3]
        return cpu.attention(q, k, v, precision=precision, **options), *grads

    assert_has_bfloat16_error(run("bfloat16"), run("float32"))


@pytest.mark.parametrize(("batch", "width"), [(1, 256), (9, 77), (40, 128), (5, 330)])
def test_lstm(cpu, batch, width):
    lengths, dy = 40 - 3 * (np.arange(batch) % 9), make_normal(batch, 40, width)

    def run(precision):
        with bo.use_backend(cpu), bo.use_precision(precision), bo.Graph() as graph:
            x = bo.Tensor(make_normal(batch, 40, 4 * width), requires_grad=True)
            weight = bo.Tensor(make_normal(4 * width, width) / width**0.5, requires_grad=True)
            y = bo.lstm(x, weight, lengths=lengths)[0]
        graph.backward(y, dy)
        return y.data, x.grad, weight.grad

    assert_has_bfloat16_error(run("bfloat16"), run("float32"))


@pytest.mark.parametrize("hook", ["_gemm", "_addmm_batch", "_attention", "_lstm"])
def test_a_plugin_that_returns_self_from_at_precision_gets_bfloat16_calls(hook):
    calls = []

    def record_call(self, *arguments):
        calls.append(hook)
        return getattr(CpuBackend, hook)(self, *arguments)

    overrides = {hook: record_call, "_at_precision": lambda self, precision: self}
    backend, x = type("Plugin", (CpuBackend,), overrides)(), make_normal(96, 96)
    backend.gemm(x, x, precision="bfloat16")
    backend.addmm_batch(x, x, precision="bfloat16")
    backend.attention(x, x, x, precision="bfloat16")
    backend.lstm(make_normal(8, 3, 256), make_normal(256, 64), precision="bfloat16")
    assert calls == [hook]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_weight_prefetch_does_not_change_results(precision):
    be, rng = bo.get_backend("cpu"), np.random.default_rng(0)
    x, w = rng.standard_normal((2, 1536), np.float32), rng.standard_normal((1536, 570), np.float32)
    layers = [be.prepare_gemm(w, precision=precision) for _ in range(24)]  # larger than L3
    layers[0](x)
    from_cache = layers[0](x)
    np.testing.assert_allclose(from_cache, x.astype(np.float64) @ w, atol=2)
    for _ in range(3):
        for layer in layers:
            np.testing.assert_array_equal(layer(x), from_cache)
        del layers[5:7]  # so that the workers prefetch unmapped addresses
        be.empty_cache()
