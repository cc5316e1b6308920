"""Defer signal handlers during a call, so that Ctrl-C cannot leave an update partly applied.

This is compiled because every optimizer step calls it.
"""

import _signal  # `signal` wraps it in enums, at ten times the cost

# The signals that users and schedulers send to stop a run or to request a checkpoint.
cdef tuple NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGINT")
cdef list SIGNALS = [getattr(_signal, name) for name in NAMES if hasattr(_signal, name)]
cdef object get_handler = _signal.getsignal, set_handler = _signal.signal


cdef class DeferringHandler:
    """A temporary signal handler that queues each signal for its original handler."""

    cdef dict handlers
    cdef list pending  # None after the call has returned

    def __call__(self, signum, frame):
        if self.pending is None:
            self.handlers[signum](signum, frame)
        else:
            self.pending.append((signum, frame))


def call_with_signals_deferred(function):
    """Call `function`, and then the Python handlers of the signals received during the call."""
    cdef dict handlers = {}
    cdef list pending = []
    cdef DeferringHandler deferring_handler = DeferringHandler.__new__(DeferringHandler)
    deferring_handler.handlers, deferring_handler.pending = handlers, pending
    try:
        for signum in SIGNALS:
            handler = get_handler(signum)
            if callable(handler):
                handlers[signum] = handler
                try:
                    set_handler(signum, deferring_handler)
                except ValueError:  # not the main thread, which alone runs handlers
                    handlers.clear()
                    break
        return function()
    finally:
        deferring_handler.pending = None
        for signum, handler in handlers.items():
            set_handler(signum, handler)
        for signum, frame in pending:
            handlers[signum](signum, frame)
