# Softmax passes over one contiguous row of `n` elements, for softmax, attention and cross-entropy.
#
# A row that is longer than a vector and ends within one is finished by a full vector that overlaps
# the one before. It is loaded first, in case the pass is in place.
#
# Needs: common.pxi, vector_math.pxi


cdef inline floating find_row_max(const floating* x, Py_ssize_t n) noexcept nogil:
    """A NaN may be skipped here. It still propagates through `sum_row_exp`."""
    cdef floating type_tag = 0
    cdef Vec[floating] negative_infinity = splat(<floating>-INFINITY)
    cdef Vec[floating] maximum0 = negative_infinity
    cdef Vec[floating] maximum1 = negative_infinity
    cdef Py_ssize_t lane_count = lanes(type_tag)
    cdef Py_ssize_t paired_count = n - n % (2 * lane_count)
    cdef Py_ssize_t j
    for j in steps(0, paired_count, 2 * lane_count):
        maximum0 = maximum(load_all(x + j), maximum0)
        maximum1 = maximum(load_all(x + j + lane_count), maximum1)
    if n < lane_count:
        maximum0 = select_first(load(x, n), n, negative_infinity)
    elif paired_count < n:
        maximum0 = maximum(load_all(x + min(paired_count, n - lane_count)), maximum0)
        maximum1 = maximum(load_all(x + n - lane_count), maximum1)
    return lane_max(maximum(maximum0, maximum1))


cdef inline double sum_row_exp(
    const floating* x, floating row_max, floating* y, bint stores_exp, Py_ssize_t n,
    Py_ssize_t prefetch_offset=0
) noexcept nogil:
    """Return the sum of `exp(x - row_max)`, and write the summands to `y` if `stores_exp`.

    A nonzero `prefetch_offset` prefetches the row that starts that many elements after `x`.
    """
    cdef floating type_tag = 0
    cdef Vec[floating] exponential, last, block_sum = splat(<floating>0)
    cdef double row_sum = 0
    cdef Py_ssize_t lane_count = lanes(type_tag), aligned_count = n - n % lane_count, start, j
    if n < lane_count:
        last = exp_nonpositive(load(x, n) - row_max, type_tag)
        if stores_exp:
            store(y, last, n)
        return lane_sum(select_first(last, n, block_sum))
    if aligned_count < n:
        last = exp_nonpositive(load_all(x + n - lane_count) - row_max, type_tag)
        block_sum = select_first(block_sum, aligned_count + lane_count - n, last)
    for start in steps(0, aligned_count, SUM_BLOCK_LENGTH // 2):
        for j in steps(start, min(aligned_count, start + SUM_BLOCK_LENGTH // 2), lane_count):
            if prefetch_offset:
                prefetch(x + prefetch_offset + j)
            exponential = exp_nonpositive(load_all(x + j) - row_max, type_tag)
            block_sum = block_sum + exponential
            if stores_exp:
                store_all(y + j, exponential)
        row_sum += lane_sum(block_sum)
        block_sum = splat(<floating>0)
    if stores_exp and aligned_count < n:
        store_all(y + n - lane_count, last)
    return row_sum


cdef inline void scale_row(floating* y, floating scale, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t last_start = n - lanes(scale), j
    if last_start < 0:
        store(y, load(y, n) * scale, n)
        return
    cdef Vec[floating] last = load_all(y + last_start)
    for j in steps(0, last_start, lanes(scale)):
        store_all(y + j, load_all(y + j) * scale)
    store_all(y + last_start, last * scale)


cdef inline void compute_row_softmax_grad(
    const floating* dy, const floating* y, floating* dx, Py_ssize_t n
) noexcept nogil:
    """dx = y * (dy - sum(dy * y)). `dx` may alias `dy`."""
    cdef floating type_tag = 0
    cdef Vec[floating] block_sum
    cdef double row_sum = 0
    cdef Py_ssize_t start, j
    for start in steps(0, n, SUM_BLOCK_LENGTH // 2):
        block_sum = splat(<floating>0)
        for j in steps(start, min(n, start + SUM_BLOCK_LENGTH // 2), lanes(type_tag)):
            block_sum = block_sum + load(dy + j, n - j) * load(y + j, n - j)
        row_sum += lane_sum(block_sum)
    for j in steps(0, n, lanes(type_tag)):
        store(dx + j, load(y + j, n - j) * (load(dy + j, n - j) - <floating>row_sum), n - j)
