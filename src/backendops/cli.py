"""The `backendops` command."""

import argparse
import json
import os
import platform
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from itertools import groupby
from typing import Any

import numpy as np

from . import __version__, registry, testing
from .errors import BackendError

_MAX_FAILURES_SHOWN = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command on `argv`, by default the process's own, and return the exit status.

    That is 0, or 1 if a check or a timed op fails, or 2 if the command cannot run.
    """
    options = vars(_build_parser().parse_args(argv))
    try:
        status: int = options.pop("command")(**options)
        sys.stdout.flush()
    except BackendError as error:
        print(f"backendops: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`. Python would flush, and fail, again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("backendops", description="Inspect, check and time backends.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, command: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        return subparser

    add_command("info", print_info).add_argument(
        "--json", action="store_true", dest="as_json", help="print JSON"
    )
    check_parser = add_command("check", run_checks)
    check_parser.add_argument(
        "name", nargs="?", metavar="NAME", help="default: the current backend"
    )
    check_parser.add_argument(
        "-k", default="", dest="text", metavar="TEXT", help="only checks with TEXT in their name"
    )
    check_parser.add_argument("--small", action="store_true", help="skip the large checks")
    check_parser.add_argument(
        "--huge", action="store_true", help="add the checks that need 9 GB or more"
    )
    check_parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help=f"show more than {_MAX_FAILURES_SHOWN} failures",
    )
    add_command("bench", run_benchmarks).add_argument(
        "names", nargs="*", metavar="NAME", help="default: all that load"
    )
    return parser


def print_info(as_json: bool) -> int:
    """List each backend, whether it loads, and how it runs."""
    with redirect_stdout(sys.stderr):  # a plugin may print as it loads
        report = _build_report()
    if as_json:
        print(json.dumps(report, indent=2, default=str))
        return 0
    print("backendops {backendops}, Python {python}, NumPy {numpy}, {platform}".format(**report))
    setting = os.environ.get(registry.ENVIRONMENT_VARIABLE, "").strip()
    source = (
        f"{registry.ENVIRONMENT_VARIABLE}={setting}"
        if setting
        else f"{registry.ENVIRONMENT_VARIABLE} is not set"
    )
    print(f"current backend: {report['current'] or 'none'} ({source})")
    if report["error"]:
        print(_indent_text(report["error"]))
    for name, description in report["backends"].items():
        state = "loads" if description["loads"] else "does not load"
        print(f"\n{name} ({' and '.join(description['distributions'])}): {state}")
        if description["error"]:
            print(_indent_text(description["error"]))
        for key, value in description["details"].items():
            print(_indent_text(f"{key}: {_format_value(value)}"))
    return 0


def _build_report() -> dict[str, Any]:
    report: dict[str, Any] = {
        "backendops": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "platform": platform.platform(),
        "backends": {name: _describe_backend(name) for name in registry.list_backends()},
    }
    try:
        report["current"], report["error"] = registry.load_default_backend(), None
    except BackendError as error:
        report["current"], report["error"] = None, str(error)
    return report


def _describe_backend(name: str) -> dict[str, object]:
    loads, details, error_message = False, {}, None
    try:
        backend = registry.get_backend(name)
        loads = True
        details = dict(backend.describe())
    except Exception as error:  # one plugin's error must not hide the others
        error_message = f"describe() failed: {error!r}" if loads else str(error)
    distributions = registry.list_distributions(name)
    return {
        "distributions": distributions,
        "loads": loads,
        "error": error_message,
        "details": details,
    }


def run_checks(name: str | None, text: str, small: bool, huge: bool, verbose: bool) -> int:
    """Run the conformance suite on one backend."""
    from .testing.isolation import run_isolated

    selected = [check for check in testing.checks(large=not small, huge=huge) if text in check.name]
    if not selected:
        is_excluded = any(text in check.name for check in testing.checks(huge=True))
        hint = ", except some that need --huge or that --small skips" if is_excluded else ""
        print(f"backendops: no check has {text!r} in its name{hint}", file=sys.stderr)
        return 2
    results: list[testing.Result] = []
    with closing(run_isolated(name, selected)) as outcomes:
        name, class_name = next(outcomes)
        print(f"Checking {name} ({class_name})")
        for family, members in groupby(selected, lambda check: check.name.partition(".")[0]):
            print(f"  {family:<22}", end="", flush=True)  # first, in case a kernel hangs
            family_results = [next(outcomes) for _ in members]
            print(_format_counts(family_results), flush=True)
            results += family_results
        next(outcomes, None)  # let the child exit normally, so that sanitizers can report
    for reason, count in Counter(result.skipped for result in results if result.skipped).items():
        print(f"{count} skipped: {reason}")
    failures = [result for result in results if not result.passed]
    shown = failures if verbose else failures[:_MAX_FAILURES_SHOWN]
    for failure in shown:
        print(f"\nFAILED {failure.name}\n{_indent_text(str(failure.error))}")
    if len(shown) < len(failures):
        print(
            f"\n... and {len(failures) - len(shown)} more; -v shows all, and -k TEXT filters them"
        )
    print(f"\n{name}: {_format_counts(results)}")
    return 1 if failures else 0


def _format_counts(results: list[testing.Result]) -> str:
    failed = sum(not result.passed for result in results)
    skipped = sum(result.skipped is not None for result in results)
    counts = f"{len(results) - failed - skipped} passed"
    return counts + f", {skipped} skipped" * bool(skipped) + f", {failed} FAILED" * bool(failed)


def run_benchmarks(names: list[str]) -> int:
    """Time each op on several backends, side by side."""
    from .bench import print_table

    backends = {
        name: registry.get_backend(name) for name in map(registry.load_first_available, names)
    }
    for name in () if names else registry.list_backends():
        try:
            backends[name] = registry.get_backend(name)
        except BackendError as error:
            print(f"skipped: {error}", file=sys.stderr)
    return 0 if print_table(backends) else 1


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _indent_text(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.splitlines())
