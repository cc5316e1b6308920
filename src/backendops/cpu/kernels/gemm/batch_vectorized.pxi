# Batch-vectorized GEMM, for matrices that fill vectors poorly: each lane computes one batch item.
#
# The operands are interleaved into the scratch as (rows, cols, lanes).
#
# Needs: common.pxi, copying.pxi, blocking.pxi

cdef enum:
    # Of a, b and out together, so that they fit in L1.
    MAX_INTERLEAVED_VECTORS = 384 + 216 * (VECTOR_BYTES == 32)
    TINY_SIZE = 80  # elements that take about as long to interleave as a micro-tile's setup

cdef struct InterleavePlan:
    Py_ssize_t a_offset, b_offset, c_offset, out_offset  # in the scratch, in elements
    double scratch_size


cdef inline bint should_vectorize_batch(
    const Gemm* gemm, Py_ssize_t batch_size, floating type_tag
) noexcept nogil:
    cdef Py_ssize_t lane_count = lanes(type_tag)
    cdef bint is_narrow = 2 * gemm.n <= max(lane_count, 8)
    # Packing such a B transposes partial squares, which is slower than interleaving it.
    cdef bint is_slow_to_pack = gemm.b.row_stride == 1 and (gemm.k | gemm.n) % lane_count != 0
    cdef Py_ssize_t max_size = TINY_SIZE
    if is_narrow or is_slow_to_pack:
        max_size = MAX_INTERLEAVED_VECTORS
    return (
        count_elements(gemm) <= max_size and batch_size >= lane_count and not gemm.b_panel_stride
        and gemm.activation == IDENTITY
    )


cdef inline Py_ssize_t count_elements(const Gemm* gemm) noexcept nogil:
    return gemm.m * gemm.k + gemm.k * gemm.n + gemm.m * gemm.n


cdef inline InterleavePlan plan_interleave(const Gemm* gemm, floating type_tag) noexcept nogil:
    cdef double size = 0, lane_count = lanes(type_tag)
    cdef InterleavePlan plan
    plan.a_offset = reserve_scratch(&size, gemm.m * gemm.k * lane_count)
    plan.b_offset = reserve_scratch(&size, gemm.k * gemm.n * lane_count)
    plan.c_offset = reserve_scratch(&size, gemm.m * gemm.n * lane_count)
    plan.out_offset = reserve_scratch(&size, gemm.m * gemm.n * lane_count)
    plan.scratch_size = size
    return plan


cdef void run_batch_vectorized_gemm(
    const Gemm* gemm, const Py_ssize_t* strides, Py_ssize_t batch_size, floating* scratch
) noexcept nogil:
    """`strides` holds the batch strides of a, b, c and out, in elements."""
    cdef floating type_tag = 0
    cdef Py_ssize_t m = gemm.m, n = gemm.n, k = gemm.k, lane_count = lanes(type_tag), start, count
    cdef InterleavePlan plan = plan_interleave(gemm, type_tag)
    cdef floating* results = scratch + plan.out_offset
    cdef Matrix a, b, c, out
    memset(scratch, 0, <size_t>plan.scratch_size * sizeof(floating))  # for unused lanes
    for start in steps(0, batch_size, lane_count):
        count = min(lane_count, batch_size - start)
        a = interleave_batch(gemm.a, m, k, strides[0], start, count, scratch + plan.a_offset)
        if strides[1] or not start:
            b = interleave_batch(gemm.b, k, n, strides[1], start, count, scratch + plan.b_offset)
        if gemm.c.data != NULL and (strides[2] or not start):
            c = interleave_batch(gemm.c, m, n, strides[2], start, count, scratch + plan.c_offset)
        out = Matrix(results, n * lane_count, lane_count)
        if m >= n:
            multiply_interleaved(a, b, out, m, n, k, gemm.alpha, type_tag)
        else:
            multiply_interleaved(
                transposed(b), transposed(a), transposed(out), n, m, k, gemm.alpha, type_tag
            )
        if gemm.c.data:
            add_interleaved(c, gemm.beta, results, m, n)
        out = Matrix(<floating*>gemm.out.data + start * strides[3], strides[3], 1)
        copy_small_block(Matrix(results, 1, lane_count), out, count, m * n, type_tag)


cdef inline Matrix interleave_batch(
    Matrix x, Py_ssize_t rows, Py_ssize_t cols, Py_ssize_t batch_stride, Py_ssize_t start,
    Py_ssize_t count, floating* scratch
) noexcept nogil:
    """Copy `count` batch items from `start` into one matrix of vectors, with `x`'s axis order."""
    cdef Py_ssize_t lane_count = lanes(<floating>0), r
    cdef floating* data = <floating*>x.data + start * batch_stride
    cdef bint is_column_major = rows > 1 and (cols == 1 or labs(x.row_stride) < labs(x.col_stride))
    if is_column_major:
        x = transposed(x)
        rows, cols = cols, rows
    cdef Matrix vectors = Matrix(scratch, cols * lane_count, lane_count), source, destination
    if x.row_stride == cols * x.col_stride:
        rows, cols = 1, rows * cols
    for r in range(rows):
        source = Matrix(data + r * x.row_stride, x.col_stride, batch_stride)
        destination = Matrix(scratch + r * cols * lane_count, lane_count, 1)
        copy_small_block(source, destination, cols, count, <floating>0)
    return transposed(vectors) if is_column_major else vectors


cdef inline void copy_small_block(
    Matrix source, Matrix destination, Py_ssize_t rows, Py_ssize_t cols, floating type_tag
) noexcept nogil:
    """Inline the usual case, a transpose: the general dispatch costs as much as the copy.

    The last square of each axis overlaps the previous one, as a partial square is slower.
    """
    cdef Py_ssize_t lane_count = lanes(type_tag), row, col
    cdef floating* x = <floating*>source.data
    cdef floating* y = <floating*>destination.data
    if source.row_stride != 1 or rows <= 2 or cols == 1:
        copy_any_layout(source, destination, rows, cols, type_tag)
        return
    for col in steps(0, cols, lane_count):
        col = max(min(col, cols - lane_count), 0)
        for row in steps(0, rows, lane_count):
            row = max(min(row, rows - lane_count), 0)
            transpose_square(
                x + col * source.col_stride + row, source.col_stride,
                y + row * destination.row_stride + col, destination.row_stride, rows, cols, False
            )


cdef inline void multiply_interleaved(
    Matrix a, Matrix b, Matrix out, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, double alpha,
    floating type_tag
) noexcept nogil:
    """out = alpha * a@b, for m >= n. Each branch inlines the loops with a constant tile shape."""
    if m < 4 and n == 1:
        multiply_in_tiles(a, b, out, m, n, k, alpha, 1, 1, type_tag)
    elif m < 4:
        multiply_in_tiles(a, b, out, m, n, k, alpha, 2, 2, type_tag)
    elif n == 1:
        multiply_in_tiles(a, b, out, m, n, k, alpha, 4, 1, type_tag)
    else:
        multiply_in_tiles(a, b, out, m, n, k, alpha, 4, 2, type_tag)


cdef inline void multiply_in_tiles(
    Matrix a, Matrix b, Matrix out, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, double alpha,
    int rows, int cols, floating type_tag
) noexcept nogil:
    """The last micro-tile of each axis overlaps the previous one, so m >= rows and n >= cols."""
    cdef Vec[floating] acc[8]
    cdef Vec[floating] b_vectors[2]
    cdef Vec[floating] a_vector, scale = splat(<floating>alpha)
    cdef Py_ssize_t row, col
    cdef int r, v
    cdef floating* a_column
    cdef floating* b_row
    cdef floating* result
    for row in steps(0, m, rows):
        row = min(row, m - rows)
        for col in steps(0, n, cols):
            col = min(col, n - cols)
            a_column = <floating*>a.data + row * a.row_stride
            b_row = <floating*>b.data + col * b.col_stride
            for r in range(rows * cols):
                acc[r] = splat(<floating>0)
            for _ in range(k):
                for v in range(cols):
                    b_vectors[v] = load_all(b_row + v * b.col_stride)
                for r in range(rows):
                    a_vector = load_all(a_column + r * a.row_stride)
                    for v in range(cols):
                        acc[rows * v + r] = mul_add(a_vector, b_vectors[v], acc[rows * v + r])
                a_column += a.col_stride
                b_row += b.row_stride
            result = <floating*>out.data + row * out.row_stride + col * out.col_stride
            for r in range(rows):
                for v in range(cols):
                    store_all(result + v * out.col_stride, acc[rows * v + r] * scale)
                result += out.row_stride


cdef inline void add_interleaved(
    Matrix c, double beta, floating* results, Py_ssize_t m, Py_ssize_t n
) noexcept nogil:
    """results += beta * c"""
    cdef Vec[floating] addend
    cdef Py_ssize_t row, col
    for row in range(m):
        for col in range(n):
            addend = load_all(<floating*>c.data + row * c.row_stride + col * c.col_stride)
            store_all(results, mul_add(addend, splat(<floating>beta), load_all(results)))
            results += lanes(<floating>0)
