"""Activation functions, alone and as the gate of a GLU."""

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"
include "shared/elementwise.pxi"
include "shared/vector_math.pxi"

cdef enum Mode:
    FORWARD, GRAD, GLU, GLU_GRAD

cdef struct Settings:
    Mode mode
    Activation activation_kind


def activate(x, activation, out):
    run_op(FORWARD, activation, (x, out))


def activate_grad(dy, saved, activation, out):
    run_op(GRAD, activation, (dy, saved, out))


def glu(cnp.ndarray x, activation, out):
    run_op(GLU, activation, (get_half_view(x, 0), get_half_view(x, 1), out))


def glu_grad(dy, cnp.ndarray x, activation, cnp.ndarray out):
    run_op(
        GLU_GRAD, activation,
        (dy, get_half_view(x, 0), get_half_view(x, 1), get_half_view(out, 0), get_half_view(out, 1))
    )


cdef run_op(Mode mode, activation, tuple operands):
    cdef Settings settings = Settings(mode, ACTIVATIONS[activation])
    cdef double passes = (
        LIGHT_PASSES if settings.activation_kind == RELU and mode < GLU else HEAVY_PASSES
    )
    cdef uint64_t previous_mode = (
        get_float_mode() if settings.activation_kind == RELU else enable_ftz()
    )
    try:
        run_elementwise(
            dispatch_mode[float], dispatch_mode[double], operands, get_input_count(mode), &settings,
            passes
        )
    finally:
        set_float_mode(previous_mode)


cdef inline int get_input_count(Mode mode) noexcept nogil:
    return 1 if mode == FORWARD else 3 if mode == GLU_GRAD else 2


cdef get_half_view(cnp.ndarray x, int half_index):
    """Return a view of half of the columns. It must not outlive `x`, unlike a slower slice."""
    cdef cnp.npy_intp shape[2]
    shape[0], shape[1] = x.shape[0], x.shape[1] // 2
    cdef char* data = x.data + half_index * shape[1] * x.strides[1]
    return cnp.PyArray_New(cnp.ndarray, 2, shape, cnp.PyArray_TYPE(x), x.strides, data, 0, 0, None)


cdef void dispatch_mode(const Tile* tile, floating type_tag) noexcept nogil:
    """Each branch, here and in `dispatch_activation`, inlines a specialized loop."""
    cdef Settings settings = (<const Settings*>tile.settings)[0]
    if settings.mode == FORWARD:
        dispatch_activation(FORWARD, settings.activation_kind, tile, type_tag)
    elif settings.mode == GRAD:
        dispatch_activation(GRAD, settings.activation_kind, tile, type_tag)
    elif settings.mode == GLU:
        dispatch_activation(GLU, settings.activation_kind, tile, type_tag)
    else:
        dispatch_activation(GLU_GRAD, settings.activation_kind, tile, type_tag)


cdef inline void dispatch_activation(
    Mode mode, Activation activation_kind, const Tile* tile, floating type_tag
) noexcept nogil:
    if activation_kind == RELU:
        run_specialized(mode, RELU, tile[0], type_tag)
    elif activation_kind == GELU:
        run_specialized(mode, GELU, tile[0], type_tag)
    elif activation_kind == GELU_TANH:
        run_specialized(mode, GELU_TANH, tile[0], type_tag)
    elif activation_kind == TANH:
        run_specialized(mode, TANH, tile[0], type_tag)
    elif activation_kind == SIGMOID:
        run_specialized(mode, SIGMOID, tile[0], type_tag)
    else:
        run_specialized(mode, SILU, tile[0], type_tag)


cdef inline void run_specialized(
    Mode mode, Activation activation_kind, Tile tile, floating type_tag
) noexcept nogil:
    cdef Py_ssize_t start = 0, i, j
    for _ in range(tile.rows):
        if activation_kind == RELU and mode < GLU and not tile.streaming:
            start = compute_relu_unrolled(mode, tile, type_tag)
        for j in steps(start, tile.cols, lanes(type_tag)):
            # The loop is too long for out-of-order execution to hide the load latency.
            if unlikely(tile.streaming):
                for i in range(get_input_count(mode)):
                    prefetch(<char*>get_input_pointer(&tile, i, j, type_tag) + PREFETCH_BYTES)
            compute_vector(mode, activation_kind, &tile, j, type_tag)
        advance_row(&tile, get_input_count(mode) + (2 if mode == GLU_GRAD else 1), type_tag)


cdef inline Py_ssize_t compute_relu_unrolled(
    Mode mode, Tile tile, floating type_tag
) noexcept nogil:
    """Compute the leading columns of a row, and return their count.

    A ReLU is so cheap that bounds checks would limit it. Here the compiler can remove them.
    """
    cdef Py_ssize_t step = SPLAT_VECTORS * lanes(type_tag), v, j
    cdef Py_ssize_t unrolled_count = tile.cols - tile.cols % step
    for j in steps(0, unrolled_count, step):
        tile.cols = j + step
        for v in range(SPLAT_VECTORS):
            compute_vector(mode, RELU, &tile, j + v * lanes(type_tag), type_tag)
    return unrolled_count


cdef inline void compute_vector(
    Mode mode, Activation activation_kind, const Tile* tile, Py_ssize_t j, floating type_tag
) noexcept nogil:
    cdef Vec[floating] dy, x, gate, derivative, dgate
    if mode == FORWARD:
        x = load_input(tile, 0, j, type_tag)
        store_output(tile, 1, j, activate_vector(activation_kind, x, type_tag), type_tag)
    elif mode == GRAD:
        dy, x = load_input(tile, 0, j, type_tag), load_input(tile, 1, j, type_tag)
        dgate = compute_activation_grad(activation_kind, dy, x, type_tag)
        store_output(tile, 2, j, dgate, type_tag)
    elif mode == GLU:
        gate = activate_vector(activation_kind, load_input(tile, 0, j, type_tag), type_tag)
        store_output(tile, 2, j, gate * load_input(tile, 1, j, type_tag), type_tag)
    else:
        dy, x = load_input(tile, 0, j, type_tag), load_input(tile, 1, j, type_tag)
        dgate = dy * load_input(tile, 2, j, type_tag)
        if activation_kind in (RELU, TANH, SIGMOID):
            gate = activate_vector(activation_kind, x, type_tag)
            dgate = compute_activation_grad(activation_kind, dgate, gate, type_tag)
        else:
            gate = activate_with_derivative(activation_kind, x, &derivative, type_tag)
            dgate = dgate * derivative
        store_output(tile, 3, j, dgate, type_tag)
        store_output(tile, 4, j, dy * gate, type_tag)


cdef inline Vec[floating] load_input(
    const Tile* tile, int operand, Py_ssize_t col, floating type_tag
) noexcept nogil:
    return load(get_input_pointer(tile, operand, col, type_tag), tile.cols - col)


cdef inline void store_output(
    const Tile* tile, int operand, Py_ssize_t col, Vec[floating] value, floating type_tag
) noexcept nogil:
    cdef floating* y = <floating*>tile.operands[operand].data + col
    store_or_stream(y, value, tile.cols - col, unlikely(tile.streaming))
