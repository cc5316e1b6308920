# GEMV on a prepacked B that streams from memory, for one or two rows.
#
# A hardware prefetcher runs a fixed distance ahead of each sequential stream, so one stream cannot
# saturate a core's bandwidth. This loop reads the two halves of B's micro-panels together.
#
# Each format also defines these:
#
#   CAN_INTERLEAVE                 whether this build has the following function
#   run_interleaved_micro_kernel   `run_micro_kernel` on two micro-panels, `stream_stride` apart.
#                                  The second one's accumulators follow the first one's.
#
# Needs: common.pxi, vector_math.pxi, prefetch.pxi, micro_tile.pxi, blocking.pxi, partition.pxi,
# format_float.pxi, format_bfloat16.pxi or int8_subgroups.pxi

cdef enum:
    STREAM_PREFETCH_BYTES = 768  # the prefetch distance in each stream


cdef inline bint should_interleave(const GemmArgs* args, floating type_tag) noexcept:
    return (
        CAN_INTERLEAVE and args.gemm.b_panel_stride and args.batch.size == 1 and args.gemm.m <= 2
        and args.gemm.n >= 8 * NR_VECTORS * lanes(type_tag)
    )


cdef void run_interleaved_gemv(const Gemm* gemm, floating type_tag) noexcept nogil:
    """A must need no more packing. Each branch inlines the micro-kernel with a constant M."""
    if gemm.m == 1:
        compute_interleaved_tiles(gemm, 1, type_tag)
    else:
        compute_interleaved_tiles(gemm, 2, type_tag)
    activate_block(gemm.activation, gemm.out, gemm.out, gemm.m, gemm.n, type_tag)


cdef inline void compute_interleaved_tiles(
    const Gemm* gemm, int rows, floating type_tag
) noexcept nogil:
    cdef Vec[floating] acc[4 * 4]
    cdef Vec[floating] spilled[4 * 4]
    cdef Py_ssize_t nr = NR_VECTORS * lanes(type_tag), half_n = ceil_div(gemm.n, 2 * nr) * nr
    cdef Py_ssize_t col, stream_stride, i
    cdef const floating* b
    cdef TileRow tile
    init_tile_row(&tile, gemm, <floating*>NULL)
    tile.c = make_c_contiguous(gemm, type_tag)
    for col in steps(0, half_n, nr):
        b = <floating*>gemm.b.data + col // nr * gemm.b_panel_stride
        # A micro-panel without a partner is computed twice.
        stream_stride = half_n // nr * gemm.b_panel_stride if col + half_n < gemm.n else 0
        tile.prefetcher = make_prefetcher(
            <char*>b + STREAM_PREFETCH_BYTES, stream_stride * sizeof(floating),
            nr * sizeof(floating), 1
        )
        run_interleaved_micro_kernel(&acc[0], &tile, b, stream_stride, rows)
        for i in range(2 * rows * NR_VECTORS):
            spilled[i] = acc[i]
        run_edge_epilogue(&tile, &spilled[0], rows, col, gemm.n - col, type_tag)
        if stream_stride:
            run_edge_epilogue(
                &tile, &spilled[rows * NR_VECTORS], rows, col + half_n, gemm.n - col - half_n,
                type_tag
            )
