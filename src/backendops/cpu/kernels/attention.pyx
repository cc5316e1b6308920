"""Scaled dot-product attention, one block of queries at a time.

Only that block's probabilities are stored, so memory is linear in the sequence length. Backward
recomputes them, a tile of keys at a time if it has forward's output and statistics. Threads
partition the KV heads, and also each head's query blocks if there are too few heads. With few
queries, as in decoding, the keys are split into chunks instead, and the chunks' outputs are merged.
"""

from libc.math cimport exp
from libcpp.algorithm cimport swap

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"
include "shared/vector_math.pxi"
include "shared/softmax_rows.pxi"
include "shared/philox.pxi"
include "gemm/prefetch.pxi"
include "gemm/micro_tile.pxi"
include "gemm/format_float.pxi"
include "gemm/blocking.pxi"
include "gemm/gemv_dot.pxi"
include "gemm/bfloat16_interface.pxi"
include "attention_blocks.pxi"
include "attention_gemv.pxi"
include "attention_gemm.pxi"
include "attention_probs.pxi"
include "attention_forward.pxi"
include "attention_dscores.pxi"
include "attention_grad.pxi"
include "attention_grad_splits.pxi"
include "attention_grad_waves.pxi"
include "attention_segments.pxi"


def attend(tuple operands, settings, positions, bfloat16_gemm):
    """Run forward if `operands`, which are in the order of `Operand`, end at Y, and else backward.

    Outputs have contiguous rows, and inputs any strides. In forward K and V may be float16, or
    uint16 that holds bfloat16. DBIAS is None or filled with zeros. In backward, no two segments may
    add to the same output element.
    """
    cdef Attention call
    cdef cnp.ndarray q = operands[<int>Q], cu_seqlens
    offset, window, cu_seqlens = <tuple>positions
    read_operands(&call, operands, settings, type(offset) is not int)
    call.window = 0 if window is None else window
    call.bfloat16_gemm = get_bfloat16_gemm(bfloat16_gemm)
    cdef uint64_t previous_mode = enable_ftz()
    try:
        if is_float64(q):
            run_segments(&call, operands, offset, cu_seqlens, 0.0)
        else:
            run_segments(&call, operands, offset, cu_seqlens, <float>0)
    finally:
        set_float_mode(previous_mode)
