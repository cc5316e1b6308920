"""Tests of the conformance suite: it must fail wrong backends, and call every public method."""

import inspect
import re

import numpy as np
import pytest

import backendops as bo
from backendops.backend.numpy_backend import NumpyBackend
from backendops.testing import checks, run_suite
from tests.plugins import low_precision_backends  # noqa: F401 - it registers more wrong backends
from tests.plugins.distributions import run_python, site_fixture  # noqa: F401
from tests.plugins.wrong_backends import FAILING_CHECK_PREFIXES, AddsIntoOut


@pytest.mark.parametrize(
    "backend_class", FAILING_CHECK_PREFIXES, ids=lambda backend_class: backend_class.__name__
)
def test_a_wrong_backend_fails(backend_class):
    selected = [
        check for check in checks() if check.name.startswith(FAILING_CHECK_PREFIXES[backend_class])
    ]
    with np.errstate(all="ignore"):
        errors = [
            result.error for result in run_suite(backend_class(), selected) if not result.passed
        ]
    assert errors
    assert all(isinstance(error, AssertionError) for error in errors), errors


def test_the_small_checks_call_every_public_method():
    backend, called = NumpyBackend(), set()
    public = {name for name, _ in inspect.getmembers(bo.Backend, inspect.isroutine)}
    public = {name for name in public if not name.startswith("_")}

    class Recorder(NumpyBackend):
        def __getattribute__(self, name):
            called.add(name)
            return getattr(backend, name) if name in public else super().__getattribute__(name)

    fast_checks = r"(aliased|accum|(adam|cache|lstm)\..*layouts|operands\.|views\.|rmsnorm-).*32"
    run_suite(Recorder(), [x for x in checks(large=False) if re.search(fast_checks, x.name)])
    assert public - called == set()


def test_names_are_unique_and_large_checks_can_be_excluded():
    all_checks = checks()
    assert len({check.name for check in all_checks}) == len(all_checks)
    assert checks(large=False) == [check for check in all_checks if not check.large]
    assert 0 < len(checks(large=False)) < len(all_checks)


def test_failure_message_includes_the_call():
    check = {check.name: check for check in checks()}["elementwise.mul.out_layouts[float32]"]
    with pytest.raises(AssertionError, match=r"(?s)it is nan, expected.*mul\(a=<\(6, 19\)>"):
        check(AddsIntoOut())


def test_run_suite_requires_an_instance():
    with pytest.raises(TypeError, match="backend must be a Backend"):
        run_suite("numpy")


def test_suite_runs_without_pytest_and_with_asserts_disabled(site):
    (site.directory / "pytest.py").write_text("raise ImportError")
    site.install("acme-zero", "zero", ZERO_MUL_PLUGIN)
    process = run_python("-O", "-m", "backendops", "check", "zero", "-k", "mul.widths")
    assert process.returncode == 1
    assert "AssertionError: the result is wrong" in process.stdout


ZERO_MUL_PLUGIN = """
    from backendops.backend.numpy_backend import NumpyBackend

    class Plugin(NumpyBackend):
        def _mul(self, a, b, out):
            out.fill(0)
"""
