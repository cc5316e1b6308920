"""Formats results as Markdown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from backendops.bench.timing import format_rate, format_seconds

from . import BACKENDOPS
from .libraries import LIBRARIES, get_title
from .results import ResultRow, Results
from .thresholds import (
    compute_copy_fraction,
    compute_peak_fraction,
    compute_read_fraction,
    compute_speedup,
    format_error,
    format_mebibytes,
    format_peer_title,
    select_peer,
)

_STATUS_LABELS = {True: "met", False: "**missed**", None: "not compared in full"}


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> str:
    """Return a padded Markdown table. Columns after the first `text_columns` are right-aligned."""
    lines = [list(header), *map(list, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (n - 1) + "-:"[i >= text_columns] for i, n in enumerate(widths)])
    pads = [str.ljust] * text_columns + [str.rjust] * (len(widths) - text_columns)
    return "\n".join(
        "| " + " | ".join(pad(x, n) for pad, x, n in zip(pads, line, widths, strict=True)) + " |"
        for line in lines
    )


def format_details(properties: dict[str, object]) -> str:
    """Format a library's details in parentheses, to follow its name and version."""
    details = ", ".join(f"{key} {value}" for key, value in properties.items() if key != "version")
    return f" ({details})" if details else ""


def format_setup(results: Results) -> str:
    machine, libraries = results.machine, []
    for name, properties in results.libraries.items():
        libraries.append(f"{get_title(name)} {properties['version']}{format_details(properties)}")
    lines = [
        f"Command: `{results.command}`, on {results.date}, with the `{results.backend}` backend.",
        f"Machine: {machine['cores']} cores of {machine['processor']}, {machine['system']},"
        f" Python {machine['python']}.",
        f"Libraries: {'; '.join(libraries)}.",
    ]
    for threads, limits in results.limits.items():
        rates = [rate / 1e9 for rate in limits["copy"].values()]
        text = f"copy {rates[-1]:.0f} GB/s from memory"
        if limits["flops"]:
            text += f" and up to {max(rates):.0f} GB/s in cache"
            text += f"; FMA peak {limits['flops'] / 1e9:.0f} GFLOP/s"
        for name in filter(limits.get, ("bfloat16", "int8")):
            text += f"; {name} peak {limits[name] / 1e9:.0f} GFLOP/s"
        if "read" in limits:
            text += f"; read {limits['read'] / 1e9:.0f} GB/s from memory"
        lines.append(f"Limits with {threads} thread{'s' * (threads != '1')}: {text}.")
    if settings := machine["settings"]:
        lines.append(f"Settings: {', '.join(f'`{k}={v}`' for k, v in settings.items())}.")
    return "\n".join(f"- {line}" for line in lines + results.notes)


def format_evaluations(results: Results) -> str:
    rows = [
        (
            group.title,
            evaluation["threshold"],
            evaluation["measured"],
            _STATUS_LABELS[evaluation["met"]],
        )
        for group in results.groups
        for evaluation in group.evaluations
    ]
    return format_table(("Workload", "Threshold", "Measured", "Status"), rows, text_columns=4)


def format_sections(results: Results) -> dict[str, str]:
    rows: dict[str, list[ResultRow]] = {}
    for group in results.groups:
        rows.setdefault(group.section, []).extend(group.rows)
    return {
        name: format_rows(results, section_rows)
        for name, section_rows in rows.items()
        if section_rows
    }


def format_rows(results: Results, rows: list[ResultRow]) -> str:
    """Return a table of each library's value, with the fastest peer in bold and misses marked."""
    present = dict.fromkeys(name for row in rows for name in row.values)
    names = [x for x in LIBRARIES if x in present] + [x for x in present if x not in LIBRARIES]
    missed = {
        x
        for group in results.groups
        for evaluation in group.evaluations
        for x in evaluation["misses"]
    }
    header = ["Case", *map(get_title, names), "Ratio"]
    show_limits = any(row.flops or row.bytes for row in rows)
    lines = []
    for row in rows:
        label = row.name + ", 1 thread" * (row.threads == 1 and len(results.limits) > 1)
        speedup = f"{ratio:.2f}x" if (ratio := compute_speedup(row)) else "-"
        cells = [
            format_value(row, name, bold=name == select_peer(row) and name in LIBRARIES)
            for name in names
        ]
        lines.append([label, *cells, speedup + " (miss)" * (row.name in missed)])
        lines[-1] += _format_throughput(results, row) if show_limits else []
    header += ["Our rate", "Of the limit"] * show_limits
    return "\n\n".join([format_table(header, lines), *list_problems(rows)])


def list_problems(rows: list[ResultRow]) -> list[str]:
    return [
        f"{get_title(name)} {verb} {row.name}: {reason}."
        for row in rows
        for verb, reasons in (("failed on", row.failures), ("does not match on", row.mismatches))
        for name, reason in reasons.items()
    ]


def format_value(row: ResultRow, name: str, bold: bool = False) -> str:
    """Format a library's time or memory, with its error and peak memory if those were measured."""
    if (value := row.values.get(name)) is None:
        return "-"
    text = format_seconds(value) if row.unit == "seconds" else format_mebibytes(value)
    error = f" ({format_error(row.metric, row.errors[name])})" if name in row.errors else ""
    memory = f", {format_mebibytes(row.peak_bytes[name])}" if name in row.peak_bytes else ""
    return (f"**{text}**" if bold else text) + error + memory


def _format_throughput(results: Results, row: ResultRow) -> list[str]:
    """Return our throughput, and its fraction of the compute or bandwidth limit nearest to it."""
    if BACKENDOPS not in row.values or not (row.flops or row.bytes):
        return ["-", "-"]
    limits = results.limits[str(row.threads)]
    bandwidth_name, compute_fraction = (
        ("read", compute_read_fraction) if row.is_read_bound else ("copy", compute_copy_fraction)
    )
    peak_fraction = compute_peak_fraction(row, limits)
    bandwidth_fraction = compute_fraction(row, limits)
    seconds = row.values[BACKENDOPS]
    if row.flops and not peak_fraction:
        return [format_rate(seconds, row.flops, 0), "-"]
    if peak_fraction > bandwidth_fraction:
        instruction = "FMA" if row.precision == "float32" else row.precision
        return [format_rate(seconds, row.flops, 0), f"{peak_fraction:.0%} {instruction}"]
    return [format_rate(seconds, 0, row.bytes), f"{bandwidth_fraction:.0%} {bandwidth_name}"]


def format_speedup_summary(heading: str, named_rows: dict[str, list[ResultRow]]) -> str:
    """Return a table with one line for each list of rows, or "" if no row has a peer."""
    lines = []
    for name, all_rows in named_rows.items():
        if not (rows := [row for row in all_rows if select_peer(row)]):
            continue
        speedups, worst = [*map(compute_speedup, rows)], min(rows, key=compute_speedup)
        lines.append(
            (
                name,
                f"{geometric_mean(speedups):.2f}x",
                f"{min(speedups):.2f}x {format_peer_title(worst)}",
                f"{sum(x < 1 for x in speedups)} of {len(rows)}",
            )
        )
    header = heading, "Geometric mean", "Worst", "Cases where we are slower"
    return format_table(header, lines) if lines else ""


def format_ranking(results: Results) -> str:
    """Return one table of all rows, in ascending order of speedup."""
    return format_rows(results, sorted(results.rows, key=lambda row: compute_speedup(row) or 0))


def format_all(results: Results) -> list[str]:
    return [format_setup(results), *format_sections(results).values(), format_evaluations(results)]


def rewrite_regions(page: Path, regions: dict[str, str]) -> None:
    """Replace the text from `<!-- generated:NAME -->` to `<!-- /generated -->` in `page`."""
    pattern = re.compile(r"<!-- generated:([\w-]+) -->.*?<!-- /generated -->", re.DOTALL)
    old_text = page.read_text(encoding="utf-8")
    if sorted(names := pattern.findall(old_text)) != sorted(regions):
        raise ValueError(f"{page} has the generated regions {names}; expected {list(regions)}")

    def format_region(match: re.Match[str]) -> str:
        return f"<!-- generated:{match[1]} -->\n\n{regions[match[1]]}\n\n<!-- /generated -->"

    page.write_text(pattern.sub(format_region, old_text), encoding="utf-8")
