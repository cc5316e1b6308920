"""A correct backend that computes in bfloat16 and int8, and subclasses with one bug each."""

import numpy as np

from backendops.backend.numpy_backend import NumpyBackend
from tests.plugins.wrong_backends import expect_failure, replace_silu


class LowPrecisionBackend(NumpyBackend):
    """A correct backend that always uses the lowest precision allowed. Subclasses add bugs."""

    precision = "float32"

    def _at_precision(self, precision):
        backend = type(self)()
        backend.precision = precision
        return backend

    def round_to_bfloat16(self, x):
        bits = x.view(np.uint32)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        return np.where(abs(x) < 2.0**-126, 0, nearest)

    def quantize_int8(self, x, axis):
        scale = np.maximum(abs(x).max(axis, keepdims=True) / 127, 2.0**-126)
        return np.rint(x / scale) * scale

    @np.errstate(all="ignore")
    def _addmm_batch(self, a, b, c, alpha, beta, out):
        if self.precision == "bfloat16":
            a, b = self.round_to_bfloat16(a), self.round_to_bfloat16(b)
        elif self.precision == "int8":
            a, b = self.quantize_int8(a, 1), self.quantize_int8(b, 0)
        super()._addmm_batch(a, b, c, alpha, beta, out)

    _gemm = _addmm_batch


@expect_failure("precision.bfloat16_gemm[nearly")
class TruncatesToBfloat16(LowPrecisionBackend):
    def round_to_bfloat16(self, x):
        return (x.view(np.uint32) & 0xFFFF0000).view(np.float32)


@expect_failure("precision.bfloat16_attention[huge")
class UsesFloat16(LowPrecisionBackend):
    def round_to_bfloat16(self, x):
        return x.astype(np.float16).astype(np.float32)


@expect_failure("precision.prepared_rows_are_independent[int8")
class QuantizesInputPerTensor(LowPrecisionBackend):
    def quantize_int8(self, x, axis):
        return super().quantize_int8(x, None)


@expect_failure("precision.activations[silu-")
class Int8PackedGemmLacksSilu(LowPrecisionBackend):
    def _packed_gemm(self, a, packed, c, alpha, beta, activation, out):
        if self.precision == "int8":
            activation = replace_silu(activation)
        super()._packed_gemm(a, packed, c, alpha, beta, activation, out)


@expect_failure("precision.bfloat16_attention_options")
class Bfloat16AttentionIgnoresOffset(LowPrecisionBackend):
    def _attention(self, q, k, v, settings, bias, offset):
        offset = 0 if self.precision == "bfloat16" else offset
        return super()._attention(q, k, v, settings, bias, offset)


@expect_failure("precision.bfloat16_attention_options")
class Bfloat16AttentionGradIgnoresBias(LowPrecisionBackend):
    def _attention_grad(self, dy, q, k, v, settings, bias, offset, dbias):
        bias = None if self.precision == "bfloat16" else bias
        return super()._attention_grad(dy, q, k, v, settings, bias, offset, dbias)


@expect_failure("prepared.pickle_is_bitwise_identical[int8-float32")
class QuantizationIsNotIdempotent(LowPrecisionBackend):
    def _pack(self, b):
        if self.precision != "int8":
            return super()._pack(b)
        scale = np.maximum(abs(b).max(axis=0) / 128, 2.0**-126)
        return np.rint(b / scale).clip(-127, 127) * scale


@expect_failure("prepared.pickle_is_bitwise_identical[bfloat16-float32")
class UnpackDropsLowBits(LowPrecisionBackend):
    def _pack(self, b):
        return self.round_to_bfloat16(b), b - self.round_to_bfloat16(b)

    def _unpack(self, packed, shape):
        return packed[0]

    def _packed_gemm(self, a, packed, c, alpha, beta, activation, out):
        NumpyBackend()._packed_gemm(a, sum(packed), c, alpha, beta, activation, out)


@expect_failure("precision.precision_does_not_persist")
class StaysInBfloat16(LowPrecisionBackend):
    def _at_precision(self, precision):
        self.precision = precision
        return self
