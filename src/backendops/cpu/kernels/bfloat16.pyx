"""GEMM of float32 arrays, with the operands converted to bfloat16."""

from cpython.pycapsule cimport PyCapsule_New

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"
include "shared/vector_math.pxi"
include "gemm/prefetch.pxi"
include "gemm/micro_tile.pxi"
include "gemm/packed_lanes.pxi"
include "gemm/format_bfloat16.pxi"
include "gemm/blocking.pxi"
include "gemm/amx.pxi"
include "gemm/bfloat16_interface.pxi"
include "gemm/slicing.pxi"
include "gemm/partition.pxi"
include "gemm/transpose_panels.pxi"
include "gemm/gemv_interleaved.pxi"
include "gemm/low_precision.pxi"

cdef Bfloat16Gemm function_table
function_table.pack_b = pack_b[float]
function_table.plan_blocks = plan_blocks[float]
function_table.run_blocked_gemm = run_blocked_gemm[float]
if HAS_AMX:
    function_table.plan_blocks = plan_amx_blocks
    function_table.run_blocked_gemm = run_amx_gemm
gemm_interface = PyCapsule_New(&function_table, NULL, NULL)


def is_profitable(cnp.ndarray a, cnp.ndarray b, cnp.ndarray out):
    """Return True if the dot-product instruction saves more than converting `a` and `b` costs."""
    cdef Py_ssize_t m = get_axis_length(out, 2), n = get_axis_length(out, 1)
    return is_bfloat16_profitable(m, n, get_axis_length(a, 1))


def pack_bits(cnp.ndarray bits not None):
    """Return the micro-panels of a bfloat16 matrix, given as uint16 `bits` (K, N)."""
    cdef RepackArgs args
    args.values = as_byte_matrix("bits", bits, cnp.NPY_UINT16)
    args.k, args.n = bits.shape[0], bits.shape[1]
    return pack_stored_weights(&args)


cdef inline void fill_packed_row(
    const RepackArgs* args, Py_ssize_t row, Py_ssize_t start, Py_ssize_t cols, uint32_t* packed_row
) noexcept nogil:
    """Write `cols` columns of one row of the panels into `packed_row`, which is zeroed."""
    insert_bit_field(args.values, 2 * row, start, cols, 2, 0, packed_row)
    if 2 * row + 1 < args.k:
        insert_bit_field(args.values, 2 * row + 1, start, cols, 2, 16, packed_row)


cdef inline void unpack_row(
    const floating* panel, Py_ssize_t width, Py_ssize_t row, Py_ssize_t cols, floating* out
) noexcept nogil:
    """Widen `cols` values of one row of the matrix, from its micro-panel to `out`."""
    cdef const char* packed_row = <const char*>(panel + row // 2 * width)
    cdef int shift = 16 * (row % 2)
    cdef uint32_t bits
    cdef Py_ssize_t j
    for j in range(cols):
        bits = load_unsigned(packed_row + 4 * j, 4) >> shift << 16
        memcpy(out + j, &bits, 4)
