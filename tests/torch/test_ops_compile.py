"""`backendops.torch`'s ops under `torch.library.opcheck` and `torch.compile`."""

# ruff: noqa: E402 - the module is skipped without PyTorch

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close

import backendops as bo
import backendops.torch as bt
from tests.torch.op_cases import (
    CASES,
    DROPOUT_CASES,
    CallRecorder,
    RecordingBackend,
    compute_results_and_grads,
    flatten_results,
)

ALL_CASES = CASES | DROPOUT_CASES
# For each registered op, the case with the most options.
SELECTED_NAMES = [
    "add", "mul", "mul_mul_add", "gelu", "glu", "softmax", "embedding", "rotary", "add_layernorm",
    "add_rmsnorm dropout", "gemm transposed", "addmm_batch", "apply_gemm gelu", "attention grouped",
    "cross_entropy", "linear_cross_entropy", "lstm_cell", "lstm options", "dropout", "gemm gelu",
]  # fmt: skip
# Tracing with symbolic shapes is slow, so only the ops whose fakes compute the most do it.
DYNAMIC_SHAPE_NAMES = ["gemm transposed", "attention grouped", "lstm options"]


def compile_function(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("name", SELECTED_NAMES)
def test_opcheck_passes(name):
    case = ALL_CASES[name]
    with CallRecorder() as recorder:
        case.function(*case.create_operands())
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if name in DYNAMIC_SHAPE_NAMES:
        checks.append("test_aot_dispatch_dynamic")
    outcomes = torch.library.opcheck(*recorder.calls[0], test_utils=checks)
    assert outcomes == dict.fromkeys(checks, "SUCCESS")


def test_every_function_compiles_into_one_graph():
    cases = [ALL_CASES[name] for name in [*SELECTED_NAMES, "mul number", "attention offsets"]]
    operands = [x for case in cases for x in case.create_operands()]

    def call_every_function(*operands):
        results, start = [], 0
        for case in cases:
            results += flatten_results(case.function(*operands[start : start + len(case.shapes)]))
            start += len(case.shapes)
        return results

    torch.manual_seed(0)
    actual = compute_results_and_grads(compile_function(call_every_function), operands)
    torch.manual_seed(0)
    assert_close(actual, compute_results_and_grads(call_every_function, operands))


def test_a_compiled_function_follows_use_precision():
    function, x = compile_function(bt.gemm), torch.randn(3, 3, requires_grad=True)
    for precision, call_count in ("bfloat16", 3), ("float32", 0), ("bfloat16", 3):
        with bo.use_backend(RecordingBackend()) as backend:
            with bo.use_precision(precision):
                y = function(x, x)
            y.sum().backward()
        assert backend.precisions == [precision] * call_count


def test_autocast_inside_a_compiled_function_ends_with_its_block():
    def multiply_twice(x):
        with torch.autocast("cpu"):
            y = bt.gemm(x, x)
        return bt.gemm(y, x)

    with bo.use_backend(RecordingBackend()) as backend:
        compile_function(multiply_twice)(torch.randn(3, 3))
    assert backend.precisions == ["bfloat16"]


def test_a_compiled_function_uses_the_layer_that_it_is_given():
    function, x = compile_function(bt.apply_gemm), torch.randn(2, 3)
    for weight in torch.randn(2, 3, 4):
        assert_close(function(bt.prepare_gemm(weight), x), x @ weight)


def test_an_unknown_layer_handle_raises():
    with pytest.raises(RuntimeError, match="hold a reference to the layer"):
        torch.ops.backendops.apply_gemm(torch.ones(3), 1, False)


def test_a_growing_kv_cache_compiles_once():
    def attend(q, cache):
        return bt.attention(q, cache, cache, causal=True, offset=cache.shape[-2] - 1)

    q, function = torch.randn(2, 1, 4), compile_function(attend, dynamic=True)
    function(q, torch.randn(2, 5, 4))
    cache = torch.randn(2, 7, 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(function(q, cache), (q @ cache.mT / 2).softmax(-1) @ cache)
