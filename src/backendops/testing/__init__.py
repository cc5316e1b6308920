"""The conformance suite for backends. It requires no test framework."""

from collections.abc import Iterable
from importlib import import_module
from pkgutil import iter_modules

from ..backend import Backend
from .check import CHECKS_BY_MODULE, Check, Result

__all__ = ["Check", "Result", "checks", "run_suite"]

_FIRST, _LAST = ["operands"], ["graph", "process", "huge"]  # the rest run alphabetically


def checks(*, large: bool = True, huge: bool = False) -> list[Check]:
    """Return the checks of every module in this package. Call each one on a Backend.

    `large=False` excludes checks that use megabytes of memory, threads or a fork. `huge=True` adds
    checks on arrays of more than 2**31 elements, which need 9 GB.
    """
    others = [info.name for info in iter_modules(__path__) if info.name not in _FIRST + _LAST]
    modules = [import_module(f"{__name__}.{name}") for name in _FIRST + others + _LAST]
    registered = (check for module in modules for check in CHECKS_BY_MODULE[module.__name__])
    return [c for c in registered if (large or not c.large) and (huge or not c.huge)]


def run_suite(backend: Backend, selected: Iterable[Check] | None = None) -> list[Result]:
    """Run all checks, or the `selected` ones, and return a Result each, even after a failure."""
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a Backend, as from get_backend(name), got {backend!r}")
    return [check.run(backend) for check in (checks() if selected is None else selected)]
