# A best-fit allocator of large blocks over anonymous mappings. Included by memory.pyx.
#
# Adjacent free ranges are coalesced, and an allocation takes the start of the smallest range that
# fits. Two ordered indexes make both operations logarithmic. They identify a range by its end
# address, which an allocation from its start does not change.

from cython.operator cimport dereference
from libcpp.map cimport map as sorted_map
from libcpp.set cimport set as sorted_set
from libcpp.utility cimport pair
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport _SC_PAGESIZE, sysconf

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define prefer_huge_pages(start, size) madvise(start, size, MADV_HUGEPAGE)
    #else
    #define prefer_huge_pages(start, size)
    #endif
    // Raising MemoryError could run the garbage collector, which would reenter the allocator.
    template <class Index, class Entry> static bool try_insert(Index* index, Entry entry) {
        try { return index->insert(entry).second; } catch (const std::bad_alloc&) { return false; }
    }
    """
    bint try_insert[Index](Index* index, pair[size_t, size_t] entry)
    void prefer_huge_pages(void* start, size_t size)

cdef enum:
    HUGE_PAGE = 2 << 20

ctypedef pair[size_t, size_t] Pair
ctypedef sorted_map[size_t, size_t].iterator FreeRange  # `first` is its end, and `second` its size

cdef size_t page_size = sysconf(_SC_PAGESIZE), free_page_bytes = 0
# Never deleted, as a program that embeds Python may free arrays after C++'s destructors have run.
cdef sorted_map[size_t, size_t]* by_end = new sorted_map[size_t, size_t]()
cdef sorted_set[Pair]* by_size = new sorted_set[Pair]()  # of (size, end)
# The address hint of the next mapping: far below the libraries, so that mappings are adjacent.
cdef size_t mapped_end = <size_t>&page_size // 2 // HUGE_PAGE * HUGE_PAGE


cdef inline size_t round_up(size_t size, size_t unit) noexcept:
    return (size + unit - 1) // unit * unit


cdef char* allocate_cached_pages(size_t size) noexcept:
    """Return the start of the smallest free range of at least `size` bytes, or NULL."""
    best = by_size.lower_bound(Pair(size, 0))
    if best == by_size.end():
        return NULL
    cdef size_t range_size = dereference(best).first
    cdef size_t end = dereference(best).second
    resize_range(by_end.find(end), range_size - size)
    return <char*>(end - range_size)


cdef void free_pages(size_t start, size_t size) noexcept:
    cdef size_t end = start + size
    cdef FreeRange previous = by_end.find(start), following
    if previous != by_end.end():
        size += dereference(previous).second
        resize_range(previous, 0)
    following = by_end.upper_bound(end)
    if (
        following == by_end.end()
        or dereference(following).first - dereference(following).second != end
    ):
        if not try_insert(by_end, Pair(end, 0)):
            unmap_pages(end - size, size)
            return
        following = by_end.find(end)
    resize_range(following, dereference(following).second + size)


cdef void resize_range(FreeRange free_range, size_t size) noexcept:
    """Move a range's start. An empty range is erased; one that cannot be indexed is unmapped."""
    global free_page_bytes
    cdef size_t end = dereference(free_range).first
    cdef size_t old_size = dereference(free_range).second
    by_size.erase(Pair(old_size, end))
    if size and not try_insert(by_size, Pair(size, end)):
        unmap_pages(end - size, size)
        size = 0
    free_page_bytes += size - old_size
    dereference(free_range).second = size
    if not size:
        by_end.erase(free_range)


cdef size_t count_free_bytes_at_end() noexcept:
    cdef FreeRange last = by_end.find(mapped_end)
    return 0 if last == by_end.end() else dereference(last).second


cdef char* allocate_new_pages(size_t size) noexcept:
    """Map more pages, for a `size` that no free range fits. Return NULL if mmap fails."""
    global mapped_end
    cdef size_t missing_bytes = size - min(count_free_bytes_at_end(), size)
    cdef size_t map_bytes = round_up(mapped_end + missing_bytes, HUGE_PAGE) - mapped_end
    cdef size_t start = map_pages(mapped_end, map_bytes)
    if start and start != mapped_end and map_bytes < size:  # not adjacent to the free range
        munmap(<void*>start, map_bytes)
        map_bytes = size
        start = map_pages(0, map_bytes)
    if not start:
        return NULL
    mapped_end = start + map_bytes
    poison_region(<void*>start, map_bytes)
    free_pages(start, map_bytes)
    return allocate_cached_pages(size)


cdef size_t map_pages(size_t address_hint, size_t size) noexcept:
    cdef void* start = mmap(
        <void*>address_hint, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
    )
    if start == MAP_FAILED:
        return 0
    prefer_huge_pages(start, size)
    return <size_t>start


cdef void release_pages(size_t size) noexcept:
    """Unmap up to `size` bytes of the free range with the lowest address."""
    cdef FreeRange lowest = by_end.begin()
    cdef size_t range_size = dereference(lowest).second
    size = min(round_up(size, page_size), range_size)
    unmap_pages(dereference(lowest).first - range_size, size)
    resize_range(lowest, range_size - size)


cdef void unmap_pages(size_t start, size_t size) noexcept:
    global mapped_end
    if start + size == mapped_end:
        mapped_end = start
    unpoison_region(<void*>start, size)  # a later mapping may reuse these addresses
    munmap(<void*>start, size)
