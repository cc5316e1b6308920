"""The tape that ops are recorded on, and the tape and backend of the current thread or task.

The graph's core is compiled because it dominates the time of small models. Its references are
acyclic, so reference counting frees each array at its last use:

    Tape -> BackwardContext -> Node <- Tensor -> Storage <- SavedArray <- BackwardContext

The cycle collector does not track the per-op objects, which would slow a long tape. Anything that
may reference a user's object, such as a leaf or a saved argument, is held by the Tape itself.
"""

from cpython.contextvars cimport PyContextVar_Reset, PyContextVar_Set, get_value

from .node cimport create_grad_source

from contextvars import ContextVar, copy_context

from ..registry import selected_backend, get_backend

cdef object tape_variable = ContextVar("backendops_tape", default=None)
cdef object backend_variable = selected_backend
cdef object default_backend = None


cdef class Tape:
    """The ops and leaves that a Graph has recorded."""

    def __cinit__(self):
        self.entries, self.leaves, self.grad_source = [], {}, create_grad_source(True)

    @property
    def ops(self):
        """The BackwardContext of each recorded op, in forward order."""
        return self.entries[::2]

    cdef start_recording(self):
        self.context_token = PyContextVar_Set(tape_variable, self)

    cdef stop_recording(self):
        token, self.context_token = self.context_token, None
        PyContextVar_Reset(tape_variable, token)


cdef class NoGradScope(Tape):
    """The current tape in a `no_grad` block. It is never active, so it records nothing."""

    def __enter__(self):
        self.grad_source.is_active = False
        self.start_recording()

    def __exit__(self, error_type, error, traceback):
        self.stop_recording()


cdef Tape get_active_tape():
    cdef Tape tape = get_value(tape_variable)
    # A task started inside a `with` block inherits its context and may outlive it.
    if tape is not None and tape.context_token is not None and tape.grad_source.is_active:
        return tape
    return None


cdef bint is_grad_disabled() except -1:
    """Return True if this thread or task is inside `no_grad`, where results are constants."""
    cdef Tape tape = get_value(tape_variable)
    return type(tape) is NoGradScope and tape.context_token is not None


cdef copy_context_without_tape():
    """Return a copy of the context variables that a tape can hold without a reference cycle."""
    context = copy_context()
    context.run(tape_variable.set, None)
    return context


def is_recording():
    """Return True if this thread or task is inside a Graph that has not run backward."""
    return get_active_tape() is not None


def is_in_no_grad():
    return is_grad_disabled()


cdef get_current_backend():
    """Return `get_backend()` without the overhead of a Python call."""
    global default_backend
    backend = get_value(backend_variable)
    if backend is None and default_backend is None:
        default_backend = get_backend()
    return default_backend if backend is None else backend
