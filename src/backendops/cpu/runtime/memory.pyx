"""A caching allocator for aligned arrays and scratch space.

Page faults on newly mapped memory can cost more than the kernel that fills it, so a deallocated
Buffer returns its block to a bounded cache. Small blocks come from the C heap, and are cached in
one free list per size class. Large blocks come from mapped pages (pages.pxi), which form one more
class. Eviction starts with the least recently used class.

The GIL guards all state.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.ref cimport Py_INCREF, PyObject
from libc.math cimport ceil
from libc.stdlib cimport free, realloc
from posix.stdlib cimport posix_memalign

from . cimport processor

import os

import numpy as np

from ...errors import BackendError

cnp.import_array()

cdef extern from *:
    """
    #if defined(__GLIBC__)
    #include <malloc.h>
    #define trim_heap() malloc_trim(0)
    #elif defined(__APPLE__)
    #include <malloc/malloc.h>
    #define trim_heap() malloc_zone_pressure_relief(NULL, 0)
    #else
    #define trim_heap()
    #endif

    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #define RED_ZONE 64
    #define poison_region ASAN_POISON_MEMORY_REGION
    #define unpoison_region ASAN_UNPOISON_MEMORY_REGION
    #else
    #define RED_ZONE 0
    #define poison_region(start, size)
    #define unpoison_region(start, size) (void)(start)
    #endif
    """
    void trim_heap()  # releases the C heap's interior free pages to the OS
    # AddressSanitizer does not track cached blocks, so they are poisoned manually.
    const size_t RED_ZONE
    void poison_region(void* start, size_t size)
    void unpoison_region(void* start, size_t size)

    void __builtin_prefetch(const void*, int for_writing)
    int __builtin_clzll(unsigned long long)
    Py_ssize_t Py_REFCNT(PyObject*)

cdef enum:
    ALIGNMENT = 64
    MAX_HEAP_BLOCK_BYTES = 240 << 10  # a size class boundary. Larger blocks are mapped
    SLACK_BYTES = 4 << 20  # less free memory than this is not released
    SCRATCH_PADDING = 8704  # bytes, so that a core does not prefetch another thread's scratch
    CLASS_COUNT = 8 * 64  # eight for each power of two
    MAPPED_CLASS = 0  # the size class of every mapped block
    MAX_AXES = 64
    PREFETCH_MIN_COUNT = 1000  # a longer free list is unlikely to fit in the processor's cache
    PREFETCH_BYTES = 2048  # of a block. The hardware prefetcher covers the rest

cdef struct FreeList:  # an array, because a linked list would read uncached blocks
    char** blocks
    size_t count, max_count
    size_t block_bytes

include "pages.pxi"

VARIABLE = "BACKENDOPS_CPU_CACHE_MB"

cdef double MAX_BUFFER_BYTES = 2.0**60
cdef FreeList free_lists[CLASS_COUNT]
cdef size_t last_used[CLASS_COUNT]  # the value of `allocation_count`
cdef size_t allocation_count = 0
cdef size_t free_heap_bytes = 0, live_bytes = 0, peak_live_bytes = 0
cdef size_t untrimmed_bytes = 0  # freed to the C heap since the last trim
cdef size_t cache_limit = read_cache_limit()
cdef Buffer shared_scratch = None


cdef size_t read_cache_limit() except? 0:
    text = os.environ.get(VARIABLE, "").strip() or "1024"
    if not text.isdecimal():
        raise BackendError(f"{VARIABLE} must be a non-negative integer (MiB), got {text!r}")
    return min(int(text) << 20, 1 << 60)


@cython.final
@cython.freelist(64)
cdef class Buffer:
    """Owns a block of memory, and returns it to the cache on deallocation."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        # NumPy requires the buffer protocol to set an array's `writeable` flag again.
        PyBuffer_FillInfo(view, self, self.data, self.capacity, False, flags)

    def __dealloc__(self):
        global live_bytes
        if self.data == NULL:
            return
        live_bytes -= self.capacity
        poison_region(self.data, self.capacity)
        cdef int size_class = get_size_class(self.capacity)
        if size_class == MAPPED_CLASS:
            free_pages(<size_t>self.data, self.capacity)
        else:
            push_block(&free_lists[size_class], self.data, self.capacity)
        if free_heap_bytes + free_page_bytes > cache_limit:
            shrink_cache(cache_limit)


cdef inline int get_size_class(size_t capacity) noexcept:
    """The class encodes the four leading bits of `capacity`, rounded up, and their position."""
    if cache_limit and capacity > MAX_HEAP_BLOCK_BYTES:
        return MAPPED_CLASS
    cdef int shift = 60 - __builtin_clzll(capacity - 1)
    return 8 * shift + ((capacity - 1) >> shift) - 8


cdef Buffer new_buffer(double size):
    """`size` is in bytes, as a double so that a product of dimensions cannot overflow."""
    global allocation_count, live_bytes, peak_live_bytes
    if size > MAX_BUFFER_BYTES:
        raise MemoryError(f"cannot allocate {size:.3g} bytes")
    cdef size_t capacity = <size_t>max(size, <double>ALIGNMENT) + RED_ZONE
    cdef int size_class = get_size_class(capacity)
    if size_class == MAPPED_CLASS:
        capacity = round_up(capacity, page_size)
    elif cache_limit:
        capacity = <size_t>(size_class % 8 + 9) << size_class // 8
    cdef Buffer buffer = Buffer.__new__(Buffer)
    allocation_count += 1
    last_used[size_class] = allocation_count
    cdef char* data
    if size_class == MAPPED_CLASS:
        data = allocate_cached_pages(capacity)
    else:
        data = pop_block(&free_lists[size_class])
    buffer.data = data if data else evict_and_allocate(capacity, size_class)
    buffer.capacity = capacity
    unpoison_region(buffer.data, <size_t>max(size, 0.0))
    live_bytes += capacity
    peak_live_bytes = max(peak_live_bytes, live_bytes)
    return buffer


cdef Buffer new_scratch(double size, int thread_count):
    """Return scratch space of `size` bytes for each thread.

    Consecutive calls reuse one buffer, so each thread's region stays in its core's cache. Any other
    block may last have been written by another core, which costs a coherence miss per line.
    """
    global shared_scratch
    cdef Buffer scratch = None
    cdef size_t stride = processor.l2_cache_bytes * 5 // 4 + SCRATCH_PADDING
    cdef int thread
    if size + SCRATCH_PADDING <= stride and thread_count * stride <= cache_limit:
        if shared_scratch is None or shared_scratch.capacity < thread_count * stride:
            scratch = shared_scratch = new_buffer(<double>stride * thread_count)
        elif Py_REFCNT(<PyObject*>shared_scratch) == 1:  # no other call is using it
            scratch = shared_scratch
    if scratch is None:
        size = ceil(size / <double>ALIGNMENT) * <double>ALIGNMENT
        scratch = new_buffer((size + RED_ZONE) * thread_count)
        stride = <size_t>size + RED_ZONE
    scratch.stride = stride
    poison_region(scratch.data, scratch.capacity)
    for thread in range(thread_count):
        unpoison_region(scratch.data + thread * stride, <size_t>size)
    return scratch


cdef inline void push_block(FreeList* free_list, char* block, size_t capacity) noexcept:
    global free_heap_bytes
    cdef void* resized
    if free_list.count == free_list.max_count:
        resized = realloc(free_list.blocks, (2 * free_list.max_count + 8) * sizeof(char*))
        if resized == NULL:
            free(block)
            return
        free_list.blocks = <char**>resized
        free_list.max_count = 2 * free_list.max_count + 8
    free_list.blocks[free_list.count] = block
    free_list.block_bytes = capacity
    free_list.count += 1
    free_heap_bytes += capacity


cdef inline char* pop_block(FreeList* free_list) noexcept:
    """Return a cached block, or NULL."""
    global free_heap_bytes
    if not free_list.count:
        return NULL
    free_list.count -= 1
    free_heap_bytes -= free_list.block_bytes
    if free_list.count > PREFETCH_MIN_COUNT:
        prefetch_block(free_list.blocks[free_list.count - 1], free_list.block_bytes)
    return free_list.blocks[free_list.count]


cdef inline void prefetch_block(char* start, size_t size) noexcept:
    cdef size_t line
    for line in range(min(size, <size_t>PREFETCH_BYTES) // ALIGNMENT):
        __builtin_prefetch(start + line * ALIGNMENT, 1)


cdef char* evict_and_allocate(size_t capacity, int size_class) except NULL:
    """Evict until live plus cached bytes are within 9/8 of the peak live bytes, and allocate."""
    cdef size_t needed = live_bytes + capacity
    cdef size_t peak = max(peak_live_bytes, needed)
    cdef size_t reusable = count_free_bytes_at_end() if size_class == MAPPED_CLASS else 0
    shrink_cache(peak + peak // 8 + SLACK_BYTES - needed + reusable)
    cdef char* block = try_allocate(capacity, size_class)
    if block == NULL:
        shrink_cache(0)
        block = try_allocate(capacity, size_class)
    if block == NULL:
        raise MemoryError(f"cannot allocate {capacity / 2.0**20:,.1f} MiB")
    return block


cdef char* try_allocate(size_t capacity, int size_class) noexcept:
    global untrimmed_bytes
    if size_class == MAPPED_CLASS:
        return allocate_new_pages(capacity)
    cdef void* block
    if posix_memalign(&block, ALIGNMENT, capacity):
        return NULL
    poison_region(block, capacity)
    untrimmed_bytes -= min(untrimmed_bytes, capacity)
    return <char*>block


cdef void shrink_cache(size_t size) noexcept:
    """Evict the least recently used size classes until at most `size` bytes are cached."""
    global untrimmed_bytes
    cdef int size_class, oldest
    cdef FreeList* free_list
    while free_heap_bytes + free_page_bytes > size:
        oldest = MAPPED_CLASS if free_page_bytes else -1
        for size_class in range(CLASS_COUNT):
            if free_lists[size_class].count:
                if oldest < 0 or last_used[size_class] < last_used[oldest]:
                    oldest = size_class
        if oldest == MAPPED_CLASS:
            release_pages(free_heap_bytes + free_page_bytes - size)
            continue
        free_list = &free_lists[oldest]
        if free_list.block_bytes <= MAX_HEAP_BLOCK_BYTES:  # the C library maps larger ones itself
            untrimmed_bytes += free_list.block_bytes
        free(pop_block(free_list))
        if not free_list.count:
            free(free_list.blocks)
            free_list.blocks = NULL
            free_list.max_count = 0
    if untrimmed_bytes > SLACK_BYTES + live_bytes // 64:  # a trim traverses the entire heap
        trim_heap()
        untrimmed_bytes = 0


def empty_cache():
    """Release all cached memory and scratch space to the OS."""
    global peak_live_bytes, shared_scratch, untrimmed_bytes
    shared_scratch = None
    shrink_cache(0)
    trim_heap()
    peak_live_bytes = live_bytes
    untrimmed_bytes = 0


def get_cached_bytes():
    """Return the size of the cached free blocks."""
    return free_heap_bytes + free_page_bytes


def get_cache_limit():
    """Return the upper bound of `get_cached_bytes()`."""
    return cache_limit


cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, int type_number):
    """Return an uninitialized C-contiguous float32 or float64 array."""
    cdef double size = 4 if type_number == cnp.NPY_FLOAT32 else 8
    cdef int axis
    for axis in range(ndim):
        size *= shape[axis]
    cdef Buffer buffer = new_buffer(size)
    cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(ndim, shape, type_number, buffer.data)
    Py_INCREF(buffer)
    cnp.PyArray_SetBaseObject(array, buffer)
    return array


def empty(shape, dtype):
    """Like `numpy.empty`, but float32 and float64 arrays are aligned and use the cache."""
    cdef cnp.npy_intp sizes[MAX_AXES]
    cdef int ndim = 0
    if type(shape) is not tuple or len(shape) > MAX_AXES or not is_native_float(dtype):
        return np.empty(shape, dtype)
    try:
        for size in <tuple>shape:
            sizes[ndim] = size
            ndim += 1
    except OverflowError:
        raise MemoryError(f"cannot allocate an array of shape {shape}") from None
    return new_array(ndim, sizes, (<cnp.dtype>dtype).type_num)


cdef inline bint is_native_float(dtype) noexcept:
    return (
        isinstance(dtype, cnp.dtype)
        and (<cnp.dtype>dtype).type_num in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)
        and cnp.PyArray_IsNativeByteOrder((<cnp.dtype>dtype).byteorder)
    )
