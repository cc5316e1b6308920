"""The eager call path. It is compiled, because it is the overhead of every call."""

cimport numpy as cnp
from cpython.contextvars cimport get_value
from cpython.ref cimport Py_INCREF, PyObject
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from .arrays cimport as_tensor, is_tensor, read_tensor, view_tensor

import torch

from ..backend.precision import get_current_precision
from ..registry import get_backend, selected_backend

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)
    object PyObject_VectorcallMethod(object name, PyObject** args, size_t count, PyObject* keywords)

include "aten.pxi"

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object get_num_threads = torch.get_num_threads, is_grad_enabled = torch.is_grad_enabled
cdef dict forward_ad_globals = vars(torch.autograd.forward_ad)
cdef dict profiler_globals = vars(torch.autograd.profiler)
cdef object count_dispatch_modes = torch._C._len_torch_dispatch_stack
cdef object has_function_mode = torch._C._is_torch_function_mode_enabled
cdef object has_functorch_transform = torch._C._are_functorch_transforms_active
cdef object is_jit_tracing = torch._C._is_tracing
cdef object backend_variable = selected_backend, default_backend = None


cdef get_current_backend():
    """`get_backend()`, with no interpreted call."""
    global default_backend
    backend = get_value(backend_variable)
    if backend is None and default_backend is None:
        default_backend = get_backend()
    return default_backend if backend is None else backend


cdef class ThreadScope:
    """The bound methods of `backend.share_threads(thread_count)`."""

    cdef object backend, thread_count, enter, exit

    def __init__(self, backend, thread_count):
        manager = backend.share_threads(thread_count)
        self.backend, self.thread_count = backend, thread_count
        self.enter, self.exit = manager.__enter__, manager.__exit__


cdef ThreadScope idle_scope = None  # of the built-in `cpu`, which can be entered again


cdef ThreadScope enter_thread_scope(backend):
    global idle_scope
    thread_count = get_num_threads()
    cdef ThreadScope scope = idle_scope
    idle_scope = None
    if scope is None or scope.backend is not backend or scope.thread_count is not thread_count:
        scope = ThreadScope(backend, thread_count)
    scope.enter()
    return scope


cdef exit_thread_scope(ThreadScope scope):
    global idle_scope
    scope.exit(None, None, None)
    if is_builtin_cpu(scope.backend):
        idle_scope = scope


cdef class BackendMethod:
    """A `compute` that is the Backend method `name`. Its last arguments go to `keywords`."""

    cdef str name
    cdef tuple keywords

    def __init__(self, name, *keywords):
        self.name, self.keywords = name, keywords

    cdef call(self, tuple args):
        return PyObject_VectorcallMethod(
            self.name, PySequence_Fast_ITEMS(args), len(args) - len(self.keywords),
            <PyObject*>self.keywords if self.keywords else NULL,
        )


cdef class Kernel:
    """An op's implementation on tensors, given `compute(backend, *args)` on the backend's arrays.

    A call with a bfloat16 or float16 tensor goes to `run_upcast(args)`.
    """

    def __init__(self, compute, run_upcast):
        self.compute, self.run_upcast = compute, run_upcast

    def __call__(self, *args):
        return self.run(get_current_backend(), args, False, ALL_OUTPUTS)

    def run_without_upcast(self, *args):
        return self.run(get_current_backend(), args, True, ALL_OUTPUTS)

    cdef run(self, backend, tuple args, bint accepts_half, Py_ssize_t max_outputs):
        """Return the output, or a tuple of the first `max_outputs`."""
        cdef bint is_host = backend.array_type is cnp.ndarray
        cdef Py_ssize_t index
        cdef tuple arguments = PyTuple_New(1 + len(args))
        set_item(arguments, 0, backend)
        for index in range(len(args)):
            x = args[index]
            if is_tensor(x):
                x = view_tensor(x, x, accepts_half)
                if x is None:
                    return self.run_upcast(args)
                if not is_host and x.dtype.kind in "fb":  # indices are validated on the host
                    x = backend.asarray(x)
            set_item(arguments, 1 + index, x)
        cdef ThreadScope scope = enter_thread_scope(backend)
        try:
            if type(self.compute) is BackendMethod:
                output = (<BackendMethod>self.compute).call(arguments)
            else:
                output = self.compute(*arguments)
        finally:
            exit_thread_scope(scope)
        if type(output) is not tuple:
            return as_tensor(output if is_host else backend.to_numpy(output))
        cdef tuple tensors = PyTuple_New(min(max_outputs, len(<tuple>output)))
        for index in range(len(tensors)):
            y = (<tuple>output)[index]
            set_item(
                tensors, index, y if y is None else as_tensor(y if is_host else backend.to_numpy(y))
            )
        return tensors


cdef inline void set_item(tuple items, Py_ssize_t index, value) noexcept:
    Py_INCREF(value)
    PyTuple_SET_ITEM(items, index, value)


cdef class EagerCall:
    """Calls an op by the fastest path that has the same effect as PyTorch's dispatcher.

    That is `kernel` if no gradient is needed. Otherwise it is `aten` where that applies, or else
    `record`, which applies an autograd function. Tensor subclasses, other devices, modes and
    tracers need `dispatch`. Outputs after the first `result_count` may be omitted.
    """

    cdef Kernel kernel
    cdef object aten, record, dispatch
    cdef Py_ssize_t result_count
    cdef tuple setting_names

    def __init__(self, Kernel kernel not None, aten, record, dispatch, setting_names, result_count):
        self.kernel, self.aten, self.record, self.dispatch = kernel, aten, record, dispatch
        self.setting_names = tuple(setting_names)
        self.result_count = ALL_OUTPUTS if result_count is None else result_count

    def __call__(self, *args):
        cdef bint requires_grad = False
        cdef Py_ssize_t index, operand_count = len(args) - len(self.setting_names)
        for index in range(operand_count, len(args)):
            if is_tensor(args[index]):  # its gradient would be dropped
                name = self.setting_names[index - operand_count]
                raise TypeError(f"{name} must be a Python value, got a tensor")
        if forward_ad_globals["_current_level"] >= 0:
            reject_tangents(args)
        if is_traced() or has_function_mode() or profiler_globals["_is_profiler_enabled"]:
            return self.dispatch(*args)
        cdef bint has_grad_mode = is_grad_enabled()
        for x in args:
            if is_tensor(x):
                if not ((type(x) is Tensor or type(x) is Parameter) and x.is_cpu):
                    return self.dispatch(*args)
                if has_grad_mode and not requires_grad:
                    requires_grad = x.requires_grad
        if not requires_grad:
            return self.kernel.run(get_current_backend(), args, False, self.result_count)
        cdef AtenEquivalent aten
        if type(self.aten) is dict:
            aten, aten_args = (<dict>self.aten).get(args[1]), args[:1]
        else:
            aten, aten_args = self.aten, args
        y = None if aten is None else aten.run(get_current_backend(), aten_args)
        return self.record(*args) if y is None else y


cdef class CurrentSettings:
    """Dynamo cannot trace a ContextVar, but it reads an extension's property and guards on it."""

    @property
    def precision(self):
        return get_current_precision()


cpdef bint is_traced() except -1:
    """Whether a dispatch mode, a torch.func transform or the JIT tracer intercepts each op."""
    return count_dispatch_modes() or has_functorch_transform() or is_jit_tracing()


cdef reject_tangents(tuple args):
    """The dispatcher would drop the tangent of a dual tensor without an error."""
    for x in args:
        if is_tensor(x) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                "backendops.torch has no forward-mode differentiation; use backward() or"
                " torch.autograd.grad"
            )
