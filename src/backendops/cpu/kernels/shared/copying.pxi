# Copies of a (rows, cols) block between arbitrary strides.
#
# Needs: common.pxi

cdef enum:
    MIN_STREAMED_LENGTH = 256  # in elements; in a shorter row, too many cache lines are partial
    MIN_MEMCPY_BYTES = 1024  # below this, an inlined loop is faster than memcpy
    SCALAR_COPY_ROWS = 128  # narrow rows that are copied a column at a time, and so stay in L1


cdef inline void copy_block(
    Matrix source, Matrix destination, Py_ssize_t rows, Py_ssize_t cols, bint streaming,
    floating type_tag
) noexcept nogil:
    """`streaming` stores long rows non-temporally, and `fence_stream_stores` must follow."""
    cdef bint contiguous = cols == 1 or source.col_stride == destination.col_stride == 1
    cdef Py_ssize_t r
    if streaming and contiguous and cols >= MIN_STREAMED_LENGTH:
        for r in range(rows):
            stream_contiguous(
                element_pointer(source, r, 0, type_tag),
                element_pointer(destination, r, 0, type_tag), cols
            )
    elif contiguous and rows == 1 and cols * sizeof(floating) >= MIN_MEMCPY_BYTES:
        memcpy(destination.data, source.data, cols * sizeof(floating))
    elif contiguous and rows == 1:
        copy_contiguous(<floating*>source.data, <floating*>destination.data, cols)
    else:
        copy_any_layout(source, destination, rows, cols, type_tag)


cdef void copy_any_layout(
    Matrix source, Matrix destination, Py_ssize_t rows, Py_ssize_t cols, floating type_tag
) noexcept nogil:
    if cols == 1 or (rows > 1 and destination.row_stride == 1 and destination.col_stride != 1):
        source, destination, rows, cols = transposed(source), transposed(destination), cols, rows
    if (
        source.row_stride == cols * source.col_stride
        and destination.row_stride == cols * destination.col_stride
    ):
        rows, cols = 1, rows * cols
    cdef Py_ssize_t lane_count = lanes(type_tag), stride = source.col_stride, r, j
    cdef floating* x = <floating*>source.data
    cdef floating* y = <floating*>destination.data
    cdef bint is_vectorizable = destination.col_stride == 1 and cols >= lane_count
    if destination.col_stride == 1 and stride == 1 and 2 <= cols < 4:
        for r in range(rows):
            copy_both_ends(x + r * source.row_stride, y + r * destination.row_stride, cols, 2)
    elif destination.col_stride == 1 and stride == 1 and 4 <= cols <= 8:
        for r in range(rows):
            copy_both_ends(x + r * source.row_stride, y + r * destination.row_stride, cols, 4)
    elif destination.col_stride == 1 and stride == 1:
        for r in range(rows):
            copy_contiguous(x + r * source.row_stride, y + r * destination.row_stride, cols)
    elif destination.col_stride == 1 and stride == 0:
        for r in range(rows):
            fill_contiguous(splat(x[r * source.row_stride]), y + r * destination.row_stride, cols)
    elif is_vectorizable and source.row_stride == 1 and rows > 2:
        transpose_block(source, destination, rows, cols, False, type_tag)
    elif is_vectorizable and stride in (-1, 2):
        for r in range(rows):
            gather_vectors(x + r * source.row_stride, stride, y + r * destination.row_stride, cols)
    elif cols < min(rows, lane_count):
        for r in steps(0, rows, SCALAR_COPY_ROWS):
            for j in range(cols):
                copy_strided(
                    x + r * source.row_stride + j * stride, source.row_stride,
                    y + r * destination.row_stride + j * destination.col_stride,
                    destination.row_stride, min(rows - r, <Py_ssize_t>SCALAR_COPY_ROWS)
                )
    else:
        for r in range(rows):
            copy_strided(
                x + r * source.row_stride, stride, y + r * destination.row_stride,
                destination.col_stride, cols
            )


cdef inline void copy_strided(
    const floating* x, Py_ssize_t x_stride, floating* y, Py_ssize_t y_stride, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i, j
    for j in steps(0, n - 3, 4):
        for i in range(4):
            y[(j + i) * y_stride] = x[(j + i) * x_stride]
    for j in range(n - n % 4, n):
        y[j * y_stride] = x[j * x_stride]


cdef inline void gather_vectors(
    const floating* x, Py_ssize_t stride, floating* y, Py_ssize_t n
) noexcept nogil:
    """Copy at least one vector from a `stride` of -1 or 2. The last two vectors may overlap."""
    cdef Py_ssize_t lane_count = lanes(<floating>0), start, j
    for start in steps(0, n, lane_count):
        j = min(start, n - lane_count)
        if stride == 2:
            store_all(y + j, load_even(x + 2 * j))
        else:
            store_all(y + j, reverse_lanes(load_all(x - j - lane_count + 1)))


cdef inline void copy_contiguous(const floating* x, floating* y, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t lane_count = lanes(<floating>0), j
    if n >= lane_count:
        store_all(y, load_all(x))
        for j in steps(get_next_aligned_index(y), n - lane_count, lane_count):
            store_all(y + j, load_all(x + j))
        store_all(y + n - lane_count, load_all(x + n - lane_count))
    elif HAS_MASKED_STORE:
        store(y, load(x, n), n)
    else:
        copy_partial_vector(x, 1, y, n)


cdef inline void copy_both_ends(
    const floating* x, floating* y, Py_ssize_t n, Py_ssize_t length
) noexcept nogil:
    """Copy the first and the last `length` elements, a constant from `n / 2` to `n`."""
    memcpy(y, x, length * sizeof(floating))
    memcpy(y + n - length, x + n - length, length * sizeof(floating))


cdef inline void fill_contiguous(Vec[floating] value, floating* y, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t lane_count = lanes(<floating>0), j
    if n >= lane_count:
        store_all(y, value)
        for j in steps(get_next_aligned_index(y), n - lane_count, lane_count):
            store_all(y + j, value)
        store_all(y + n - lane_count, value)
    elif HAS_MASKED_STORE:
        store(y, value, n)
    else:
        copy_partial_vector(<floating*>&value, 0, y, n)


cdef inline Py_ssize_t get_next_aligned_index(const floating* y) noexcept nogil:
    """Return the first index after 0 at which a vector store does not cross a cache line."""
    return lanes(<floating>0) - <size_t>y % VECTOR_BYTES // sizeof(floating)


cdef inline void copy_partial_vector(
    const floating* x, Py_ssize_t x_stride, floating* y, Py_ssize_t n
) noexcept nogil:
    """Copy up to 7 elements by two overlapping moves. If `x_stride` is 0, `x` is a splat."""
    if lanes(<floating>0) > 4 and n >= 4:
        memmove(y, x, 4 * sizeof(floating))
        memmove(y + n - 4, x + (n - 4) * x_stride, 4 * sizeof(floating))
    elif n >= 2:
        memmove(y, x, 2 * sizeof(floating))
        memmove(y + n - 1, x + (n - 1) * x_stride, sizeof(floating))
    elif n:
        memmove(y, x, sizeof(floating))


cdef inline void stream_contiguous(const floating* x, floating* y, Py_ssize_t n) noexcept nogil:
    """`copy_contiguous` with non-temporal stores, for `n >= MIN_STREAMED_LENGTH`."""
    cdef Py_ssize_t line_length = CACHE_LINE // sizeof(floating), j
    cdef Py_ssize_t start = (-<size_t>y % CACHE_LINE) // sizeof(floating)
    cdef Py_ssize_t stop = n - (n - start) % line_length
    if start:
        copy_contiguous(x, y, start)
    for j in steps(start, stop, lanes(<floating>0)):
        stream_store(y + j, load_all(x + j))
    if stop < n:
        copy_contiguous(x + stop, y + stop, n - stop)


cdef inline Matrix with_contiguous_rows(
    Matrix x, Py_ssize_t rows, Py_ssize_t cols, floating* scratch
) noexcept nogil:
    """Return `x` if its column stride is 1, or else a row-major copy in `scratch`."""
    if x.col_stride == 1 or cols == 1:
        return x
    copy_block(x, Matrix(scratch, cols, 1), rows, cols, False, <floating>0)
    return Matrix(scratch, cols, 1)


cdef inline void transpose_block(
    Matrix source, Matrix destination, Py_ssize_t rows, Py_ssize_t cols, bint zero_pads,
    floating type_tag
) noexcept nogil:
    """Copy a column-major `source` to a row-major `destination`.

    `zero_pads` fills the rest of each row's last vector with 0.
    """
    cdef Py_ssize_t r, j
    cdef floating* x = <floating*>source.data
    cdef floating* y = <floating*>destination.data
    for j in steps(0, cols, lanes(type_tag)):
        for r in steps(0, rows, lanes(type_tag)):
            transpose_square(
                x + j * source.col_stride + r, source.col_stride,
                y + r * destination.row_stride + j, destination.row_stride, rows - r, cols - j,
                zero_pads
            )
