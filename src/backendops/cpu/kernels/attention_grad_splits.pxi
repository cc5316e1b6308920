# Attention's backward pass, scheduled by splits.
#
# A split is every split_count-th query block of one KV head, and has its own dk and dv. No two
# threads add to the same memory, so the order of every sum is fixed. If the bias is broadcast, the
# splits that add to the same slice of dbias run sequentially in one work item, or in a few that
# each have a copy of the slice. Where those copies would be too large, attention_grad_waves.pxi
# schedules the call instead.
#
# Needs: common.pxi, axes.pxi, attention_blocks.pxi, attention_gemm.pxi, attention_probs.pxi,
# attention_dscores.pxi, attention_grad.pxi


cdef Py_ssize_t plan_backward(
    BackwardArgs* args, cnp.ndarray dbias, int max_threads, floating type_tag
) noexcept:
    """Plan the schedule by splits. Return its count of work items: (slices of dbias, copies)."""
    cdef Attention* common = &args.common
    cdef Py_ssize_t slice_count = common.heads.size
    cdef double scores_per_head = <double>common.group_size * common.query_count * common.key_count
    cdef int axis
    common.split_count = min(count_blocks(common), get_split_count(slice_count, max_threads))
    args.dbias = args.bias_sums = args.split_grads = NULL
    args.heads_per_slice, args.copy_count = 1, common.split_count
    args.bias_size = 0
    if dbias is not None and cnp.PyArray_SIZE(dbias) != scores_per_head * slice_count:
        for axis in range(common.heads.ndim):  # make the heads of each slice consecutive
            if not common.heads.dims[axis].strides[<int>DBIAS]:
                slice_count //= common.heads.dims[axis].length
                move_axis_innermost(&common.heads, axis)
        args.dbias, args.bias_size = dbias.data, cnp.PyArray_SIZE(dbias)
        args.bias_slice_size = args.bias_size // slice_count
        args.heads_per_slice = common.heads.size // slice_count
        args.copy_count = min(
            args.heads_per_slice * common.split_count, get_split_count(slice_count, max_threads)
        )

    cdef Matrix k = common.operands[<int>K], v = common.operands[<int>V]
    cdef Py_ssize_t keys = max(common.visible_keys, 1)
    cdef Py_ssize_t head_dim = common.head_dim, value_dim = common.value_dim
    cdef OperandPlan* plans = args.kv_plans
    cdef double size = 0
    plans[<int>K_TRANSPOSED] = plan_operand(common, transposed(k), head_dim, keys, &size, type_tag)
    plans[<int>K_ROWS] = plan_operand(common, k, keys, head_dim, &size, type_tag)
    plans[<int>V_TRANSPOSED] = plan_operand(common, transposed(v), value_dim, keys, &size, type_tag)
    cdef Py_ssize_t max_cols = <Py_ssize_t>TILE_KEYS if has_stats(common) else keys
    plan_probs_and_dscores(args, max_cols, &size, type_tag)
    plan_block_scratch(args, &size, type_tag)
    args.grads_size = common.key_count * (head_dim + value_dim)
    plan_grads(args, common.split_count == 1, &size, type_tag)
    args.scratch_size = size
    return slice_count * args.copy_count


cdef inline bint exceeds_replication_limit(
    const BackwardArgs* args, int thread_count, floating type_tag
) noexcept:
    """Return True if the schedule by splits needs more than two copies of a large buffer."""
    cdef Py_ssize_t split_count = args.common.split_count
    cdef double size = <double>args.grads_size * args.common.heads.size * split_count
    size += args.scratch_size * thread_count
    if split_count > 2 and size * sizeof(floating) > MAX_REPLICATED_BYTES:
        return True
    size = <double>args.copy_count * args.bias_size
    return args.copy_count > 2 and size * sizeof(double) > MAX_REPLICATED_BYTES


cdef run_backward_splits(BackwardArgs* args, cnp.ndarray dq, Schedule schedule, floating type_tag):
    cdef Attention* common = &args.common
    cdef double split_grads_size = <double>common.heads.size * common.split_count * args.grads_size
    cdef Buffer _bias_sums = allocate_bias_sums(args), split_grads
    cdef Buffer scratch = new_scratch(args.scratch_size * sizeof(floating), schedule.thread_count)
    common.scratch = as_scratch(scratch)
    if common.split_count > 1:
        split_grads = new_buffer(split_grads_size * sizeof(floating))
        args.split_grads = split_grads.data
    run_parallel(run_split_chunk[float], run_split_chunk[double], dq, args, schedule)
    if args.split_grads:
        schedule = make_schedule(common.heads.size * common.key_count, 0.25 * split_grads_size)
        run_parallel(reduce_splits[float], reduce_splits[double], dq, args, schedule)
    reduce_bias_sums(args, dq)


cdef Buffer allocate_bias_sums(BackwardArgs* args):
    """If the bias is broadcast, point the DBIAS operand at uninitialized double accumulators."""
    if not args.dbias:
        return None
    cdef Buffer sums = new_buffer(<double>sizeof(double) * args.copy_count * args.bias_size)
    args.bias_sums = <double*>sums.data
    args.common.operands[<int>DBIAS].data = sums.data
    args.common.itemsizes[<int>DBIAS] = sizeof(double)
    return sums


cdef void run_split_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef const BackwardArgs* args = <const BackwardArgs*>raw_args
    cdef const Attention* common = &args.common
    prefetch_args(args, common)
    cdef floating* scratch = <floating*>get_thread_scratch(common.scratch, chunk)
    cdef Py_ssize_t splits_per_slice = args.heads_per_slice * common.split_count
    cdef Py_ssize_t item, copy_index, first_split, start, stop, split_index
    cdef Head head
    for item in range(chunk.start, chunk.stop):
        copy_index = item % args.copy_count
        first_split = item // args.copy_count * splits_per_slice
        start = first_split + splits_per_slice * copy_index // args.copy_count
        stop = first_split + splits_per_slice * (copy_index + 1) // args.copy_count
        for split_index in range(start, stop):
            select_head(common, split_index // common.split_count, &head)
            if args.bias_sums:
                offset_operand(common, head.operands, DBIAS, copy_index * args.bias_size)
                if split_index == start:
                    memset(head.operands[<int>DBIAS].data, 0, args.bias_slice_size * sizeof(double))
            run_split(args, &head, split_index, scratch)


cdef void run_split(
    const BackwardArgs* args, const Head* head, Py_ssize_t split_index, floating* scratch
) noexcept nogil:
    cdef floating type_tag = 0
    cdef const Attention* common = &args.common
    cdef Py_ssize_t finished_count = 0, index
    cdef OperandB[3] kv
    for index in range(KV_OPERAND_COUNT):
        kv[index] = prepare_kv_operand(args, head, index, scratch)
    cdef double* double_grads = <double*>(scratch + args.double_grads_offset)
    cdef floating* grads = scratch + args.grads_offset
    if args.split_grads:
        grads = <floating*>args.split_grads + split_index * args.grads_size
    cdef Matrix dk = Matrix(grads, common.head_dim, 1)
    cdef Matrix dv = Matrix(grads + common.key_count * common.head_dim, common.value_dim, 1)
    memset(grads, 0, args.grads_size * sizeof(floating))
    if has_long_sums(common):
        memset(double_grads, 0, args.grads_size * sizeof(double))
    cdef Block block
    for index in steps(split_index % common.split_count, count_blocks(common), common.split_count):
        select_block(common, head, index, &block, scratch)
        compute_block_grads(args, &block, kv, dk, dv, scratch)
        finished_count += 1
        if has_long_sums(common) and finished_count % BLOCKS_PER_FLUSH == 0:
            flush_to_doubles(grads, double_grads, args.grads_size)
    if has_long_sums(common):
        add_from_doubles(double_grads, grads, args.grads_size)
    if not args.split_grads:
        store_kv_grads(common, head, dk, dv, 0, common.key_count, type_tag)


cdef void reduce_splits(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Sum dk and dv over the splits, in order. Work items are (KV heads, key_count)."""
    cdef const BackwardArgs* args = <const BackwardArgs*>raw_args
    cdef const Attention* common = &args.common
    cdef Py_ssize_t item = chunk.start, head_index, key, count
    cdef floating* grads
    cdef Matrix dk, dv
    cdef Head head
    while item < chunk.stop:
        head_index, key = item // common.key_count, item % common.key_count
        count = min(chunk.stop - item, common.key_count - key)
        grads = <floating*>args.split_grads + head_index * common.split_count * args.grads_size
        dk = Matrix(grads, common.head_dim, 1)
        dv = Matrix(grads + common.key_count * common.head_dim, common.value_dim, 1)
        add_other_splits(args, element_pointer(dk, key, 0, type_tag), count * common.head_dim)
        add_other_splits(args, element_pointer(dv, key, 0, type_tag), count * common.value_dim)
        select_head(common, head_index, &head)
        store_kv_grads(common, &head, dk, dv, key, count, type_tag)
        item += count


cdef void add_other_splits(const BackwardArgs* args, floating* grads, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t split_stride = args.grads_size, split_index, j
    for split_index in range(1, args.common.split_count):
        for j in range(n):
            grads[j] += grads[split_index * split_stride + j]


cdef void reduce_bias_sums(const BackwardArgs* args, cnp.ndarray dq) noexcept:
    cdef Schedule schedule
    if args.bias_sums:
        schedule = make_schedule(args.bias_size, 0.25 * args.copy_count * args.bias_size)
        run_parallel(reduce_bias_chunk[float], reduce_bias_chunk[double], dq, args, schedule)


cdef void reduce_bias_chunk(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef const BackwardArgs* args = <const BackwardArgs*>raw_args
    cdef Py_ssize_t start = chunk.start, n = chunk.stop - chunk.start
    cdef floating* dbias = <floating*>args.dbias + start
    reduce_partial_sums(args.bias_sums + start, args.copy_count, args.bias_size, 1, dbias, n)
