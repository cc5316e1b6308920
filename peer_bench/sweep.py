"""The `sweep` command: benchmarks random cases, and ranks them."""

from asv_bench.workloads import append_precision
from backendops.bench import Case

from . import report
from .libraries import LIBRARIES, TENSOR_PEERS, is_installed
from .results import GroupResult, ResultRow, Results
from .run import Run
from .sweep_cases import MATMUL_OPS, sample_cases
from .thresholds import Threshold, compute_speedup
from .workloads import TorchCase

DEFAULT_CASE_COUNT = 300
SWEEP_GROUP = "sweep"
MIN_SPEEDUP = Threshold("floor", 0.9, allowance=3e-6)
MEAN_SPEEDUP = Threshold("mean", 2)
INTERFACES = "Backend", "graph", "backendops.torch"


def is_large_matmul(case: Case) -> bool:
    """Return whether M, N and K all exceed 32, where any library can approach the FMA peak."""
    return case.op in MATMUL_OPS and min(*case.operands[0].shape[-2:], case.result_shape[-1]) > 32


def run_sweep(run: Run) -> None:
    options, results = run.options, run.results
    has_torch = is_installed("torch") and any(name in TENSOR_PEERS for name in options.peers)
    sampled = [
        (case, 1 if is_single_threaded else options.threads)
        for case, is_single_threaded in sample_cases(options.seed, options.cases)
        if options.match in case.name and (has_torch or not isinstance(case, TorchCase))
    ]
    if not sampled:
        raise ValueError(f"no case has {options.match!r} in its name")
    results.notes.append(f"Seed {options.seed}, {len(sampled)} cases.")
    if not has_torch:
        results.notes.append("backendops.torch was excluded, as PyTorch is not among the peers.")
    if "compile" not in options.peers:
        results.notes.append("torch.compile was excluded: it compiles for seconds per case.")
    peer_precisions = {"float32"}.union(*(LIBRARIES[name].precisions for name in options.peers))
    for precision in sorted({case.precision for case, _ in sampled} - peer_precisions):
        results.notes.append(f"No peer has {precision}, so peers ran those cases in float32.")
    group_result = GroupResult(SWEEP_GROUP, SWEEP_GROUP, "Random cases")
    results.groups.append(group_result)
    # A process runs on either our thread pool or PyTorch's, as a user's program does.
    sessions: dict[tuple[bool, int], list[Case]] = {}
    for case, threads in sampled:
        sessions.setdefault((not isinstance(case, TorchCase), threads), []).append(case)
    mean_rows: list[ResultRow] = []
    for (_, threads), session_cases in sorted(sessions.items(), reverse=True):
        with run.open_session(threads) as session:
            for case in session_cases:
                # No peer differentiates through int8 weights.
                is_int8_layer = (case.op, case.precision) == ("apply_gemm", "int8")
                peers_use_float32 = is_int8_layer or case.precision not in peer_precisions
                row = session.measure_time(case, peers_use_float32)
                run.add_row(group_result, row)
                if case.precision == "float32" and not is_large_matmul(case):
                    mean_rows.append(row)
    mean = MEAN_SPEEDUP.evaluate(mean_rows, results.limits)
    mean["threshold"] += ", without large or low-precision GEMMs"
    group_result.evaluations = [MIN_SPEEDUP.evaluate(group_result.rows, results.limits), mean]


def get_interface(row: ResultRow) -> str:
    words = row.name.split()
    return "backendops.torch" if "torch" in words else "graph" if "graph" in words else "Backend"


def format_interfaces(results: Results) -> str:
    """Return a table with one line for each interface."""
    rows = {
        name: [row for row in results.rows if get_interface(row) == name] for name in INTERFACES
    }
    return report.format_speedup_summary("Interface", rows)


def format_details(results: Results, row_count: int) -> str:
    """Return the run's setup, its `row_count` worst cases, and each op's speedups."""
    ranked = sorted(
        results.rows, key=lambda row: compute_speedup(row, None, MIN_SPEEDUP.allowance) or 0
    )
    by_op: dict[str, list[ResultRow]] = {}
    for row in sorted(results.rows, key=lambda row: row.name):
        by_op.setdefault(append_precision(row.name.split()[0], row.precision), []).append(row)
    parts = [
        report.format_setup(results),
        "The worst cases, ranked after subtracting 3 us of call overhead from our times:",
        report.format_rows(results, ranked[:row_count]),
        *report.list_problems(ranked[row_count:]),
        report.format_speedup_summary("Op", by_op),
    ]
    return "\n\n".join(parts)
