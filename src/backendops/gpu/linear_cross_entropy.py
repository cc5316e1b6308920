"""A linear layer fused with cross-entropy, on large blocks of rows.

Ignored rows are computed with the others. Removing them would need a synchronization, or shapes
that depend on the targets, and a CUDA graph allows neither.
"""

from ..backend import Array, PreparedGemm
from ..backend.linear_cross_entropy import get_weight_shape
from ..backend.operands import as_rows
from . import kernels
from .dtypes import FLOAT32
from .layout import ceil_div
from .matmul import Matmul, run_gemm, to_bfloat16

_MAX_BLOCK_ELEMENTS = 1 << 27  # 512 MiB of float32 logits: 2,560 rows of GPT-2's vocabulary
_ROW_ALIGNMENT = 128  # the height of cuBLAS's tiles
_MIN_BFLOAT16_MULTIPLY_ADDS = 1 << 30  # amortizes the launches of the conversions


class LinearCrossEntropy(Matmul):
    def _linear_cross_entropy_all_rows(
        self,
        x: Array,
        weight: Array | PreparedGemm,
        bias: Array | None,
        targets: Array,
        ignore_index: int,
        smoothing: float,
        precision: str,
        dlosses: Array | None,
        dx: Array | None,
        dweight: Array | None,
        dbias: Array | None,
    ) -> Array:
        row_count, dtype, (class_count, _) = len(x), x.dtype, get_weight_shape(self, weight)
        if not class_count:  # so every row is ignored
            if dx is not None:
                dx.fill(0)
            return self.zeros((row_count,), dtype)
        if dweight is not None and x.size:
            x = _zero_ignored_rows(self, x, targets, ignore_index)
        is_array = not isinstance(weight, PreparedGemm)
        converts = is_array and _is_bfloat16_profitable(self, x, class_count, precision)
        if converts:  # once for all blocks, and for the three GEMMs of each
            x, weight = to_bfloat16(self, x), to_bfloat16(self, weight)

        def multiply(a: Array, b: Array, c: Array | None, out: Array) -> None:
            if converts:
                run_gemm(self, a, b, c, 1.0, 1.0, None, out)
            else:
                self.gemm(a, b, c, precision=precision, out=out)

        block_rows = _choose_block_rows(row_count, class_count)
        # cuBLASLt's fast kernels need aligned rows, which 50,257 classes would not have.
        padding = -class_count % FLOAT32.vector_width if converts else 0
        buffer, losses = self.empty((block_rows, class_count + padding), dtype), []
        for start in range(0, row_count, block_rows):
            rows = slice(start, start + block_rows)
            logits = buffer[: row_count - start, :class_count]
            if isinstance(weight, PreparedGemm):
                weight(x[rows], out=logits)
                if bias is not None:
                    self.add(logits, bias, out=logits)
            else:
                multiply(x[rows], weight.T, bias, logits)
            block_losses, stats = self._cross_entropy(
                logits, targets[rows], ignore_index, smoothing
            )
            losses.append(block_losses)
            if dlosses is None:
                continue
            dlogits = logits
            self._cross_entropy_grad(
                dlosses[rows], 1.0, logits, targets[rows], stats, ignore_index, smoothing, dlogits
            )
            if dbias is not None and start:
                self.accumulate(dbias, self.sum(dlogits, 0))
            elif dbias is not None:
                self._copy(self.sum(dlogits, 0), dbias)
            if converts:
                dlogits = to_bfloat16(self, dlogits)
            if dx is not None and isinstance(weight, PreparedGemm):
                self.apply_gemm_grad(dlogits, weight, out=dx[rows])
            elif dx is not None:
                multiply(dlogits, weight, None, dx[rows])
            if dweight is not None:
                multiply(dlogits.T, x[rows], dweight if start else None, dweight)
        return self.concat(losses) if len(losses) > 1 else losses[0]


def _choose_block_rows(row_count: int, class_count: int) -> int:
    """Return the height of the fewest equal blocks within _MAX_BLOCK_ELEMENTS, in full tiles."""
    tile_count = ceil_div(row_count, _ROW_ALIGNMENT)
    max_tiles = max(_MAX_BLOCK_ELEMENTS // (class_count * _ROW_ALIGNMENT), 1)
    return min(ceil_div(tile_count, ceil_div(tile_count, max_tiles)) * _ROW_ALIGNMENT, row_count)


def _is_bfloat16_profitable(backend: Matmul, x: Array, class_count: int, precision: str) -> bool:
    return (
        precision == "bfloat16"
        and x.dtype == FLOAT32.storage
        and x.size * class_count >= _MIN_BFLOAT16_MULTIPLY_ADDS
        and backend.cuda.supports_bfloat16(backend.cuda.get_device())
    )


def _zero_ignored_rows(backend: Matmul, x: Array, targets: Array, ignore_index: int) -> Array:
    out = backend.empty(x.shape, x.dtype)
    matrices = out, as_rows(backend, x)
    backend.launcher.launch_matrix(kernels.ZERO_IGNORED_ROWS, matrices, targets, ignore_index)
    return out
