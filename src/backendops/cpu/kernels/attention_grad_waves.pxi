# Attention's backward pass in memory that does not grow with the thread count.
#
# Threads share one packed copy of k and v, and one dk and dv, for each of a few KV heads. They
# process those heads' query blocks in waves of at most MAX_WAVE_ROWS rows:
#
# 1. Partitioned by query rows, they compute dq and store each block's probs and dscores in a slot.
# 2. Partitioned by keys, they add every slot's contribution to dk and dv, and then to dbias.
#
# Each element has one writer, which adds the blocks in order, so the result is deterministic and
# dk and dv need no reduction.
#
# Needs: common.pxi, attention_blocks.pxi, attention_gemm.pxi, attention_probs.pxi,
# attention_dscores.pxi, attention_grad.pxi, attention_grad_splits.pxi

cdef enum:
    MAX_WAVE_ROWS = 1536
    MAX_WAVE_SLOTS = 48
    MAX_ITEM_ROWS = 24  # query rows per work item of step 1; several items per thread balance it
    MIN_CHUNK_KEYS = 96  # in step 2, which packs q and dy once per chunk of keys
    KEY_BROADCAST_COPIES = 16  # of the accumulators of a bias that is broadcast along the keys

cdef struct WaveHead:
    Head head
    OperandB kv[3]  # by KvOperand

cdef struct WaveArgs:
    const BackwardArgs* backward
    WaveHead* heads  # (head_count,)
    Scratch head_data  # for each head: packed k and v, then [dk, dv] side by side for each key
    Block* blocks  # (head_count, block_count): the slots
    Scratch slot_data  # for each slot: probs, key ranges and dscores
    Py_ssize_t first_head, head_count, first_block, block_count  # of the current wave
    Py_ssize_t items_per_block  # in step 1
    Py_ssize_t bias_partition_count  # of the keys, for dbias


cdef run_backward(BackwardArgs* args, cnp.ndarray dq, cnp.ndarray dbias, floating type_tag):
    """Use the schedule by splits, or waves if its buffers would be too large."""
    cdef double nanoseconds = estimate_backward_time(&args.common, type_tag)
    cdef int max_threads = make_schedule(1 << 30, nanoseconds).thread_count
    cdef Schedule schedule = make_schedule(
        plan_backward(args, dbias, max_threads, type_tag), nanoseconds
    )
    if exceeds_replication_limit(args, schedule.thread_count, type_tag):
        run_backward_waves(args, dq, schedule.nanoseconds, type_tag)
    else:
        run_backward_splits(args, dq, schedule, type_tag)


cdef run_backward_waves(BackwardArgs* args, cnp.ndarray dq, double nanoseconds, floating type_tag):
    cdef Attention* common = &args.common
    cdef Py_ssize_t total_heads = common.heads.size, total_blocks = count_blocks(common)
    cdef int thread_count = make_schedule(1 << 30, nanoseconds).thread_count
    cdef Py_ssize_t max_slots = min(MAX_WAVE_ROWS // common.block_rows, <Py_ssize_t>MAX_WAVE_SLOTS)
    max_slots = min(max_slots, <Py_ssize_t>thread_count)
    cdef Py_ssize_t max_heads = get_balanced_step(total_heads, max_slots)
    cdef Py_ssize_t max_blocks = get_balanced_step(total_blocks, max_slots // max_heads)

    cdef Py_ssize_t keys = max(common.visible_keys, 1)
    cdef Py_ssize_t rows = common.group_size * common.query_count
    cdef Py_ssize_t head_dim = common.head_dim, value_dim = common.value_dim
    cdef double head_size = 0, slot_size = 0
    cdef double thread_size = BFLOAT16_A_SIZE if common.bfloat16_gemm else 0
    cdef OperandPlan* plans = args.kv_plans
    common.split_count = 1
    plans[<int>K_TRANSPOSED] = plan_packed_operand(
        common, rows, head_dim, keys, &head_size, type_tag
    )
    plans[<int>K_ROWS] = plan_packed_operand(common, rows, keys, head_dim, &head_size, type_tag)
    plans[<int>V_TRANSPOSED] = plan_packed_operand(
        common, rows, value_dim, keys, &head_size, type_tag
    )
    plan_grads(args, True, &head_size, type_tag)
    plan_probs_and_dscores(args, keys, &slot_size, type_tag)
    plan_block_scratch(args, &thread_size, type_tag)

    cdef WaveArgs wave
    args.copy_count = 1
    wave.bias_partition_count = min(ceil_div(keys, MAX_LANES), <Py_ssize_t>thread_count)
    if not common.operands[<int>DBIAS].col_stride:  # every key adds to the same element
        args.copy_count = min(wave.bias_partition_count, <Py_ssize_t>KEY_BROADCAST_COPIES)
        wave.bias_partition_count = args.copy_count
    cdef Py_ssize_t slot_count = max_heads * max_blocks
    cdef Buffer heads = new_buffer(<double>sizeof(WaveHead) * max_heads)
    cdef Buffer blocks = new_buffer(<double>sizeof(Block) * slot_count)
    cdef Buffer _heads = new_regions(&wave.head_data, head_size * sizeof(floating), max_heads)
    cdef Buffer _slots = new_regions(&wave.slot_data, slot_size * sizeof(floating), slot_count)
    # `new_scratch` would round each thread's few KiB up to the size of L2.
    cdef double thread_bytes = thread_size * sizeof(floating)
    cdef Buffer _scratch = new_regions(&common.scratch, thread_bytes, thread_count)
    cdef Buffer _bias_sums = allocate_bias_sums(args)
    wave.backward = args
    wave.heads = <WaveHead*>heads.data
    wave.blocks = <Block*>blocks.data

    cdef Schedule schedule
    if args.bias_sums:
        schedule = make_schedule(args.copy_count * args.bias_size, 0.25 * args.bias_size)
        run_parallel(clear_bias_sums[float], clear_bias_sums[double], dq, args, schedule)
    cdef double block_time = nanoseconds / total_heads / total_blocks
    cdef Py_ssize_t first_head, first_block, index
    for first_head in steps(0, total_heads, max_heads):
        wave.first_head = first_head
        wave.head_count = min(max_heads, total_heads - first_head)
        for index in range(wave.head_count):
            select_head(common, first_head + index, &wave.heads[index].head)
        schedule = make_schedule(
            wave.head_count * KV_OPERAND_COUNT, 0.1 * head_size * wave.head_count
        )
        run_parallel(pack_wave_heads[float], pack_wave_heads[double], dq, &wave, schedule)
        for first_block in steps(0, total_blocks, max_blocks):
            wave.first_block = first_block
            wave.block_count = min(max_blocks, total_blocks - first_block)
            run_wave(&wave, dq, block_time, thread_count, type_tag)
    reduce_bias_sums(args, dq)


cdef void run_wave(
    WaveArgs* wave, cnp.ndarray dq, double block_time, int thread_count, floating type_tag
) noexcept:
    cdef const Attention* common = &wave.backward.common
    cdef Py_ssize_t slot_count = wave.head_count * wave.block_count
    cdef double nanoseconds = block_time * slot_count
    cdef Schedule schedule = make_schedule(slot_count, 0.02 * nanoseconds)
    run_parallel(select_wave_blocks[float], select_wave_blocks[double], dq, wave, schedule)

    wave.items_per_block = max(
        ceil_div(common.block_rows, MAX_ITEM_ROWS), thread_count // slot_count
    )
    wave.items_per_block = min(wave.items_per_block, ceil_div(common.block_rows, MR))
    schedule = make_schedule(slot_count * wave.items_per_block, 0.6 * nanoseconds)
    schedule = limit_threads(schedule, thread_count)
    run_parallel(run_query_rows[float], run_query_rows[double], dq, wave, schedule)

    cdef Py_ssize_t item_count = wave.head_count * common.key_count
    cdef double grain = 0.4 * nanoseconds * <double>MIN_CHUNK_KEYS / item_count
    schedule = limit_threads(make_schedule(item_count, 0.4 * nanoseconds, grain), thread_count)
    run_parallel(run_key_rows[float], run_key_rows[double], dq, wave, schedule)

    if common.operands[<int>DBIAS].data:
        item_count = count_bias_slices(wave) * wave.bias_partition_count
        schedule = make_schedule(item_count, 0.1 * nanoseconds)
        run_parallel(run_bias_columns[float], run_bias_columns[double], dq, wave, schedule)


cdef inline Schedule limit_threads(Schedule schedule, int thread_count) noexcept:
    """The scratch has `thread_count` regions, and the thread limit may since have been raised."""
    schedule.thread_count = min(schedule.thread_count, thread_count)
    return schedule


cdef void clear_bias_sums(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    cdef double* sums = (<const BackwardArgs*>raw_args).bias_sums
    memset(sums + chunk.start, 0, (chunk.stop - chunk.start) * sizeof(double))


cdef void pack_wave_heads(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Work items are (head_count, KV_OPERAND_COUNT)."""
    cdef const WaveArgs* wave = <const WaveArgs*>raw_args
    cdef Py_ssize_t item, operand
    cdef WaveHead* entry
    cdef floating* data
    for item in range(chunk.start, chunk.stop):
        entry = &wave.heads[item // KV_OPERAND_COUNT]
        data = <floating*>get_region(wave.head_data, item // KV_OPERAND_COUNT)
        operand = item % KV_OPERAND_COUNT
        entry.kv[operand] = prepare_kv_operand(wave.backward, &entry.head, operand, data)


cdef void select_wave_blocks(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Blocks are ordered by query first, so that under a causal mask a wave's costs are similar."""
    cdef const WaveArgs* wave = <const WaveArgs*>raw_args
    cdef const Attention* common = &wave.backward.common
    cdef Py_ssize_t slot, order, index
    for slot in range(chunk.start, chunk.stop):
        order = wave.first_block + slot % wave.block_count
        index = order % common.group_size * common.blocks_per_head + order // common.group_size
        select_block(
            common, &wave.heads[slot // wave.block_count].head, index, &wave.blocks[slot],
            <floating*>get_region(wave.slot_data, slot)
        )


cdef inline Matrix get_slot_dscores(
    const WaveArgs* wave, Py_ssize_t slot, floating type_tag
) noexcept nogil:
    cdef floating* data = <floating*>get_region(wave.slot_data, slot)
    return Matrix(data + wave.backward.dscores_offset, wave.backward.common.probs_row_stride, 1)


cdef void run_query_rows(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Step 1. Work items are (slots, items_per_block), each a range of one block's rows."""
    cdef const WaveArgs* wave = <const WaveArgs*>raw_args
    cdef const Attention* common = &wave.backward.common
    cdef floating* scratch = <floating*>get_thread_scratch(common.scratch, chunk)
    cdef Py_ssize_t item, slot, step, start, i
    cdef OperandB[3] kv
    cdef Matrix dscores
    cdef Block* block
    cdef Block sub_block
    for item in range(chunk.start, chunk.stop):
        slot = item // wave.items_per_block
        block = &wave.blocks[slot]
        step = ceil_div(block.rows, wave.items_per_block)
        start = item % wave.items_per_block * step
        if start >= block.rows:
            continue
        select_rows(common, block, start, min(step, block.rows - start), &sub_block, type_tag)
        for i in range(KV_OPERAND_COUNT):
            kv[i] = with_scratch(wave.heads[slot // wave.block_count].kv[i], scratch)
        dscores = submatrix(get_slot_dscores(wave, slot, type_tag), start, 0, type_tag)
        load_stats(common, &sub_block, type_tag)
        compute_query_grads(wave.backward, &sub_block, kv, dscores, scratch)
        memcpy(&block.row_sum[start], sub_block.row_sum, sub_block.rows * sizeof(double))


cdef inline void select_rows(
    const Attention* args, const Block* block, Py_ssize_t start, Py_ssize_t count,
    Block* sub_block, floating type_tag
) noexcept nogil:
    """Set `sub_block` to `count` rows of `block`, with the same key ranges."""
    memcpy(sub_block.operands, block.operands, sizeof(block.operands))
    skip_queries(args, sub_block.operands, start)
    sub_block.first_row = block.first_row + start
    sub_block.dropout_index = block.dropout_index + start * args.dropout_row_stride
    sub_block.rows = count
    sub_block.diagonal = block.diagonal + start * args.row_step
    sub_block.ranges = block.ranges
    sub_block.range_count = block.range_count
    sub_block.cols = block.cols
    sub_block.probs = submatrix(block.probs, start, 0, type_tag)


cdef void run_key_rows(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Step 2, for dk and dv. Work items are (head_count, key_count)."""
    cdef const WaveArgs* wave = <const WaveArgs*>raw_args
    cdef const Attention* common = &wave.backward.common
    cdef floating* scratch = <floating*>get_thread_scratch(common.scratch, chunk)
    cdef Py_ssize_t item = chunk.start, key, count
    while item < chunk.stop:
        key = item % common.key_count
        count = min(chunk.stop - item, common.key_count - key)
        accumulate_wave(wave, item // common.key_count, key, count, scratch)
        item += count


cdef void accumulate_wave(
    const WaveArgs* wave, Py_ssize_t head_index, Py_ssize_t key, Py_ssize_t count, floating* scratch
) noexcept nogil:
    """Add the wave to `count` rows of one head's dk and dv. The last wave also stores them."""
    cdef floating type_tag = 0
    cdef const BackwardArgs* args = wave.backward
    cdef const Attention* common = &args.common
    cdef floating* data = <floating*>get_region(wave.head_data, head_index)
    cdef Py_ssize_t row_stride = common.head_dim + common.value_dim, index, slot
    cdef Matrix dk = Matrix(data + args.grads_offset, row_stride, 1)
    cdef Matrix dv = submatrix(dk, 0, common.head_dim, type_tag), dscores
    cdef floating* grads = element_pointer(dk, key, 0, type_tag)
    cdef double* double_grads = <double*>(data + args.double_grads_offset) + key * row_stride
    cdef Py_ssize_t size = count * row_stride
    cdef const Block* block
    if wave.first_block == 0:
        memset(grads, 0, size * sizeof(floating))
        if has_long_sums(common):
            memset(double_grads, 0, size * sizeof(double))
    for index in range(wave.block_count):
        slot = head_index * wave.block_count + index
        block = &wave.blocks[slot]
        if count_cols_before(block, key + count) > count_cols_before(block, key):
            dscores = get_slot_dscores(wave, slot, type_tag)
            accumulate_kv_grads(args, block, dscores, key, key + count, dk, dv, scratch)
        if has_long_sums(common) and (wave.first_block + index + 1) % BLOCKS_PER_FLUSH == 0:
            flush_to_doubles(grads, double_grads, size)
    if wave.first_block + wave.block_count == count_blocks(common):
        if has_long_sums(common):
            add_from_doubles(double_grads, grads, size)
        store_kv_grads(common, &wave.heads[head_index].head, dk, dv, key, count, type_tag)


cdef inline Py_ssize_t count_bias_slices(const WaveArgs* wave) noexcept nogil:
    """Return how many slices of dbias the wave's heads add to."""
    cdef Py_ssize_t heads_per_slice = wave.backward.heads_per_slice
    return ceil_div(wave.first_head % heads_per_slice + wave.head_count, heads_per_slice)


cdef void run_bias_columns(
    const void* raw_args, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """Step 2, for dbias. Work items are (slices of dbias, bias_partition_count)."""
    cdef const WaveArgs* wave = <const WaveArgs*>raw_args
    cdef const BackwardArgs* args = wave.backward
    cdef Py_ssize_t keys = args.common.visible_keys, partition_count = wave.bias_partition_count
    cdef Py_ssize_t item, partition, sums_offset, head_start, head_stop, slot
    for item in range(chunk.start, chunk.stop):
        partition = item % partition_count
        sums_offset = partition % args.copy_count * args.bias_size
        head_start = item // partition_count * args.heads_per_slice
        head_start -= wave.first_head % args.heads_per_slice
        head_stop = min(head_start + args.heads_per_slice, wave.head_count)
        for slot in range(max(head_start, 0) * wave.block_count, head_stop * wave.block_count):
            accumulate_bias_grad(
                args, &wave.blocks[slot], get_slot_dscores(wave, slot, type_tag),
                keys * partition // partition_count, keys * (partition + 1) // partition_count,
                sums_offset, type_tag
            )
