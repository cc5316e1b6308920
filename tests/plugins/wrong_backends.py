"""Backends with one deliberate bug each, which the conformance suite must detect."""

import numpy as np

from backendops.backend import DropoutMask
from backendops.backend.numpy_backend import NumpyBackend

FAILING_CHECK_PREFIXES = {}
"""Maps each backend class to the name prefix of the checks that must detect its bug."""


def expect_failure(check_prefix):
    def register(backend):
        FAILING_CHECK_PREFIXES[backend] = check_prefix
        return backend

    return register


@expect_failure("layernorm.finite_differences")
class GammaOutsideTheMeans(NumpyBackend):
    def _add_layernorm_grad(self, dy, x, residual, gamma, stats):
        dx, dgamma, dbeta = super()._add_layernorm_grad(dy, x, residual, gamma * 0 + 1, stats)
        return dx * gamma, dgamma, dbeta


@expect_failure("matmul.zero_alpha_and_beta")
class ReadsCAtBetaZero(NumpyBackend):
    def addmm_batch(self, a, b, c=None, *, alpha=1.0, beta=1.0, out=None):
        zero_times_c = 0 * c if c is not None and beta == 0 else 0
        result = super().addmm_batch(a, b, c, alpha=alpha, beta=beta, out=out)
        result += zero_times_c
        return result


@expect_failure("matmul.gemm.out_layouts")
class ScalesOutByZero(NumpyBackend):
    def _gemm(self, a, b, c, alpha, beta, out):
        out[...] = 0 * out + alpha * a @ b + (0 if c is None else beta * c)


@expect_failure("elementwise.mul.out_layouts")
class AddsIntoOut(NumpyBackend):
    def empty(self, shape, dtype):
        return np.zeros(shape, dtype)

    def _mul(self, a, b, out):
        out += a * b


@expect_failure("elementwise.mul_mul_add.overlap")
class WritesOutBeforeReading(NumpyBackend):
    def _mul_mul_add(self, a, b, c, d, out):
        np.multiply(a, b, out=out)
        out += c * d


@expect_failure("elementwise.mul.input_layouts")
class IgnoresStrides(NumpyBackend):
    def _mul(self, a, b, out):
        super()._mul(a.ravel("K").reshape(a.shape), b, out)


@expect_failure("elementwise.mul.out_layouts")
class StoresPastTheEndOfOut(NumpyBackend):
    def _mul(self, a, b, out):
        super()._mul(a, b, out)
        if out.base is not None and out.size % 4:  # only if the overrun stays in the buffer
            np.lib.stride_tricks.as_strided(out.ravel(), (out.size + 1,))[-1] = 0


@expect_failure("layernorm.add_layernorm.widths")
class AddsIntoX(NumpyBackend):
    def _add_layernorm(self, x, residual, gamma, beta, eps, out):
        x += residual
        return super()._add_layernorm(x, None, gamma, beta, eps, out)


@expect_failure("layernorm.add_layernorm.widths")
class TruncatesRowsAt1024(NumpyBackend):
    def _add_layernorm(self, x, residual, gamma, beta, eps, out):
        stats = super()._add_layernorm(x, residual, gamma, beta, eps, out)
        out[:, 1024:] = 0
        return stats


@expect_failure("layernorm.large_mean")
class VarianceFromSquares(NumpyBackend):
    def _add_layernorm(self, x, residual, gamma, beta, eps, out):
        s = x if residual is None else x + residual
        mean = s.mean(axis=1, keepdims=True)
        scale = 1 / np.sqrt((s * s).mean(axis=1, keepdims=True) - mean * mean + eps)
        out[...] = (s - mean) * scale * gamma + beta
        return np.hstack([mean, scale]).astype(np.float64)


@expect_failure("layernorm.add_layernorm.results_are_not_aliased")
class ReusesStatsBuffer(NumpyBackend):
    def _add_layernorm(self, x, residual, gamma, beta, eps, out):
        stats = vars(self).setdefault(f"stats{len(x)}", np.empty((len(x), 2)))
        stats[...] = super()._add_layernorm(x, residual, gamma, beta, eps, out)
        return stats


@expect_failure("layernorm.long_parameter_sums")
class SumsSequentiallyInFloat32(NumpyBackend):
    def _add_layernorm_grad(self, dy, x, residual, gamma, stats):
        dx, dgamma, _ = super()._add_layernorm_grad(dy, x, residual, gamma, stats)
        return dx, dgamma, dy.cumsum(axis=0)[-1]


@expect_failure("matmul.small_sizes[float32]")
class TensorFloat32(NumpyBackend):
    def _gemm(self, a, b, c, alpha, beta, out):
        super()._gemm(a.astype(np.float16).astype(a.dtype), b, c, alpha, beta, out)


@expect_failure("matmul.gemm.widths[float64]")
class AlphaInFloat32(NumpyBackend):
    def _gemm(self, a, b, c, alpha, beta, out):
        super()._gemm(a, b, c, float(np.float32(alpha)), beta, out)


@expect_failure("matmul.batch_past_grid_limit")
class StopsAtTheGridLimit(NumpyBackend):
    def _addmm_batch(self, a, b, c, alpha, beta, out):
        super()._addmm_batch(a, b, c, alpha, beta, out)
        out[65535:] = 0


@expect_failure("prepared.copies_operands")
class AliasesCallerWeights(NumpyBackend):
    def _pack(self, b):
        return b


@expect_failure("activation.full_range[gelu-")
class ApproximatesExactGelu(NumpyBackend):
    def _activate(self, x, activation, out):
        super()._activate(x, "gelu_tanh" if activation == "gelu" else activation, out)


@expect_failure("activation.full_range[tanh-")
class ComputesTanhFromExp(NumpyBackend):
    def _activate(self, x, activation, out):
        out[...] = 1 - 2 / (np.exp(2 * x.clip(-30, 30)) + 1)


@expect_failure("activation.nan_propagation[relu-")
class ReluDropsNan(NumpyBackend):
    def _activate(self, x, activation, out):
        np.fmax(x, 0, out=out)


def replace_silu(activation):
    """Dispatch as a kernel does whose final `else` branch is GELU."""
    return "gelu" if activation == "silu" else activation


@expect_failure("activation.full_range[silu-")
class ActivateLacksSilu(NumpyBackend):
    def _activate(self, x, activation, out):
        super()._activate(x, replace_silu(activation), out)


@expect_failure("activation.full_range[silu-")
class ActivateGradLacksSilu(NumpyBackend):
    def _activate_grad(self, dy, saved, activation, out):
        super()._activate_grad(dy, saved, replace_silu(activation), out)


@expect_failure("matmul.activations[silu-")
class GemmActivateLacksSilu(NumpyBackend):
    def _gemm_activate(self, a, b, c, alpha, beta, activation, out):
        super()._gemm_activate(a, b, c, alpha, beta, replace_silu(activation), out)


@expect_failure("prepared.small_sizes")
class PackedGemmLacksSilu(NumpyBackend):
    def _packed_gemm(self, a, packed, c, alpha, beta, activation, out):
        super()._packed_gemm(a, packed, c, alpha, beta, replace_silu(activation), out)


@expect_failure("dropout.seeds_and_offsets")
class SeedOf32Bits(NumpyBackend):
    def _dropout(self, x, mask, out):
        super()._dropout(x, DropoutMask(mask.p, mask.seed % 2**32, mask.offset), out)


@expect_failure("dropout.known_answers")
class DropoutThresholdOffByOne(NumpyBackend):
    def _dropout(self, x, mask, out):
        shifted_mask = DropoutMask(mask.p, mask.seed, mask.offset)
        shifted_mask.threshold += 1
        super()._dropout(x, shifted_mask, out)


@expect_failure("softmax.extreme_values")
class MaximumStartsAtZero(NumpyBackend):
    def _softmax(self, x, out):
        exponentials = np.exp(x - x.max(axis=1, keepdims=True, initial=0))
        out[...] = exponentials / exponentials.sum(axis=1, keepdims=True)


@expect_failure("attention.fully_masked_query")
class MasksWithALargeNumber(NumpyBackend):
    def _masked_softmax(self, scores, mask, causal):
        np.copyto(scores, -1e9, where=~mask)
        super()._masked_softmax(scores, None, causal)


@expect_failure("attention.non_finite_masked_keys")
class MultipliesMaskedValuesByZero(NumpyBackend):
    def _weighted_sum(self, weights, values, alpha, out):
        self._addmm_batch(weights, values, None, alpha, 0.0, out)


@expect_failure("attention.grouped_heads")
class MapsKVHeadsRoundRobin(NumpyBackend):
    def _attention(self, q, k, v, settings, bias, offset):
        heads = np.arange(q.shape[-3]) % k.shape[-3]
        return super()._attention(
            q, k[..., heads, :, :], v[..., heads, :, :], settings, bias, offset
        )


@expect_failure("attention.grouped_heads")
class GradReadsFirstKVHeadOnly(NumpyBackend):
    def _attention_grad(self, dy, q, k, v, settings, bias, offset, dbias):
        k, v = (np.broadcast_to(x[..., :1, :, :], x.shape) for x in (k, v))
        return super()._attention_grad(dy, q, k, v, settings, bias, offset, dbias)


@expect_failure("attention.bias_shapes")
class IgnoresBias(NumpyBackend):
    def _attention(self, q, k, v, settings, bias, offset):
        return super()._attention(q, k, v, settings, None, offset)


@expect_failure("attention.bias_shapes")
class GradIgnoresBias(NumpyBackend):
    def _attention_grad(self, dy, q, k, v, settings, bias, offset, dbias):
        return super()._attention_grad(dy, q, k, v, settings, None, offset, dbias)


@expect_failure("attention.bias_shapes")
class GradIgnoresDbias(NumpyBackend):
    def _attention_grad(self, dy, q, k, v, settings, bias, offset, dbias):
        return super()._attention_grad(dy, q, k, v, settings, bias, offset, None)


@expect_failure("attention.offsets")
class IgnoresOffset(NumpyBackend):
    def _attention(self, q, k, v, settings, bias, offset):
        return super()._attention(q, k, v, settings, bias, 0)


@expect_failure("attention.offsets")
class GradIgnoresOffset(NumpyBackend):
    def _attention_grad(self, dy, q, k, v, settings, bias, offset, dbias):
        return super()._attention_grad(dy, q, k, v, settings, bias, 0, dbias)


@expect_failure("attention.non_finite_masked_keys[k")
class PropagatesNanFromMaskedKeys(NumpyBackend):
    def _attention(self, q, k, v, settings, bias, offset):
        return super()._attention(q, k, v, settings, bias, offset) + 0 * k.sum()


@expect_failure("attention.non_finite_masked_keys[k")
class GradPropagatesNanFromMaskedKeys(NumpyBackend):
    def _attention_grad(self, dy, q, k, v, settings, bias, offset, dbias):
        dq, dk, dv = super()._attention_grad(dy, q, k, v, settings, bias, offset, dbias)
        return dq + 0 * k.sum(), dk, dv


@expect_failure("attention.offset_out_of_range")
class ClampsOffset(NumpyBackend):
    def attention(self, q, k, v, *, offset, **options):
        offset = min(offset, k.shape[-2] - q.shape[-2])
        return super().attention(q, k, v, offset=offset, **options)


@expect_failure("attention.offset_out_of_range")
class GradClampsOffset(NumpyBackend):
    def attention_grad(self, dy, q, k, v, *, offset, **options):
        offset = min(offset, k.shape[-2] - q.shape[-2])
        return super().attention_grad(dy, q, k, v, offset=offset, **options)


@expect_failure("attention.backward_memory_is_bounded")
class GradStoresPartialSumsPerQueryBlock(NumpyBackend):
    def _attention_grad(self, dy, q, k, v, settings, bias, offset, dbias):
        partial_grads = []
        for start in range(0, q.shape[-2], 64):
            rows = np.s_[..., start : start + 64, :]
            operands = dy[rows], q[rows], k, v, settings, bias, offset + start, dbias
            partial_grads.append(super()._attention_grad(*operands))
        dq, dk, dv = zip(*partial_grads, strict=True)
        return np.concatenate(dq, axis=-2), sum(dk), sum(dv)


@expect_failure("lstm.unequal_lengths")
class OverwritesTheCellGradientFirst(NumpyBackend):
    def _lstm_cell_grad(self, dhidden, dcell, gates, cell, dgates, dprevious_cell):
        dprevious_cell.fill(0)
        super()._lstm_cell_grad(dhidden, dcell, gates, cell, dgates, dprevious_cell)


@expect_failure("loss.ignored_rows")
class SmoothsIgnoredRows(NumpyBackend):
    def _cross_entropy(self, logits, targets, ignore_index, smoothing):
        losses, stats = super()._cross_entropy(logits, targets, ignore_index, smoothing)
        return losses + (targets == ignore_index) * stats[:, 1] * smoothing, stats


@expect_failure("linear_cross_entropy.every_option")
class OmitsSmoothingInTheFusedLoss(NumpyBackend):
    def _linear_cross_entropy(self, x, weight, bias, targets, smoothing, *arguments):
        return super()._linear_cross_entropy(x, weight, bias, targets, 0.0, *arguments)


@expect_failure("embedding.repeated_ids")
class LosesRepeatedIds(NumpyBackend):
    def _embedding_grad(self, dy, ids, total):
        total[ids] += dy


@expect_failure("reduction.sum_to.large")
class SumsNondeterministically(NumpyBackend):
    rng = np.random.default_rng(0)

    def _sum(self, x, scale, out):
        out[...] = scale * self.rng.permutation(x, axis=1).sum(axis=1)


@expect_failure("adam.hyperparameters")
class ScalesSmallGradientsUp(NumpyBackend):
    def _clip_factor(self, grads, max_norm):
        return max_norm / np.sqrt(sum(np.square(grad).sum() for grad in grads))


@expect_failure("embedding.errors")
class WrapsNegativeIds(NumpyBackend):
    def embedding(self, table, ids, **options):
        return super().embedding(table, np.abs(ids), **options)


@expect_failure("matmul.leading_dimension_past_32_bits")
class LeadingDimensionOf32Bits(NumpyBackend):
    def _gemm(self, a, b, c, alpha, beta, out):
        strides = [stride % (2**32 * a.itemsize) for stride in a.strides]
        super()._gemm(np.lib.stride_tricks.as_strided(a, strides=strides), b, c, alpha, beta, out)


@expect_failure("elementwise.mul.stride_of_2_to_the_31")
class OffsetsOf32Bits(NumpyBackend):
    def _mul(self, a, b, out):
        rows = np.arange(len(a))
        super()._mul(a[np.where(rows * a.strides[0] < 2**32 * a.itemsize, rows, 0)], b, out)


@expect_failure("matmul.long_inner_axis")
class ActivatesEachKBlock(NumpyBackend):
    def _gemm_activate(self, a, b, c, alpha, beta, activation, out):
        for start in range(0, len(b), 4096):
            k_block = slice(start, start + 4096)
            super()._gemm_activate(a[:, k_block], b[k_block], c, alpha, beta, activation, out)
            c, beta = out, 1.0


@expect_failure("graph.no_memory_leak")
class LeaksOperandsInReferenceCycle(NumpyBackend):
    def _add_layernorm(self, x, residual, gamma, beta, eps, out):
        cycle = [x, residual]
        cycle.append(cycle)
        return super()._add_layernorm(x, residual, gamma, beta, eps, out)


@expect_failure("layernorm.constant_row")
class MeanInOnePass(NumpyBackend):
    def _add_layernorm(self, x, residual, gamma, beta, eps, out):
        s = x if residual is None else x + residual
        mean = s.mean(axis=1, keepdims=True)
        scale = 1 / np.sqrt(((s - mean) ** 2).mean(axis=1, keepdims=True) + eps)
        out[...] = (s - mean) * scale * gamma + beta
        return np.hstack([mean, scale]).astype(np.float64)
