"""GEMM of float32 arrays, with both operands quantized to int8."""

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"
include "shared/vector_math.pxi"
include "gemm/prefetch.pxi"
include "gemm/micro_tile.pxi"
include "gemm/packed_lanes.pxi"
include "gemm/format_int8.pxi"
include "gemm/int8_subgroups.pxi"
include "gemm/blocking.pxi"
include "gemm/amx.pxi"
include "gemm/slicing.pxi"
include "gemm/partition.pxi"
include "gemm/transpose_panels.pxi"
include "gemm/gemv_interleaved.pxi"
include "gemm/low_precision.pxi"

# For unpacking: the values along K that share a scale, and the offset of each stored byte.
GROUP_SIZE = K_GROUP
ZERO_POINT = STORED_ZERO_POINT


def pack_quantized(cnp.ndarray values not None, cnp.ndarray scales not None):
    """Return the micro-panels of int8 `values` (K, N) and float32 `scales` (groups, N)."""
    cdef RepackArgs args
    args.values = as_byte_matrix("values", values, cnp.NPY_INT8)
    args.scales = as_byte_matrix("scales", scales, cnp.NPY_FLOAT32)
    args.k, args.n = values.shape[0], values.shape[1]
    expected, actual = (ceil_div(args.k, K_GROUP), args.n), (scales.shape[0], scales.shape[1])
    if actual != expected:
        raise ValueError(f"scales must have shape {expected}, got {actual}")
    return pack_stored_weights(&args)


cdef inline void fill_packed_row(
    const RepackArgs* args, Py_ssize_t row, Py_ssize_t start, Py_ssize_t cols, uint32_t* packed_row
) noexcept nogil:
    """Write `cols` columns of one row of the panels into `packed_row`, which is zeroed."""
    cdef Py_ssize_t group = row // B_GROUP_LANES, lane = row % B_GROUP_LANES, k_index, j
    cdef int byte
    if lane == GROUP_LANES:
        insert_bit_field(args.scales, group, start, cols, 4, 0, packed_row)
        return
    for j in range(cols):
        packed_row[j] = STORED_ZERO_POINT * 0x01010101U
    for byte in range(4):
        k_index = group * K_GROUP + byte * GROUP_LANES + lane
        if k_index < args.k:
            insert_bit_field(args.values, k_index, start, cols, 1, 8 * byte, packed_row)


cdef inline void unpack_row(
    const floating* panel, Py_ssize_t width, Py_ssize_t row, Py_ssize_t cols, floating* out
) noexcept nogil:
    """Dequantize `cols` values of one row of the matrix, from its micro-panel to `out`."""
    cdef const floating* group = panel + row // K_GROUP * B_GROUP_LANES * width
    cdef const floating* scales = group + <Py_ssize_t>GROUP_LANES * width
    cdef const char* packed_row = <const char*>(group + row % GROUP_LANES * width)
    cdef int shift = 8 * (row % K_GROUP // GROUP_LANES)
    cdef uint32_t lane
    cdef Py_ssize_t j
    for j in range(cols):
        lane = load_unsigned(packed_row + 4 * j, 4)
        out[j] = <signed char>((lane >> shift) ^ <uint32_t>STORED_ZERO_POINT) * scales[j]
