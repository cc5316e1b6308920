"""Exposes the thread pool's limit to threadpoolctl."""

import os
from collections.abc import Callable

_KMP_VARIABLE = "KMP_DUPLICATE_LIB_OK"  # importing threadpoolctl sets it


def register_controller(get_count: Callable[[], int], set_count: Callable[[int], None]) -> None:
    """Register the accessors of the calling thread's limit, if threadpoolctl is installed."""
    was_set = _KMP_VARIABLE in os.environ
    try:
        from threadpoolctl import LibController, register
    except ImportError:
        return
    finally:
        if not was_set:
            os.environ.pop(_KMP_VARIABLE, None)

    class BackendopsController(LibController):  # type: ignore[misc]
        user_api = "openmp"
        internal_api = "backendops"
        filename_prefixes = ("threads.",)
        check_symbols = ("backendops_thread_pool",)
        get_num_threads = staticmethod(get_count)
        set_num_threads = staticmethod(set_count)

        def get_version(self) -> None:
            return None

    register(BackendopsController)
