"""The committed results: one JSON file for each processor, with each group's latest run."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

from .groups import CPU_GROUPS
from .job_groups import JOB_GROUPS
from .machine import ISA_VARIABLE
from .results import GroupResult, Results
from .sweep import DEFAULT_CASE_COUNT, SWEEP_GROUP

ALL_CPU_GROUPS = [*JOB_GROUPS, *CPU_GROUPS]
_ROW_COUNTS = {group.name: len(group.workloads) for group in ALL_CPU_GROUPS}
_ROW_COUNTS[SWEEP_GROUP] = DEFAULT_CASE_COUNT

Runs = list[Results]
"""The runs on one processor, oldest first. Each has its own commit, date, versions and limits."""


def load_publishable(path: Path) -> Results:
    """Load one run, and raise ValueError unless its groups can replace published ones."""
    results = Results.load(path)
    if results.for_tuning:
        raise ValueError(f"{path} is from a run with --quick or --stored, which is only for tuning")
    if results.backend != "cpu":
        raise ValueError(f"{path} is from the backend {results.backend!r}; expected 'cpu'")
    for group in results.groups:
        if group.name not in _ROW_COUNTS:
            raise ValueError(f"{path} has the unknown group {group.name!r}")
        if len(group.rows) < _ROW_COUNTS[group.name]:
            raise ValueError(
                f"{path} has {len(group.rows)} of the {_ROW_COUNTS[group.name]} cases"
                f" of the group {group.name!r}"
            )
        if group.name != SWEEP_GROUP and ISA_VARIABLE in results.machine["settings"]:
            raise ValueError(
                f"{path} is from a run with {ISA_VARIABLE}, which only a sweep may set"
            )
    return results


def merge_run(directory: Path, results: Results) -> Path:
    """Add `results` to its processor's file, replacing the same groups. Return the file's path."""
    name = "-".join(re.findall(r"[a-z0-9]+", results.machine["processor"].lower()))
    path = directory / f"{name}.json"
    # The output's path belongs to one machine.
    command = re.sub(r" --json[ =]('[^']*'|\S+)", "", results.command)
    groups = [replace(x, evaluations=[]) for x in results.groups]  # thresholds are not published
    results = replace(results, command=command, groups=groups)
    new_keys = {_get_key(results, group) for group in results.groups}
    runs = [
        replace(run, groups=[x for x in run.groups if _get_key(run, x) not in new_keys])
        for run in (_load_runs(path) if path.exists() else [])
    ]
    directory.mkdir(parents=True, exist_ok=True)
    data = [asdict(run) for run in [*runs, results] if run.groups]
    path.write_text(json.dumps(data, indent=1) + "\n")
    return path


def load_processors(directory: Path) -> list[Runs]:
    """Return each processor's runs. The processor with the latest run is first."""
    processors = [*map(_load_runs, sorted(directory.glob("*.json")))]
    return sorted(processors, key=lambda runs: runs[-1].date, reverse=True)


def select_sections(runs: Runs, sections: tuple[str, ...]) -> Runs:
    """Return the runs that have groups in `sections`, with only those, in definition order."""
    selected = [
        replace(run, groups=groups)
        for run in runs
        if (groups := [group for group in run.groups if group.section in sections])
    ]
    indices = {name: index for index, name in enumerate(_ROW_COUNTS)}
    return sorted(selected, key=lambda run: indices.get(run.groups[0].name, len(indices)))


def _get_key(results: Results, group: GroupResult) -> tuple[str, str | None]:
    return group.name, results.machine["settings"].get(ISA_VARIABLE)


def _load_runs(path: Path) -> Runs:
    return [Results.from_dict(data, path) for data in json.loads(path.read_text())]
