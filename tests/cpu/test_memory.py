"""The allocator and its cache of freed memory."""

import ctypes
import itertools
import mmap
import os

import numpy as np
import pytest

from backendops.cpu.runtime import memory
from tests.arrays import MIB
from tests.process.child import (
    linux_only,
    read_process_status,
    run_function,
    run_source,
    without_sanitizer,
)

FLOAT32 = np.dtype(np.float32)
HAS_RED_ZONES = "asan" in os.environ.get("LD_PRELOAD", "")
needs_cache = pytest.mark.skipif(
    memory.get_cache_limit() < 256 * MIB or HAS_RED_ZONES,
    reason="requires the default cache configuration",
)


@pytest.fixture(autouse=True)
def empty_cache():
    memory.empty_cache()


def allocate(size):
    return memory.empty((size // 4,), FLOAT32)


@pytest.mark.parametrize("dtype", [FLOAT32, np.dtype(np.float64)])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5, 7), (1,) * 64, (70_000,), (MIB + 1,)])
def test_arrays_are_aligned_to_cache_lines(shape, dtype):
    x = memory.empty(shape, dtype)
    assert (type(x), x.shape, x.dtype, x.ctypes.data % 64) == (np.ndarray, shape, dtype, 0)
    assert x.flags.c_contiguous and x.flags.writeable


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2,), np.dtype(">f4")), ((2,), "f8"), ([2, 3], FLOAT32), (2, bool)]
)
def test_other_shapes_and_dtypes_match_numpy(shape, dtype):
    x, expected = memory.empty(shape, dtype), np.empty(shape, dtype)
    assert (x.shape, x.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize(
    "shape",
    [(-1,), (-2, -2), (1,) * 65, (2**62,), (2**32, 2**32), (2**62,) * 20 + (0,), (2**64,)],
    ids=lambda shape: str(shape)[:30],
)
def test_invalid_shapes_raise(shape):
    with pytest.raises((MemoryError, ValueError)):
        memory.empty(shape, FLOAT32)


def test_an_array_can_be_made_writable_again():
    x = allocate(64)
    x.flags.writeable = False
    x.flags.writeable = True
    x[:] = 2
    assert x.sum() == 32


def test_live_arrays_never_overlap():
    """Sizes on both sides of each size class boundary, first newly allocated and then reused."""
    boundaries = {(eighths << shift) // 4 for eighths in range(8, 16) for shift in range(0, 16)}
    counts = [boundary + step for boundary in sorted(boundaries) for step in (-1, 0, 1)]
    for order in (counts, counts[::-1]):
        arrays = [allocate(4 * count) for count in order]
        for index, x in enumerate(arrays):
            x.fill(index)
        assert all((x == index).all() for index, x in enumerate(arrays))
        del arrays, x


@needs_cache
@pytest.mark.parametrize("size", [1024, MIB // 2, 4 * MIB])
def test_memory_is_reused_after_its_last_view_is_deleted(size):
    x = allocate(size)
    address, view, before = x.ctypes.data, x[1:], memory.get_cached_bytes()
    del x
    assert memory.get_cached_bytes() == before
    del view
    assert memory.get_cached_bytes() == before + size
    assert allocate(size - 4).ctypes.data == address


@needs_cache
def test_freed_pages_are_reused_for_other_sizes():
    address = allocate(12 * MIB).ctypes.data
    before = memory.get_cached_bytes()
    parts = [allocate(size * MIB) for size in (3, 7, 2)]
    assert memory.get_cached_bytes() == before - 12 * MIB
    del parts[0], parts[1], parts[0]
    assert allocate(12 * MIB).ctypes.data == address


@pytest.mark.skipif(not HAS_RED_ZONES, reason="requires `make sanitize`")
@pytest.mark.parametrize("size", [1000, 1024, MIB])
def test_cached_memory_is_poisoned_for_address_sanitizer(size):
    def is_poisoned(address):
        return ctypes.CDLL(None)["__asan_address_is_poisoned"](ctypes.c_void_p(address))

    x, _adjacent = allocate(size), allocate(size)
    start = x.ctypes.data
    assert [is_poisoned(start + offset) for offset in (0, size - 1, size)] == [0, 0, 1]
    del x
    assert is_poisoned(start) and memory.get_cached_bytes()


def allocate_and_free_large_arrays():
    """Foreign mappings occupy the addresses after the allocator's, as another library's might."""
    libc, rng, live = ctypes.CDLL(None), np.random.default_rng(0), {}
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    for step in range(600):
        x = allocate(int(rng.integers(MIB // 8, 5 * MIB)))
        x[::256] = step
        if step % 50 == 0:
            end = -(-(x.ctypes.data + x.nbytes) // (2 * MIB)) * 2 * MIB
            libc.mmap(end, mmap.PAGESIZE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        live[int(rng.integers(12))] = step, x
        assert all((array[::256] == marker).all() for marker, array in live.values())


@pytest.mark.parametrize("limit", ["3", "1024"])
def test_live_arrays_are_intact_after_random_allocations(limit):
    run_function(allocate_and_free_large_arrays, BACKENDOPS_CPU_CACHE_MB=limit)


@needs_cache
def test_cache_size_is_bounded_by_peak_usage_for_distinct_sizes():
    sizes = [int(size) for size in np.geomspace(MIB, 64 * MIB, 200)]
    for size in itertools.chain(sizes, reversed(sizes)):
        allocate(size)
        assert memory.get_cached_bytes() <= 64 * MIB * 9 // 8 + 8 * MIB


@linux_only
@needs_cache
@without_sanitizer
def test_emptying_the_cache_returns_memory_to_the_system():
    allocate(32 * MIB).fill(1)
    before = read_process_status("VmRSS")
    memory.empty_cache()
    assert memory.get_cached_bytes() == 0
    assert before - read_process_status("VmRSS") > 31 * MIB


def free_all_but_every_sixteenth(empties_cache):
    before = read_process_status("VmRSS")
    results = [allocate(120_000) for _ in range(1600)]
    for x in results:
        x.fill(1)
    del x
    results = results[::16]
    if empties_cache:
        memory.empty_cache()
    assert (
        read_process_status("VmRSS") - before < 100 * 120_000 + memory.get_cached_bytes() + 8 * MIB
    )
    assert not (empties_cache and memory.get_cached_bytes())


@linux_only
@without_sanitizer
@pytest.mark.parametrize(("empties_cache", "limit"), [(True, "1024"), (False, "4")])
def test_a_fragmented_heap_is_released_to_the_system(empties_cache, limit):
    run_function(free_all_but_every_sixteenth, empties_cache, BACKENDOPS_CPU_CACHE_MB=limit)


@needs_cache
def test_allocation_is_best_fit_and_free_ranges_coalesce():
    sizes = [MIB // 4 + 2**16 * (index * 7 % 20) for index in range(20)]
    address = allocate(2 * sum(sizes) + 4 * MIB).ctypes.data
    pairs = [(allocate(size), allocate(size)) for size in sizes]
    free_addresses = {freed.nbytes: freed.ctypes.data for freed, _ in pairs}
    separators = [separator for _, separator in pairs]
    del pairs
    assert all(allocate(size).ctypes.data == free_addresses[size] for size in sizes)
    del separators
    assert allocate(2 * sum(sizes)).ctypes.data == address


def free_more_than(limit):
    arrays = [allocate(size * MIB) for size in (8, 1, 1, 1, 1, 1, 1)]
    while arrays:
        del arrays[0]
        assert memory.get_cached_bytes() <= limit * MIB
    assert memory.get_cached_bytes() == limit * MIB


@without_sanitizer
@pytest.mark.parametrize("limit", [0, 4])
def test_the_limit_can_be_set(limit):
    run_function(free_more_than, limit, BACKENDOPS_CPU_CACHE_MB=f" {limit} ")


def test_an_invalid_limit_raises():
    source = """
import backendops as bo
try:
    bo.get_backend()
except bo.BackendError as error:
    print(error)
"""
    assert "BACKENDOPS_CPU_CACHE_MB must be" in run_source(source, BACKENDOPS_CPU_CACHE_MB="1G")
