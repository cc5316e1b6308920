# A batch of GEMMs that each fit in L1, where the blocking loops would cost as much as the FMAs.
#
# Needs: common.pxi, axes.pxi, prefetch.pxi, micro_tile.pxi, format_float.pxi, blocking.pxi,
# partition.pxi

from libc.stdint cimport uintptr_t

cdef enum:
    MAX_TINY_B_SIZE = 1024  # in elements


cdef inline bint is_single_block(const Gemm* gemm, floating type_tag) noexcept nogil:
    cdef Py_ssize_t l1_size = processor.l1_cache_bytes // sizeof(floating)
    return (
        max(gemm.m, gemm.n) * gemm.k <= l1_size // 2 and gemm.k <= KC and not gemm.b_panel_stride
        and gemm.activation == IDENTITY
        and (not gemm.c.data or gemm.c.col_stride == 1 or gemm.n == 1)
    )


cdef inline bint is_faster_than_gemv(const Gemm* gemm) noexcept nogil:
    """A GEMV's setup takes longer than a tiny B's micro-tiles, unless most of their lanes idle."""
    cdef bint is_tiny = max(gemm.n, 16) * gemm.k <= MAX_TINY_B_SIZE
    return is_tiny and gemm.n > 2 and (gemm.m <= gemm.n or gemm.b.col_stride == 1)


cdef void compute_small_gemms(
    const void* context, const WorkChunk* chunk, floating type_tag
) noexcept nogil:
    """An item is one GEMM. `args.batch` has at least one axis."""
    cdef const GemmArgs* args = <const GemmArgs*>context
    cdef floating* scratch = <floating*>get_thread_scratch(args.scratch, chunk)
    cdef const Axis* inner_axis = &args.batch.dims[0]
    cdef Gemm gemm = args.gemm
    cdef Py_ssize_t max_rows = get_max_tile_rows(gemm.n, type_tag), remaining_rows, rows
    cdef Py_ssize_t tile_count = ceil_div(gemm.m, max_rows)
    tile_count *= ceil_div(gemm.n, NR_VECTORS * lanes(type_tag))
    cdef Prefetcher prefetcher = make_block_prefetcher(gemm.b, gemm.k, gemm.n, tile_count, type_tag)
    cdef Py_ssize_t padding = round_up(gemm.n, lanes(type_tag)) - gemm.n
    # Rows are stored in order, so all but the chunk's last items can end them with a full vector.
    cdef Py_ssize_t overrun_stop = chunk.start
    if args.can_overrun_rows:
        overrun_stop = chunk.stop - ceil_div(padding, gemm.m * gemm.n)
    cdef uintptr_t unpacked_b_stop = get_unpacked_b_stop(args, padding, type_tag)
    cdef TileRow tile
    init_tile_row(&tile, &gemm, scratch)
    tile.prefetches_out = False
    cdef Py_ssize_t start = chunk.start, count, item
    cdef Cursor cursor
    seek(&cursor, &args.batch, start)
    while start < chunk.stop:
        count = min(chunk.stop - start, inner_axis.length - cursor.index[0])
        select_batch_item(&gemm, &args.gemm, &cursor, type_tag)
        for item in range(start, start + count):
            set_tile_operands(&tile, &gemm, <uintptr_t>gemm.b.data >= unpacked_b_stop, scratch)
            tile.overruns_rows = item < overrun_stop
            gemm.a.data = <floating*>gemm.a.data + inner_axis.strides[0]
            gemm.b.data = <floating*>gemm.b.data + inner_axis.strides[1]
            gemm.c = offset_matrix(gemm.c, inner_axis.strides[2], type_tag)
            gemm.out.data = <floating*>gemm.out.data + inner_axis.strides[3]
            tile.prefetcher = prefetcher
            tile.prefetcher.address = <char*>gemm.b.data  # the next item's
            remaining_rows = gemm.m
            while remaining_rows:
                rows = choose_tile_rows(remaining_rows, max_rows)
                compute_tile_row(&tile, rows, type_tag)
                remaining_rows -= rows
        advance_by(&cursor, &args.batch, count)
        start += count


cdef inline uintptr_t get_unpacked_b_stop(
    const GemmArgs* args, Py_ssize_t padding, floating type_tag
) noexcept nogil:
    """Return the address below which an item's b is read in place.

    The micro-kernel loads full vectors, so b's array must have `padding` elements after each row.
    """
    cdef const Gemm* gemm = &args.gemm
    cdef Py_ssize_t extent = (gemm.k - 1) * gemm.b.row_stride + gemm.n + padding
    if gemm.b.col_stride != 1 or labs(gemm.b.row_stride) > 4 * gemm.n:
        return 0
    if not padding:
        return <uintptr_t>-1
    if not args.contiguous_b_size or extent > args.contiguous_b_size:
        return 0
    return <uintptr_t>(<floating*>gemm.b.data + (args.contiguous_b_size - extent)) + 1


cdef inline void set_tile_operands(
    TileRow* tile, const Gemm* gemm, bint packs_b, floating* scratch
) noexcept nogil:
    cdef Py_ssize_t nr = NR_VECTORS * lanes(<floating>0)
    tile.a.data, tile.c.data, tile.out.data = gemm.a.data, gemm.c.data, gemm.out.data
    if packs_b:
        pack_b(gemm.b, scratch, gemm.k, gemm.n)
        tile.b.data, tile.b.row_stride = scratch, get_panel_width(gemm.n, <floating>0)
        tile.b_panel_stride = gemm.k * nr
    else:
        tile.b.data, tile.b.row_stride = gemm.b.data, gemm.b.row_stride
        tile.b_panel_stride = nr
    tile.edge_b.data = <floating*>tile.b.data + gemm.n // nr * tile.b_panel_stride
    tile.edge_b.row_stride = tile.b.row_stride
