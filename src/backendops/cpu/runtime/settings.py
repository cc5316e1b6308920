"""Parses the OpenMP environment variables that configure the thread pool."""

import os
import re


def read_thread_count() -> int | None:
    """Return the first entry of `OMP_NUM_THREADS`. Later entries apply to nested regions."""
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return (int(first) or None) if first.isdecimal() else None


def read_stack_bytes() -> int | None:
    """Return the stack size of OpenMP threads, or None if it is unset."""
    for variable in ("OMP_STACKSIZE", "GOMP_STACKSIZE"):
        if size := re.fullmatch(r"\s*(\d+)\s*([BKMG]?)\s*", os.environ.get(variable, "").upper()):
            return min(int(size[1]) << 10 * "BKMG".index(size[2] or "K"), 1 << 60)
    return None


def is_wait_policy_passive() -> bool:
    """Return True if `OMP_WAIT_POLICY` tells idle threads to sleep without spinning."""
    return os.environ.get("OMP_WAIT_POLICY", "").strip().lower() == "passive"
