# Attention's GEMMs. Their right-hand operand is prepared once, and reused by many query blocks.
#
# Needs: common.pxi, prefetch.pxi, micro_tile.pxi, format_float.pxi, blocking.pxi, gemv_dot.pxi,
# bfloat16_interface.pxi, attention_blocks.pxi, attention_gemv.pxi

cdef enum:
    # Scratch elements for a packed a, whose rows hold up to 2 * KC values in any bfloat16 build.
    BFLOAT16_A_SIZE = PACKED_A_ROWS * (2 * KC + 2 * MAX_LANES)
    BLOCK_PANELS = 8  # micro-panels in a block of b

cdef struct OperandB:
    # The (k, n) right-hand operand of several GEMMs, either packed or read in place.
    Matrix x
    Py_ssize_t panel_stride  # 0 if it is read in place, by a kernel for few rows
    void* scratch  # for the GEMM's own use
    const Bfloat16Gemm* bfloat16_gemm  # NULL unless it is packed in bfloat16
    Matrix source  # before packing
    CacheFormat gemv_format  # NO_CACHE_FORMAT unless attention_gemv.pxi reads it
    CachePrefetch prefetch  # for those kernels

cdef struct OperandPlan:
    bint packs
    Py_ssize_t offset  # in the scratch, in elements: the GEMM's scratch, then the packed operand
    const Bfloat16Gemm* bfloat16_gemm

cdef enum BoundKind:  # what the causal mask allows a GEMM to skip, in row i of its output
    UNBOUNDED
    N_STOP  # the output's columns above diagonal + i, which are masked
    K_STOP  # the columns of a above diagonal + i, which are 0
    K_START  # the columns of a below i - diagonal, which are 0. The GEMM must accumulate

cdef struct CausalBound:
    BoundKind kind
    Py_ssize_t diagonal


cdef inline CausalBound get_causal_bound(
    const Attention* args, const Block* block, KeyRange keys, BoundKind kind
) noexcept nogil:
    if not (args.is_causal and args.row_step):
        kind = UNBOUNDED
    return CausalBound(kind, block.diagonal - keys.key)


cdef inline OperandPlan plan_operand(
    const Attention* args, Matrix b, Py_ssize_t k, Py_ssize_t n, double* size, floating type_tag
) noexcept:
    """Reserve scratch for `b`, which is packed only if enough queries reuse it."""
    cdef Py_ssize_t m = args.group_size * args.query_count
    if b.col_stride == 1 and m <= 2 * MR:
        return OperandPlan(False, reserve_scratch(size, KC * NR_VECTORS * lanes(type_tag)), NULL)
    if b.row_stride == 1 and m <= min(1 + k // lanes(type_tag), 2 * MR):
        return OperandPlan(False, reserve_scratch(size, get_dot_gemv_scratch_size(m, k)), NULL)
    return plan_packed_operand(args, m, k, n, size, type_tag)


cdef inline OperandPlan plan_packed_operand(
    const Attention* args, Py_ssize_t m, Py_ssize_t k, Py_ssize_t n, double* size, floating type_tag
) noexcept:
    cdef double packed_size = <double>k * round_up(n, get_panel_width(n, type_tag))
    if args.bfloat16_gemm and is_bfloat16_profitable(m, n, k, True):
        packed_size += <double>BFLOAT16_A_SIZE
        return OperandPlan(True, reserve_scratch(size, packed_size), args.bfloat16_gemm)
    return OperandPlan(True, reserve_scratch(size, packed_size), NULL)


cdef OperandB prepare_operand(
    OperandPlan plan, Matrix b, Py_ssize_t k, Py_ssize_t n, floating* scratch,
    bint needs_copy=False
) noexcept nogil:
    """With `needs_copy`, a `plan` that packs never returns a view of `b`, which is read-only."""
    cdef Py_ssize_t panel_width = get_panel_width(n, <floating>0)
    cdef floating* gemm_scratch = scratch + plan.offset
    cdef floating* packed = gemm_scratch
    if not plan.packs or not k or not n:
        return OperandB(b, 0, gemm_scratch, NULL, b, NO_CACHE_FORMAT, NO_PREFETCH)
    if not (plan.bfloat16_gemm or needs_copy) and is_as_fast_as_packed(b, k, n, <floating>0):
        return OperandB(b, panel_width, gemm_scratch, NULL, b, NO_CACHE_FORMAT, NO_PREFETCH)
    if plan.bfloat16_gemm:
        packed += BFLOAT16_A_SIZE
        plan.bfloat16_gemm.pack_b(b, <float*>packed, k, n)
    else:
        pack_b(b, packed, k, n)
    cdef Py_ssize_t stride = count_packed_rows(plan.bfloat16_gemm, k) * panel_width
    return OperandB(
        Matrix(packed, panel_width, 1), stride, gemm_scratch, plan.bfloat16_gemm, b,
        NO_CACHE_FORMAT, NO_PREFETCH
    )


cdef inline bint is_as_fast_as_packed(
    Matrix b, Py_ssize_t k, Py_ssize_t n, floating type_tag
) noexcept nogil:
    """Whether `b` is contiguous, consists of full micro-panels, and stays in L1."""
    return (
        b.col_stride == 1 and b.row_stride == n and n % (NR_VECTORS * lanes(type_tag)) == 0
        and <size_t>b.data % VECTOR_BYTES == 0
        and k * n * sizeof(floating) <= processor.l1_cache_bytes // 2
    )


cdef inline OperandB with_scratch(OperandB b, void* scratch) noexcept nogil:
    """Threads that share a bfloat16 operand each need BFLOAT16_A_SIZE elements of their own."""
    b.scratch = scratch
    return b


cdef inline void run_gemm(
    Matrix a, OperandB b, BlockOffset b_offset, Matrix out, Py_ssize_t m, Py_ssize_t n,
    Py_ssize_t k, double alpha, bint accumulates, CausalBound bound, floating type_tag
) noexcept nogil:
    """out = alpha * a @ b[b_offset.k:, b_offset.n:], or `out +=` that if `accumulates`."""
    cdef Matrix c = out if accumulates else Matrix(NULL, 0, 0)
    cdef Gemm gemm = Gemm(m, n, k, a, b.x, c, out, b.panel_stride, alpha, 1, IDENTITY)
    if b.gemv_format != NO_CACHE_FORMAT:
        if b.gemv_format == FLOAT16:
            run_cache_gemv[uint16_t](&gemm, b_offset, b.prefetch, 0)
        elif b.gemv_format == BFLOAT16:
            run_cache_gemv[int16_t](&gemm, b_offset, b.prefetch, 0)
        else:
            run_cache_gemv[float](&gemm, b_offset, b.prefetch, 0)
        return
    b_offset.k = count_packed_rows(b.bfloat16_gemm, b_offset.k)
    gemm.b = get_b_submatrix(&gemm, b_offset, type_tag)
    if b.panel_stride and not b.bfloat16_gemm:
        run_packed_gemm(&gemm, bound, type_tag)
        return
    cdef BlockPlan plan
    memset(&plan, 0, sizeof(BlockPlan))
    plan.kc, plan.nc = KC, BLOCK_PANELS * NR_VECTORS * lanes(type_tag)
    plan.streams_b = not b.panel_stride
    if b.bfloat16_gemm:
        plan.kc, plan.nc = 2 * KC, 4 * plan.nc
        plan.packs_a = True
        b.bfloat16_gemm.run_blocked_gemm(&gemm, &plan, <float*>b.scratch)
    elif b.x.col_stride == 1:
        run_blocked_gemm(&gemm, &plan, <floating*>b.scratch)
    else:
        run_dot_gemv(&gemm, False, <floating*>b.scratch, plan.streams_b)


cdef void run_packed_gemm(const Gemm* gemm, CausalBound bound, floating type_tag) noexcept nogil:
    """A GEMM on cached operands, which applies `bound` to each row of micro-tiles."""
    cdef Py_ssize_t nc = BLOCK_PANELS * NR_VECTORS * lanes(type_tag)
    cdef Py_ssize_t max_rows = get_max_tile_rows(gemm.n, type_tag), k_start, col, row
    cdef Gemm part = gemm[0]
    cdef BlockOffset offset
    cdef TileRow tile
    memset(&tile, 0, sizeof(TileRow))
    tile.prefetcher = make_idle_prefetcher(gemm.b.data)
    for k_start in steps(0, gemm.k, KC):
        for col in steps(0, gemm.n, nc):
            row = 0
            while row < gemm.m:
                offset = BlockOffset(k_start, col)
                part.m = choose_tile_rows(gemm.m - row, max_rows)
                part.n, part.k = min(nc, gemm.n - col), min(gemm.k - k_start, <Py_ssize_t>KC)
                apply_bound(bound, row, &offset, &part, type_tag)
                if part.n > 0 and part.k > 0:
                    part.a = submatrix(gemm.a, row, offset.k, type_tag)
                    part.b = get_b_submatrix(gemm, offset, type_tag)
                    part.out = submatrix(gemm.out, row, col, type_tag)
                    part.c = part.out if k_start or gemm.c.data else gemm.c
                    init_tile_row(&tile, &part, <floating*>NULL)
                    compute_tile_row(&tile, part.m, type_tag)
                row += part.m


cdef inline void apply_bound(
    CausalBound bound, Py_ssize_t row, BlockOffset* offset, Gemm* part, floating type_tag
) noexcept nogil:
    """Shrink `part`, which starts at `row` of a and at `offset` of b. It may become empty."""
    cdef Py_ssize_t stop = max(bound.diagonal + row + part.m, 1), skipped_count
    if bound.kind == N_STOP:
        part.n = min(part.n, round_up(stop, lanes(type_tag)) - offset.n)
    elif bound.kind == K_STOP:
        part.k = min(part.k, stop - offset.k)
    elif bound.kind == K_START:
        skipped_count = max(row - bound.diagonal - offset.k, 0)
        offset.k, part.k = offset.k + skipped_count, part.k - skipped_count
