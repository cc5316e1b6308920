# Axpy-form GEMV, for a small M and a row-major B, where packing B would cost as much as the FMAs.
#
# A block of AXPY_ROWS x NR elements of B is held in registers, so B is read once.
# The accumulators, (n / NR, m, NR), are loaded from and stored to L1.
#
# Needs: common.pxi, vector_math.pxi, prefetch.pxi, micro_tile.pxi, blocking.pxi

cdef enum:
    AXPY_ROWS = 6  # of B, in a register block
    MAX_AXPY_M = (6 - 2 * HAS_UNROLLED_TILE) * MR
    AXPY_KC = 170 * AXPY_ROWS  # bounds the length, and so the error, of a running sum


cdef inline Py_ssize_t choose_axpy_nc(const Gemm* gemm, floating type_tag) noexcept nogil:
    """Return the columns per pass, such that the (m, nc) accumulators fill half of L1."""
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag)
    cdef Py_ssize_t max_nc = processor.l1_cache_bytes // (2 * gemm.m * sizeof(floating))
    return round_up(get_balanced_step(gemm.n, round_up(max_nc, nr)), nr)


cdef void run_axpy_gemv(const Gemm* gemm, Py_ssize_t nc, floating* acc) noexcept nogil:
    cdef floating type_tag = 0
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag), col, n, k_start, k_stop, j
    cdef Matrix c = make_c_contiguous(gemm, type_tag), out
    cdef Vec[floating]* tile_acc
    cdef TileRow tile
    tile.alpha = gemm.alpha
    for col in steps(0, gemm.n, nc):
        n = min(nc, gemm.n - col)
        for k_start in steps(0, gemm.k, AXPY_KC):
            k_stop = min(gemm.k, k_start + AXPY_KC)
            memset(acc, 0, gemm.m * nc * sizeof(floating))
            if gemm.m == 1:  # inlined with a constant M
                accumulate_k_block(gemm, 1, k_start, k_stop, col, n, acc)
            else:
                accumulate_k_block(gemm, gemm.m, k_start, k_stop, col, n, acc)
            tile.c = gemm.out if k_start else c
            tile.beta = 1 if k_start else gemm.beta
            tile.out = gemm.out
            for j in steps(0, n, nr):
                tile_acc = <Vec[floating]*>(acc + j * gemm.m)
                run_edge_epilogue(&tile, tile_acc, gemm.m, col + j, n - j, type_tag)
        out = submatrix(gemm.out, 0, col, type_tag)
        activate_block(gemm.activation, out, out, gemm.m, n, type_tag)


cdef inline void accumulate_k_block(
    const Gemm* gemm, Py_ssize_t m, Py_ssize_t k_start, Py_ssize_t k_stop, Py_ssize_t col,
    Py_ssize_t n, floating* acc
) noexcept nogil:
    """acc += a[:m, k_start:k_stop] @ b[k_start:k_stop, col:col + n]

    Where B's loads bound the time, a register block takes rows that are far apart. Those form long
    streams, which the hardware prefetches faster than instructions can.
    """
    cdef Py_ssize_t block_count = (k_stop - k_start) // AXPY_ROWS, i
    if m <= SMALL_MR:
        for i in range(k_start, k_start + block_count):
            accumulate_b_rows(gemm, m, i, block_count, AXPY_ROWS, col, n, acc, False)
    else:
        for i in steps(k_start, k_stop - AXPY_ROWS + 1, AXPY_ROWS):
            accumulate_b_rows(gemm, m, i, 1, AXPY_ROWS, col, n, acc, True)
    for i in range(k_start + block_count * AXPY_ROWS, k_stop):
        accumulate_b_rows(gemm, m, i, 1, 1, col, n, acc, False)


cdef inline void accumulate_b_rows(
    const Gemm* gemm, Py_ssize_t m, Py_ssize_t k_start, Py_ssize_t k_step, int k_count,
    Py_ssize_t col, Py_ssize_t n, floating* acc, bint prefetches
) noexcept nogil:
    """acc += a[:m, rows] @ b[rows, col:col + n], for `k_count` rows `k_step` apart."""
    cdef floating[MAX_AXPY_M * AXPY_ROWS] packed_a  # so that its offsets need no registers
    cdef Py_ssize_t b_row_stride = k_step * gemm.b.row_stride
    cdef const floating* a = <floating*>gemm.a.data + k_start * gemm.a.col_stride
    cdef const floating* b = <floating*>gemm.b.data + k_start * gemm.b.row_stride + col
    cdef Py_ssize_t nr = NR_VECTORS * lanes(<floating>0), r
    cdef int i
    for r in range(m):
        for i in range(k_count):
            packed_a[r * k_count + i] = a[r * gemm.a.row_stride + i * k_step * gemm.a.col_stride]
    while n >= nr:
        accumulate_register_block(&packed_a[0], m, b, b_row_stride, k_count, nr, acc, prefetches)
        b += nr
        acc += m * nr
        n -= nr
    if n:
        accumulate_register_block(&packed_a[0], m, b, b_row_stride, k_count, n, acc, prefetches)


cdef inline void accumulate_register_block(
    const floating* a, Py_ssize_t m, const floating* b, Py_ssize_t b_row_stride, int k_count,
    Py_ssize_t n, floating* acc, bint prefetches
) noexcept nogil:
    """acc (m, NR) += a (m, k_count) @ b (k_count, n), for n <= NR and a contiguous `a`."""
    cdef Vec[floating] block[AXPY_ROWS * 4]
    cdef Vec[floating] partial[4]
    cdef Vec[floating] a_value
    cdef Py_ssize_t lane_count = lanes(<floating>0), offset
    cdef int i, v
    for i in range(k_count):
        for v in range(NR_VECTORS):
            offset = v * lane_count
            if prefetches and v * VECTOR_BYTES % CACHE_LINE == 0:
                prefetch(b + AXPY_ROWS * b_row_stride + offset)
            block[4 * i + v] = load(b + offset, max(n - offset, 0))
        b += b_row_stride
    for _ in range(m):
        for i in range(k_count):
            a_value = splat(<floating>a[i])
            for v in range(NR_VECTORS):
                if i:
                    partial[v] = mul_add(a_value, block[4 * i + v], partial[v])
                else:
                    partial[v] = a_value * block[v]
        for v in range(NR_VECTORS):
            store_all(acc + v * lane_count, load_all(acc + v * lane_count) + partial[v])
        a += k_count
        acc += NR_VECTORS * lane_count
