"""Threshold evaluation, on times with simple ratios."""

import pytest

from peer_bench import BACKENDOPS
from peer_bench.results import ResultRow
from peer_bench.thresholds import Threshold, compute_copy_fraction, compute_speedup

LIMITS = {"2": {"flops": 100, "copy": {"100": 400, "10000": 200}}}


def make_row(own_seconds, name="case", flops=0, **peers):
    return ResultRow(name, 2, {BACKENDOPS: own_seconds, **peers}, flops=flops)


def test_speedup_uses_the_fastest_matching_peer():
    case = make_row(2, torch=8, jax=6, numpy=1)
    case.mismatches["numpy"] = "result 0 differs"
    assert (
        compute_speedup(case),
        compute_speedup(case, "torch"),
        compute_speedup(case, allowance=1),
    ) == (3, 4, 6)


@pytest.mark.parametrize(
    ("threshold", "met", "measured", "misses"),
    [
        (Threshold("mean", 3.9), True, "4.00x", []),
        (Threshold("mean", 4.1), False, "4.00x", []),
        (Threshold("floor", 2), True, "worst 2.00x", []),
        (Threshold("floor", 3), False, "worst 2.00x, 1 of 2 missed", ["slow"]),
        (Threshold("floor", 3, peak_fraction=0.85), True, "worst 2.00x (at the limit)", []),
        (Threshold("floor", 3, peak_fraction=0.95), False, "worst 2.00x, 1 of 2 missed", ["slow"]),
        (Threshold("mean", 5, peak_fraction=0.85), False, "4.00x", []),
        (Threshold("seconds", 2), False, "worst 4 s, 1 of 2 missed", ["slow"]),
        (Threshold("floor", 1, "jax"), None, "-", []),
    ],
)
def test_evaluation(threshold, met, measured, misses):
    evaluation = threshold.evaluate(
        [make_row(1, "fast", torch=8), make_row(4, "slow", 360, torch=8)], LIMITS
    )
    assert (evaluation["met"], evaluation["measured"], evaluation["misses"]) == (
        met,
        measured,
        misses,
    )


def test_failed_case_leaves_the_threshold_undecided():
    rows = [make_row(1, torch=8), ResultRow("crashed", 2, {"torch": 1})]
    assert Threshold("mean", 2).evaluate(rows, LIMITS)["met"] is None


def test_copy_bandwidth_is_interpolated_by_working_set():
    assert compute_copy_fraction(
        ResultRow("case", 2, {BACKENDOPS: 10}, bytes=1000), LIMITS["2"]
    ) == pytest.approx(1 / 3)


INT8_ROW = ResultRow(
    "step, int8", 2, {BACKENDOPS: 2, "llama": 10}, flops=600, bytes=180, precision="int8"
)
INT8_ROW.errors = {BACKENDOPS: 0.5, "llama": 0.1}


@pytest.mark.parametrize(
    ("threshold", "met", "measured"),
    [
        (Threshold("floor", 4), True, "5.00x"),
        (Threshold("floor", 4, any_precision=True), False, "3.00x"),
        (Threshold("floor", 6, read_fraction=0.85), True, "5.00x (at the limit)"),
        (Threshold("floor", 6, read_fraction=0.95), False, "5.00x"),
        (Threshold("float32", 1.6), False, "1.50x"),
        (Threshold("mean", 6, peak_fraction=0.7), True, "5.00x (at the limit)"),
        (Threshold("mean", 6, peak_fraction=0.8), False, "5.00x"),
        (Threshold("KL", 0.4), False, "0.5"),
        (Threshold("cosine", 0.4), True, "0.50000"),
    ],
)
def test_evaluation_of_a_low_precision_workload(threshold, met, measured):
    limits = {"2": LIMITS["2"] | {"int8": 400, "read": 100}}
    all_rows = [make_row(3, "step", llama=6), make_row(1, "another step", llama=1), INT8_ROW]
    evaluation = threshold.evaluate([INT8_ROW], limits, all_rows)
    assert (evaluation["met"], evaluation["measured"]) == (met, measured)


@pytest.mark.parametrize(
    ("threshold", "met", "measured"),
    [
        (Threshold("floor", 5, "stock"), True, "6.00x"),
        (Threshold("memory", 0.5, "stock"), True, "40%"),
        (Threshold("memory", 0.3, "stock"), False, "40%"),
        (Threshold("memory", 0.5, "tuned"), None, "-"),
        (Threshold("bytes", 3 << 20), False, "4 MiB"),
    ],
)
def test_evaluation_of_a_job(threshold, met, measured):
    row = make_row(1, stock=6)
    row.peak_bytes = {BACKENDOPS: 4 << 20, "stock": 10 << 20}
    evaluation = threshold.evaluate([row], LIMITS)
    assert (evaluation["met"], evaluation["measured"]) == (met, measured)


@pytest.mark.parametrize(
    ("int8_peak", "expected"), [(0, [True, False, True]), (400, [True, True, False])]
)
def test_threshold_applies_by_instruction(int8_peak, expected):
    limits = {"2": LIMITS["2"] | {"int8": int8_peak}}
    conditions = {}, {"with_dot_product": "int8"}, {"without_dot_product": "int8"}
    assert [Threshold("floor", 1, **x).is_applicable(limits) for x in conditions] == expected
