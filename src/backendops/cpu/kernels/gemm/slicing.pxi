# Divides a GEMM's partitions into slices of decreasing length, as in guided scheduling.
#
# Cores run at unequal speeds: an SMT sibling's load, for example, slows one by a third. A thread
# that finishes early steals the last slices of another, so those bound the imbalance. Each slice
# reads or packs one operand again, so the lengths halve, which keeps their count logarithmic.
#
# Needs: common.pxi, micro_tile.pxi, blocking.pxi, partition.pxi

cdef enum:
    MAX_SLICES = 6
    MIN_SLICE_RATIO = 5  # of a slice's length to its overhead, stated as extra rows or columns
    MIN_SLICE_NANOSECONDS = 3000
    MIN_STREAMED_BYTES = 1 << 15  # of a slice of prepacked weights, to amortize starting a stream
    AMX_ROW_ALIGNMENT = 32  # the rows of its micro-tile
    PREPACKED_SLICE_COST = 6  # extra columns, as a short slice narrows a prepacked B's blocks
    ROW_START_COST = 1000  # multiply-adds for each slice of a row that is not in L2

cdef struct Slices:
    bint are_columns  # False for rows, and if `count` is 1
    int count
    Py_ssize_t bounds[MAX_SLICES + 1]  # slice i is the range [bounds[i], bounds[i + 1])


cdef Slices choose_slices(
    const GemmArgs* args, bint is_streamed, double nanoseconds, double speedup, floating type_tag
) noexcept:
    """Slice the axis with the lower overhead. A partition takes `nanoseconds`."""
    cdef const Gemm* gemm = &args.gemm
    cdef Py_ssize_t m = args.partition_m, n = args.partition_n, k = args.partition_k
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag), itemsize = sizeof(floating)
    cdef Py_ssize_t mr = MR if speedup == 1 else AMX_ROW_ALIGNMENT
    cdef double b_bytes = n // nr * gemm.b_panel_stride * itemsize
    if is_streamed:  # in pairs of micro-panels, for gemv_interleaved.pxi
        return make_slices(True, n, 2 * nr, <double>MIN_STREAMED_BYTES / b_bytes)
    cdef double row_cost = 2 * B_COST * VALUES_PER_LANE
    cdef double col_cost = get_a_cost(gemm) + (0 if args.can_share_packed_a else A_CONVERSION_COST)
    if gemm.b_panel_stride:
        row_cost = PREPACKED_B_COST
        col_cost += <double>PREPACKED_SLICE_COST
    if <double>m * n * itemsize > processor.l2_cache_bytes:
        col_cost += <double>ROW_START_COST / k
    if streams_b_rows(gemm, type_tag):
        col_cost += <double>ROW_START_COST / m
    cdef double row_fraction = <double>MIN_SLICE_RATIO * speedup * row_cost / m
    cdef double col_fraction = <double>MIN_SLICE_RATIO * speedup * col_cost / n
    cdef double min_fraction = <double>MIN_SLICE_NANOSECONDS / nanoseconds
    # Column slices would need a separate task to convert A, so short enough row slices are faster.
    if row_fraction <= max(col_fraction, 0.125 if A_CONVERSION_COST else 0):
        return make_slices(False, m, mr, max(row_fraction, min_fraction))
    return make_slices(True, n, nr, max(col_fraction, min_fraction))


cdef Slices make_slices(
    bint are_columns, Py_ssize_t length, Py_ssize_t alignment, double min_fraction
) noexcept:
    """Return slices of about 1/2, 1/4 and so on of `length`, down to `min_fraction` of it."""
    cdef Slices slices
    cdef Py_ssize_t unit_count
    cdef double remaining = 0.5 * length, min_length = max(min_fraction * length, <double>alignment)
    slices.count, slices.bounds[0] = 1, 0
    # Two halves would help only if a thread were twice as fast as another.
    while min(remaining, 0.25 * length) >= min_length and slices.count < MAX_SLICES:
        unit_count = <Py_ssize_t>((length - remaining) / alignment + 0.5)
        slices.bounds[slices.count] = unit_count * alignment
        slices.count += 1
        remaining /= 2
    slices.bounds[slices.count] = length
    slices.are_columns = are_columns and slices.count > 1
    return slices
