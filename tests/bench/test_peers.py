"""Every peer's results match backendops', and the comparison detects a mismatch."""

import sys
from contextlib import closing

import numpy as np
import pytest

from asv_bench.workloads import TrainingStep
from backendops import bench
from backendops.bench import cases
from peer_bench import BACKENDOPS
from peer_bench.comparison import find_mismatch, sample_result
from peer_bench.libraries import is_installed
from peer_bench.pretrained_models import MiniLMInference, SmolLMGeneration
from peer_bench.session import BenchmarkSession
from peer_bench.sweep_cases import OPS, sample_cases
from peer_bench.workloads import BiLSTM, PreparedLayers, TorchCase

FORWARD = [case for case in cases.every_op(16, 32) if bench.exists(case)]
FORWARD += [
    cases.mul((4, 8)).with_layouts(a=x) for x in ("transposed", "strided", "sliced", "repeated")
]
FORWARD += [
    cases.rotary((2, 3, 4, 8), interleaved=True),
    cases.attention(1, 2, 12, 8, causal=True, window=3),
    cases.attention(1, 2, 12, 8, queries=1, is_float16=True),
]
WITH_BACKWARD = [
    backward_case
    for case in [*cases.every_op(16, 32), cases.add_layernorm((64, 64), dropout=0.1)]
    if bench.exists(backward_case := case.using(graph=True, backward=True))
]
WITH_BACKWARD += [
    TrainingStep("Transformer", 2, 4, 16, 8, 1),
    TrainingStep("LSTM", 2, 4, 8, 8, None),
]
WITH_BACKWARD += [BiLSTM(1, 3, 8), BiLSTM(3, 6, 8)]


@pytest.mark.skipif(sys.platform != "linux", reason="peer_bench requires Linux")
@pytest.mark.parametrize("peer", ["numpy", "ort", "torch", "jax"])
def test_peer_matches_on_every_op(peer, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compiles faster
    if not is_installed(peer):
        pytest.skip(f"needs {peer}")
    has_autodiff = peer in ("torch", "jax")
    workloads = [x for x in FORWARD if x.op != "adam"]
    if has_autodiff:  # a case with backward compares its result too
        workloads = [x for x in FORWARD if x.using(graph=True, backward=True) not in WITH_BACKWARD]
        workloads += WITH_BACKWARD
    workloads.append(PreparedLayers(cases.prepare_gemm(2, 2048, 4096, "relu")))  # two weights
    layer = cases.prepare_gemm(3, 130, 9, "gelu").with_layouts(b="transposed")
    if peer == "torch":
        gemm = cases.gemm(64, 64, 64, bias=True).using(graph=True, backward=True)
        workloads += [layer.with_precision("bfloat16"), gemm.with_precision("bfloat16")]
        workloads += [TorchCase.from_case(x) for x in (gemm, cases.apply_gemm(3, 8, 5))]
    workloads += [layer.with_precision("int8")] * (peer == "ort")
    unsupported = []
    with closing(BenchmarkSession([peer], "cpu", 1, 0, 0, None)) as session:
        for workload in workloads:
            row, workers = session.prepare(workload)
            assert (row.failures, row.mismatches) == ({}, {}), workload.name
            if [worker.name for worker in workers] != [BACKENDOPS, peer]:
                unsupported.append(workload.name)
    # PyTorch supports every workload. Other peers may lack a few ops.
    assert len(unsupported) <= (0 if peer == "torch" else len(workloads) // 10), unsupported


def test_model_error_metrics():
    expected, actual = np.array([[1.0, 0], [0, 1]]), np.array([[3.0, 4], [0, 2]])
    assert MiniLMInference(1, 2).compute_error(expected, actual) == pytest.approx(0.8)
    halves, quarters = np.log([[2.0, 2]]), np.log([[1.0, 3]])
    assert SmolLMGeneration(1, True).compute_error(halves, quarters) == pytest.approx(
        np.log(4 / 3) / 2
    )


VALUES = np.random.default_rng(0).normal(size=(64, 64))


@pytest.mark.parametrize(
    ("case", "peer_values", "expected"),
    [
        (cases.mul((64, 64)), VALUES * 1.02, "result 0 differs"),
        (cases.mul((64, 64)), VALUES.T, "result 0 differs"),
        (cases.mul((64, 64)), VALUES * np.nan, "result 0 differs"),
        (cases.mul((64, 64)), VALUES[1:], "shapes"),
        (cases.prepare_gemm(64, 64, 64).with_precision("int8"), VALUES * 1.1, "result 0 differs"),
        (cases.dropout((64, 64)), VALUES * 0.9, "result 0 differs"),
    ],
)
def test_mismatch_is_detected(case, peer_values, expected):
    assert find_mismatch([sample_result(VALUES)], [sample_result(VALUES)], case) is None
    assert find_mismatch([sample_result(VALUES)], [sample_result(peer_values)], case).startswith(
        expected
    )


def test_sweep_is_deterministic_and_covers_every_option():
    sampled = sample_cases(1, 600)
    assert sampled[:50] == sample_cases(1, 50) != sample_cases(2, 50)
    all_cases = [case for case, _ in sampled]
    assert {case.op for case in all_cases} == set(OPS) == {x.op for x in cases.every_op(16, 16)}
    assert len({(case.graph, case.backward, case.dtype) for case in all_cases}) == 6
    assert {x.layout for case in all_cases for x in case.operands} == set(bench.case.LAYOUTS)
    assert {case.precision for case in all_cases} == {"float32", "bfloat16", "int8"}
    assert {type(case) for case in all_cases} == {bench.Case, TorchCase}
    assert {"cu_seqlens", "dropout", "window"} < {x for case in all_cases for x in case.options}
    assert max(case.operands[1].shape[2] for case in all_cases if "cached" in case.name) > 4096
    assert {is_single_threaded for _, is_single_threaded in sampled} == {False, True}
    assert (
        min(case.bytes for case in all_cases)
        < 1 << 10
        < 1 << 27
        < max(case.bytes for case in all_cases)
    )
