"""Generates regions of the README, performance.md and results.md from the published results."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from backendops.bench.timing import format_seconds

from . import BACKENDOPS, report
from .groups import CPU_GROUPS
from .jobs import ACCELERATE, INTERFACE_SEPARATOR
from .libraries import JOB_PEERS, PEERS, get_title
from .published import Runs, select_sections
from .results import GroupResult, ResultRow, Results
from .sweep import SWEEP_GROUP, format_details, format_interfaces
from .thresholds import (
    compute_speedup,
    format_error,
    format_mebibytes,
    format_peer_title,
    get_peer_precision,
    select_peer,
)

_FINE_TUNING_SECTIONS, _INFERENCE_SECTIONS = ("lora", "classifier"), ("generate", "encode")
_JOB_SECTIONS = *_FINE_TUNING_SECTIONS, *_INFERENCE_SECTIONS
MODEL_SECTIONS = *_JOB_SECTIONS, "smollm", "minilm", "train"
_TABLE_SECTIONS = tuple(dict.fromkeys(group.section for group in CPU_GROUPS))

Regions = dict[str, str]
"""The text of each region. It is empty if no processor has results for the region."""


def list_compared_rows(group: GroupResult) -> list[ResultRow]:
    """Return the rows whose time was compared with a peer's."""
    return [row for row in group.rows if row.unit == "seconds" and select_peer(row) in PEERS]


def is_model_group(group: GroupResult) -> bool:
    return group.section in MODEL_SECTIONS and group.name != "train-bilstm"  # a single layer


def list_model_rows(runs: Runs) -> list[ResultRow]:
    groups = [group for run in runs for group in run.groups if is_model_group(group)]
    groups.sort(key=lambda group: MODEL_SECTIONS.index(group.section))
    return [row for group in groups for row in list_compared_rows(group)]


def list_op_groups(runs: Runs) -> list[GroupResult]:
    groups = [group for run in select_sections(runs, _TABLE_SECTIONS) for group in run.groups]
    return [group for group in groups if list_compared_rows(group) and not is_model_group(group)]


def get_short_name(row: ResultRow) -> str:
    return row.base_name.partition(", batch")[0]


def format_provenance(runs: Runs) -> str:
    """Return one sentence with the processor, and each run's thread count, date and commit."""
    details = dict.fromkeys(
        f"{max(map(int, run.limits))} cores on {run.date}, at commit {run.commit}" for run in runs
    )
    return f"{runs[0].machine['processor']}: {'; '.join(details)}."


def _format_speedup(row: ResultRow, peer_name: str | None = None) -> str:
    if (speedup := compute_speedup(row, peer_name)) is None:
        return "-"
    return f"**{speedup:.2f}x, slower**" if speedup < 1 else f"{speedup:.2f}x"


def _format_measurements(row: ResultRow, name: str) -> list[str]:
    error = format_error(row.metric, row.errors[name]) if name in row.errors else ""
    return [format_seconds(row.values[name]), format_mebibytes(row.peak_bytes[name]), error]


def _format_jobs(runs: Runs) -> str:
    """Return a table with one line for each implementation of each job."""
    lines = []
    for run in runs:
        for title, variants in groupby(run.rows, lambda x: x.name.split(INTERFACE_SEPARATOR)[0]):
            rows = list(variants)
            peer_rows = {name: row for row in rows for name in JOB_PEERS if name in row.values}
            job_lines = [
                [get_title(x), get_peer_precision(row, x), *_format_measurements(row, x), "", ""]
                for x, row in peer_rows.items()
            ]
            job_lines += [
                [
                    f"**{row.base_name.split(INTERFACE_SEPARATOR)[1]}**",
                    row.precision,
                    *_format_measurements(row, BACKENDOPS),
                    _format_speedup(row, "stock"),
                    _format_speedup(row) if len(peer_rows) > 1 else "",
                ]
                for row in rows
                if BACKENDOPS in row.values
            ]
            lines += [[title * (index == 0), *line] for index, line in enumerate(job_lines)]
    header = ["Job", "Implementation", "Precision", "Time", "Peak memory", "Error"]
    header += ["Over stock", "Over tuned"]
    if not any(line[-1] for line in lines):
        header, lines = header[:-1], [line[:-1] for line in lines]
    problems = report.list_problems([row for run in runs for row in run.rows])
    return "\n\n".join([report.format_table(header, lines, 3), *problems])


def _format_models(runs: Runs) -> str:
    lines = [
        (
            get_short_name(row),
            row.precision,
            report.format_value(row, BACKENDOPS),
            f"{format_peer_title(row)}, {report.format_value(row, select_peer(row))}",
            _format_speedup(row),
        )
        for row in list_model_rows(runs)
    ]
    header = "Workload", "Precision", "backendops", "Fastest peer", "Ratio"
    return report.format_table(header, lines, 4) if lines else ""


def _format_headline(runs: Runs) -> str:
    """Return each job's speedups through `accelerate` over the stock script, by precision."""
    speedups: dict[str, dict[str, str]] = {}
    for row in (row for run in runs for row in run.rows):
        title, interface = row.base_name.split(INTERFACE_SEPARATOR)
        if interface == ACCELERATE:
            speedups.setdefault(title, {})[row.precision] = _format_speedup(row, "stock")
    precisions = "float32", "int8"
    lines = [(title, *(x.get(name, "") for name in precisions)) for title, x in speedups.items()]
    return report.format_table(
        ("Speedup of `accelerate` over the usual script", *precisions), lines
    )


def _format_ops(runs: Runs) -> str:
    rows = {group.title: list_compared_rows(group) for group in list_op_groups(runs)}
    return report.format_speedup_summary("Workload", rows)


def _format_sweeps(sweeps: Runs, format_sweep: Callable[[Results], str]) -> str:
    return "\n\n".join(
        f"With the `{x.libraries[BACKENDOPS]['instruction set']}` kernels:\n\n{format_sweep(x)}"
        for x in sweeps
    )


def _format_tables(runs: Runs) -> str:
    return "\n\n".join(report.format_rows(run, run.rows) for run in runs)


def _format_region(
    processors: list[Runs], sections: tuple[str, ...], format_runs: Callable[[Runs], str]
) -> str:
    return "\n\n".join(
        f"{format_provenance(runs)}\n\n{text}"
        for all_runs in processors
        if (runs := select_sections(all_runs, sections)) and (text := format_runs(runs))
    )


def _format_performance_regions(processors: list[Runs]) -> Regions:
    regions = {
        "fine-tuning": (_FINE_TUNING_SECTIONS, _format_jobs),
        "inference": (_INFERENCE_SECTIONS, _format_jobs),
        **{name: ((name,), _format_models) for name in ("smollm", "minilm", "train")},
        "memory": (("memory",), _format_tables),
        "ops": (tuple(x for x in _TABLE_SECTIONS if x not in ("smollm", "minilm")), _format_ops),
        "sweeps": ((SWEEP_GROUP,), partial(_format_sweeps, format_sweep=format_interfaces)),
    }
    return {name: _format_region(processors, *arguments) for name, arguments in regions.items()}


def _format_results_regions(processors: list[Runs]) -> Regions:
    setups = (
        f"### {run.date}, commit {run.commit}\n\n{report.format_setup(run)}"
        for runs in processors
        for run in runs
        if run.groups[0].name != SWEEP_GROUP  # a sweep's details have its setup
    )
    format_sweeps = partial(_format_sweeps, format_sweep=partial(format_details, row_count=10))
    sections = [name for name in _TABLE_SECTIONS if name != "memory"]
    return {
        **{name: _format_region(processors, (name,), _format_tables) for name in sections},
        "sweeps": _format_region(processors, (SWEEP_GROUP,), format_sweeps),
        "runs": "\n\n".join(setups),
    }


def select_headline_runs(processors: list[Runs]) -> Runs:
    """Return the runs of the README's table and chart: the latest processor's with whole jobs."""
    return next((runs for runs in processors if select_sections(runs, _JOB_SECTIONS)), [])


def format_pages(processors: list[Runs]) -> dict[str, Regions]:
    """Return the regions of each page, by its path from the docs directory."""
    headline = _format_region([select_headline_runs(processors)], _JOB_SECTIONS, _format_headline)
    return {
        "../README.md": {"headline": headline},
        "performance.md": _format_performance_regions(processors),
        "results.md": _format_results_regions(processors),
    }
