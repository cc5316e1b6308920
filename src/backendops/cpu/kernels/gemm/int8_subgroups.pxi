# A's int8 format and the micro-kernel for AVX2 without VNNI, which accumulate in int16.
#
# The kernel's time is proportional to its vector instructions. vpmaddubsw multiplies 32 values, and
# widening each result to int32 would take two more instructions. So four results are first summed
# in int16, with one instruction each. The values of A in one such sum are a subgroup: the 8 values
# in the same half of 4 consecutive lanes.
#
# A subgroup's quantized magnitudes sum to less than 256, so its dot product with any int8 weights
# fits in int16. Partial sums may wrap around, as the total is exact modulo 2**16. That limit costs
# no accuracy, because each subgroup has its own scale: the group's, times an integer multiplier
# that vpmaddwd applies as it widens.
#
#   a group of A   16 lanes, the scale, and 8 lanes of int16 multipliers and zero-point corrections
#
# Needs: common.pxi, prefetch.pxi, micro_tile.pxi, packed_lanes.pxi, format_int8.pxi

cdef enum:
    SUBGROUP_LANES = 4
    SUBGROUP_COUNT = 4  # in each half of a group
    CONSTANTS_OFFSET = 17  # of the result of `pack_subgroup_constants`
    MAX_MAGNITUDE_SUM = 248  # before rounding, which adds less than 1 to each of the 8 values
    MAX_MULTIPLIER = 128
    MAX_SCALE_RATIO = 3  # between a group's subgroups, so that every build has a similar step


cdef inline Vec[float] compute_min_steps(const float* values) noexcept nogil:
    """Return the smallest quantization step of each subgroup of the group at `values`.

    Lane 4 * quad + 2 * j + half is for that half of the lanes from 8 * j + 4 * quad. It is not
    finite if one of its values is not.
    """
    cdef Vec[float] maxima[4]
    cdef Vec[float] sums[4]
    cdef Vec[float] first, second
    cdef int half, j
    for half in range(2):
        for j in range(2):  # the factor 1/8 keeps the sums finite
            first = load_all(values + 2 * half * GROUP_LANES + j * LANES) * <float>0.125
            second = load_all(values + (2 * half + 1) * GROUP_LANES + j * LANES) * <float>0.125
            # vpmaddubsw saturates if a pair of A sums to over 128.
            maxima[2 * j + half] = maximum(
                absolute(first + second), maximum(absolute(first), absolute(second))
            )
            sums[2 * j + half] = absolute(first) + absolute(second)
    return maximum(
        reduce_max_quads(&maxima[0]) * <float>(8.0 / 127),
        reduce_sum_quads(&sums[0]) * <float>(8.0 / <double>MAX_MAGNITUDE_SUM)
    )


cdef inline void quantize_subgroups(
    Matrix groups, Py_ssize_t group_count, float* packed, Py_ssize_t packed_stride
) noexcept nogil:
    """Quantize `groups` (group_count <= LANES, K_GROUP), in passes that overlap their latencies."""
    cdef Vec[float] min_steps[MAX_LANES]
    cdef Vec[float] reciprocals[MAX_LANES]
    cdef Vec[float] multipliers[MAX_LANES]
    cdef Ints step_bits[MAX_LANES]
    cdef Vec[float] half_reciprocals[2]
    cdef Ints packed_lanes[2]
    cdef float[MAX_LANES] max_steps, scales, normal_scales
    cdef const float* values
    cdef float* destination
    cdef Py_ssize_t i, j
    for i in range(LANES):
        if i < group_count:
            values = <float*>groups.data + i * groups.row_stride
            prefetch_range(values + group_count * groups.row_stride, K_GROUP * sizeof(float))
            min_steps[i] = compute_min_steps(values)
        step_bits[i] = as_ints(min_steps[i if i < group_count else 0])
    cdef Vec[float] max_step = as_floats(reduce_max_each(&step_bits[0])), step
    store_all(&max_steps[0], max_step)
    store_scales(
        max_step * <float>(1.0 / <double>MAX_MULTIPLIER) + (max_step - max_step), &scales[0],
        &normal_scales[0]
    )
    for i in range(group_count):
        step = maximum(splat(<float>(max_steps[i] * <float>(1.0 / MAX_SCALE_RATIO))), min_steps[i])
        multipliers[i] = maximum(splat(<float>1), round_toward_infinity(step / normal_scales[i]))
        reciprocals[i] = splat(<float>0.999999) / (multipliers[i] * normal_scales[i])
    for i in range(group_count):
        values = <float*>groups.data + i * groups.row_stride
        destination = packed + i * packed_stride
        for j in range(2):
            half_reciprocals[0] = splat_in_quads(reciprocals[i], 2 * j)
            half_reciprocals[1] = splat_in_quads(reciprocals[i], 2 * j + 1)
            packed_lanes[j] = quantize_lanes(values + j * LANES, &half_reciprocals[0], NULL)
            store_all(destination + j * LANES, as_floats(packed_lanes[j]))
        destination[GROUP_LANES] = scales[i]
        store_all(
            destination + <int>CONSTANTS_OFFSET,
            as_floats(pack_subgroup_constants(packed_lanes[0], packed_lanes[1], multipliers[i]))
        )


cdef inline void run_subgroup_k_loop(
    Vec[float]* acc, const TileRow* tile, const float* b, Py_ssize_t b_row_stride, int rows,
    int vectors, bint runs_prefetcher, int streams, Py_ssize_t stream_stride
) noexcept nogil:
    """The int16 accumulators fill the registers, so the int32 and float32 ones stay in L1.

    Accumulator row `stream * rows + r` is row r of A times the panel `b + stream * stream_stride`.
    """
    cdef const float* a_rows[8]
    cdef const float* panels[2]
    cdef Prefetcher prefetcher = tile.prefetcher
    cdef Vec[float] float_acc[8 * 2]
    cdef Ints int32_acc[8 * 2]
    cdef Ints int16_acc[8 * 2]
    cdef Ints b_vectors[2]
    cdef Ints a_value, multipliers, widened
    cdef int acc_rows = streams * rows, subgroup, multiplier_offset, step, lane, r, v, i
    cdef Py_ssize_t _group
    # In lanes. With more rows, more tiles share a block, so each step is shorter.
    cdef int prefetch_interval = 1 if streams > 1 else 2 if rows <= SMALL_MR else SUBGROUP_LANES
    prefetcher.step *= prefetch_interval
    for i in range(acc_rows * vectors):
        float_acc[i] = splat(<float>0)
    for r in range(rows):
        a_rows[r] = <const float*>tile.a.data + r * tile.a.row_stride
    panels[0], panels[1] = b, b + stream_stride
    for _group in range(ceil_div(tile.k, K_GROUP)):
        for subgroup in range(SUBGROUP_COUNT):
            multiplier_offset = CONSTANTS_OFFSET + subgroup % 2 * 4 + subgroup // 2
            for i in range(acc_rows * vectors):
                int16_acc[i] = splat_packed(a_rows[i // vectors % rows] + multiplier_offset + 2)
            for step in range(SUBGROUP_LANES):
                lane = subgroup * SUBGROUP_LANES + step
                if runs_prefetcher and step % prefetch_interval == 0:
                    step_prefetcher(&prefetcher, rows, vectors)
                    prefetcher.address = prevent_hoisting(prefetcher.address)
                for i in range(acc_rows * vectors):
                    r, v = i // vectors % rows, i % vectors
                    if r == 0:
                        b = panels[i // vectors // rows] + lane * b_row_stride + v * LANES
                        b_vectors[v] = as_ints(force_register(load_all(b)))
                    a_value = splat_packed(a_rows[r] + lane)
                    int16_acc[i] = dot_in_int16(int16_acc[i], b_vectors[v], a_value)
            for r in range(acc_rows):
                multipliers = splat_packed(a_rows[r % rows] + multiplier_offset)
                for v in range(vectors):
                    i = vectors * r + v
                    widened = widen_and_multiply(int16_acc[i], multipliers)
                    widened = widened + int32_acc[i] if subgroup else widened
                    if subgroup < SUBGROUP_COUNT - 1:
                        int32_acc[i] = widened
                        continue
                    float_acc[i] = dequantize_sum(
                        widened, a_rows[r % rows][<int>GROUP_LANES],
                        panels[r // rows] + GROUP_LANES * b_row_stride + v * LANES, float_acc[i]
                    )
            if acc_rows * vectors > 6:
                force_to_memory(&int32_acc[0])
                force_to_memory(&float_acc[0])
        if runs_prefetcher:  # for the scales
            prefetch(prefetcher.address)
            prefetcher.address += tile.prefetcher.step
        for r in range(rows):
            a_rows[r] = prevent_hoisting(a_rows[r] + <int>A_GROUP_LANES)
        for i in range(streams):
            panels[i] = prevent_hoisting(panels[i] + B_GROUP_LANES * b_row_stride)
    for r in range(acc_rows):
        for v in range(vectors):
            acc[NR_VECTORS * r + v] = float_acc[vectors * r + v]


cdef inline void run_interleaved_micro_kernel(
    Vec[floating]* acc, TileRow* tile, const floating* b, Py_ssize_t stream_stride, int rows
) noexcept nogil:
    if floating is float:
        if HAS_SUBGROUPS:
            run_subgroup_k_loop(
                acc, tile, b, NR_VECTORS * LANES, rows, NR_VECTORS, True, 2, stream_stride
            )
