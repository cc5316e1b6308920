"""GEMM in float32 and float64: selects an algorithm by shape and layout."""

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"
include "shared/vector_math.pxi"
include "gemm/prefetch.pxi"
include "gemm/micro_tile.pxi"
include "gemm/format_float.pxi"
include "gemm/blocking.pxi"
include "gemm/slicing.pxi"
include "gemm/partition.pxi"
include "gemm/transpose_panels.pxi"
include "gemm/gemv_dot.pxi"
include "gemm/gemv_axpy.pxi"
include "gemm/gemv_interleaved.pxi"
include "gemm/batch_vectorized.pxi"
include "gemm/single_block.pxi"

cdef enum:
    MAX_DOT_M = 16
    MAX_NARROW_N = 4  # up to this N, a prepacked B fills too few lanes of a micro-tile
    MIN_REPACKED_M = 12  # amortizes copying a narrow prepacked B for another algorithm
    PACKING_COST = 2 + 2 * NR_VECTORS  # of a column-major B, as a number of extra rows of A

cdef enum Algorithm:
    BLOCKED
    SINGLE_BLOCK  # micro-tiles without the blocking loops
    BATCH_VECTORIZED  # a large batch of matrices that fill vectors poorly
    AXPY_GEMV  # a small M and a row-major B
    INTERLEAVED_GEMV  # one or two rows and a prepacked B
    DOT_GEMV  # a small M and a column-major B
    TRANSPOSED_DOT_GEMV  # a small N and a row-major A


cdef dispatch_gemm(
    cnp.ndarray a, cnp.ndarray b, cnp.ndarray c, double alpha, double beta, activation,
    cnp.ndarray out, bint is_packed
):
    cdef GemmArgs args
    set_operands(&args, a, b, c, alpha, beta, ACTIVATIONS[activation], out, is_packed)
    if is_packed:
        if args.gemm.n <= MAX_NARROW_N and b.shape[0] == 1 and args.gemm.m >= MIN_REPACKED_M:
            args.gemm.b_panel_stride = 0  # a single micro-panel is a row-major matrix
        b = None
    if not args.gemm.b_panel_stride and args.gemm.n == 1 and args.gemm.a.row_stride == 1:
        args.gemm = transpose_gemm(args.gemm)  # a single row fills the vectors; a column does not
        a, b = b, a
    cdef bint is_b_contiguous = b is not None and cnp.PyArray_IS_C_CONTIGUOUS(b)
    args.contiguous_b_size = cnp.PyArray_SIZE(b) if is_b_contiguous else 0
    args.can_overrun_rows = c is None or (
        cnp.PyArray_IS_C_CONTIGUOUS(c) and cnp.PyArray_SAMESHAPE(c, out) and c.data != out.data
    )
    merge_axes(&args.batch, (a, b, c, out), out, 0, out.ndim - 2)
    cdef Schedule schedule = (
        plan_gemm(&args, 0.0) if is_float64(out) else plan_gemm(&args, <float>0)
    )
    if args.algorithm == SINGLE_BLOCK:
        if not args.batch.ndim:
            memset(add_innermost_axis(&args.batch, 1).strides, 0, 4 * sizeof(Py_ssize_t))
        launch_gemm(compute_small_gemms[float], compute_small_gemms[double], &args, out, schedule)
    elif args.algorithm == BATCH_VECTORIZED:
        launch_gemm(compute_narrow_gemms[float], compute_narrow_gemms[double], &args, out, schedule)
    else:
        launch_gemm(compute_partitions[float], compute_partitions[double], &args, out, schedule)


def pack_panels(cnp.ndarray b):
    """Return `b` (K, N) as the micro-panels that `packed_gemm` reads."""
    return pack_matrix(b, 0.0) if is_float64(b) else pack_matrix(b, <float>0)


def transpose_panels(cnp.ndarray panels not None, Py_ssize_t k, Py_ssize_t n):
    """Return the micro-panels of b.T, given the `panels` that `pack_panels` made of b (k, n)."""
    if is_float64(panels):
        return transpose_packed_matrix(panels, k, n, 0.0)
    return transpose_packed_matrix(panels, k, n, <float>0)


cdef inline void unpack_row(
    const floating* panel, Py_ssize_t width, Py_ssize_t row, Py_ssize_t cols, floating* out
) noexcept nogil:
    """Copy `cols` values of one row of a micro-panel to `out`."""
    memcpy(out, panel + row * width, cols * sizeof(floating))


cdef Schedule plan_gemm(GemmArgs* args, floating type_tag) noexcept:
    """Set the algorithm, the partitions and the block plan."""
    cdef Gemm* full = &args.gemm
    cdef double nanoseconds
    if args.batch.ndim and should_vectorize_batch(full, args.batch.dims[0].length, type_tag):
        args.algorithm = BATCH_VECTORIZED
        args.k_splits = 1
        args.plan.scratch_size = plan_interleave(full, type_tag).scratch_size
        nanoseconds = 40 + 1.5 * count_elements(full) + 0.4 * full.m * full.n * full.k
        return make_schedule(args.batch.size, nanoseconds / lanes(type_tag) * args.batch.size)
    cdef Schedule schedule = partition_gemm(args, 1, type_tag)
    if should_interleave(args, type_tag):
        args.algorithm, args.is_transposed, args.plan.scratch_size = INTERLEAVED_GEMV, False, 0
        return schedule
    cdef Gemm partition = get_largest_partition(args)
    cdef bint is_small = schedule.item_count == args.batch.size and is_single_block(full, type_tag)
    args.is_transposed = not is_small and is_faster_transposed(&partition, type_tag)
    if args.is_transposed:
        partition = transpose_gemm(partition)
    cdef Py_ssize_t m = partition.m, n = partition.n
    args.algorithm = choose_algorithm(&partition, type_tag)
    if is_small and args.batch.ndim and is_faster_than_gemv(full):
        args.algorithm = BLOCKED
    if args.algorithm == AXPY_GEMV:
        args.plan.nc = choose_axpy_nc(&partition, type_tag)
        args.plan.scratch_size = m * args.plan.nc
    elif args.algorithm != BLOCKED:
        args.plan.scratch_size = get_dot_gemv_scratch_size(min(m, n), partition.k)
    elif is_small:
        args.algorithm = SINGLE_BLOCK
        args.plan.scratch_size = full.k * round_up(full.n, NR_VECTORS * MAX_LANES)
    else:
        args.plan = plan_blocks(&partition, type_tag)
    if args.is_transposed:
        args.transposed_out_offset = reserve_scratch(&args.plan.scratch_size, <double>m * n)
    return schedule


cdef inline bint is_faster_transposed(const Gemm* gemm, floating type_tag) noexcept:
    """With a small M or N, b.T @ a.T may avoid packing the large operand, or fill more lanes.

    Costs are in units of the smaller dimension.
    """
    cdef Py_ssize_t small = min(gemm.m, gemm.n), large = max(gemm.m, gemm.n)
    cdef Py_ssize_t padded = round_up(small, lanes(type_tag))
    cdef double transpose_cost = 2 + 64.0 * small / gemm.k
    if gemm.b_panel_stride or small > MAX_UNPACKED_M or large < 8 * small:
        return False
    if gemm.m < gemm.n:
        return (
            gemm.b.row_stride == 1 and small > MAX_DOT_M
            and padded + transpose_cost < small + PACKING_COST
        )
    cdef double a_bytes = <double>large * gemm.k * sizeof(floating)
    # With such a stride, the columns of A map to a few cache sets.
    cdef bint has_conflicts = gemm.a.col_stride * sizeof(floating) % 2048 == 0
    if a_bytes > (processor.l2_cache_bytes if has_conflicts else processor.l3_cache_bytes // 4):
        padded += PACKING_COST  # the blocked GEMM does not prefetch such an A
    return gemm.a.row_stride == 1 and small + transpose_cost < max(padded, 3 * lanes(type_tag) // 2)


cdef Algorithm choose_algorithm(const Gemm* gemm, floating type_tag) noexcept:
    """The dot form costs a horizontal sum per result. Blocking costs packing B, or unused lanes."""
    cdef Py_ssize_t m = gemm.m, n = gemm.n, k = gemm.k
    cdef Py_ssize_t k_vectors = k // lanes(type_tag), nr = NR_VECTORS * lanes(type_tag)
    if gemm.b_panel_stride or not k_vectors:
        return BLOCKED
    if gemm.b.row_stride == 1 and m <= n and m <= min(k_vectors, <Py_ssize_t>MAX_DOT_M):
        return DOT_GEMV
    # With one vector of columns, a micro-tile loads more than it multiplies, and prefetches no A.
    cdef bint is_a_uncached = <double>m * k * sizeof(floating) > processor.l3_cache_bytes // 4
    cdef Py_ssize_t min_load_bound_k = KC // 2 if is_a_uncached else 4 * KC
    cdef bint is_load_bound = n <= min(lanes(type_tag), 8) and k >= min_load_bound_k
    if gemm.a.col_stride == 1 and n < m and (is_load_bound or n * (k_vectors + 4) < k):
        return TRANSPOSED_DOT_GEMV
    cdef Py_ssize_t b_bytes = k * n * sizeof(floating), l1_bytes = processor.l1_cache_bytes
    cdef Py_ssize_t max_axpy_m = MAX_AXPY_M if k >= KC else 2 * MR
    if gemm.b.col_stride == 1 and m <= max_axpy_m and n > 4 * nr and b_bytes > l1_bytes:
        return AXPY_GEMV
    if gemm.b.col_stride == 1 and m == 1 and (k >= KC // 2 or 2 * b_bytes > l1_bytes):
        return AXPY_GEMV
    # The micro-tiles load full vectors, so they would pack the last columns.
    if gemm.b.col_stride == 1 and m <= MR and k >= KC // 2 and n % lanes(type_tag):
        return AXPY_GEMV
    return BLOCKED


cdef void compute_narrow_gemms(
    const void* context, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """The task for BATCH_VECTORIZED, which vectorizes along the innermost batch axis."""
    cdef const GemmArgs* args = <const GemmArgs*>context
    cdef floating* scratch = <floating*>get_thread_scratch(args.scratch, chunk)
    cdef const Axis* inner_axis = &args.batch.dims[0]
    cdef Gemm gemm = args.gemm
    cdef Py_ssize_t item = chunk.start, count
    cdef Cursor cursor
    while item < chunk.stop:
        seek(&cursor, &args.batch, item)
        count = min(chunk.stop - item, inner_axis.length - cursor.index[0])
        select_batch_item(&gemm, &args.gemm, &cursor, type_tag)
        run_batch_vectorized_gemm(&gemm, inner_axis.strides, count, scratch)
        item += count


cdef inline void compute_partition(
    const GemmArgs* args, const Gemm* partition, floating* scratch
) noexcept nogil:
    cdef Gemm gemm = partition[0]
    if args.is_transposed:
        gemm = transpose_gemm(gemm)
        gemm.out = Matrix(scratch + args.transposed_out_offset, gemm.n, 1)
    if args.algorithm == BLOCKED:
        run_blocked_gemm(&gemm, &args.plan, scratch)
    elif CAN_INTERLEAVE and args.algorithm == INTERLEAVED_GEMV:
        run_interleaved_gemv(&gemm, <floating>0)
    elif args.algorithm == AXPY_GEMV:
        run_axpy_gemv(&gemm, args.plan.nc, scratch)
    else:
        run_dot_gemv(&gemm, args.algorithm == TRANSPOSED_DOT_GEMV, scratch, False)
    if args.is_transposed:
        copy_block(
            transposed(gemm.out), partition.out, partition.m, partition.n, False, <floating>0
        )
