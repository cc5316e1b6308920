"""The only module that imports CuPy. It also resolves the symbols of the driver and of cuBLAS."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CDLL, CFUNCTYPE, c_int, c_longlong, c_size_t, c_void_p, cast
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..backend import Array
from ..errors import BackendError, GraphError
from .dtypes import DeviceDtype
from .transfers import DLPackImports, StagingRing

try:
    import cupy
except ImportError as error:
    if error.name != "cupy":
        raise BackendError(
            f"CuPy is installed but cannot be imported: {error}\n"
            "Uninstall every cupy package, then install only the one for your CUDA version"
        ) from error
    raise BackendError(
        "CuPy is not installed; install backendops with its cuda13 extra, or with cuda12 if"
        " nvidia-smi shows CUDA 12: pip install '.[cuda13]'"
    ) from error

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # cudaError_t
_DEFAULT_MATH, _TF32_MATH = 0, 3  # cublasMath_t
_DEVICE_TO_DEVICE = 3  # cudaMemcpyKind
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute
_ALLOCATION_FAILURES = (
    "CUDA_ERROR_OUT_OF_MEMORY",
    "cudaErrorMemoryAllocation",
    "CUBLAS_STATUS_ALLOC_FAILED",
)
BLAS_WORKSPACE_BYTES = 32 << 20  # NVIDIA's recommendation for Hopper

# The parameters of cuBLAS's functions. Every GEMM starts with a handle, two flags, m, n and k.
_GEMM_PREFIX, _MATRIX = (c_void_p, *[c_int] * 5), (c_void_p, c_int)
_STRIDED_MATRIX = (*_MATRIX, c_longlong)
_GEMM_PARAMETERS = {
    "": (*_GEMM_PREFIX, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX),
    "Batched": (*_GEMM_PREFIX, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, c_int),
    "StridedBatched": (
        *(*_GEMM_PREFIX, c_void_p, *_STRIDED_MATRIX * 2),
        *(c_void_p, *_STRIDED_MATRIX, c_int),
    ),
}

_Result = TypeVar("_Result")

xp, ndarray = cupy, cupy.ndarray
create_bare_array = partial(ndarray.__mro__[-2].__new__, ndarray)
"""Creates an array object on which `_init` must still be called."""
get_device: Callable[[], int] = cupy.cuda.runtime.getDevice
get_stream = cupy.cuda.get_current_stream
allocate = cupy.cuda.alloc
get_byte_bounds = cupy.byte_bounds
get_allocator, use_allocator = cupy.cuda.get_allocator, cupy.cuda.using_allocator
_imports = DLPackImports(cupy.cuda)
_staging_rings: dict[int, StagingRing] = {}  # by device


def check_environment() -> None:
    """Raise a BackendError with a hint if the driver, the device or a CUDA library is unusable."""
    runtime = cupy.cuda.runtime
    major = _get_major_version()
    driver = runtime.driverGetVersion()
    if not driver:
        raise BackendError(
            "no NVIDIA driver was found; install one, or start the container with --gpus"
        )
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        messages = {
            _INSUFFICIENT_DRIVER: f"the NVIDIA driver supports CUDA {_format_version(driver)},"
            f" but CuPy needs {major}; update the driver, or replace CuPy with"
            f" cupy-cuda{driver // 1000}x",
            _NO_DEVICE: "no CUDA device is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES",
        }
        default = f"CUDA does not start ({error}); check nvidia-smi, and use spawn instead of fork"
        raise BackendError(messages.get(error.status, default)) from error
    install_hint = f"install the CUDA libraries with: pip install 'cupy-cuda{major}x[ctk]'"
    with _translate_errors("cuBLAS", install_hint):
        blas = cupy.cuda.cublas
        get_cublaslt_address("cublasLtMatmul")
    with _translate_errors("cuBLAS", "check that the device has free memory"):
        blas.getVersion(_get_blas_handle())
    with _translate_errors("NVRTC", install_hint):
        compile_kernel("__global__ void noop() {}", "noop")


@contextmanager
def _translate_errors(library: str, hint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the types differ between libraries and between CuPy's versions
        cause = str(error).strip().partition("\n")[0]
        raise BackendError(f"{library} does not work ({cause}); {hint}") from error


def _format_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def describe() -> dict[str, object]:
    runtime = cupy.cuda.runtime
    device = runtime.getDeviceProperties(get_device())
    return {
        "GPU": device["name"].decode(),
        "compute capability": f"{device['major']}.{device['minor']}",
        "CUDA driver": _format_version(runtime.driverGetVersion()),
        "CuPy": cupy.__version__,
        "BLAS": f"cuBLAS {cupy.cuda.cublas.getVersion(cupy.cuda.get_cublas_handle())}",
    }


@cache
def get_sm_count(device: int) -> int:
    return int(cupy.cuda.runtime.getDeviceProperties(device)["multiProcessorCount"])


@cache
def supports_bfloat16(device: int) -> bool:
    """Return True if the tensor cores of `device` support bfloat16 and TF32."""
    return bool(cupy.cuda.runtime.getDeviceProperties(device)["major"] >= 8)


def synchronize() -> None:
    get_stream().synchronize()
    _imports.release_completed()


def free_cached_memory() -> None:
    _imports.release_completed()
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


@contextmanager
def _translate_allocation_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # each library has its own subclass
        if str(error).startswith(_ALLOCATION_FAILURES):
            raise MemoryError(f"the GPU is out of memory ({error})") from error
        raise


def call_with_memory_retry(function: Callable[[], _Result]) -> _Result:
    """Call a `function` that allocates outside CuPy's pool. If it fails, empty that and retry."""
    try:
        return function()
    except RuntimeError as error:
        # cublasCreate also reports a lack of memory as NOT_INITIALIZED.
        if not str(error).startswith((*_ALLOCATION_FAILURES, "CUBLAS_STATUS_NOT_INITIALIZED")):
            raise
    free_cached_memory()
    with _translate_allocation_failures():
        return function()


def wrap_memory(address: int, size: int, owner: object) -> Any:
    """Return a MemoryPointer to memory on the current device, which keeps `owner` alive."""
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, get_device()), 0)


def from_dlpack(x: Any) -> Array:
    """Import `x`, whose memory then stays allocated until the kernels that read it have run."""
    imported = cupy.from_dlpack(x)
    # A capturing stream runs nothing, and an event that is recorded on it cannot be queried.
    if not imported.size or imported.data.device_id != get_device() or get_stream().is_capturing():
        return imported
    start, end = get_byte_bounds(imported)
    memory = wrap_memory(start, end - start, _imports.create_lease(imported))
    return ndarray(
        imported.shape, imported.dtype, memory + (imported.data.ptr - start), imported.strides
    )


def upload(x: NDArray[Any], address: int) -> None:
    """Enqueue a copy of the current contents of `x`, in C order, without synchronizing."""
    device, stream = get_device(), get_stream()
    if stream.is_capturing():  # the graph would read the ring's memory after it has been reused
        raise GraphError(
            "a host array cannot be uploaded while CuPy's current stream is capturing; move it to"
            " the device before begin_capture, or record the step with backendops.capture"
        )
    ring = _staging_rings.get(device) or _staging_rings.setdefault(device, StagingRing(cupy.cuda))
    ring.upload(x, address, stream)


def copy_on_device(destination: int, source: int, size: int) -> None:
    cupy.cuda.runtime.memcpyAsync(destination, source, size, _DEVICE_TO_DEVICE, get_stream().ptr)


@contextmanager
def use_stream(stream: Any) -> Iterator[None]:
    """Like `with stream`, which before CuPy 14.3 does not restore a stream selected with `use`."""
    previous = get_stream()
    stream.use()
    try:
        yield
    finally:
        previous.use()


@contextmanager
def capture_graph(allocator: Callable[[int], Any]) -> Iterator[list[Any]]:
    """Record the launches of a `with` block. Its target is a list that receives the CUDA graph.

    CuPy's default mode is the relaxed one, in which the block may allocate and load kernels. The
    stream is non-blocking, so other threads may still use the default stream.
    """
    graphs: list[Any] = []
    stream = cupy.cuda.Stream(non_blocking=True)
    with use_stream(stream), use_allocator(allocator):
        stream.begin_capture()
        try:
            yield graphs
            if get_stream() is not stream:
                raise GraphError(
                    "capture cannot replay a function that changes CuPy's current stream or device;"
                    " select them before the call"
                )
        except BaseException:
            with suppress(cupy.cuda.runtime.CUDARuntimeError):  # the error may have invalidated it
                stream.end_capture()
            raise
        with _translate_allocation_failures():
            graphs.append(stream.end_capture())


def copy_bytewise(x: Array) -> Array:
    """Return an aligned copy of `x`. A misaligned access would invalidate the CUDA context."""
    byte_view = ndarray((*x.shape, x.itemsize), np.uint8, x.data, (*x.strides, 1))
    return ndarray(x.shape, x.dtype, byte_view.copy().data)


def compile_kernel(source: str, expression: str) -> Any:
    """Return a kernel for the current device. Its `ptr` is a CUfunction, valid while it lives."""

    def load_kernel() -> Any:
        make_context_current()
        options, names = ("--std=c++17",), (expression,)
        module = cupy.RawModule(code=source, options=options, name_expressions=names)
        return module.get_function(expression).kernel

    return call_with_memory_retry(load_kernel)


def make_context_current() -> None:
    """Bind the device's context to this thread, as the driver and cuBLASLt require.

    A thread that is capturing already has it.
    """
    if not get_stream().is_capturing():
        cupy.cuda.runtime.free(0)


def allow_shared_bytes(function: int, shared_bytes: int) -> None:
    """Set the limit on the dynamic shared memory of a CUfunction, which is 48 KB by default."""
    cupy.cuda.driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)


def get_launch_kernel_address() -> int:
    return _resolve_symbol("libcuda.so.1", "cuLaunchKernel")


def get_cublaslt_address(function: str) -> int:
    """Return the address of `function` in the cuBLASLt that CuPy loaded with cuBLAS."""
    return _resolve_symbol(f"libcublasLt.so.{_get_major_version()}", function)


def _get_major_version() -> int:
    return int(cupy.cuda.runtime.runtimeGetVersion()) // 1000


def raise_driver_error(status: int) -> None:
    with _translate_allocation_failures():
        cupy.cuda.driver.check_status(status)


def raise_cublas_error(status: int) -> None:
    with _translate_allocation_failures():
        cupy.cuda.cublas.check_status(status)


def _get_blas_handle() -> int:
    """Return CuPy's handle for this thread and device, which is created on first use."""
    return int(call_with_memory_retry(cupy.cuda.get_cublas_handle))


@cache
def _load_blas_function(name: str, *parameters: Any) -> Callable[..., int]:
    """Bind a cuBLAS function with ctypes, as CuPy's bindings raise during stream capture."""
    address = _resolve_symbol(f"libcublas.so.{_get_major_version()}", name)
    return CFUNCTYPE(c_int, *parameters)(address)


def _resolve_symbol(library: str, function: str) -> int:
    return cast(getattr(CDLL(library), function), c_void_p).value or 0


def call_gemm(
    suffix: str,
    dtype: DeviceDtype,
    tf32: bool,
    sizes: tuple[int, ...],
    alpha: float,
    inputs: tuple[int, ...],
    beta: float,
    output: tuple[int, ...],
) -> None:
    """Call cublas<t>gemm`suffix` on the current stream. From `sizes` on, the order is cuBLAS's."""
    blas, handle = cupy.cuda.cublas, _get_blas_handle()
    gemm = _load_blas_function(f"{dtype.blas_gemm}{suffix or '_v2'}", *_GEMM_PARAMETERS[suffix])
    set_stream = _load_blas_function("cublasSetStream_v2", c_void_p, c_void_p)
    set_workspace = _load_blas_function("cublasSetWorkspace_v2", c_void_p, c_void_p, c_size_t)
    # The handle's own workspace cannot be captured, and another size could select another kernel.
    # Setting the stream restores it, as CuPy does before each of its calls.
    workspace = allocate(BLAS_WORKSPACE_BYTES)
    scalars = array(dtype.storage.char, (alpha, beta))
    alpha_ptr = scalars.buffer_info()[0]
    original_mode, mode = blas.getMathMode(handle), _TF32_MATH if tf32 else _DEFAULT_MATH
    arguments = handle, *sizes, alpha_ptr, *inputs, alpha_ptr + dtype.itemsize, *output

    def run_gemm() -> None:
        if status := (
            set_stream(handle, get_stream().ptr)
            or set_workspace(handle, workspace.ptr, BLAS_WORKSPACE_BYTES)
            or gemm(*arguments)
        ):
            blas.check_status(status)

    try:
        if mode != original_mode:
            blas.setMathMode(handle, mode)
        call_with_memory_retry(run_gemm)  # cuBLAS loads each kernel on its first use
    finally:
        if mode != original_mode:  # the handle is shared with CuPy
            blas.setMathMode(handle, original_mode)
