# The float32 and float64 number format: its packing routines and its micro-kernel.
#
# blocking.pxi and micro_tile.pxi are generic over the format. A module includes one file that
# defines the names below. A packed lane has the size of an element of the output, and holds
# VALUES_PER_LANE values along K, or one scale.
#
#   READS_UNPACKED        whether the micro-kernel can read an operand without packing
#   WIDENS_B              whether it converts B to float32, and multiplies by a float32 A
#   K_GROUP               the alignment along K of every block and partition
#   VALUES_PER_LANE       see above
#   A_CONVERSION_COST     the cost of converting A, as a number of extra columns of B
#   get_packed_a_length   the packed lanes in a row of A, for a given K
#   get_packed_b_length   the same for a column of B
#   pack_a, pack_b        the packing routines
#   run_micro_kernel      the micro-kernel
#
# Needs: common.pxi, copying.pxi, prefetch.pxi, micro_tile.pxi, blocking.pxi

cdef enum:
    READS_UNPACKED = 1
    WIDENS_B = 0
    K_GROUP = 1
    VALUES_PER_LANE = 1
    A_CONVERSION_COST = 0
    CAN_INTERLEAVE = VECTOR_BYTES == 32


cdef inline Py_ssize_t get_packed_b_length(Py_ssize_t k) noexcept nogil:
    return k


cdef inline Py_ssize_t get_packed_a_length(Py_ssize_t k) noexcept nogil:
    return k


cdef inline void pack_b(Matrix b, floating* packed, Py_ssize_t k, Py_ssize_t n) noexcept nogil:
    """Copy `b` (k, n) into contiguous micro-panels, zero-padding the last vector of each row."""
    cdef floating type_tag = 0
    cdef Py_ssize_t width = get_panel_width(n, type_tag), start, row, cols, tail_lanes
    cdef Matrix source, panel
    if b.col_stride == 1 or n == 1:
        pack_row_major_b(<floating*>b.data, b.row_stride, packed, k, n)
        return
    for start in steps(0, n, width):
        source = submatrix(b, 0, start, type_tag)
        panel = Matrix(packed + start * k, width, 1)
        cols = min(width, n - start)
        if b.row_stride == 1:
            transpose_block(source, panel, k, cols, True, type_tag)
            continue
        tail_lanes = cols % lanes(type_tag)
        for row in range(k if tail_lanes else 0):
            store_all(element_pointer(panel, row, cols - tail_lanes, type_tag), splat(<floating>0))
        copy_block(source, panel, k, cols, False, type_tag)


cdef void pack_row_major_b(
    const floating* b, Py_ssize_t row_stride, floating* packed, Py_ssize_t k, Py_ssize_t n
) noexcept nogil:
    cdef floating type_tag = 0
    cdef Py_ssize_t width = get_panel_width(n, type_tag), nr = NR_VECTORS * lanes(type_tag)
    cdef Py_ssize_t aligned_n = n - n % nr, start, row, j
    cdef const floating* source
    cdef floating* destination
    for row in range(k):
        source = b + row * row_stride
        destination = packed + row * width
        for start in steps(0, aligned_n, nr):
            prefetch_range(source + 4 * row_stride + start, nr * sizeof(floating))
            for j in steps(0, nr, lanes(type_tag)):
                store_all(destination + start * k + j, load_all(source + start + j))
        for j in steps(aligned_n, n, lanes(type_tag)):
            store_all(destination + aligned_n * (k - 1) + j, load(source + j, n - j))


cdef Matrix pack_a(Matrix a, floating* packed, Py_ssize_t m, Py_ssize_t k) noexcept nogil:
    """Copy `a` (m, k) in row-major order. A format may pad each row by 2 * MAX_LANES lanes."""
    copy_block(a, Matrix(packed, k + MAX_LANES, 1), m, k, False, <floating>0)
    return Matrix(packed, k + MAX_LANES, 1)


cdef inline void run_micro_kernel(
    Vec[floating]* acc, TileRow* tile, const floating* b, Py_ssize_t b_row_stride, int rows,
    int vectors
) noexcept nogil:
    """Set `acc[NR_VECTORS * r + v]` to row r of tile.a times vector v of the micro-panel `b`."""
    cdef Py_ssize_t unrolled_step = K_UNROLL * tile.prefetcher.step  # must skip no cache line
    if vectors == NR_VECTORS and (rows <= SMALL_MR or tile.prefetches_b):
        run_k_loop(acc, tile, b, b_row_stride, rows, vectors, 8 if rows <= SMALL_MR else 4)
    elif HAS_UNROLLED_TILE and vectors == NR_VECTORS and labs(unrolled_step) <= CACHE_LINE:
        run_unrolled_loop(
            acc, rows, <const floating*>tile.a.data, tile.a.row_stride, tile.a.col_stride, b,
            b_row_stride, tile.k, tile.prefetcher.address, tile.prefetcher.pair_offset,
            unrolled_step
        )
    else:
        run_k_loop(acc, tile, b, b_row_stride, rows, vectors, 0)
    if vectors == NR_VECTORS:
        advance_prefetcher(&tile.prefetcher)


cdef inline void run_k_loop(
    Vec[floating]* acc, TileRow* tile, const floating* b, Py_ssize_t b_row_stride, int rows,
    int vectors, int b_prefetch_rows
) noexcept nogil:
    """Unless `b_prefetch_rows` is 0, `b` is prefetched into L1 that many rows ahead."""
    cdef const floating* a = <const floating*>tile.a.data
    cdef Py_ssize_t a_row_stride = tile.a.row_stride, a_col_stride = tile.a.col_stride
    cdef Py_ssize_t remaining_k = tile.k
    cdef Py_ssize_t pair_offset = tile.prefetcher.pair_offset, prefetch_step = tile.prefetcher.step
    cdef const char* prefetch_address = tile.prefetcher.address
    cdef Vec[floating]* first_set
    # A small tile alternates between two sets of accumulators, to hide the FMA latency.
    cdef int set_count = 2 if vectors == NR_VECTORS and rows * vectors <= 6 else 1
    cdef int r, v, set_index, offset
    for r in range(rows * set_count):
        for v in range(vectors):
            acc[NR_VECTORS * r + v] = splat(<floating>0)
    while remaining_k >= set_count:
        for set_index in range(set_count):
            if vectors == NR_VECTORS:
                prefetch(prefetch_address)
                prefetch(prefetch_address + pair_offset)
            if b_prefetch_rows:
                for offset in steps(0, vectors * VECTOR_BYTES, CACHE_LINE):
                    prefetch_l1(<const char*>(b + b_prefetch_rows * b_row_stride) + offset)
            add_outer_product(
                acc + set_index * NR_VECTORS * rows, a, a_row_stride, b, rows, vectors
            )
            a += a_col_stride
            b += b_row_stride
            prefetch_address += prefetch_step
        remaining_k -= set_count
    if set_count == 2 and remaining_k:
        add_outer_product(acc, a, a_row_stride, b, rows, vectors)
    for r in range(rows if set_count == 2 else 0):
        for v in range(vectors):
            first_set = &acc[NR_VECTORS * r + v]
            first_set[0] = first_set[0] + first_set[NR_VECTORS * rows]


cdef inline void add_outer_product(
    Vec[floating]* acc, const floating* a, Py_ssize_t a_row_stride, const floating* b, int rows,
    int vectors
) noexcept nogil:
    """The rank-1 update of `acc` by one column of A and one row of B."""
    cdef Vec[floating] b_vectors[4]
    cdef Vec[floating] a_value
    cdef int r, v
    for v in range(vectors):
        b_vectors[v] = load_all(b + v * lanes(<floating>0))
        if rows > 1:
            b_vectors[v] = force_register(b_vectors[v])
    for r in range(rows):
        a_value = splat(<floating>a[r * a_row_stride])
        for v in range(vectors):
            acc[NR_VECTORS * r + v] = mul_add(a_value, b_vectors[v], acc[NR_VECTORS * r + v])


cdef inline void run_interleaved_micro_kernel(
    Vec[floating]* acc, TileRow* tile, const floating* b, Py_ssize_t stream_stride, int rows
) noexcept nogil:
    """See gemv_interleaved.pxi. Blocks of K bound the length of each running sum.

    With so little arithmetic, prefetch instructions would only slow the hardware prefetcher.
    """
    cdef const floating* a = <const floating*>tile.a.data
    cdef Py_ssize_t a_row_stride = tile.a.row_stride, a_col_stride = tile.a.col_stride, k_start
    cdef Vec[floating] block_acc[4 * 4]
    cdef int i
    for i in range(2 * rows * NR_VECTORS):
        acc[i] = splat(<floating>0)
    for k_start in steps(0, tile.k, KC):
        for i in range(2 * rows * NR_VECTORS):
            block_acc[i] = splat(<floating>0)
        for _ in range(min(tile.k - k_start, <Py_ssize_t>KC)):
            for i in range(2):
                add_outer_product(
                    &block_acc[i * rows * NR_VECTORS], a, a_row_stride, b + i * stream_stride,
                    rows, NR_VECTORS
                )
            a += a_col_stride
            b += NR_VECTORS * lanes(<floating>0)
        for i in range(2 * rows * NR_VECTORS):
            acc[i] = acc[i] + block_acc[i]
