"""Conversion of host data from any library to NumPy arrays."""

cimport numpy as cnp
from cpython.contextvars cimport get_value

from .arrays cimport is_ndarray

from sys import modules

import numpy as np

from .recording import HostArgument, current_recording, reject_host_array

cnp.import_array()

cdef tuple DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost
cdef object recording_variable = current_recording


cpdef bint is_on_host(x) except -1:
    """Whether `x` is anything but an array on another device."""
    if isinstance(x, cnp.ndarray) or not hasattr(x, "__dlpack_device__"):
        return True
    return x.__dlpack_device__()[0] in DLPACK_HOST_DEVICES


cpdef as_host_array(name, x):
    """Return an array in host memory as an aligned, native-order, base-class NumPy array."""
    if get_value(recording_variable) is not None and not isinstance(x, np.generic):
        if type(x) is HostArgument:
            x.reject_read()
        if hasattr(x, "__dlpack__") and is_on_host(x):
            reject_host_array(name)
    if is_ndarray(x) and cnp.PyArray_ISBEHAVED_RO(x):
        return x
    if isinstance(x, (cnp.ndarray, np.generic)):
        if is_masked(x):
            raise TypeError(f"{name} is a masked array; pass {name}.filled(value) instead")
        array = np.asarray(x)
    elif is_graph_tensor(x):
        reject_graph_tensor(name, x)
    elif not hasattr(x, "__dlpack__"):
        raise TypeError(f"{name} must be an array, a number or a list, got {type(x).__name__}")
    elif not is_on_host(x):
        raise TypeError(
            f"{name} is on another device than this backend, which works on host memory;"
            " move it with its own backend's to_numpy, or choose that backend"
        )
    else:
        try:
            array = np.from_dlpack(x)
        except (BufferError, RuntimeError, TypeError) as error:
            if "dtype" in str(error):  # NumPy has no bfloat16 or float8
                raise TypeError(
                    f"{name} has dtype {x.dtype}, which NumPy cannot read; {get_cast_hint(x)}"
                ) from error
            raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


cpdef bint is_graph_tensor(x) except -1:
    """Whether `x` is a `backendops.Tensor`, which this layer cannot import."""
    return hasattr(x, "requires_grad") and hasattr(x, "backend")


cpdef reject_graph_tensor(name, x):
    """Raise a TypeError. Reading a Tensor as an array would silently drop its gradient."""
    if x.requires_grad:
        raise TypeError(
            f"{name} is a Tensor that requires a gradient, which Backend methods and prepared GEMMs"
            " do not record; call a graph function instead, such as backendops.gemm, or"
            " backendops.apply_gemm(layer, x) for a prepared GEMM"
        )
    raise TypeError(f"{name} must be an array, got a constant Tensor; pass its .data")


cpdef str get_cast_hint(x, dtype_name="float32"):
    """Return the advice for casting `x` to a float dtype, with a method that its library has."""
    if hasattr(x, "astype"):
        return f'convert it with .astype("{dtype_name}")'
    method = "float" if dtype_name == "float32" else "double"
    if hasattr(x, method):  # PyTorch
        return f"convert it with .{method}()"
    return f"convert it to {dtype_name}"


cpdef convert_python_data(name, x, dtype):
    """Return a number or a nested list as a NumPy array, cast to `dtype` unless that is None."""
    if isinstance(x, (list, tuple)):
        for item in x:
            if is_masked(item):
                raise TypeError(f"{name} holds a masked array; pass its filled(value) instead")
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular list: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    return array if dtype is None else array.astype(dtype, copy=False)


cdef bint is_masked(x) except -1:
    # There is no masked array until numpy.ma has been imported, so there is no need to import it.
    if is_ndarray(x) or not isinstance(x, cnp.ndarray):
        return False
    return isinstance(x, getattr(modules.get("numpy.ma"), "MaskedArray", ()))
