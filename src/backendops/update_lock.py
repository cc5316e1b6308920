"""The lock that keeps a Tensor's in-place operators from writing while a save reads."""

import os
import threading

_lock = threading.RLock()


def get_update_lock() -> "threading.RLock":
    """Return the process-wide lock. Acquire it after any optimizer's lock, never before."""
    return _lock


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it does not exist in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
