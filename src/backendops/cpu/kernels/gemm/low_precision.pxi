# The entry points of the bfloat16 and int8 modules, whose operands and results are float32.
#
# The including module defines `fill_packed_row`, which `pack_stored_weights` calls, and the
# `unpack_row` of transpose_panels.pxi.
#
# Needs: common.pxi, axes.pxi, vector_math.pxi, prefetch.pxi, micro_tile.pxi, blocking.pxi,
# amx.pxi, partition.pxi, transpose_panels.pxi, gemv_interleaved.pxi,
# a format such as format_int8.pxi

from libc.stdint cimport uint32_t

cdef enum:
    REPACK_COLS = 256  # of a work item: a multiple of NR, and several cache lines of each row

cdef enum Algorithm:
    BLOCKED, AMX, INTERLEAVED_GEMV

cdef struct ByteMatrix:
    const char* data
    Py_ssize_t row_stride, col_stride  # in bytes

cdef struct RepackArgs:
    Py_ssize_t k, n
    ByteMatrix values  # (k, n), already in the format
    ByteMatrix scales  # (ceil(k / K_GROUP), n), if the format has any
    uint32_t* panels


cdef dispatch_gemm(
    cnp.ndarray a, cnp.ndarray b, cnp.ndarray c, double alpha, double beta, activation,
    cnp.ndarray out, bint is_packed
):
    cdef GemmArgs args
    set_operands(&args, a, b, c, alpha, beta, ACTIVATIONS[activation], out, is_packed)
    merge_axes(&args.batch, (a, None if is_packed else b, c, out), out, 0, out.ndim - 2)
    cdef bint uses_amx = HAS_AMX and args.gemm.m >= MIN_AMX_M
    args.can_share_packed_a = is_packed and args.batch.size == 1 and not uses_amx
    cdef Schedule schedule = partition_gemm(&args, AMX_SPEEDUP if uses_amx else 1, <float>0)
    cdef Gemm partition = get_largest_partition(&args)
    if WIDENS_B:  # the last split of an odd K needs a packed, zero-padded A
        partition.k |= args.gemm.k % 2
    args.plan = plan_amx_blocks(&partition, 0) if uses_amx else plan_blocks(&partition, <float>0)
    cdef bint interleaves = should_interleave(&args, <float>0)
    args.algorithm = AMX if uses_amx else INTERLEAVED_GEMV if interleaves else BLOCKED
    cdef Py_ssize_t a_copy_count = args.n_splits
    if args.slices.are_columns:
        a_copy_count *= args.slices.count
    cdef Buffer _packed_a
    if args.can_share_packed_a and args.plan.packs_a:
        if interleaves or a_copy_count > MAX_A_COPIES:
            _packed_a = share_packed_a(&args, out)
    launch_gemm(compute_partitions[float], NULL, &args, out, schedule)


cdef Buffer share_packed_a(GemmArgs* args, cnp.ndarray out):
    """Replace A in `args` with its packed form, and return the buffer that holds it."""
    cdef Py_ssize_t m = args.gemm.m, k = args.gemm.k, stride = get_packed_a_stride(k)
    cdef Buffer packed = new_buffer(<double>m * stride * sizeof(float))
    cdef PackArgs pack_args = PackArgs(args.gemm.a, packed.data, m, k)
    run_parallel(pack_a_chunk, NULL, out, &pack_args, make_schedule(m, 0.25 * m * k))
    args.gemm.a = Matrix(packed.data, stride, 1)
    args.plan.is_a_packed, args.plan.packs_a = True, False
    return packed


cdef void pack_a_chunk(const void* context, const WorkChunk* chunk, float type_tag) noexcept nogil:
    cdef const PackArgs* args = <const PackArgs*>context
    cdef float* packed = <float*>args.packed + chunk.start * get_packed_a_stride(args.cols)
    cdef Matrix rows = submatrix(args.source, chunk.start, 0, type_tag)
    pack_a(rows, packed, chunk.stop - chunk.start, args.cols)


cdef inline void compute_partition(
    const GemmArgs* args, const Gemm* partition, floating* scratch
) noexcept nogil:
    if HAS_AMX and args.algorithm == AMX:
        run_amx_gemm(partition, &args.plan, <float*>scratch)
    elif CAN_INTERLEAVE and args.algorithm == INTERLEAVED_GEMV:
        run_interleaved_gemv(partition, <floating>0)
    else:
        run_blocked_gemm(partition, &args.plan, scratch)


def pack_panels(cnp.ndarray b):
    """Convert a float32 `b` (K, N) to the micro-panels that `packed_gemm` reads."""
    return pack_matrix(b, <float>0)


def count_lanes(Py_ssize_t k):
    """Return the length of the micro-panels of a matrix with `k` rows."""
    return get_packed_b_length(k)


def transpose_panels(cnp.ndarray panels not None, Py_ssize_t k, Py_ssize_t n):
    """Return the micro-panels of b.T, given the `panels` that `pack_panels` made of b (k, n)."""
    return transpose_packed_matrix(panels, k, n, <float>0)


cdef ByteMatrix as_byte_matrix(str name, cnp.ndarray x, int type_number) except *:
    dtype = cnp.PyArray_DescrFromType(type_number)
    if x.ndim != 2 or x.dtype != dtype:
        raise ValueError(f"{name} must be a 2-D {dtype} array, got a {x.ndim}-D {x.dtype} array")
    return ByteMatrix(x.data, x.strides[0], x.strides[1])


cdef cnp.ndarray pack_stored_weights(RepackArgs* args):
    """Return micro-panels of values that need no conversion, such as those in a pickle."""
    if not args.k or not args.n:
        raise ValueError(f"cannot pack an empty matrix of shape ({args.k}, {args.n})")
    cdef cnp.ndarray panels = new_panels(args.k, args.n, <float>0)
    args.panels = <uint32_t*>panels.data
    cdef Schedule schedule = make_schedule(ceil_div(args.n, REPACK_COLS), 0.2 * args.k * args.n)
    run_parallel(repack_columns, NULL, panels, args, schedule)
    return panels


cdef void repack_columns(
    const void* context, const WorkChunk* chunk, float type_tag
) noexcept nogil:
    cdef const RepackArgs* args = <const RepackArgs*>context
    cdef uint32_t[REPACK_COLS] packed_row
    cdef uint32_t* panel
    cdef Py_ssize_t width = get_panel_width(args.n, type_tag), length = get_packed_b_length(args.k)
    cdef Py_ssize_t start, cols, row, col, j
    for start in steps(chunk.start * REPACK_COLS, chunk.stop * REPACK_COLS, REPACK_COLS):
        cols = min(args.n - start, <Py_ssize_t>REPACK_COLS)
        for row in range(length):
            memset(packed_row, 0, sizeof(packed_row))
            fill_packed_row(args, row, start, cols, &packed_row[0])
            for col in steps(0, cols, width):
                panel = args.panels + (start + col) * length + row * width
                for j in steps(0, width, LANES):
                    prefetch_for_write(panel + 2 * width + j)
                    memcpy(panel + j, &packed_row[col + j], VECTOR_BYTES)


cdef inline void insert_bit_field(
    ByteMatrix x, Py_ssize_t row, Py_ssize_t start, Py_ssize_t cols, int itemsize, int shift,
    uint32_t* packed_row
) noexcept nogil:
    """packed_row[j] ^= the bits of x[row, start + j] << shift, for j < cols."""
    cdef const char* source = x.data + row * x.row_stride + start * x.col_stride
    cdef Py_ssize_t j
    if x.col_stride == itemsize:  # a constant stride, so this loop is vectorized
        prefetch_range(source + cols * itemsize, cols * itemsize)  # for the next work item
        for j in range(cols):
            packed_row[j] ^= load_unsigned(source + j * itemsize, itemsize) << shift
    else:
        for j in range(cols):
            packed_row[j] ^= load_unsigned(source + j * x.col_stride, itemsize) << shift


cdef inline uint32_t load_unsigned(const char* source, int itemsize) noexcept nogil:
    """Load an integer of 1, 2 or 4 bytes from an address of any alignment."""
    cdef uint16_t value16
    cdef uint32_t value32
    if itemsize == 1:
        return <uint8_t>source[0]
    if itemsize == 2:
        memcpy(&value16, source, 2)
        return value16
    memcpy(&value32, source, 4)
    return value32
