# Dropout with the Philox counter-based RNG, as backend/dropout.py specifies it.
#
# Needs: common.pxi

cdef extern from "shared/philox.h" nogil:
    cdef cppclass Philox:
        void initialize(uint64_t seed, uint64_t offset)
        void generate(uint64_t first_counter, int vector_count, void* out)

cdef enum:
    SAMPLES_PER_VECTOR = 2 * VECTOR_BYTES  # of counters, each of which yields 8 16-bit samples
    SAMPLES_PER_BATCH = 2 * SAMPLES_PER_VECTOR  # two vectors hide the latency of multiplication

cdef struct DropoutState:
    bint is_active
    uint64_t seed, offset
    uint16_t threshold
    double scale


cdef DropoutState read_dropout_state(state) except *:
    """Convert a Python `DropoutMask` or None."""
    if state is None:
        return DropoutState(False, 0, 0, 0, 1)
    cdef double threshold = state.threshold
    if threshold > 0xFFFF:  # every element is dropped
        return DropoutState(True, state.seed, state.offset, 0, 0)
    return DropoutState(True, state.seed, state.offset, <uint16_t>max(threshold, 0.0), state.scale)


cdef void apply_dropout(
    DropoutState state, uint64_t start, const floating* x, floating* y, Py_ssize_t count,
    bint streaming
) noexcept nogil:
    """y = dropout(x) for `count` elements, of which the first has the flat index `start`."""
    cdef uint16_t[SAMPLES_PER_BATCH + MAX_LANES] random_bits
    cdef Philox generator
    cdef Vec[floating] scale = splat(<floating>state.scale), multipliers
    cdef Py_ssize_t skipped = start % 8, begin, end, j
    cdef uint64_t counter
    generator.initialize(state.seed, state.offset)
    streaming &= not skipped
    for begin in steps(-skipped, count, SAMPLES_PER_BATCH):
        end, counter = min(count, begin + SAMPLES_PER_BATCH), (start + begin) // 8
        if end - begin > SAMPLES_PER_VECTOR:
            generator.generate(counter, 2, random_bits)
        else:
            generator.generate(counter, 1, random_bits)
        if begin >= 0 and end - begin == SAMPLES_PER_BATCH and not streaming:
            for j in steps(0, SAMPLES_PER_BATCH, lanes(<floating>0)):  # the compiler unrolls this
                multipliers = zero_below_threshold(&random_bits[j], state.threshold, scale)
                store_all(y + begin + j, load_all(x + begin + j) * multipliers)
            continue
        for j in steps(max(begin, 0), end, lanes(<floating>0)):
            multipliers = zero_below_threshold(&random_bits[j - begin], state.threshold, scale)
            store_or_stream(y + j, load(x + j, end - j) * multipliers, end - j, streaming)


cdef inline void apply_dropout_to_rows(
    const DropoutState* state, uint64_t start, Py_ssize_t flat_row_stride, Matrix x, Matrix y,
    Py_ssize_t rows, Py_ssize_t cols, bint streaming, floating type_tag
) noexcept nogil:
    """`apply_dropout` on contiguous rows, whose flat indices are `flat_row_stride` apart."""
    cdef Py_ssize_t r
    if x.row_stride == y.row_stride == flat_row_stride == cols:
        rows, cols = 1, rows * cols
    for r in range(rows):
        apply_dropout(
            state[0], start + r * flat_row_stride, element_pointer(x, r, 0, type_tag),
            element_pointer(y, r, 0, type_tag), cols, streaming
        )
