"""The emulated device's properties and call log. Tests read and modify them."""

import ctypes
import threading
import weakref
from dataclasses import dataclass, field

from .memory import count_allocated_bytes, disable_reuse, require


@dataclass
class State:
    array_type: type = object
    device: int = 0
    major: int = 9
    sm_count: int = 3
    has_algorithms: bool = True
    """Whether cuBLASLt's heuristic returns an algorithm."""
    rejects_matmul: bool = False
    """Whether cublasLtMatmul then returns NOT_SUPPORTED."""
    memory_limit: int | None = None
    max_blocks: int | None = None
    """If set, a launch runs only this many blocks, at the end of its grid."""
    sync_count: int = 0
    last_error: Exception | None = None
    """The exception from the last failed C function, which can only return a status."""
    calls: list[str] = field(default_factory=list)
    """Each kernel and cuBLAS function, in order."""
    is_busy: bool = False
    """Whether work appears to be unfinished until the next synchronization."""
    unfinished_copies: list[tuple[int, bytes]] = field(default_factory=list)
    """The source address and contents of each host-to-device copy since then."""
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    """The CUDA graphs that exist."""
    thread_local: threading.local = field(default_factory=threading.local)
    """The current `stream` and `allocator`, if they are not the defaults."""

    def reset(self, array_type):
        self.__init__(array_type)
        disable_reuse()

    def list_launches(self):
        """Return `calls` without the uploads and the template arguments."""
        return [name.partition("<")[0] for name in self.calls if name != "copy to device"]

    def can_allocate(self, size):
        return self.memory_limit is None or count_allocated_bytes() + size <= self.memory_limit

    def raise_last_error(self, status):
        raise self.last_error

    def record_sync(self):
        self.sync_count += 1
        self.is_busy = False
        copies, self.unfinished_copies = self.unfinished_copies, []
        for address, data in copies:
            is_intact = ctypes.string_at(address, len(data)) == data
            require(is_intact, "the source of a copy was overwritten before the copy had finished")


state = State()


def wrap_c_function(*parameters):
    """Wrap a function as a C callback. Its status is its result, 0 for None, or 1 if it raises."""

    def decorate(function):
        def call(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:
                state.last_error = error
                return 1

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(call)

    return decorate
