"""Hooks that are kernels. A Python method in between would take a tenth of a small call."""

from operator import attrgetter


cdef class KernelHook:
    """`_mul = KernelHook("elementwise.mul")`, for a kernel that takes the hook's own arguments.

    On a backend, the attribute is that function in the backend's build of the kernels. On the
    class it takes the backend first, as a method does.
    """

    cdef object get_kernel
    cdef object backend, kernel  # a one-entry cache: the last backend used, and its function

    def __init__(self, str path):
        self.get_kernel = attrgetter(path)

    def __get__(self, backend, owner):
        if backend is None:
            return self
        if backend is self.backend:
            return self.kernel
        kernel = self.get_kernel(backend._kernels)
        previous = self.backend  # its finalizer must not run between the two assignments
        self.backend, self.kernel = backend, kernel
        del previous
        return kernel

    def __call__(self, backend, /, *arguments, **keywords):
        return self.get_kernel(backend._kernels)(*arguments, **keywords)
