# A single-threaded GEMM: the cache-blocking loops around the micro-kernel.
#
# B is traversed in KC x NC blocks. Either MC rows of A stay in L2 while B's blocks stream past
# them, or a block of B stays in L2 while A streams through L1, MR rows at a time. The
# epilogue and the activation run while a micro-tile's results are in L1.
#
# Needs: common.pxi, copying.pxi, vector_math.pxi, prefetch.pxi, micro_tile.pxi,
# a format such as format_float.pxi

cdef enum:
    KC = 256  # in packed lanes. It also bounds the length, and so the error, of a running sum
    MAX_UNPACKED_M = 32 * NR_VECTORS  # up to this M, packing B costs more than it saves
    MAX_MC = 384
    MAX_BLOCK_PANELS = 4  # of a prepacked B, to amortize the setup of a row of micro-tiles
    # With fewer rows, storing the widened B costs more than it saves.
    MIN_WIDENED_M = (8 - 4 * HAS_UNROLLED_TILE) * MR
    # Up to this M, a prepacked B is prefetched a short distance ahead, and not a block ahead.
    MAX_SINGLE_STREAM_M = SMALL_MR - 2 * READS_UNPACKED * HAS_UNROLLED_TILE
    MIN_ACTIVATED = 512  # results that amortize a call of the activation
    MIN_BLOCK_ROW_BYTES = 256  # of a row-major B, which loads slowly in shorter runs
    MAX_UNROLLED_STRIDE_BYTES = 512  # beyond it, the unrolled micro-tile is faster on a packed B
    MAX_INTEL_STRIDE_BYTES = 2048  # the largest stride that Intel's hardware prefetcher detects

cdef struct Gemm:
    # out = activation(alpha * a@b + beta * c), for a (m, k) and b (k, n).
    Py_ssize_t m, n, k
    Matrix a, b, c, out  # out has a col_stride of 1
    Py_ssize_t b_panel_stride  # in elements, between the micro-panels of a packed b; otherwise 0
    double alpha, beta
    Activation activation

cdef struct BlockPlan:
    Py_ssize_t kc, nc  # the shape of a block of B, before packing
    Py_ssize_t mc  # the maximum rows of A for one traversal of B; 0 for all of them
    bint is_a_resident  # A stays in L2, and not a block of B
    bint packs_a, packs_b
    bint is_a_packed  # the caller has packed all of A
    bint widens_b  # the first micro-tile of each micro-panel of B widens it to float32
    bint is_k_innermost  # all of A fits in L2, so B's blocks are traversed in memory order
    bint is_n_reversed  # with is_k_innermost: from B's last columns to its first
    bint prefetches  # the operands are too large to be cached already
    bint prefetches_next_slice  # the columns after B's last one are probably computed next
    bint streams_b  # B is unpacked, has short rows and is read once
    Py_ssize_t a_offset, b_offset  # of the packed operands in the scratch, in elements
    double scratch_size  # in elements

cdef struct BlockOffset:
    Py_ssize_t k, n  # the row and column of a block's first element in B


cdef BlockPlan plan_blocks(const Gemm* gemm, floating type_tag) noexcept nogil:
    """Return a plan that is also valid for a smaller M, N and K, unless that makes K odd."""
    cdef BlockPlan plan
    memset(&plan, 0, sizeof(BlockPlan))
    cdef Py_ssize_t m = gemm.m, n = gemm.n, k = gemm.k
    cdef Matrix a = gemm.a, b = gemm.b
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag), itemsize = sizeof(floating)
    cdef Py_ssize_t l1_size = processor.l1_cache_bytes // itemsize
    cdef Py_ssize_t l2_size = processor.l2_cache_bytes // itemsize

    # A stride that is a multiple of a large power of two maps all rows to a few cache sets.
    cdef bint is_stride_slow = b.row_stride % (64 * nr) == 0
    cdef Py_ssize_t b_stride_bytes = labs(b.row_stride) * itemsize
    is_stride_slow |= processor.is_intel and b_stride_bytes > MAX_INTEL_STRIDE_BYTES
    if HAS_UNROLLED_TILE:
        is_stride_slow |= b_stride_bytes > MAX_UNROLLED_STRIDE_BYTES
    cdef Py_ssize_t max_unpacked_m = 2 * MR if is_stride_slow else MAX_UNPACKED_M
    cdef bint reads_unpacked_b = (
        READS_UNPACKED and (b.col_stride == 1 or n == 1)
        and (m <= max_unpacked_m or k * labs(b.row_stride) <= l1_size)
    )
    plan.packs_b = not (gemm.b_panel_stride or reads_unpacked_b)
    plan.prefetches = m * k + k * n + m * n > 2 * l1_size

    plan.widens_b = WIDENS_B and gemm.b_panel_stride and m >= MIN_WIDENED_M

    cdef Py_ssize_t max_kc = KC * VALUES_PER_LANE
    cdef bint is_k_contiguous = a.col_stride == 1 and b.row_stride == 1
    if READS_UNPACKED and NR_VECTORS == 2 and (gemm.b_panel_stride or is_k_contiguous):
        max_kc *= 2  # a small tile amortizes its epilogue over a longer K
    plan.kc = round_up(k if k <= max_kc + max_kc // 2 else get_balanced_step(k, max_kc), K_GROUP)
    cdef Py_ssize_t a_length = get_packed_a_length(plan.kc), b_length = get_packed_b_length(plan.kc)
    if plan.widens_b:
        b_length = plan.kc
    if gemm.b_panel_stride:
        plan.is_a_resident = m * a_length <= l2_size // 2 or n * b_length > l2_size // 2
        plan.nc = round_up(n, nr)
        if plan.is_a_resident:  # B streams from memory, with prefetches, once for each mc rows
            plan.mc = max(min(l2_size // 2 // a_length, <Py_ssize_t>MAX_MC), PACKED_A_ROWS)
            plan.mc = m = min(m, plan.mc)
            plan.nc = min(ceil_div(m, 2 * MR) * nr, MAX_BLOCK_PANELS * nr, l2_size // 6 // b_length)
            plan.nc = max(plan.nc, l1_size // 2 // b_length)  # amortizes a block's setup
    else:
        plan.is_a_resident = m * a_length <= l2_size // 4 and m <= n and k * n > l1_size
        # With a short K, it is faster to write `out` sequentially.
        plan.is_a_resident &= k >= KC // 4 or m <= min(2 * k, 16 * MR)
        plan.nc = (l1_size if plan.is_a_resident else l2_size) // 2 // b_length
        if b.col_stride == 1:
            plan.nc = max(plan.nc, MIN_BLOCK_ROW_BYTES // itemsize)
    plan.nc = round_up(get_balanced_step(n, max(plan.nc - plan.nc % nr, nr)), nr)

    cdef bint has_conflicts
    if not (READS_UNPACKED or (WIDENS_B and a.col_stride == 1 and k % K_GROUP == 0)):
        plan.packs_a = True
    elif a.row_stride == 1:
        has_conflicts = a.col_stride * itemsize % 4096 == 0  # every column maps to one L1 set
        plan.packs_a = m > MR and n >= 2 * nr and (
            plan.kc * labs(a.col_stride) > (l1_size if n >= 8 * nr else l2_size // 2)
            or ((m * k > l2_size or has_conflicts) and n >= 4 * nr)
        )
    else:  # rows with a large stride may conflict in the cache
        plan.packs_a = plan.is_a_resident and n >= 8 * nr and m * labs(a.row_stride) > l2_size // 2
    plan.is_k_innermost = (
        plan.is_a_resident and (not plan.packs_a or k <= plan.kc) and m * k <= l2_size // 2
        and (gemm.b_panel_stride or b.row_stride == 1)
    )

    cdef Py_ssize_t a_rows = round_up(m, MR) if plan.is_a_resident else PACKED_A_ROWS
    cdef Py_ssize_t a_size = a_rows * (a_length + 2 * MAX_LANES) if plan.packs_a else 0
    cdef Py_ssize_t b_cols = 0 if gemm.b_panel_stride else nr
    if plan.packs_b or plan.widens_b:
        b_cols = plan.nc
    plan.b_offset = reserve_scratch(&plan.scratch_size, b_length * b_cols)
    plan.a_offset = reserve_scratch(&plan.scratch_size, a_size)
    return plan


cdef void run_blocked_gemm(
    const Gemm* gemm, const BlockPlan* plan, floating* scratch
) noexcept nogil:
    cdef Gemm rows = gemm[0]
    cdef Py_ssize_t step = get_balanced_step(gemm.m, plan.mc or gemm.m), row
    for row in steps(0, gemm.m, step):
        rows.m = min(step, gemm.m - row)
        rows.a = submatrix(gemm.a, row, 0, <floating>0)
        rows.c = submatrix(gemm.c, row, 0, <floating>0)
        rows.out = submatrix(gemm.out, row, 0, <floating>0)
        traverse_b(&rows, plan, scratch)


cdef inline void traverse_b(
    const Gemm* gemm, const BlockPlan* plan, floating* scratch
) noexcept nogil:
    cdef floating type_tag = 0
    cdef floating* packed_b = scratch + plan.b_offset
    cdef Matrix c = make_c_contiguous(gemm, type_tag), packed_a, edge_b, next_b
    cdef BlockOffset start = get_first_offset(gemm, plan), next_offset = start, offset
    cdef Gemm block
    cdef Prefetcher prefetcher
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag), aligned_n, packed_kc
    cdef Py_ssize_t tile_count = ceil_div(gemm.m, MR) * (plan.nc // nr)
    cdef bint has_next = is_in_bounds(start, gemm)
    while has_next:
        offset = next_offset
        next_offset = get_next_offset(gemm, plan, offset)
        has_next = is_in_bounds(next_offset, gemm)
        block = get_block(gemm, plan, offset, c, type_tag)
        if plan.packs_a and plan.is_a_resident:
            if offset.n == start.n:
                packed_a = pack_a(block.a, scratch + plan.a_offset, gemm.m, block.k)
            block.a = packed_a
        if plan.packs_b:
            pack_b_block(&block, packed_b)
        elif not gemm.b_panel_stride and block.n % lanes(type_tag):  # a full load would overrun B
            aligned_n = block.n - block.n % nr
            edge_b = submatrix(block.b, 0, aligned_n, type_tag)
            pack_b(edge_b, packed_b, block.k, block.n - aligned_n)
        prefetcher = make_idle_prefetcher(block.b.data)
        if gemm.b_panel_stride and gemm.m <= MAX_SINGLE_STREAM_M:
            if not READS_UNPACKED:  # the float micro-kernel prefetches its own panel
                prefetcher = make_panel_prefetcher(block.b, type_tag)
        elif plan.prefetches and plan.is_a_resident and (has_next or plan.prefetches_next_slice):
            offset = next_offset if has_next else BlockOffset(0, gemm.n)
            next_b = get_b_submatrix(gemm, offset, type_tag)
            if gemm.b_panel_stride:
                packed_kc = get_packed_b_length(plan.kc)
                prefetcher = make_packed_block_prefetcher(
                    next_b, packed_kc, gemm.b_panel_stride, ceil_div(gemm.m, MR), type_tag
                )
            else:
                prefetcher = make_source_prefetcher(next_b, plan.kc, plan.nc, tile_count, type_tag)
        elif plan.streams_b:
            prefetcher = make_row_prefetcher(block.b, block.n, type_tag)
        run_macro_kernel(&block, plan, prefetcher, scratch)


cdef inline Matrix make_c_contiguous(const Gemm* gemm, floating type_tag) noexcept nogil:
    """Return c with a col_stride of 1, copying it into out if necessary."""
    if not gemm.c.data or gemm.c.col_stride == 1 or gemm.n == 1:
        return gemm.c
    copy_block(gemm.c, gemm.out, gemm.m, gemm.n, False, type_tag)
    return gemm.out


cdef inline bint is_in_bounds(BlockOffset offset, const Gemm* gemm) noexcept nogil:
    return offset.k < gemm.k and 0 <= offset.n < gemm.n


cdef inline BlockOffset get_first_offset(const Gemm* gemm, const BlockPlan* plan) noexcept nogil:
    return BlockOffset(0, (gemm.n - 1) // plan.nc * plan.nc if plan.is_n_reversed else 0)


cdef inline BlockOffset get_next_offset(
    const Gemm* gemm, const BlockPlan* plan, BlockOffset offset
) noexcept nogil:
    cdef Py_ssize_t next_k = offset.k + plan.kc
    cdef Py_ssize_t next_n = offset.n + (-plan.nc if plan.is_n_reversed else plan.nc)
    if plan.is_k_innermost:
        return BlockOffset(next_k, offset.n) if next_k < gemm.k else BlockOffset(0, next_n)
    return BlockOffset(offset.k, next_n) if next_n < gemm.n else BlockOffset(next_k, 0)


cdef inline Gemm get_block(
    const Gemm* gemm, const BlockPlan* plan, BlockOffset offset, Matrix c, floating type_tag
) noexcept nogil:
    """Return the GEMM of one block of B. Blocks after the first along K accumulate into out."""
    cdef Gemm block = gemm[0]
    block.k = min(plan.kc, gemm.k - offset.k)
    block.n = min(plan.nc, gemm.n - offset.n)
    block.a = submatrix(gemm.a, 0, get_a_offset(plan, offset.k), type_tag)
    block.b = get_b_submatrix(gemm, offset, type_tag)
    block.out = submatrix(gemm.out, 0, offset.n, type_tag)
    block.c = block.out if offset.k else submatrix(c, 0, offset.n, type_tag)
    block.beta = 1 if offset.k else gemm.beta
    block.activation = gemm.activation if offset.k + block.k == gemm.k else IDENTITY
    return block


cdef inline void pack_b_block(Gemm* block, floating* packed) noexcept nogil:
    pack_b(block.b, packed, block.k, block.n)
    block.b = Matrix(packed, get_panel_width(block.n, <floating>0), 1)
    block.b_panel_stride = get_packed_b_length(block.k) * block.b.row_stride


cdef inline Py_ssize_t get_a_offset(const BlockPlan* plan, Py_ssize_t k) noexcept nogil:
    """Return the column of A's matrix at which the index `k`, a multiple of K_GROUP, starts."""
    return get_packed_a_length(k) if not READS_UNPACKED and plan.is_a_packed else k


cdef inline Matrix get_b_submatrix(
    const Gemm* gemm, BlockOffset offset, floating type_tag
) noexcept nogil:
    """For a packed b, offset.k is a multiple of K_GROUP and offset.n is a multiple of NR."""
    if gemm.b_panel_stride:
        offset.k = get_packed_b_length(offset.k)
        offset.n = offset.n // (NR_VECTORS * lanes(type_tag)) * gemm.b_panel_stride
    return submatrix(gemm.b, offset.k, offset.n, type_tag)


cdef inline void init_tile_row(
    TileRow* tile, const Gemm* gemm, floating* edge_panel
) noexcept nogil:
    """`edge_panel` is the packed last micro-panel of an unpacked b that ends within a vector."""
    cdef floating type_tag = 0
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag)
    tile.a, tile.b = gemm.a, gemm.b
    tile.c, tile.out = gemm.c, gemm.out
    tile.k, tile.n = gemm.k, gemm.n
    tile.overruns_rows = False
    tile.alpha, tile.beta = gemm.alpha, gemm.beta
    tile.b_panel_stride = gemm.b_panel_stride if gemm.b_panel_stride else nr
    tile.prefetches_b = (
        processor.is_intel and gemm.k * gemm.n * sizeof(floating) > processor.l1_cache_bytes // 2
    )
    cdef floating* last_panel = <floating*>gemm.b.data + gemm.n // nr * tile.b_panel_stride
    tile.edge_b = Matrix(last_panel, gemm.b.row_stride, 1)
    if not gemm.b_panel_stride and gemm.n % lanes(type_tag):
        tile.edge_b = Matrix(edge_panel, get_panel_width(gemm.n % nr, type_tag), 1)


cdef inline void run_macro_kernel(
    const Gemm* block, const BlockPlan* plan, Prefetcher prefetcher, floating* scratch
) noexcept nogil:
    """Multiply all M rows of A by one block of B."""
    cdef floating type_tag = 0
    cdef Py_ssize_t row = 0, activated_rows = 0, rows
    cdef Py_ssize_t max_rows = get_max_tile_rows(block.n, type_tag)
    if VALUES_PER_LANE == 4 and block.m <= max_rows and prefetcher.step:
        max_rows = SMALL_MR  # one int8 micro-tile has too few iterations to prefetch a block
    cdef bint packs_a = plan.packs_a and not plan.is_a_resident
    cdef bint prefetches_a = (
        plan.prefetches and not (plan.packs_a or plan.is_a_resident) and block.a.col_stride == 1
        and block.k > KC // 8
    )
    cdef Py_ssize_t packed_stop = 0 if packs_a else block.m  # earlier rows of A need no packing
    # Rows are stored in order, so one that later rows follow in memory can end with a full vector.
    cdef bint can_overrun = block.out.row_stride == block.n and not block.c.data
    cdef Matrix a_rows, out_rows
    cdef TileRow tile
    init_tile_row(&tile, block, scratch + plan.b_offset)
    tile.prefetcher = prefetcher
    tile.prefetches_out = plan.prefetches and block.k >= KC // 4
    while row < block.m:
        if packs_a and row == packed_stop:
            packed_stop = min(block.m, row + PACKED_A_ROWS)
            a_rows = submatrix(block.a, row, 0, type_tag)
            tile.a = pack_a(a_rows, scratch + plan.a_offset, packed_stop - row, block.k)
            tile.prefetcher = make_a_prefetcher(block, packed_stop, PACKED_A_ROWS, type_tag)
        rows = choose_tile_rows(packed_stop - row, max_rows)
        if prefetches_a:
            tile.prefetcher = make_a_prefetcher(block, row + rows, MR, type_tag)
        if prefetcher.tile_row_stride:
            tile.prefetcher.address = prefetcher.address
            prefetcher.address += prefetcher.tile_row_stride
        if WIDENS_B:
            tile.widened_b = scratch + plan.b_offset if plan.widens_b else NULL
            tile.is_b_widened = row > 0
        tile.overruns_rows = can_overrun and (block.m - row - rows) * block.n >= lanes(type_tag)
        compute_tile_row(&tile, rows, type_tag)
        row += rows
        rows = row - activated_rows
        if block.activation != IDENTITY and (row == block.m or rows * block.n >= MIN_ACTIVATED):
            out_rows = submatrix(block.out, activated_rows, 0, type_tag)
            activate_block(block.activation, out_rows, out_rows, rows, block.n, type_tag)
            activated_rows = row


cdef inline Prefetcher make_a_prefetcher(
    const Gemm* block, Py_ssize_t row, Py_ssize_t rows, floating type_tag
) noexcept nogil:
    """Prefetch `rows` rows of A from `row`, while the same number of earlier rows is computed."""
    if row >= block.m:
        return make_idle_prefetcher(block.b.data)
    cdef Py_ssize_t tile_count = rows // MR * ceil_div(block.n, NR_VECTORS * lanes(type_tag))
    cdef Matrix a_rows = submatrix(block.a, row, 0, type_tag)
    return make_source_prefetcher(transposed(a_rows), block.k, rows, tile_count, type_tag)


cdef inline Prefetcher make_source_prefetcher(
    Matrix x, Py_ssize_t k, Py_ssize_t n, Py_ssize_t tile_count, floating type_tag
) noexcept nogil:
    """Prefetch an unpacked block. Each micro-kernel iteration covers VALUES_PER_LANE rows of it."""
    cdef Prefetcher prefetcher = make_block_prefetcher(x, k, n, tile_count, type_tag)
    prefetcher.step *= VALUES_PER_LANE
    return prefetcher


cdef inline Gemm transpose_gemm(Gemm gemm) noexcept nogil:
    """Return the GEMM out.T = b.T @ a.T, for an unpacked b."""
    return Gemm(
        gemm.n, gemm.m, gemm.k, transposed(gemm.b), transposed(gemm.a), transposed(gemm.c),
        transposed(gemm.out), 0, gemm.alpha, gemm.beta, gemm.activation
    )
