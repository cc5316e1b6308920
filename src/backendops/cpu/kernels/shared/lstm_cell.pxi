# The LSTM cell, forward and backward, on a range of rows and hidden units.
#
# A block of them takes two passes, which shortens the dependency chains: the first computes the new
# cell, and the second whatever depends on its tanh.
#
# Its sigmoid and tanh work in base 2, which takes fewer operations than vector_math.pxi's.
# The sigmoid's relative error then grows with -x, as its condition number does.
#
# Needs: common.pxi, vector_math.pxi

cdef extern from *:
    """
    // r * coth(r * ln(2)/2) in r^2, for |r| <= 1/2: a least-squares fit, and the Taylor series.
    static const float COTH2_FLOAT[] = {-0.0009213764f, 0.11552424f, 2.88539f};
    static const double COTH2_DOUBLE[] = {
        -1.875376645825843e-11, 1.542134243824197e-09, -1.27106115033832e-07,
        1.0582189005101939e-05, -0.0009250684777470263, 0.11552453009332422, 2.8853900817779268};
    """
    const float COTH2_FLOAT[3]
    const double COTH2_DOUBLE[7]

cdef enum:
    CELL_NANOSECONDS = 10  # per vector of hidden units
    CELL_BLOCK_UNITS = 256  # in all the rows of a block, which stays in L1

cdef struct CellArgs:
    # All rows are contiguous. `gates` and `dgates` are (rows, 4 * width), in the order i, f, g, o.
    # The others are (rows, width).
    Py_ssize_t width
    Matrix gates, previous_cell  # gates are pre-activation
    Matrix hidden, cell  # the outputs; in backward their gradients, which may be NULL
    Matrix dgates, dprevious_cell

cdef enum Gate:
    INPUT, FORGET, CANDIDATE, OUTPUT


cdef inline Vec[floating] decompose_exp2(
    Vec[floating] x, floating scale, Vec[floating]* power, Vec[floating]* r
) noexcept nogil:
    """Return c and set `power` and `r`, where 2^(scale * x) = power * (c + r) / (c - r)."""
    r[0] = mul_add(x, splat(scale), compute_power_of_two(x, splat(scale), power, scale))
    if floating is float:
        return evaluate_horner(r[0] * r[0], &COTH2_FLOAT[0], 3)
    else:
        return evaluate_horner(r[0] * r[0], &COTH2_DOUBLE[0], 7)


cdef inline Vec[floating] compute_gate_sigmoid(Vec[floating] x, floating type_tag) noexcept nogil:
    cdef Vec[floating] power, r
    x = minimum(splat(get_exp_limit(type_tag)), clamp_sigmoid_below(x, type_tag))
    cdef Vec[floating] c = decompose_exp2(x, <floating>-M_LOG2E, &power, &r)
    return (c - r) / mul_add(power, c + r, c - r)


cdef inline Vec[floating] compute_gate_tanh(Vec[floating] x, floating type_tag) noexcept nogil:
    """(exp(2x) - 1) / (exp(2x) + 1). Near 0, `power` is 1, so the numerator has no cancellation."""
    cdef Vec[floating] magnitude = minimum(splat(<floating>20), absolute(x)), power, r
    cdef Vec[floating] c = decompose_exp2(magnitude, <floating>(2 * M_LOG2E), &power, &r)
    cdef Vec[floating] numerator = mul_add(power - <floating>1, c + r, r + r)
    return multiply_by_sign(numerator / mul_add(c - r, splat(<floating>2), numerator), x)


cdef void run_cell(
    CellArgs args, Py_ssize_t row_start, Py_ssize_t row_stop, Py_ssize_t unit_start,
    Py_ssize_t unit_stop, floating type_tag
) noexcept nogil:
    """Compute `cell` and `hidden` for a range of rows and hidden units."""
    run_cell_blocks(&args, False, row_start, row_stop, unit_start, unit_stop, type_tag)


cdef void run_cell_grad(
    CellArgs args, Py_ssize_t row_start, Py_ssize_t row_stop, Py_ssize_t unit_start,
    Py_ssize_t unit_stop, floating type_tag
) noexcept nogil:
    """`args.cell` may alias `args.dprevious_cell`."""
    run_cell_blocks(&args, True, row_start, row_stop, unit_start, unit_stop, type_tag)


cdef inline void run_cell_blocks(
    const CellArgs* args, bint is_backward, Py_ssize_t row_start, Py_ssize_t row_stop,
    Py_ssize_t unit_start, Py_ssize_t unit_stop, floating type_tag
) noexcept nogil:
    cdef Py_ssize_t block_rows = max(CELL_BLOCK_UNITS // max(unit_stop - unit_start, 1), 1)
    cdef Py_ssize_t first_row, block_stop, start, stop
    for first_row in steps(row_start, row_stop, block_rows):
        block_stop = min(first_row + block_rows, row_stop)
        for start in steps(unit_start, unit_stop, CELL_BLOCK_UNITS):
            stop = min(start + CELL_BLOCK_UNITS, unit_stop)
            run_cell_pass(args, is_backward, 0, first_row, block_stop, start, stop, type_tag)
            run_cell_pass(args, is_backward, 1, first_row, block_stop, start, stop, type_tag)


cdef inline void run_cell_pass(
    const CellArgs* args, bint is_backward, int pass_index, Py_ssize_t row_start,
    Py_ssize_t row_stop, Py_ssize_t start, Py_ssize_t stop, floating type_tag
) noexcept nogil:
    cdef Py_ssize_t lane_count = lanes(type_tag), row, unit
    cdef Py_ssize_t tail_count = (stop - start) % lane_count, aligned_stop = stop - tail_count
    for row in range(row_start, row_stop):
        for unit in steps(start, aligned_stop, lane_count):
            compute_cell_vector(args, is_backward, pass_index, row, unit, lane_count, type_tag)
        if tail_count:
            compute_cell_vector(
                args, is_backward, pass_index, row, aligned_stop, tail_count, type_tag
            )


cdef inline void compute_cell_vector(
    const CellArgs* args, bint is_backward, int pass_index, Py_ssize_t row, Py_ssize_t unit,
    Py_ssize_t n, floating type_tag
) noexcept nogil:
    """Process `n` units, at most one vector. Backward passes its first results on in `dgates`."""
    cdef floating* gates = get_unit_pointer(args.gates, row, unit, type_tag)
    cdef floating* dgates = get_unit_pointer(args.dgates, row, unit, type_tag)
    cdef floating* cell = get_unit_pointer(args.cell, row, unit, type_tag)
    cdef Vec[floating] activated[4]
    cdef Vec[floating] value
    cdef int gate
    if is_backward:
        cell = dgates + <int>OUTPUT * args.width
    for gate in range(<int>OUTPUT if pass_index else 0, <int>OUTPUT + pass_index):
        # A gate's row is too short for the hardware prefetcher, so prefetch the next one.
        prefetch(gates + gate * args.width + args.gates.row_stride)
        value = load(gates + gate * args.width, n)
        if gate == CANDIDATE:
            activated[gate] = compute_gate_tanh(value, type_tag)
        else:
            activated[gate] = compute_gate_sigmoid(value, type_tag)
    if pass_index == 0:
        value = load(get_unit_pointer(args.previous_cell, row, unit, type_tag), n)
        value = mul_add(
            activated[<int>FORGET], value, activated[<int>INPUT] * activated[<int>CANDIDATE]
        )
        store(cell, value, n)
        for gate in range(<int>OUTPUT if is_backward else 0):
            store(dgates + gate * args.width, activated[gate], n)
        return
    value = compute_gate_tanh(load(cell, n), type_tag)
    if not is_backward:
        store(get_unit_pointer(args.hidden, row, unit, type_tag), activated[<int>OUTPUT] * value, n)
        return
    for gate in range(<int>OUTPUT):
        activated[gate] = load(dgates + gate * args.width, n)
    store_cell_grads(args, row, unit, n, &activated[0], value, type_tag)


cdef inline floating* get_unit_pointer(
    Matrix x, Py_ssize_t row, Py_ssize_t unit, floating type_tag
) noexcept nogil:
    return <floating*>x.data + row * x.row_stride + unit


cdef inline void store_cell_grads(
    const CellArgs* args, Py_ssize_t row, Py_ssize_t unit, Py_ssize_t n, Vec[floating]* activated,
    Vec[floating] tanh_cell, floating type_tag
) noexcept nogil:
    """Write `n` units of `dprevious_cell`, and of each gate in `dgates`."""
    cdef floating* dgates = get_unit_pointer(args.dgates, row, unit, type_tag)
    cdef floating* dprevious_cell = get_unit_pointer(args.dprevious_cell, row, unit, type_tag)
    cdef Vec[floating] previous = load(get_unit_pointer(args.previous_cell, row, unit, type_tag), n)
    cdef Vec[floating] dhidden = splat(<floating>0), dcell, dgate
    cdef Vec[floating] dactivated[4]
    cdef int gate
    if args.hidden.data:
        dhidden = load(get_unit_pointer(args.hidden, row, unit, type_tag), n)
    dcell = compute_activation_grad(TANH, dhidden * activated[<int>OUTPUT], tanh_cell, type_tag)
    if args.cell.data:
        dcell = dcell + load(get_unit_pointer(args.cell, row, unit, type_tag), n)
    dactivated[<int>INPUT] = dcell * activated[<int>CANDIDATE]
    dactivated[<int>FORGET] = dcell * previous
    dactivated[<int>CANDIDATE] = dcell * activated[<int>INPUT]
    dactivated[<int>OUTPUT] = dhidden * tanh_cell
    store(dprevious_cell, dcell * activated[<int>FORGET], n)
    for gate in range(4):
        dgate = compute_activation_grad(
            TANH if gate == CANDIDATE else SIGMOID, dactivated[gate], activated[gate], type_tag
        )
        prefetch(dgates + gate * args.width + args.dgates.row_stride)
        store(dgates + gate * args.width, dgate, n)
