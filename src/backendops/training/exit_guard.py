"""Abort an MPI job that would otherwise hang because one of its ranks has exited."""

import atexit
import ctypes
import gc
import os
import stat
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from ..imports import import_lazily

_GRACE_PERIOD_SECONDS = 3.0  # lets ranks that fail together each print their error
_DRAIN_TIMEOUT_SECONDS = 3.0  # for the launcher to read this rank's stdout and stderr


class ExitGuard:
    """Hooks into each way in which this process can leave the job.

    A rank that fails aborts the job, whatever the other ranks are doing. A rank that succeeds may
    only be the first to finish, so it calls `wait_for_other_ranks`, which raises RuntimeError if
    they are in a collective call that needs it.
    """

    def __init__(self, mpi: Any, wait_for_other_ranks: Callable[[], object]) -> None:
        self._mpi, self._wait_for_other_ranks = mpi, wait_for_other_ranks
        self._has_left = False
        message = f"aborting the job: rank {mpi.COMM_WORLD.rank} exited with a failure status"
        self._abort_timer = threading.Timer(_GRACE_PERIOD_SECONDS, self._abort_job, [message])
        self._abort_timer.daemon = True
        self._previous_excepthook, sys.excepthook = sys.excepthook, self._handle_exception
        _register_system_exit_hook(self._handle_system_exit)
        atexit.register(self._leave_job)
        # MPI.Finalize() first deletes the attributes of COMM_SELF, while MPI is still usable.
        keyval = mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave_job())
        mpi.COMM_SELF.Set_attr(keyval, None)

    def _handle_exception(
        self, error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            self._previous_excepthook(error_type, error, traceback)
        finally:
            self._abort_job()

    def _handle_system_exit(self, status: object) -> None:
        if status not in (None, 0):
            self._abort_timer.start()  # canceled if every other rank exits in time
        elif sum(not thread.daemon for thread in threading.enumerate()) > 1:
            self._leave_job()  # Python joins those threads before atexit, and one may be blocked

    def _leave_job(self) -> None:
        if self._has_left:
            return
        self._has_left = True
        if hasattr(sys, "last_value") and sys.excepthook != self._handle_exception:
            self._abort_job()  # an uncaught exception went to a hook that replaced ours
        try:
            self._wait_for_other_ranks()
        except RuntimeError as error:
            self._abort_job(str(error))
        self._abort_timer.cancel()

    def _abort_job(self, message: str | None = None) -> None:
        try:
            if message:
                print(message, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            _wait_until_output_is_drained()
        finally:
            if not self._mpi.Is_finalized():
                self._mpi.COMM_WORLD.Abort(1)


def _register_system_exit_hook(callback: Callable[[object], None]) -> None:
    """Call `callback(status)` when an uncaught SystemExit ends the main thread.

    CPython passes that status to neither sys.excepthook nor atexit, and mpi4py sees it only under
    `python -m mpi4py`. The interpreter does read the exception's `code` attribute with no Python
    frame on the stack, so this wraps that attribute's descriptor. Its value is unchanged.
    """
    descriptor = vars(SystemExit)["code"]

    def get_code(error: SystemExit) -> object:
        status = descriptor.__get__(error)
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            callback(status)
        return status

    (type_dict,) = gc.get_referents(vars(SystemExit))
    type_dict["code"] = property(get_code, descriptor.__set__, descriptor.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))  # clears the attribute cache
    if sys.version_info < (3, 12):  # its sys.exit creates an instance only if something catches it
        sys.exit = _raise_system_exit


def _raise_system_exit(status: object = None, /) -> NoReturn:
    raise SystemExit(status)


def _wait_until_output_is_drained() -> None:
    """MPICH's launcher discards whatever is still in its pipes when it receives an abort."""
    fcntl, termios = import_lazily("fcntl"), import_lazily("termios")
    deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
    for descriptor in 1, 2:
        while stat.S_ISFIFO(os.fstat(descriptor).st_mode) and time.monotonic() < deadline:
            if not any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))):
                break
            time.sleep(0.01)
