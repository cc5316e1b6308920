"""A DLPack-only array, and tracemalloc measurements of a call."""

import tracemalloc

MIB = 2**20


class DLPackProducer:
    """An array that implements only the DLPack protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def trace_memory(function, *arguments, **options):
    """Call `function`. Return its result, the bytes still allocated, and the peak bytes."""
    tracemalloc.start()
    try:
        return function(*arguments, **options), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def measure_peak_bytes(function, *arguments, **options):
    return trace_memory(function, *arguments, **options)[2]
