"""Runs the `cpu` backend with a given instruction set, thread count or floating-point mode."""

import contextlib
import ctypes
import functools
import platform

import pytest
import threadpoolctl

from backendops.cpu.backend import CpuBackend

get_cpu_backend = functools.cache(CpuBackend)


@functools.cache
def _get_controller():
    get_cpu_backend()  # loads the thread pool, before threadpoolctl scans the loaded libraries
    return threadpoolctl.ThreadpoolController()


def limit_threads(count):
    """Return a context in which `cpu` uses `count` threads, regardless of the core count."""
    return _get_controller().limit(limits=count, user_api="openmp")


@contextlib.contextmanager
def use_float_mode(mode):
    """Set this thread's floating-point mode to "flush to zero" or "round upward"."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("requires the x86-64 Linux layout of fenv_t")
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    changed = type(environment)(*environment)
    changed[7] |= {"flush to zero": 0x8040, "round upward": 0x4000}[mode]  # MXCSR
    libm.fesetenv(changed)
    try:
        yield
    finally:
        libm.fesetenv(environment)
