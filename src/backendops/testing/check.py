"""Checks, their results, and the decorator that registers them."""

import itertools
import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import SkipTest

from ..backend import Backend
from .context import CheckContext

CheckFunction = Callable[..., None]

FLOAT32_ONLY = ("float32",)
FLOAT64_ONLY = ("float64",)

CHECKS_BY_MODULE: defaultdict[str, list["Check"]] = defaultdict(list)
"""Maps a module name to the checks that the module registered."""


@dataclass(frozen=True)
class Result:
    """The outcome of one check. `error` is None unless it failed."""

    name: str
    error: Exception | None = None
    skipped: str | None = None
    """The reason the check was skipped, if it was. A skipped check counts as `passed`."""

    @property
    def passed(self) -> bool:
        """True if `error` is None."""
        return self.error is None


@dataclass(frozen=True, repr=False)
class Check:
    """Call it on a Backend. It raises on failure, or SkipTest if it does not apply."""

    name: str
    large: bool
    huge: bool
    _function: Callable[[CheckContext], None]
    _dtype: str

    def __call__(self, backend: Backend) -> None:
        self._function(CheckContext(backend, self._dtype, seed=zlib.crc32(self.name.encode())))
        backend.synchronize()  # attribute asynchronous device errors to this check

    def run(self, backend: Backend) -> Result:
        """Call the check, and return its outcome instead of raising."""
        try:
            self(backend)
        except SkipTest as reason:
            return Result(self.name, skipped=str(reason))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # release the arrays in frame locals
            return Result(self.name, error)
        return Result(self.name)

    def __repr__(self) -> str:
        return self.name


def register_check(
    module: str,
    name: str,
    function: CheckFunction,
    *,
    large: bool = False,
    huge: bool = False,
    dtypes: Iterable[str] = ("float32", "float64"),
    **parameters: Iterable[Any],
) -> None:
    """Register one check per dtype and per combination of `parameters`."""
    family = module.rpartition(".")[2]
    for dtype, *values in itertools.product(dtypes, *parameters.values()):
        label = f"{family}.{name}[{'-'.join(map(str, (*values, dtype)))}]"
        bound = partial(function, **dict(zip(parameters, values, strict=True)))
        CHECKS_BY_MODULE[module].append(Check(label, large, huge, bound, dtype))


def check(**options: Any) -> Callable[[CheckFunction], CheckFunction]:
    """Register the decorated `check_<name>(ctx, **parameters)`. See `register_check`."""

    def decorate(function: CheckFunction) -> CheckFunction:
        name = function.__name__.removeprefix("check_")
        register_check(function.__module__, name, function, **options)
        return function

    return decorate
