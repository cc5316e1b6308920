# exp, tanh and the normal distribution on vectors, and the activations built from them.
#
# Their results span the whole exponent range, and an instruction with a subnormal operand or result
# takes over 100 cycles on Intel processors. So kernels run them in flush-to-zero (FTZ) mode, where
# subnormal operands and results are 0.
#
# Needs: common.pxi

from libc.math cimport M_LN2, M_LOG2E

from backendops.cpu.runtime.float_mode cimport FLUSH_TO_ZERO_FLAGS, get_float_mode, set_float_mode

cdef extern from "shared/coefficients.h":
    const float EXP_FLOAT[5]
    const double EXP_DOUBLE[11]
    const float SHORT_EXP_FLOAT[6]
    const float TANH_FLOAT[3]
    const double TANH_DOUBLE[7]
    const float COTH_FLOAT[3]
    const double COTH_DOUBLE[6]
    const double TAIL_DOUBLE[23]
    const float TAIL_NUMERATOR[5]
    const float TAIL_DENOMINATOR[6]
    const float EXP2_FLOAT[6]
    const float LOG_TAIL[6][16]

cdef enum Activation:
    IDENTITY, RELU, GELU, GELU_TANH, TANH, SIGMOID, SILU

cdef dict ACTIVATIONS = {
    None: IDENTITY, "relu": RELU, "gelu": GELU, "gelu_tanh": GELU_TANH, "tanh": TANH,
    "sigmoid": SIGMOID, "silu": SILU,
}


cdef inline uint64_t enable_ftz() noexcept nogil:
    """Enter FTZ mode, which a task's workers inherit. Return the mode for the caller to restore."""
    cdef uint64_t previous_mode = get_float_mode()
    set_float_mode(previous_mode | FLUSH_TO_ZERO_FLAGS)
    return previous_mode


cdef void run_parallel_ftz(
    FloatTask float_function, DoubleTask double_function, cnp.ndarray dtype_source,
    const void* args, Schedule schedule
) noexcept:
    """`run_parallel` in FTZ mode."""
    cdef uint64_t previous_mode = enable_ftz()
    run_parallel(float_function, double_function, dtype_source, args, schedule)
    set_float_mode(previous_mode)


cdef inline Vec[floating] evaluate_polynomial(
    Vec[floating] x, const floating* c, int coefficient_count
) noexcept nogil:
    """Horner's rule on pairs of coefficients, which halves the dependency chain."""
    cdef Vec[floating] square = x * x
    cdef Vec[floating] result = splat(<floating>c[0])
    cdef int i
    if coefficient_count % 2 == 0:
        result = mul_add(result, x, splat(<floating>c[1]))
    for i in range(2 - coefficient_count % 2, coefficient_count, 2):
        result = mul_add(
            result, square, mul_add(splat(<floating>c[i]), x, splat(<floating>c[i + 1]))
        )
    return result


cdef inline Vec[floating] evaluate_horner(
    Vec[floating] x, const floating* c, int coefficient_count
) noexcept nogil:
    """One operation less than `evaluate_polynomial`, where independent work hides the latency."""
    cdef Vec[floating] result = splat(<floating>c[0])
    cdef int i
    for i in range(1, coefficient_count):
        result = mul_add(result, x, splat(<floating>c[i]))
    return result


cdef inline Vec[floating] compute_power_of_two(
    Vec[floating] a, Vec[floating] b, Vec[floating]* power, floating type_tag
) noexcept nogil:
    """Return -n and set `power` to 2^n, where n is the integer nearest to a * b."""
    # Adding `shift` rounds to an integer, and leaves it in the low bits with the exponent's bias.
    cdef floating shift = 12583039.0 if floating is float else 6755399441056767.0
    cdef Vec[floating] biased = mul_add(a, b, splat(shift))
    power[0] = shift_into_exponent(biased)
    return splat(shift) - biased


cdef inline floating get_ln2_part(int index, floating type_tag) noexcept nogil:
    """Part 0 is the leading bits of ln(2), whose product with an exponent is exact; 1 the rest."""
    if floating is float:
        return -2.12194440e-4 if index else 0.693359375
    else:
        return 1.9082149292705877e-10 if index else 0.6931471803691238


cdef inline Vec[floating] reduce_exp_argument(
    Vec[floating] x, floating sign, Vec[floating]* power
) noexcept nogil:
    """Return r and set `power` to 2^n, where exp(sign * x) = power * exp(sign * r).

    `power` is 0 at sign * x = -88 and infinity at 89, or at -709 and 710 in float64.
    """
    cdef Vec[floating] minus_n = compute_power_of_two(
        x, splat(sign * <floating>M_LOG2E), power, sign
    )
    x = mul_add(minus_n, splat(sign * get_ln2_part(0, sign)), x)
    return mul_add(minus_n, splat(sign * get_ln2_part(1, sign)), x)


cdef inline Vec[floating] compute_exp_series(Vec[floating] r, floating type_tag) noexcept nogil:
    """exp(r) - 1, for |r| <= ln(2)/2."""
    if floating is float:
        return mul_add(evaluate_polynomial(r, &EXP_FLOAT[0], 5), r * r, r)
    else:
        return mul_add(evaluate_polynomial(r, &EXP_DOUBLE[0], 11), r * r, r)


cdef inline Vec[floating] decompose_exp(
    Vec[floating] x, Vec[floating]* power, floating type_tag
) noexcept nogil:
    """Return s and set `power` to 2^n, where exp(x) = power * (1 + s)."""
    return compute_exp_series(reduce_exp_argument(x, <floating>1, power), type_tag)


cdef inline Vec[floating] clamp_exp_argument(
    Vec[floating] x, bint clamps_above, floating type_tag
) noexcept nogil:
    x = maximum(splat(-get_exp_limit(type_tag)), x)
    return minimum(splat(get_exp_limit(type_tag)), x) if clamps_above else x


cdef inline Vec[floating] exp_nonpositive(Vec[floating] x, floating type_tag) noexcept nogil:
    """exp(x) for x <= 0. Nearly all results that would be subnormal are 0."""
    cdef Vec[floating] power, clamped = clamp_exp_argument(x, False, type_tag)
    cdef Vec[floating] r = reduce_exp_argument(clamped, <floating>1, &power)
    if floating is float:
        return power * evaluate_horner(r, &SHORT_EXP_FLOAT[0], 6)
    else:
        return mul_add(power, compute_exp_series(r, type_tag), power)


cdef inline floating get_exp_limit(floating type_tag) noexcept nogil:
    """The integer x for which exp(x) is finite, and exp(-x) is flushed to 0."""
    return 88 if floating is float else 709


cdef inline Vec[floating] clamp_sigmoid_below(Vec[floating] x, floating type_tag) noexcept nogil:
    """exp(-x) overflows at this limit, so the sigmoid is exactly 0."""
    return maximum(splat(<floating>(-get_exp_limit(type_tag) - 1)), x)


cdef inline Vec[floating] decompose_exp_of_negative(
    Vec[floating] x, Vec[floating]* power, Vec[floating]* denominator, floating type_tag
) noexcept nogil:
    """Return the numerator in exp(-x) = power * numerator / denominator.

    That takes fewer operations than a polynomial, as it shares the division of a sigmoid.
    """
    cdef Vec[floating] r = reduce_exp_argument(x, <floating>-1, power), coth
    if floating is float:
        coth = evaluate_horner(r * r, &COTH_FLOAT[0], 3)
    else:
        coth = evaluate_horner(r * r, &COTH_DOUBLE[0], 6)
    denominator[0] = coth + r
    return coth - r


cdef inline Vec[floating] sigmoid_of_clamped(Vec[floating] x, floating type_tag) noexcept nogil:
    """`x` is a result of `clamp_sigmoid_below`."""
    cdef Vec[floating] clamped = minimum(splat(get_exp_limit(type_tag)), x), power, denominator
    cdef Vec[floating] numerator = decompose_exp_of_negative(
        clamped, &power, &denominator, type_tag
    )
    return denominator / mul_add(power, numerator, denominator)


cdef inline Vec[floating] sigmoid(Vec[floating] x, floating type_tag) noexcept nogil:
    return sigmoid_of_clamped(clamp_sigmoid_below(x, type_tag), type_tag)


cdef inline Vec[floating] sigmoid_with_complement(
    Vec[floating] x, Vec[floating]* complement, floating type_tag
) noexcept nogil:
    """For |x| <= `get_exp_limit`. `complement` is 1 - sigmoid(x), without cancellation."""
    cdef Vec[floating] power, denominator
    cdef Vec[floating] numerator = decompose_exp_of_negative(x, &power, &denominator, type_tag)
    numerator = numerator * power
    cdef Vec[floating] inverse = splat(<floating>1) / (numerator + denominator)
    complement[0] = numerator * inverse
    return denominator * inverse


cdef inline Vec[floating] tanh(Vec[floating] x, floating type_tag) noexcept nogil:
    """With exp(-2|x|) = p * exp(-2r), t = tanh(r) and a = 1 - p, this is (a + (1+p)t) / (1+p + at).

    It is computed as a correction to a, which is exactly t near 0 and is small near 1.
    """
    cdef Vec[floating] one = splat(<floating>1), p, t
    cdef Vec[floating] magnitude = minimum(splat(<floating>20), absolute(x))
    # The offset keeps p at 1 until the result is 1/4, so that the correction never exceeds it.
    cdef Vec[floating] minus_n = compute_power_of_two(
        magnitude - <floating>(M_LN2 / 8), splat(<floating>(-2 * M_LOG2E)), &p, type_tag
    )
    cdef Vec[floating] r = mul_add(minus_n, splat(<floating>(-M_LN2 / 2)), magnitude)
    cdef Vec[floating] square = r * r, a = one - p
    if floating is float:
        t = mul_add(evaluate_horner(square, &TANH_FLOAT[0], 3), square * r, r)
    else:
        t = mul_add(evaluate_horner(square, &TANH_DOUBLE[0], 7), square * r, r)
    cdef Vec[floating] correction = mul_add(splat(<floating>3) - p, t, -a) / mul_add(a, t, one + p)
    return multiply_by_sign(mul_add(p, correction, a), x)


cdef inline floating get_gaussian_limit(floating type_tag) noexcept nogil:
    """The a at which `normal_tail` gives 0, as a^2/2 is about `get_exp_limit`."""
    return 13.27 if floating is float else 37.66


cdef inline Vec[floating] normal_tail(
    Vec[floating] a, Vec[floating]* gaussian, floating type_tag
) noexcept nogil:
    """Phi(-a) for 0 <= a <= `get_gaussian_limit`. `gaussian` gets exp(-a^2/2)."""
    cdef Vec[floating] scaled, minus_n, r, power, ratio, inverse
    if floating is float:
        scaled = a * <float>(-0.5 * M_LOG2E)
        minus_n = compute_power_of_two(scaled, a, &power, type_tag)
        gaussian[0] = power * evaluate_horner(mul_add(scaled, a, minus_n), &EXP2_FLOAT[0], 6)
        ratio = evaluate_horner(a, &TAIL_NUMERATOR[0], 5)
        ratio = ratio / evaluate_horner(a, &TAIL_DENOMINATOR[0], 6)
    else:
        scaled = a * -0.5
        minus_n = compute_power_of_two(scaled * a, splat(<double>M_LOG2E), &power, type_tag)
        r = mul_add(scaled, a, minus_n * get_ln2_part(0, type_tag))  # a^2 is not rounded
        r = mul_add(minus_n, splat(get_ln2_part(1, type_tag)), r)
        gaussian[0] = mul_add(power, compute_exp_series(r, type_tag), power)
        inverse = splat(1.0) / (a + 4.0)
        ratio = evaluate_polynomial(mul_add(a, inverse, splat(-0.5)), &TAIL_DOUBLE[0], 23) * inverse
    return ratio * gaussian[0]


cdef inline Vec[float] lookup_normal_tail(Vec[float] a) noexcept nogil:
    """Phi(-a) for 0 <= a < 15, in fewer operations than `normal_tail`. Needs HAS_TABLE_LOOKUP."""
    cdef Vec[float] key = mul_add(a, splat(<float>2), splat(<float>2))
    cdef Vec[float] offset = a - lookup_table(LOG_TAIL[5], key)
    cdef Vec[float] log = lookup_table(LOG_TAIL[0], key)
    cdef int i
    for i in range(1, 5):
        log = mul_add(log, offset, lookup_table(LOG_TAIL[i], key))
    cdef Vec[float] exponent = round_to_integer(log)
    return scale_by_power_of_two(evaluate_horner(log - exponent, &EXP2_FLOAT[0], 6), exponent)


cdef inline Vec[floating] compute_gelu_tanh_scale(
    Vec[floating] x, floating cubic_weight
) noexcept nogil:
    """2*sqrt(2/pi) * (1 + cubic_weight * 0.044715 * x^2)."""
    cdef floating linear = 1.5957691216057308, cubic = 0.07135481627260025
    return mul_add(x * x, splat(cubic * cubic_weight), splat(linear))


cdef inline Vec[floating] activate_vector(
    Activation activation, Vec[floating] x, floating type_tag
) noexcept nogil:
    cdef Vec[floating] a, gaussian, clamped = clamp_sigmoid_below(x, type_tag)
    if activation == RELU:
        return maximum(splat(<floating>0), x)
    if activation == TANH:
        return tanh(x, type_tag)
    if activation == SIGMOID:
        return sigmoid(x, type_tag)
    if activation == SILU:
        return clamped * sigmoid_of_clamped(clamped, type_tag)
    if activation == GELU_TANH:
        return clamped * sigmoid(x * compute_gelu_tanh_scale(x, <floating>1), type_tag)
    if floating is float:
        if HAS_TABLE_LOOKUP:
            # Beyond 13.2 the tail is subnormal.
            a = select_less(absolute(x), splat(<float>13.2), absolute(x), splat(<floating>0))
            return mul_add(-a, lookup_normal_tail(a), maximum(splat(<floating>0), x))
    a = minimum(splat(get_gaussian_limit(type_tag)), absolute(x))
    return mul_add(-a, normal_tail(a, &gaussian, type_tag), maximum(splat(<floating>0), x))


cdef inline Vec[floating] activate_with_derivative(
    Activation activation, Vec[floating] x, Vec[floating]* derivative, floating type_tag
) noexcept nogil:
    """Return SiLU or GELU, both of the form x * gate(x), and set `derivative`."""
    cdef floating limit = (
        get_gaussian_limit(type_tag) if activation == GELU else get_exp_limit(type_tag)
    )
    # The gate is 0 or 1 beyond the limit, and clamping x avoids inf * 0.
    cdef Vec[floating] clamped = maximum(splat(-limit), x)
    cdef Vec[floating] a = minimum(splat(limit), clamped), argument, gate, gaussian, complement
    if activation == GELU:
        gate = normal_tail(absolute(a), &gaussian, type_tag)
        gate = select_less(x, splat(<floating>0), gate, splat(<floating>1) - gate)
        derivative[0] = mul_add(a * <floating>0.3989422804014327, gaussian, gate)
        return clamped * gate
    if activation == SILU:  # the cancellation costs at most 17 times the rounding error of `gate`
        gate = sigmoid_of_clamped(clamped, type_tag)
        complement = splat(<floating>1) - gate
    else:
        argument = clamp_exp_argument(a * compute_gelu_tanh_scale(a, <floating>1), True, type_tag)
        a = a * compute_gelu_tanh_scale(a, <floating>3)
        gate = sigmoid_with_complement(argument, &complement, type_tag)
    derivative[0] = mul_add(a * gate, complement, gate)
    return clamped * gate


cdef inline Vec[floating] compute_activation_grad(
    Activation activation, Vec[floating] dy, Vec[floating] saved, floating type_tag
) noexcept nogil:
    cdef Vec[floating] one = splat(<floating>1), derivative
    if activation == RELU:  # as `0 if saved <= 0 else dy`, so that a NaN's gradient passes
        return select_less(splat(<floating>0), minimum(saved, one), dy, splat(<floating>0))
    if activation == TANH:
        return dy * mul_add(-saved, saved, one)
    if activation == SIGMOID:
        return dy * (saved * (one - saved))
    activate_with_derivative(activation, saved, &derivative, type_tag)
    return dy * derivative


cdef inline void activate_block_specialized(
    Activation activation, Matrix source, Matrix destination, Py_ssize_t rows, Py_ssize_t cols,
    floating type_tag
) noexcept nogil:
    cdef Py_ssize_t r, j
    cdef floating* x
    cdef floating* y
    for r in range(rows):
        x = element_pointer(source, r, 0, type_tag)
        y = element_pointer(destination, r, 0, type_tag)
        for j in steps(0, cols, lanes(type_tag)):
            store(y + j, activate_vector(activation, load(x + j, cols - j), type_tag), cols - j)


cdef void activate_block(
    Activation activation, Matrix source, Matrix destination, Py_ssize_t rows, Py_ssize_t cols,
    floating type_tag
) noexcept nogil:
    """Both blocks have contiguous rows. Each branch inlines a specialized loop."""
    if source.row_stride == destination.row_stride == cols:
        rows, cols = 1, rows * cols
    if activation == RELU:
        activate_block_specialized(RELU, source, destination, rows, cols, type_tag)
    if activation in (IDENTITY, RELU):
        return
    cdef uint64_t previous_mode = enable_ftz()
    if activation == GELU:
        activate_block_specialized(GELU, source, destination, rows, cols, type_tag)
    elif activation == GELU_TANH:
        activate_block_specialized(GELU_TANH, source, destination, rows, cols, type_tag)
    elif activation == TANH:
        activate_block_specialized(TANH, source, destination, rows, cols, type_tag)
    elif activation == SIGMOID:
        activate_block_specialized(SIGMOID, source, destination, rows, cols, type_tag)
    elif activation == SILU:
        activate_block_specialized(SILU, source, destination, rows, cols, type_tag)
    set_float_mode(previous_mode)
