"""A strict host emulator of the GPU, behind backendops.gpu.cuda, the only module that imports CuPy.

That module is loaded over a fake CuPy, which has only the names that the backend may use. The
launch code and the .cu files then run unmodified on the host.
"""

import importlib.util
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from . import arrays, cublas, cublaslt, kernels, streams
from .arrays import get_host_view
from .memory import DeviceFaultError, UnownedMemory, require
from .state import state
from .streams import CUDARuntimeError

__all__ = [
    "CUDARuntimeError",
    "DeviceFaultError",
    "create_fake_cupy",
    "get_host_view",
    "install",
    "load_cuda_module",
    "state",
]

MODULE = "backendops.gpu.cuda"
_SPEC = importlib.util.find_spec(MODULE)
_CODE = _SPEC.loader.get_code(MODULE)


def _wrap_binary_function(function):
    """Return CuPy's version of a NumPy function of an array and a scalar."""

    def call(x, scalar):
        source = get_host_view(x)
        result = state.array_type(x.shape, function(source, scalar).dtype)
        streams.submit(partial(function, source, scalar, out=get_host_view(result)))
        return result

    return call


def _free_memory(address):
    require(not streams.get_current_stream().is_capturing(), "cudaFree during a capture")


def _load_library(name):
    return {
        "libcuda.so.1": SimpleNamespace(cuLaunchKernel=kernels.launch_kernel),
        "libcublasLt.so.13": cublaslt,
        "libcublas.so.13": cublas.library,
    }[name]


def _get_byte_bounds(x):
    return np.lib.array_utils.byte_bounds(get_host_view(x)) if x.size else (x.data.ptr, x.data.ptr)


def _as_device_array(x):
    require(isinstance(x, state.array_type), "asarray would copy a host array to the device")
    return x


def create_fake_cupy(array_type=arrays.Array):
    memory_type, pointer_type = UnownedMemory, arrays.create_pointer
    if not issubclass(array_type, arrays.Array):
        import cupy

        memory_type, pointer_type = cupy.cuda.UnownedMemory, cupy.cuda.MemoryPointer
    pool = SimpleNamespace(free_all_blocks=lambda: None)
    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
        free=_free_memory,
        memcpyAsync=streams.copy_async,
        getDeviceCount=lambda: 2,
        getDevice=lambda: state.device,
        getDeviceProperties=lambda device: {
            "name": b"host emulator",
            "major": state.major,
            "minor": 0,
            "multiProcessorCount": state.sm_count,
        },
    )
    return SimpleNamespace(
        __version__="fake",
        ndarray=array_type,
        array=partial(arrays.to_device, array_type),
        asarray=_as_device_array,
        from_dlpack=lambda x: x.__dlpack__(),
        broadcast_to=array_type.broadcast_to,
        byte_bounds=_get_byte_bounds,
        may_share_memory=lambda a, b: np.may_share_memory(get_host_view(a), get_host_view(b)),
        minimum=_wrap_binary_function(np.minimum),
        RawModule=kernels.RawModule,
        get_default_memory_pool=lambda: pool,
        get_default_pinned_memory_pool=lambda: pool,
        cuda=SimpleNamespace(
            runtime=runtime,
            cublas=cublas.binding,
            get_cublas_handle=cublas.get_handle,
            get_current_stream=streams.get_current_stream,
            Stream=streams.Stream,
            Event=streams.Event,
            Device=streams.Device,
            alloc=lambda size: arrays.get_allocator()(size),
            get_allocator=arrays.get_allocator,
            using_allocator=arrays.use_allocator,
            UnownedMemory=memory_type,
            MemoryPointer=pointer_type,
            alloc_pinned_memory=streams.allocate_pinned,
            driver=SimpleNamespace(
                check_status=state.raise_last_error, funcSetAttribute=kernels.set_function_attribute
            ),
        ),
    )


def load_cuda_module(cupy):
    """Return a fresh copy of the cuda module, which imports `cupy` as CuPy."""
    module = importlib.util.module_from_spec(_SPEC)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        exec(_CODE, vars(module))
    module.CDLL = _load_library
    module.BLAS_WORKSPACE_BYTES = 256  # each emulated allocation is filled with NaN
    return module


@contextmanager
def install(cupy=None):
    """Make every GpuBackend that is constructed in this block run on the host."""
    cupy = cupy or create_fake_cupy()
    state.reset(cupy.ndarray)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, MODULE, load_cuda_module(cupy))
        yield
