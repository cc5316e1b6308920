"""One run of the benchmark or the sweep, from command-line options to saved results."""

import argparse
import shlex
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path
from typing import Any

from . import BACKENDOPS, machine
from .groups import Group
from .jobs import Job
from .libraries import COMPILED_PEERS, get_title, is_installed
from .report import format_all, list_problems
from .results import (
    FULL_RUN_PATHS,
    PARTIAL_JSON,
    PEER_TIMES_JSON,
    GroupResult,
    ResultRow,
    Results,
    load_peer_times,
    make_row_key,
    save_peer_times,
)
from .session import BenchmarkSession
from .thresholds import compute_speedup, select_peer
from .worker_process import WorkerProcess

_MAX_BACKGROUND_LOAD = 0.1  # a peer's barriers stall for milliseconds under contention


def _list_jobs(groups: list[Group]) -> list[Job]:
    return [x for group in groups for x in group.workloads if isinstance(x, Job)]


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.start_time = options, time.monotonic()
        self.initial_background_seconds = machine.get_background_cpu_seconds()
        command = shlex.join(["python", "-m", "peer_bench", *sys.argv[1:]])
        self.results = Results(
            command, str(date.today()), options.backend, machine.describe_machine()
        )
        self.results.commit = machine.get_commit()
        self.peers = [name for name in options.peers if is_installed(name)]
        self.stored_times = None
        if missing := [get_title(name) for name in options.peers if name not in self.peers]:
            self.results.notes.append(f"Not installed: {', '.join(missing)}.")
        self.results.for_tuning = options.quick or bool(options.stored)
        if options.stored:
            self.peers, self.stored_times = [], load_peer_times(options.stored)
            source = "earlier runs" if options.stored == PEER_TIMES_JSON else options.stored
            self.results.notes.append(
                f"**For tuning only.** Only backendops ran. The peers' times are from {source},"
                " and no result was cross-checked."
            )

    @contextmanager
    def open_session(self, threads: int) -> Iterator[BenchmarkSession]:
        """Yield a session at `threads` threads, measuring the hardware limits before and after."""
        options, results = self.options, self.results
        timing_options = options.rounds, options.seconds, options.compile_limit
        session = BenchmarkSession(self.peers, options.backend, threads, *timing_options)
        with closing(session):
            results.libraries = results.libraries or session.describe_libraries()
            get_limits = machine.load_limits if results.for_tuning else machine.measure_limits
            limits = results.limits[str(threads)] = get_limits(options.backend, threads)
            yield session
        if not results.for_tuning:
            results.limits[str(threads)] = machine.measure_limits(options.backend, threads, limits)

    def add_row(self, group_result: GroupResult, row: ResultRow) -> None:
        if self.stored_times is not None:
            stored_times = self.stored_times.get(make_row_key(self.results, row), {})
            row.values |= {
                name: stored_times[name] for name in self.options.peers if name in stored_times
            }
        group_result.rows.append(row)
        self._save_progress()
        if self.options.verbose:
            self._print_progress(row)

    def _save_progress(self) -> None:
        if self.options.markdown:
            path = self.options.json
            self.results.save(PARTIAL_JSON if path in FULL_RUN_PATHS else path)
            self.options.markdown.write_text("\n\n".join(format_all(self.results)) + "\n", "utf-8")

    def _print_progress(self, row: ResultRow) -> None:
        elapsed = f"{time.monotonic() - self.start_time:4.0f} s"
        speedup = f"{score:5.2f}x" if (score := compute_speedup(row)) else "     -"
        print(elapsed, speedup, row.name, *list_problems([row]), file=sys.stderr, flush=True)

    def measure_groups(self, groups: list[Group]) -> None:
        jobs = _list_jobs(groups)
        job_rows: dict[Job, ResultRow] = {}

        def measure_workload(group: Group, workload: Any) -> ResultRow:
            if not isinstance(workload, Job):
                return getattr(session, group.method)(workload)
            if workload not in job_rows:
                variants = [job for job in jobs if job.reference == workload.reference]
                job_rows.update(zip(variants, session.measure_jobs(variants), strict=True))
            return job_rows[workload]

        with self.open_session(self.options.threads) as session:
            for group in groups:
                group_result = GroupResult(group.name, group.section, group.title)
                self.results.groups.append(group_result)
                for workload in group.workloads:
                    self.add_row(group_result, measure_workload(group, workload))
                if self.options.markdown:
                    self._evaluate_groups(groups)
        self._evaluate_groups(groups)

    def _evaluate_groups(self, groups: list[Group]) -> None:
        """Evaluate the thresholds of those of `groups` that have been measured."""
        for group, group_result in zip(groups, self.results.groups, strict=False):
            limits, all_rows = self.results.limits, self.results.rows
            group_result.evaluations = [
                x.evaluate(group_result.rows, limits, all_rows)
                for x in group.thresholds
                if x.is_applicable(limits)
            ]
        self._save_progress()

    def warm_caches(self, groups: list[Group], session_count: int) -> None:
        """Fill the compilation caches, without timing anything."""
        options = self.options
        workloads = iter(
            [workload for x in groups if x.method == "measure_time" for workload in x.workloads]
        )

        jobs = iter(dict.fromkeys(job.reference for job in _list_jobs(groups)))

        def prepare_workloads(_: int) -> None:
            session = BenchmarkSession(self.peers, options.backend, options.threads, 0, 0, None)
            with closing(session):
                for workload in workloads:
                    self._print_progress(session.prepare(workload)[0])
                for job in jobs:
                    for name, peer_job in session.select_job_peers(job).items():
                        if name in COMPILED_PEERS:
                            with closing(
                                WorkerProcess(name, options.backend, options.threads)
                            ) as x:
                                x.request("prepare", peer_job)
                    self._print_progress(ResultRow(job.title, options.threads))

        with ThreadPoolExecutor(session_count) as pool:
            list(pool.map(prepare_workloads, range(session_count)))

    @contextmanager
    def save_on_exit(self) -> Iterator[None]:
        """Save the results on exit. An interrupted run never overwrites a full run's file."""
        try:
            yield
        except BaseException:
            if self.results.rows:
                path = self.options.json
                self._save(PARTIAL_JSON if path in FULL_RUN_PATHS else path)
            raise
        self._save(self.options.json)

    def _save(self, path: Path) -> None:
        if any(row.peers_use_float32 and row.precision == "bfloat16" for row in self.results.rows):
            self.results.notes.append(
                "With no bfloat16 instruction in use, every peer but llama.cpp ran those cases in"
                " float32."
            )
        elapsed = time.monotonic() - self.start_time
        background_seconds = machine.get_background_cpu_seconds() - self.initial_background_seconds
        background_load = max(0.0, background_seconds / elapsed)
        note = (
            f"The run took {elapsed:.0f} s,"
            f" with other processes on {background_load:.0%} of the cores."
        )
        if is_contended := background_load > _MAX_BACKGROUND_LOAD:
            note += " **That load makes these times unreliable.**"
            print(note, file=sys.stderr)
        self.results.notes.append(note)
        self.results.save(path)
        if self.peers and not is_contended:
            save_peer_times(self.results)

    def has_failed(self) -> bool:
        """Return whether backendops raised or matched no peer. A missed threshold is no failure.

        A single peer may mismatch: NumPy's long float32 sums have errors of several percent.
        """
        rows = self.results.rows
        return any(
            BACKENDOPS in row.failures or (row.mismatches and not select_peer(row)) for row in rows
        )
