# Attention's backward pass: the arithmetic on one query block, and the scratch that it needs.
#
# Given forward's y and stats, the gradient of a score depends on no other score, so a block is
# processed in tiles of keys that stay in L2. Without them, it needs its entire rows.
#
# Needs: common.pxi, copying.pxi, blocking.pxi, attention_blocks.pxi, attention_gemm.pxi,
# attention_probs.pxi, attention_dscores.pxi

cdef enum:
    TILE_KEYS = 256
    MAX_TILE_RANGES = TILE_KEYS // 4  # the narrowest panel has 4 keys
    BLOCKS_PER_FLUSH = 64  # blocks summed in dk's own dtype before being added to doubles

cdef enum KvOperand:  # the right-hand operands of the GEMMs for scores, dq and dprobs
    K_TRANSPOSED, K_ROWS, V_TRANSPOSED, KV_OPERAND_COUNT

cdef struct BackwardArgs:
    OperandPlan kv_plans[3]  # by KvOperand
    OperandPlan block_plan  # for a block of q or dy
    double scratch_size  # per thread. It and the offsets are in elements
    Py_ssize_t dscores_offset, grads_offset, double_grads_offset, double_dq_offset
    Py_ssize_t multipliers_offset
    Py_ssize_t grads_size  # dk, (key_count, head_dim), followed by dv, (key_count, value_dim)
    void* split_grads  # (KV heads, split_count, grads_size), or NULL if split_count is 1
    void* dbias  # NULL unless the bias is broadcast
    double* bias_sums  # (copy_count, bias_size), the accumulators of that dbias
    Py_ssize_t bias_size, bias_slice_size
    Py_ssize_t heads_per_slice, copy_count  # KV heads, and work items, that add to one slice
    Attention common


cdef inline double estimate_backward_time(const Attention* args, floating type_tag) noexcept:
    return 2.5 * estimate_forward_time(args, type_tag)


cdef inline void plan_probs_and_dscores(
    BackwardArgs* args, Py_ssize_t max_cols, double* size, floating type_tag
) noexcept:
    cdef Attention* common = &args.common
    plan_probs(common, max(common.visible_keys, 1), max_cols, size, type_tag)
    args.dscores_offset = reserve_scratch(size, <double>common.block_rows * common.probs_row_stride)


cdef inline void plan_block_scratch(BackwardArgs* args, double* size, floating type_tag) noexcept:
    """Reserve a packed block of q or dy, a block of dq in doubles, and a row for dropout."""
    cdef Attention* common = &args.common
    cdef Py_ssize_t keys = max(common.visible_keys, 1)
    cdef Py_ssize_t max_dim = max(common.head_dim, common.value_dim)
    cdef double dq_size = common.block_rows * common.head_dim * sizeof(double) // sizeof(floating)
    args.block_plan = plan_packed_operand(common, keys, common.block_rows, max_dim, size, type_tag)
    args.double_dq_offset = reserve_scratch(size, dq_size)
    args.multipliers_offset = reserve_scratch(
        size, common.probs_row_stride if common.dropout.is_active else 0
    )


cdef inline void plan_grads(
    BackwardArgs* args, bint reserves_grads, double* size, floating type_tag
) noexcept:
    """Reserve dk and dv if `reserves_grads`, and their double accumulators if sums are long."""
    cdef double double_size = <double>args.grads_size * sizeof(double) / sizeof(floating)
    args.grads_offset = reserve_scratch(size, args.grads_size if reserves_grads else 0)
    args.double_grads_offset = reserve_scratch(
        size, double_size if has_long_sums(&args.common) else 0
    )


cdef inline bint has_long_sums(const Attention* args) noexcept nogil:
    return count_blocks(args) > 2 * BLOCKS_PER_FLUSH * args.split_count


cdef inline OperandB prepare_kv_operand(
    const BackwardArgs* args, const Head* head, Py_ssize_t kv_operand, floating* scratch
) noexcept nogil:
    cdef OperandPlan plan = args.kv_plans[kv_operand]
    cdef Matrix k = head.operands[<int>K], v = head.operands[<int>V]
    if kv_operand == K_ROWS:
        return prepare_operand(plan, k, head.key_count, args.common.head_dim, scratch)
    if kv_operand == K_TRANSPOSED:
        return prepare_operand(plan, transposed(k), args.common.head_dim, head.key_count, scratch)
    return prepare_operand(plan, transposed(v), args.common.value_dim, head.key_count, scratch)


cdef void compute_block_grads(
    const BackwardArgs* args, Block* block, const OperandB* kv, Matrix dk, Matrix dv,
    floating* scratch
) noexcept nogil:
    """Write the block's dq, and add its contributions to `dk`, `dv` and dbias."""
    cdef floating type_tag = 0
    cdef const Attention* common = &args.common
    cdef Matrix dscores = Matrix(scratch + args.dscores_offset, common.probs_row_stride, 1)
    cdef double* dq_sums = <double*>(scratch + args.double_dq_offset)
    cdef const KeyRange* ranges = block.ranges
    cdef KeyRange[MAX_TILE_RANGES] tile_ranges
    cdef Py_ssize_t range_count = block.range_count, cols = block.cols, start
    cdef bint is_tiled = has_stats(common) and cols > TILE_KEYS
    load_stats(common, block, type_tag)
    if is_tiled:
        block.ranges = tile_ranges
        memset(dq_sums, 0, block.rows * common.head_dim * sizeof(double))
    for start in steps(0, cols if is_tiled else 1, TILE_KEYS):
        if is_tiled:
            select_tile(block, ranges, range_count, start, min(start + TILE_KEYS, cols))
        compute_query_grads(args, block, kv, dscores, scratch)
        if is_tiled:
            flush_dq(common, block, dq_sums, start + TILE_KEYS >= cols, type_tag)
        if block.operands[<int>DBIAS].data:
            accumulate_bias_grad(args, block, dscores, 0, common.key_count, 0, type_tag)
        accumulate_kv_grads(args, block, dscores, 0, common.key_count, dk, dv, scratch)


cdef inline void select_tile(
    Block* block, const KeyRange* ranges, Py_ssize_t range_count, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Fill `block.ranges` with the columns `start:stop` of `ranges`."""
    cdef Py_ssize_t first, count
    cdef KeyRange keys
    block.range_count, block.cols = 0, stop - start
    for keys in ranges[:range_count]:
        first = max(keys.col, start)
        count = min(keys.col + keys.count, stop) - first
        if count > 0:
            block.ranges[block.range_count] = KeyRange(
                keys.key + first - keys.col, count, first - start
            )
            block.range_count += 1


cdef void compute_query_grads(
    const BackwardArgs* args, Block* block, const OperandB* kv, Matrix dscores, floating* scratch
) noexcept nogil:
    """Compute the block's dq, `dscores`, and probabilities after dropout. Follows `load_stats`."""
    cdef floating type_tag = 0
    cdef const Attention* common = &args.common
    cdef Matrix dy = block.operands[<int>DY]
    compute_masked_scores(common, block, kv[<int>K_TRANSPOSED], type_tag)
    if not has_stats(common):
        exponentiate_scores(block, type_tag)
    compute_scores(common, block, dy, kv[<int>V_TRANSPOSED], dscores, common.value_dim, 1, type_tag)
    compute_dscores(common, block, dscores, scratch + args.multipliers_offset)
    compute_dq(args, block, dscores, kv[<int>K_ROWS], scratch)


cdef void compute_dq(
    const BackwardArgs* args, const Block* block, Matrix dscores, OperandB k, floating* scratch
) noexcept nogil:
    """dq = scale * dscores @ k. Beyond MAX_SUM_KEYS, partial sums are accumulated in doubles."""
    cdef floating type_tag = 0
    cdef const Attention* common = &args.common
    cdef Matrix dq = block.operands[<int>DQ], columns
    cdef Py_ssize_t n = common.head_dim, start, count
    if block.cols <= MAX_SUM_KEYS:
        sum_over_keys(common, block, dscores, k, dq, n, common.scale, type_tag)
        return
    cdef double* accumulators = <double*>(scratch + args.double_dq_offset)
    cdef Block sub_block = block[0]
    cdef KeyRange keys, sub_range
    sub_block.ranges, sub_block.range_count = &sub_range, 1
    memset(accumulators, 0, block.rows * n * sizeof(double))
    for keys in block.ranges[:block.range_count]:
        for start in steps(0, keys.count, MAX_SUM_KEYS):
            count = min(keys.count - start, <Py_ssize_t>MAX_SUM_KEYS)
            sub_range = KeyRange(keys.key + start, count, 0)
            columns = submatrix(dscores, 0, keys.col + start, type_tag)
            sum_over_keys(common, &sub_block, columns, k, dq, n, common.scale, type_tag)
            flush_dq(common, block, accumulators, keys.col + start + count == block.cols, type_tag)


cdef void flush_dq(
    const Attention* args, const Block* block, double* accumulators, bint is_last, floating type_tag
) noexcept nogil:
    """Add the partial sum in the block's dq to `accumulators`, or if `is_last` add those to dq."""
    cdef Py_ssize_t n = args.head_dim, r
    cdef floating* dq
    for r in range(block.rows):
        dq = element_pointer(block.operands[<int>DQ], r, 0, type_tag)
        if is_last:
            add_from_doubles(accumulators + r * n, dq, n)
        else:
            flush_to_doubles(dq, accumulators + r * n, n)


cdef inline KeyRange clip_range(KeyRange keys, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Return the intersection of `keys` with `start:stop`. Its count is <= 0 if it is empty."""
    start = max(start, keys.key)
    stop = min(stop, keys.key + keys.count)
    return KeyRange(start, stop - start, keys.col + start - keys.key)


cdef void accumulate_bias_grad(
    const BackwardArgs* args, const Block* block, Matrix dscores, Py_ssize_t key_start,
    Py_ssize_t key_stop, Py_ssize_t sums_offset, floating type_tag
) noexcept nogil:
    """Add these keys' `dscores` to the accumulators of a broadcast bias, or copy them to dbias."""
    cdef Matrix dbias = block.operands[<int>DBIAS]
    cdef floating* ds
    cdef double* sums
    cdef Py_ssize_t r, j
    cdef KeyRange keys
    for r in range(block.rows):
        for keys in block.ranges[:block.range_count]:
            keys = clip_range(keys, key_start, key_stop)
            if keys.count <= 0:
                continue
            ds = element_pointer(dscores, r, keys.col, type_tag)
            if not args.bias_sums:
                copy_contiguous(ds, element_pointer(dbias, r, keys.key, type_tag), keys.count)
                continue
            sums = element_pointer(dbias, r, keys.key, 0.0) + sums_offset
            for j in range(keys.count):
                sums[j * dbias.col_stride] += ds[j]


cdef inline void accumulate_kv_grads(
    const BackwardArgs* args, const Block* block, Matrix dscores, Py_ssize_t key_start,
    Py_ssize_t key_stop, Matrix dk, Matrix dv, floating* scratch
) noexcept nogil:
    """dv += probs.T @ dy and dk += scale * dscores.T @ q, in rows `key_start:key_stop`."""
    cdef const Attention* common = &args.common
    accumulate_over_queries(
        args, block, block.probs, block.operands[<int>DY], common.value_dim, 1, key_start, key_stop,
        dv, scratch
    )
    accumulate_over_queries(
        args, block, dscores, block.operands[<int>Q], common.head_dim, common.scale, key_start,
        key_stop, dk, scratch
    )


cdef void accumulate_over_queries(
    const BackwardArgs* args, const Block* block, Matrix a, Matrix x, Py_ssize_t n, double alpha,
    Py_ssize_t key_start, Py_ssize_t key_stop, Matrix out, floating* scratch
) noexcept nogil:
    """out += alpha * a.T @ x, where `x` is (block.rows, n) and `out` is (key_count, n)."""
    cdef floating type_tag = 0
    cdef OperandPlan plan = args.block_plan
    cdef floating* panel_row
    cdef Py_ssize_t r, panel
    cdef bint has_masked_row = False
    for r in range(block.rows):
        has_masked_row |= block.row_sum[r] == 0
    if has_masked_row:  # it is zeroed below, and bfloat16 packs rows in pairs
        plan.bfloat16_gemm = NULL
    cdef OperandB b = prepare_operand(plan, x, block.rows, n, scratch, has_masked_row)
    cdef Py_ssize_t panel_width = b.x.row_stride
    cdef KeyRange keys
    for r in range(block.rows if has_masked_row else 0):
        if block.row_sum[r] == 0:  # a fully masked row of x may hold NaN
            for panel in range(ceil_div(n, panel_width)):
                panel_row = element_pointer(b.x, r, panel * b.panel_stride, type_tag)
                memset(panel_row, 0, panel_width * sizeof(floating))
    for keys in block.ranges[:block.range_count]:
        keys = clip_range(keys, key_start, key_stop)
        if keys.count > 0:
            run_gemm(
                transposed(submatrix(a, 0, keys.col, type_tag)), b, BlockOffset(0, 0),
                submatrix(out, keys.key, 0, type_tag), keys.count, n, block.rows, alpha, True,
                get_causal_bound(&args.common, block, keys, K_START), type_tag
            )


cdef void store_kv_grads(
    const Attention* args, const Head* head, Matrix dk, Matrix dv, Py_ssize_t key,
    Py_ssize_t count, floating type_tag
) noexcept nogil:
    """Copy `count` rows of `dk` and `dv`, from row `key`, to the head's outputs."""
    cdef Matrix dk_out = submatrix(head.operands[<int>DK], key, 0, type_tag)
    cdef Matrix dv_out = submatrix(head.operands[<int>DV], key, 0, type_tag)
    copy_block(submatrix(dk, key, 0, type_tag), dk_out, count, args.head_dim, False, type_tag)
    copy_block(submatrix(dv, key, 0, type_tag), dv_out, count, args.value_dim, False, type_tag)
