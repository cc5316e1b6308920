"""RawModule and cuLaunchKernel: the .cu text is compiled for the host, and launches are checked."""

import ctypes
import hashlib
import itertools
import math
import os
import re
import shlex
import struct
import subprocess
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import c_size_t, c_uint, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from backendops.gpu.dtypes import BFLOAT16, FLOAT32, FLOAT64
from backendops.gpu.kernels import INSTANTIATIONS, read_source

from .memory import DeviceFaultError, find_allocation, require
from .state import state, wrap_c_function
from .streams import submit

COMPILER = shlex.split(os.environ.get("CXX", "c++"))
_HEADERS = [Path(__file__).with_name(name) for name in ("host.h", "mma.h")]
_BUILD_DIRECTORY = Path(__file__).parents[3] / "build" / "emulator"  # a cache for all processes
_FLAGS = [
    *("-std=c++17", "-fPIC", "-w", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"),
    *("-fsanitize=alignment,null,bounds", "-fno-sanitize-recover=all", "-fno-exceptions"),
    *(f"-include{header}" for header in _HEADERS),
]
_GRID_LIMITS, _BLOCK_LIMITS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MAX_THREADS, _MAX_PARAMETER_BYTES = 1024, 4096
_DEFAULT_SHARED_BYTES = 48 << 10
_MAX_SHARED_BYTES = 99 << 10  # the lowest opt-in limit from sm_80 on: that of sm_86 and sm_120
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute
_ELEMENT_DTYPES = {
    **{dtype.c_name: dtype.storage for dtype in (FLOAT32, FLOAT64, BFLOAT16)},
    "long long": "int64",
    "bool": "bool",
}
_Report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int)
_loaded = weakref.WeakValueDictionary()


class Parameter(NamedTuple):
    c_type: str
    size: int
    element_type: str | None
    """The C type that it points to, if it is a pointer or starts with one."""


@cache
def _build_library(code, expressions, optimization):
    entries = "".join(
        f'extern "C" void run_{index}(const char* bytes) {{ host::call(&{name}, bytes); }}\n'
        f'extern "C" void describe_{index}(host::Report r) {{ host::describe(&{name}, r); }}\n'
        for index, name in enumerate(expressions)
    )
    flags = [*_FLAGS, optimization]
    headers = "".join(header.read_text() for header in _HEADERS)
    key = hashlib.sha256(f"{COMPILER}{flags}{headers}{code}{entries}".encode())
    if not (library := _BUILD_DIRECTORY / f"{key.hexdigest()}.so").exists():
        _BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILD_DIRECTORY) as directory:
            command = [*COMPILER, *flags, "-c", "-x", "c++", "-", "-o", f"{directory}/o"]
            result = subprocess.run(command, input=code + entries, text=True, capture_output=True)
            require(result.returncode == 0, result.stderr)
            # Linked separately, so that the sanitizer's own library is not needed.
            subprocess.run(
                [*COMPILER, "-shared", f"{directory}/o", "-o", f"{directory}/so"], check=True
            )
            os.replace(f"{directory}/so", library)
    return ctypes.PyDLL(str(library))  # PyDLL holds the GIL, which serializes launches


def _build_family(family):
    # Only the tiled attention kernels run long enough to make up for the compile time of -O2.
    optimization = "-O2" if family == "attention" else "-O1"
    return _build_library(read_source(family), INSTANTIATIONS[family], optimization)


def build_all():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_build_family, INSTANTIATIONS))


class RawModule:
    def __init__(self, *, code, options, name_expressions):
        require(type(options) is tuple and "--std=c++17" in options, "the kernels need C++17")
        self._code, self._names = code, tuple(name_expressions)

    def get_function(self, name):
        require(name in self._names, f"{name} is not among the name expressions")
        for family, listed in INSTANTIATIONS.items():
            if self._code == read_source(family):
                require(
                    name in listed, f"{name} is not listed, so the NVRTC tests do not compile it"
                )
                return RawKernel(_build_family(family), listed.index(name), name)
        return RawKernel(_build_library(self._code, (name,), "-O0"), 0, name)


class RawKernel:
    def __init__(self, library, index, name):
        self._name, self._parameters = name, []
        self._entry, self._launch = library[f"run_{index}"], library.launch
        self._launch.restype = ctypes.c_char_p
        library[f"describe_{index}"](_Report(self._add_parameter))
        self.device, self.ptr = state.device, id(self)
        self.max_shared_bytes = _DEFAULT_SHARED_BYTES
        _loaded[self.ptr] = self

    kernel = property(lambda self: self)

    def _add_parameter(self, pretty_name, size):
        c_type = re.search(r"P = (.*)\]", pretty_name.decode())[1]
        c_type = c_type.replace("long int", "long").replace("short unsigned int", "unsigned short")
        c_type = c_type.replace(" *", "*").replace("const ", "")
        pointer = re.fullmatch(r"(?:Matrix|Input)<(.*)>|(.*)\*", c_type)
        self._parameters.append(Parameter(c_type, size, pointer and (pointer[1] or pointer[2])))

    def copy_arguments(self, addresses):
        """Return the bytes of each argument, which the driver also copies at the launch."""
        count = len(self._parameters)
        require(len(addresses) == count, f"{len(addresses)} arguments for {count} parameters")
        return list(map(_copy_argument, range(count), addresses, self._parameters))

    def run(self, grid, block, shared_bytes, arguments):
        with self.name_errors():
            self._run(grid, block, shared_bytes, arguments)

    @contextmanager
    def name_errors(self):
        try:
            yield
        except DeviceFaultError as error:
            raise DeviceFaultError(f"{self._name}: {error}") from None

    def _run(self, grid, block, shared_bytes, arguments):
        require(self.device == state.device, "it was loaded for another GPU")
        _require_within("grid", grid, _GRID_LIMITS)
        _require_within("block", block, _BLOCK_LIMITS)
        require(math.prod(block) <= _MAX_THREADS, f"a block of {block} has too many threads")
        require(shared_bytes <= self.max_shared_bytes, f"{shared_bytes=} needs an opt-in")
        allocations = {
            index: _find_argument_allocation(index, arguments[index], parameter)
            for index, parameter in enumerate(self._parameters)
            if parameter.element_type
        }
        packed = b"".join(arguments)
        require(len(packed) <= _MAX_PARAMETER_BYTES, "the parameters are too large")
        state.calls.append(self._name)
        skipped = 0 if state.max_blocks is None else max(math.prod(grid) - state.max_blocks, 0)
        sizes = struct.pack("7I", *grid, *block, shared_bytes)
        flushes_subnormals = "double" not in self._name
        message = self._launch(
            self._entry, sizes, packed, ctypes.c_ulonglong(skipped), flushes_subnormals
        )
        require(message is None, message and message.decode())
        for index, memory in allocations.items():
            intact = memory is None or memory.is_intact()
            require(intact, f"it wrote outside the allocation of argument {index}")


@wrap_c_function(c_size_t, *[c_uint] * 7, c_size_t, ctypes.POINTER(c_void_p), c_void_p)
def launch_kernel(function, *rest):
    """cuLaunchKernel. The launcher ends its list of arguments with a null."""
    *sizes, shared_bytes, stream, addresses, extra = rest
    require(extra is None, "`extra` is not emulated")
    kernel = _loaded[function]
    with kernel.name_errors():
        arguments = kernel.copy_arguments(list(itertools.takewhile(bool, addresses)))
    submit(partial(kernel.run, tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes, arguments), stream)


def set_function_attribute(function, attribute, value):
    """cuFuncSetAttribute, as CuPy binds it."""
    require(attribute == _MAX_DYNAMIC_SHARED_SIZE_BYTES, f"{attribute=} is not emulated")
    require(value <= _MAX_SHARED_BYTES, f"{value} bytes of shared memory do not fit on sm_86")
    _loaded[function].max_shared_bytes = value


def _require_within(name, sizes, limits):
    within = all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True))
    require(within, f"the {name} {sizes} is outside the limits")


def _copy_argument(index, address, parameter):
    """Check an argument's bits against its parameter's type, and return them."""
    c_type, size, element_type = parameter
    data = ctypes.string_at(address, size)
    if c_type == "double":  # an integer's bits would be a subnormal double
        has_type = not 0 < struct.unpack("q", data)[0] < 2**52
    elif c_type == "long long":  # a typical double's bits would be a huge integer
        has_type = not 1e-30 < abs(struct.unpack("d", data)[0]) < 1e30
    else:  # a struct is the buffer of a bytes object, whose length is stored two words before it
        has_type = element_type or ctypes.c_ssize_t.from_address(address - 16).value == size
    require(has_type, f"argument {index} is not of type {c_type}")
    return data


def _find_argument_allocation(index, data, parameter):
    """Check a pointer argument's device and dtype. Return its allocation, or None if it is null."""
    (address,) = struct.unpack_from("q", data)
    if not address:
        return None
    memory, dtype = find_allocation(address), _ELEMENT_DTYPES.get(parameter.element_type)
    require(memory.device == state.device, f"argument {index} is on another GPU")
    has_type = dtype is None or memory.dtype in (dtype, np.uint8)
    require(has_type, f"argument {index} is not of type {parameter.c_type}")
    return memory
