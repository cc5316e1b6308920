"""The conformance suite on every backend, and its large checks with other thread counts."""

import functools
import os
import pickle
from contextlib import nullcontext

import pytest

import backendops as bo
from backendops.cpu import isa
from backendops.testing import checks
from backendops.testing.context import Case
from tests.conftest import BACKENDS
from tests.cpu.machine import limit_threads

HUGE_CHECKS = [check for check in checks(huge=True) if check.huge]


def iterate_parameters():
    """Yield each check's runs consecutively, so that they can share its expected values."""
    widest_cpu = f"cpu-{isa.available()[-1]}"
    for check in checks():
        for name in BACKENDS:
            yield pytest.param(check, name, None, id=f"{name}-{check}")
        if check.large and "float32" in check.name:
            for count in 1, 3:  # three threads partition work unevenly, and one does not at all
                yield pytest.param(check, widest_cpu, count, id=f"{count}-threads-{check}")


@functools.lru_cache(maxsize=1)
def memoize_references(check, compute_expected=Case.compute_expected):
    """Return `Case.compute_expected`, with one cache for all consecutive runs of `check`."""
    keys, results = [], []  # not a dict, which would hash megabytes of each key

    def compute_once(case):
        key = case.reference, pickle.dumps(case.arguments, protocol=5)
        if key in keys:
            return list(results[keys.index(key)])
        results.append(compute_expected(case))
        keys.append(key)
        return list(results[-1])

    return compute_once


@pytest.mark.parametrize(
    ("check", "backend", "thread_count"), list(iterate_parameters()), indirect=["backend"]
)
def test_conformance(check, backend, thread_count, monkeypatch):
    monkeypatch.setattr(Case, "compute_expected", memoize_references(check))
    with limit_threads(thread_count) if thread_count else nullcontext():
        check(backend)


@pytest.mark.skipif(
    not os.environ.get("BACKENDOPS_TEST_HUGE"), reason="needs 9 GB; set BACKENDOPS_TEST_HUGE=1"
)
@pytest.mark.parametrize("check", HUGE_CHECKS, ids=str)
def test_huge_arrays(check, backend):
    if backend is bo.get_backend("numpy") and "layernorm" in check.name:
        pytest.skip("its float64 temporaries would need ten times the memory")
    check(backend)
