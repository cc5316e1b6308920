"""A backend's effects on its process: global settings, and behavior after a fork."""

import multiprocessing
import os
import sys
import warnings
from unittest import SkipTest

import numpy as np

from .check import FLOAT32_ONLY, check
from .context import CheckContext
from .expected import require
from .layernorm import make_add_layernorm_case
from .matmul import make_gemm_case
from .softmax import make_softmax_case

_CHILD_TIMEOUT = 300  # seconds; exceeded only by a child that hangs


def _verify_multithreaded_ops(ctx: CheckContext) -> None:
    for factory in (make_add_layernorm_case, make_gemm_case, make_softmax_case):
        ctx.verify(factory(ctx, 1000, 256))


@check(large=True, dtypes=FLOAT32_ONLY)
def check_global_settings_are_unchanged(ctx: CheckContext) -> None:
    """Code built with -ffast-math can leave the whole process flushing subnormals to zero."""
    settings, environment = np.geterr(), dict(os.environ)
    _verify_multithreaded_ops(ctx)
    require((np.float32(2e-38) / np.float32(4)).view(np.uint32), "subnormals are flushed to zero")
    require(np.geterr() == settings, "NumPy's error settings were changed")
    require(os.environ == environment, "the environment was changed")


@check(large=True, dtypes=FLOAT32_ONLY)
def check_fork(ctx: CheckContext) -> None:
    """The threads of a thread pool do not exist in a forked child."""
    if ctx.backend.array_type is not np.ndarray:
        raise SkipTest("a device context is invalid after a fork")
    if multiprocessing.current_process().daemon or sys.platform != "linux":
        raise SkipTest("this process cannot fork safely")
    _verify_multithreaded_ops(ctx)
    child = multiprocessing.get_context("fork").Process(
        target=_verify_multithreaded_ops, args=(ctx,)
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(_CHILD_TIMEOUT)
    status = child.exitcode
    child.kill()
    child.join()
    require(status is not None, "a forked child hangs")
    require(status == 0, f"a forked child exited with status {status}")
