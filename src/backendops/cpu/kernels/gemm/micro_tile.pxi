# Computes a row of MR x NR micro-tiles, where NR is NR_VECTORS vectors.
#
# This file dispatches on each tile's shape and runs its epilogue. The number format's
# `run_micro_kernel` fills the accumulators: `acc[NR_VECTORS * r + v]` is vector v of row r.
#
# Needs: common.pxi, prefetch.pxi, a format such as format_float.pxi

cdef extern from *:
    """
    // A full tile's accumulators leave registers only for one row of B and one element of A.
    constexpr int MR = 6, NR_VECTORS = REGISTER_COUNT / 8;
    constexpr int NARROW_MR = 8;  // for a tile of fewer than NR_VECTORS vectors
    constexpr int FMAS_PER_NANOSECOND = VECTOR_BYTES < 64 ? 6 : 4;  // vector FMAs on one core
    // Otherwise GCC folds the load into each of the vector's first few uses.
    SIMD Vec<T> force_register(Vec<T> x) {
    #ifdef __AVX2__
        asm("" : "+v"(x.v));
    #endif
        return x;
    }
    """
    enum:
        MR, NR_VECTORS, NARROW_MR, FMAS_PER_NANOSECOND
    Vec[T] force_register[T](Vec[T]) nogil

cdef extern from "gemm/unrolled_tile.h" nogil:
    enum:
        HAS_UNROLLED_TILE, K_UNROLL
    void run_unrolled_loop[T](
        Vec[T]* acc, int rows, const T* a, Py_ssize_t a_row_stride, Py_ssize_t a_col_stride,
        const T* b, Py_ssize_t b_row_stride, Py_ssize_t k, const char* address,
        Py_ssize_t pair_offset, Py_ssize_t prefetch_step
    )

cdef enum:
    PACKED_A_ROWS = 48  # rows of A that are packed together: a multiple of MR and of MAX_LANES

cdef struct TileRow:
    # a is (rows, k), b is (k, n), and c and out are (rows, n). b, c and out have a col_stride of 1.
    # b is read in full vectors.
    Matrix a, b, c, out
    Matrix edge_b  # the micro-panel of a last tile with fewer than NR columns
    Py_ssize_t k, n
    Py_ssize_t b_panel_stride  # in elements, between the micro-panels of consecutive tiles
    double alpha, beta
    bint prefetches_out, prefetches_b
    bint overruns_rows  # rows of c and out are accessed in full vectors, beyond column n
    Prefetcher prefetcher
    void* widened_b  # for bfloat16: NULL, or scratch for the next tile's micro-panel in float32
    bint is_b_widened  # an earlier row of micro-tiles has filled `widened_b`


cdef inline Py_ssize_t get_panel_width(Py_ssize_t n, floating type_tag) noexcept nogil:
    """Return the columns of each micro-panel of a packed (k, n) B: NR, unless n is smaller."""
    return min(round_up(n, lanes(type_tag)), NR_VECTORS * lanes(type_tag))


cdef inline Py_ssize_t get_max_tile_rows(Py_ssize_t n, floating type_tag) noexcept nogil:
    return NARROW_MR if n <= (NR_VECTORS - 1) * lanes(type_tag) else MR


cdef inline Py_ssize_t choose_tile_rows(
    Py_ssize_t remaining_rows, Py_ssize_t max_rows
) noexcept nogil:
    """Balance the last micro-tiles: with max_rows=6, 7 rows are faster as 4+3 than as 6+1."""
    if remaining_rows <= max_rows:
        return remaining_rows
    if remaining_rows <= 2 * max_rows:
        return (remaining_rows + 1) // 2
    if remaining_rows <= 3 * (max_rows - 1) or 3 * max_rows < remaining_rows <= 4 * (max_rows - 1):
        return max_rows - 1
    return max_rows


cdef inline void compute_tile_row(TileRow* tile, Py_ssize_t rows, floating type_tag) noexcept nogil:
    """Compute `rows` rows of out = alpha * a@b + beta * c, and advance a, c and out past them."""
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag)
    cdef Py_ssize_t aligned_n = tile.n - tile.n % nr
    cdef Py_ssize_t stop = round_up(tile.n, lanes(type_tag)) if tile.overruns_rows else tile.n
    # The edge comes first, so that the other tiles replace whatever it stores beyond column n.
    if tile.n - aligned_n > nr - lanes(type_tag):
        compute_full_tiles(tile, rows, aligned_n, stop, &tile.edge_b, type_tag)
    elif aligned_n < tile.n:
        compute_narrow_tile(tile, rows, aligned_n, stop, type_tag)
    if aligned_n:
        compute_full_tiles(tile, rows, 0, aligned_n, &tile.b, type_tag)
    tile.a.data = <floating*>tile.a.data + rows * tile.a.row_stride
    tile.out.data = <floating*>tile.out.data + rows * tile.out.row_stride
    tile.c.data = element_pointer(tile.c, rows, 0, type_tag)


# Each branch below inlines the micro-kernel with a constant shape, for the columns [start, stop).

cdef void compute_full_tiles(
    TileRow* tile, Py_ssize_t rows, Py_ssize_t start, Py_ssize_t stop, const Matrix* b,
    floating type_tag
) noexcept nogil:
    dispatch_tile_rows(tile, rows, NR_VECTORS, start, stop, b, type_tag)


cdef void compute_narrow_tile(
    TileRow* tile, Py_ssize_t rows, Py_ssize_t start, Py_ssize_t stop, floating type_tag
) noexcept nogil:
    if NR_VECTORS > 3 and stop - start > 2 * lanes(type_tag):
        dispatch_tile_rows(tile, rows, 3, start, stop, &tile.edge_b, type_tag)
    elif NR_VECTORS > 2 and stop - start > lanes(type_tag):
        dispatch_tile_rows(tile, rows, 2, start, stop, &tile.edge_b, type_tag)
    else:
        dispatch_tile_rows(tile, rows, 1, start, stop, &tile.edge_b, type_tag)


cdef inline void dispatch_tile_rows(
    TileRow* tile, Py_ssize_t rows, int vectors, Py_ssize_t start, Py_ssize_t stop, const Matrix* b,
    floating type_tag
) noexcept nogil:
    if rows == 6:
        compute_tiles(tile, 6, vectors, start, stop, b, type_tag)
    elif rows == 8 and vectors < NR_VECTORS:
        compute_tiles(tile, 8, vectors, start, stop, b, type_tag)
    elif rows == 7 and vectors < NR_VECTORS:
        compute_tiles(tile, 7, vectors, start, stop, b, type_tag)
    elif rows == 5:
        compute_tiles(tile, 5, vectors, start, stop, b, type_tag)
    elif rows == 4:
        compute_tiles(tile, 4, vectors, start, stop, b, type_tag)
    elif rows == 3:
        compute_tiles(tile, 3, vectors, start, stop, b, type_tag)
    elif rows == 2:
        compute_tiles(tile, 2, vectors, start, stop, b, type_tag)
    else:
        compute_tiles(tile, 1, vectors, start, stop, b, type_tag)


cdef inline void compute_tiles(
    TileRow* tile, int rows, int vectors, Py_ssize_t col, Py_ssize_t stop, const Matrix* b,
    floating type_tag
) noexcept nogil:
    cdef Vec[floating] acc[8 * 4]
    cdef Vec[floating] spilled[8 * 4]
    cdef floating* panel = <floating*>b.data
    cdef char* out
    cdef Py_ssize_t tail_lanes
    cdef int r, v, offset
    while col < stop:  # also for one tile: GCC promotes `acc` to registers only inside a loop
        if tile.prefetches_out and vectors == NR_VECTORS:
            out = <char*>(<floating*>tile.out.data + col)
            for r in range(rows):  # by last bytes: the previous tile loaded a shared first line
                for offset in steps(CACHE_LINE, vectors * VECTOR_BYTES + CACHE_LINE, CACHE_LINE):
                    prefetch_for_write(out + offset - 1)
                out += tile.out.row_stride * <Py_ssize_t>sizeof(floating)
        run_micro_kernel(&acc[0], tile, panel, b.row_stride, rows, vectors)
        tail_lanes = min(stop - col - (vectors - 1) * lanes(type_tag), lanes(type_tag))
        if tail_lanes < lanes(type_tag) and not HAS_MASKED_STORE:
            for r in range(rows):
                for v in range(vectors):
                    spilled[NR_VECTORS * r + v] = acc[NR_VECTORS * r + v]
            run_edge_epilogue(tile, &spilled[0], rows, col, stop - col, type_tag)
        elif tail_lanes < lanes(type_tag):
            run_epilogue(tile, &acc[0], rows, vectors, col, tail_lanes, tile.c.data != NULL)
        elif tile.c.data:
            run_epilogue(tile, &acc[0], rows, vectors, col, lanes(type_tag), True)
        else:
            run_epilogue(tile, &acc[0], rows, vectors, col, lanes(type_tag), False)
        col += vectors * lanes(type_tag)
        panel += tile.b_panel_stride


cdef inline void run_epilogue(
    const TileRow* tile, Vec[floating]* acc, int rows, int vectors, Py_ssize_t col,
    Py_ssize_t tail_lanes, bint has_c
) noexcept nogil:
    """Store alpha * acc + beta * c. Each row's last vector has `tail_lanes` valid lanes."""
    cdef Py_ssize_t c_row_stride = tile.c.row_stride, out_row_stride = tile.out.row_stride
    cdef Py_ssize_t lane_count = lanes(<floating>0), valid_lanes, r, v
    cdef floating* c = <floating*>tile.c.data + col if has_c else NULL
    cdef floating* out = <floating*>tile.out.data + col
    cdef floating* tail = out + (vectors - 1) * lane_count
    cdef Vec[floating] alpha = splat(<floating>tile.alpha), beta = splat(<floating>tile.beta)
    cdef Vec[floating]* result
    for r in range(rows):
        for v in range(vectors):
            result = &acc[NR_VECTORS * r + v]
            valid_lanes = tail_lanes if v == vectors - 1 else lane_count
            result[0] = result[0] * alpha
            if has_c:
                result[0] = mul_add(load(c + v * lane_count, valid_lanes), beta, result[0])
        if has_c:
            c += c_row_stride
    # The loads come first: one that follows a store stalls if their addresses match modulo 4096.
    for r in range(rows):
        for v in range(vectors):
            if v < vectors - 1 or tail_lanes >= lane_count:
                store_all(out + v * lane_count, acc[NR_VECTORS * r + v])
        out += out_row_stride
    for r in range(rows if tail_lanes < lane_count else 0):
        store(tail, acc[NR_VECTORS * r + vectors - 1], tail_lanes)
        tail += out_row_stride


cdef void run_edge_epilogue(
    const TileRow* tile, Vec[floating]* acc, int rows, Py_ssize_t col, Py_ssize_t n,
    floating type_tag
) noexcept nogil:
    """The epilogue for `n` columns. It is not inlined, so the callers' `acc` stays in registers."""
    cdef Py_ssize_t c_row_stride = tile.c.row_stride, out_row_stride = tile.out.row_stride
    cdef Py_ssize_t vectors = min(ceil_div(n, lanes(type_tag)), <Py_ssize_t>NR_VECTORS)
    cdef Py_ssize_t valid_lanes, r, v
    cdef Vec[floating] alpha = splat(<floating>tile.alpha), beta = splat(<floating>tile.beta)
    cdef Vec[floating] result
    cdef floating* c
    cdef floating* out
    # The partial vector comes first: its masked loads would stall on the next row's stores.
    for v in reversed(range(vectors)):
        valid_lanes = n - v * lanes(type_tag)
        c = <floating*>tile.c.data + col + v * lanes(type_tag) if tile.c.data else NULL
        out = <floating*>tile.out.data + col + v * lanes(type_tag)
        for r in range(rows):
            result = acc[NR_VECTORS * r + v] * alpha
            if c:
                result = mul_add(load(c + r * c_row_stride, valid_lanes), beta, result)
            store(out + r * out_row_stride, result, valid_lanes)
