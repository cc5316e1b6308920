"""Dropout."""

include "shared/common.pxi"
include "shared/axes.pxi"
include "shared/copying.pxi"
include "shared/elementwise.pxi"
include "shared/philox.pxi"


def dropout(x, mask, out):
    cdef DropoutState state = read_dropout_state(mask)
    run_elementwise(dropout_tile[float], dropout_tile[double], (x, out), 1, &state, HEAVY_PASSES)


cdef void dropout_tile(const Tile* tile, floating type_tag) noexcept nogil:
    cdef Matrix x = tile.operands[0], y = tile.operands[1]
    if not x.col_stride:
        copy_block(x, y, tile.rows, tile.cols, False, type_tag)
        x = y
    apply_dropout_to_rows(
        <const DropoutState*>tile.settings, tile.flat_index, tile.flat_row_stride, x, y, tile.rows,
        tile.cols, tile.streaming, type_tag
    )
