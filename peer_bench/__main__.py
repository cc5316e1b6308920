"""Benchmark backendops against the installed peers. docs/benchmarking.md describes the method.

Other commands, each with its own --help: sweep, threads, docs, accuracy.
"""

import argparse
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from . import CACHE_DIRECTORY, ROOT, machine, pages, published, report
from .gpu_groups import GPU_GROUPS
from .groups import Group
from .jobs import Job
from .libraries import (
    AVX2_PEERS,
    CPU_PEERS,
    GPU_PEERS,
    JOB_PEERS,
    PEERS,
    QUICK_PEERS,
    SWEEP_PEERS,
    get_title,
    is_installed,
)
from .published import ALL_CPU_GROUPS
from .results import AVX2_JSON, BENCHMARK_JSON, PARTIAL_JSON, PEER_TIMES_JSON, SWEEP_JSON
from .run import Run
from .sweep import DEFAULT_CASE_COUNT, format_details, format_interfaces, run_sweep
from .thread_scaling import format_scaling, measure_scaling
from .worker_process import WorkerError
from .workloads import TorchCase

DOCS_DIRECTORY = ROOT / "docs"


def run_benchmark_command(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    names = ", ".join(group.name for group in ALL_CPU_GROUPS)
    parser.add_argument(
        "groups", nargs="*", help=f"group names, or their prefixes before a hyphen, from: {names}"
    )
    warm_help = "only fill the compilation caches, with N parallel sessions"
    parser.add_argument(
        "--warm", type=_parse_positive_integer, nargs="?", const=1, metavar="N", help=warm_help
    )
    parser.add_argument("--rank", action="store_true", help="one table, lowest ratio first")
    options = _parse_run_options(parser, arguments, BENCHMARK_JSON, rounds=9, seconds=0.04)
    if options.peers is None:
        options.peers = GPU_PEERS if options.backend == "gpu" else CPU_PEERS
        if options.quick and not options.stored:
            options.peers = [name for name in options.peers if name in QUICK_PEERS]
    groups = GPU_GROUPS if options.backend == "gpu" else ALL_CPU_GROUPS
    if unknown := [x for x in options.groups if not any(_has_prefix(group, x) for group in groups)]:
        names = ", ".join(group.name for group in groups)
        parser.error(f"unknown group {unknown[0]!r}; choose from {names}")
    groups = [
        replace(
            group,
            workloads=[
                x
                for x in group.workloads
                if options.match in getattr(x, "name", group.title)
                and (is_installed("torch") or not isinstance(x, TorchCase))
            ],
        )
        for group in groups
        if not options.groups or any(_has_prefix(group, x) for x in options.groups)
    ]
    groups = [group for group in groups if group.workloads]
    if not groups:
        parser.error(f"no case has {options.match!r} in its name")
    # JOB_PEERS run whole jobs, and the other peers run everything else.
    is_job = {isinstance(x, Job) for group in groups for x in group.workloads}
    options.peers = [name for name in options.peers if (name in JOB_PEERS) in is_job]
    run = Run(options)
    if options.warm:
        run.warm_caches(groups, options.warm)
        return 0
    with run.save_on_exit():
        run.measure_groups(groups)
    if options.rank:
        print(
            report.format_ranking(run.results), report.format_evaluations(run.results), sep="\n\n"
        )
    else:
        print(*report.format_all(run.results), sep="\n\n")
    return run.has_failed()


def _has_prefix(group: Group, prefix: str) -> bool:
    return f"{group.name}-".startswith(f"{prefix}-")


def run_sweep_command(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Benchmark randomly sampled cases, and rank them by their speedup over the fastest peer."""
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(2)))
    parser.add_argument("--cases", type=_parse_positive_integer, default=DEFAULT_CASE_COUNT)
    parser.add_argument(
        "--show", type=_parse_positive_integer, default=40, help="number of worst cases to list"
    )
    parser.add_argument("--avx2", action="store_true", help="restrict every library to AVX2")
    options = _parse_run_options(parser, arguments, SWEEP_JSON, rounds=5, seconds=0.025)
    if options.backend == "gpu":
        parser.error("the sweep is for backends that run on the CPU")
    options.peers = options.peers or SWEEP_PEERS
    excluded = [name for name in options.peers if options.avx2 and name not in AVX2_PEERS]
    options.peers = [name for name in options.peers if name not in excluded]
    if options.avx2:
        machine.restrict_to_avx2()
        options.json = AVX2_JSON if options.json == SWEEP_JSON else options.json
    run = Run(options)
    run.results.notes += [
        f"{get_title(x)} was excluded: it has no AVX2-only mode." for x in excluded
    ]
    with run.save_on_exit():
        run_sweep(run)
    print(format_details(run.results, options.show), format_interfaces(run.results), sep="\n\n")
    print(f"\n{report.format_evaluations(run.results)}")
    return run.has_failed()


def run_threads_command(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Time a few large workloads at 1, 2, 4, ... threads, up to --threads."""
    path = CACHE_DIRECTORY / "threads.json"
    options = _parse_run_options(parser, arguments, path, rounds=5, seconds=0.04)
    if options.backend == "gpu":
        parser.error("thread scaling is for backends that run on the CPU")
    options.peers = options.peers or ["torch"]
    run = Run(options)
    with run.save_on_exit():
        measure_scaling(run)
    print(format_scaling(run.results))
    return run.has_failed()


def run_accuracy_command(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Measure each op's float32 error and PyTorch's. Fails if their ratio exceeds 2."""
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--page", type=Path, default=DOCS_DIRECTORY / "accuracy.md")
    parser.add_argument("--match", default="", help="print only cases with this in their names")
    options = parser.parse_args(arguments)
    from .accuracy import measure_all  # imports PyTorch

    text, failed = measure_all(options.backend, options.match)
    print(text)
    if not options.match and options.backend == "cpu":
        report.rewrite_regions(options.page, {"accuracy": text})
    return failed


def run_docs_command(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Merge runs into the committed results, and regenerate the pages and the chart from those."""
    parser.add_argument("runs", type=Path, nargs="*", metavar="JSON", help="the runs to merge")
    parser.add_argument("--docs-directory", type=Path, default=DOCS_DIRECTORY)
    options = parser.parse_args(arguments)
    directory = options.docs_directory
    for results in [*map(published.load_publishable, options.runs)]:
        print(f"Wrote {published.merge_run(directory / 'results', results)}")
    if not (processors := published.load_processors(directory / "results")):
        raise ValueError(f"{directory / 'results'} has no results; pass a run's JSON file")
    for name, regions in pages.format_pages(processors).items():
        report.rewrite_regions(directory / name, regions)
        print(f"Wrote {(directory / name).resolve()}")
    if runs := pages.select_headline_runs(processors):
        from .chart import render_chart  # only this command needs Matplotlib

        (directory / "speedups.svg").write_text(render_chart(runs), encoding="utf-8")
        print(f"Wrote {directory / 'speedups.svg'}")
    return 0


def _parse_run_options(
    parser: argparse.ArgumentParser,
    arguments: list[str],
    default_path: Path,
    rounds: int,
    seconds: float,
) -> argparse.Namespace:
    add_argument, core_count = parser.add_argument, len(os.sched_getaffinity(0))
    add_argument("--peers", type=_parse_peers, help=f"some of {','.join(PEERS)}")
    add_argument(
        "--backend", default="cpu", help="gpu also moves PyTorch to CUDA and selects the GPU groups"
    )
    add_argument("--match", default="", help="only the cases with this in their names")
    add_argument(
        "--stored",
        type=Path,
        nargs="?",
        const=PEER_TIMES_JSON,
        metavar="JSON",
        help="for tuning: time only backendops, against a run's JSON or the peers' latest times",
    )
    add_argument(
        "--quick", action="store_true", help="for tuning: short rounds, and no torch.compile"
    )
    add_argument(
        "--json", type=Path, help=f"default: {default_path}, or {PARTIAL_JSON.name} beside it"
    )
    add_argument("--markdown", type=Path, help="save the tables there, and JSON, after each case")
    add_argument("--threads", type=_parse_positive_integer, default=core_count)
    add_argument("--rounds", type=_parse_positive_integer, help=f"default: {rounds}")
    add_argument("--seconds", type=float, help=f"per library, case and round; default: {seconds}")
    add_argument(
        "--compile-limit", type=float, default=240, help="timeout for preparing a case, in seconds"
    )
    add_argument(
        "-v", "--verbose", action="store_true", default=sys.stderr.isatty(), help="show progress"
    )
    options = parser.parse_args(arguments)
    if options.threads > core_count:
        parser.error(f"--threads must be at most the {core_count} cores available")
    options.rounds = options.rounds or (3 if options.quick else rounds)
    options.seconds = options.seconds or (0.01 if options.quick else seconds)
    # Only a full run overwrites the previous full run's results.
    subset_options = "groups", "match", "peers", "quick", "stored"
    is_subset = any(getattr(options, name, None) for name in subset_options)
    is_full_run = options.backend == "cpu" and not is_subset
    is_full_run &= getattr(options, "cases", DEFAULT_CASE_COUNT) >= DEFAULT_CASE_COUNT
    options.json = options.json or (default_path if is_full_run else PARTIAL_JSON)
    return options


def _parse_peers(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in PEERS]:
        raise argparse.ArgumentTypeError(f"unknown peer {unknown[0]!r}; choose from {PEERS}")
    return names


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def main(arguments: list[str]) -> int:
    commands = {
        "sweep": run_sweep_command,
        "threads": run_threads_command,
        "docs": run_docs_command,
        "accuracy": run_accuracy_command,
    }
    name = arguments.pop(0) if arguments and arguments[0] in commands else ""
    command = commands.get(name, run_benchmark_command)
    parser = argparse.ArgumentParser(
        f"python -m peer_bench {name}".strip(), description=command.__doc__ or __doc__
    )
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinding kills the suspended workers
    try:
        return int(command(parser, arguments))
    except (OSError, ValueError, WorkerError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
