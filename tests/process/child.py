"""Running part of a test in a new interpreter, where it may crash, hang or change the process."""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300  # only a child that hangs comes near this

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc or Linux's limits")
requires_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores on Linux",
)
without_sanitizer = pytest.mark.skipif(
    "san.so" in os.environ.get("LD_PRELOAD", ""), reason="a sanitizer lays out memory its own way"
)


def run_source(source, **variables):
    """Run `source` with no inherited OpenMP or backend settings, and return its output.

    Unless `variables` say otherwise, its BLAS has no threads, as those mostly spin.
    """
    unset = ("OMP_", "BACKENDOPS_BACKEND")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    child = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", source],
        cwd=ROOT,
        env=inherited | {"OPENBLAS_NUM_THREADS": "1"} | variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert child.returncode == 0, f"{child.stdout[-500:]}\n{child.stderr}"
    return child.stdout


def run_function(function, *arguments, **variables):
    """`run_source` for a module's function, and arguments that are literals."""
    source = f"from {function.__module__} import {function.__name__} as f; f(*{arguments!r})"
    return run_source(source, **variables)


def read_process_status(field):
    """Return a number from /proc/self/status; sizes are in bytes."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    number, *unit = fields[field].split()
    return int(number) * (1024 if unit else 1)


@contextlib.contextmanager
def memory_cap(headroom):
    """Let the process map only `headroom` more bytes."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (read_process_status("VmSize") + headroom, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
