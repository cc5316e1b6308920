"""Random cases for each Backend method, paired with the conformance suite's float64 references."""

import random

import numpy as np

from backendops.backend import ACTIVATIONS, AdamSettings, DropoutMask
from backendops.testing import (
    activation,
    adam,
    attention,
    dropout,
    elementwise,
    embedding,
    kv_cache,
    layernorm,
    linear_cross_entropy,
    loss,
    lstm_cell,
    matmul,
    prepared,
    reduction,
    rotary,
    softmax,
    views,
)
from backendops.testing.context import make_case, register_caller


class Sampler(random.Random):
    """Samples shapes and values. `max_elements` is an approximate limit on an operand's size."""

    def __init__(self, seed, dtype, max_elements):
        super().__init__(seed)
        self.rng, self.dtype, self.max_elements = np.random.default_rng(seed), dtype, max_elements

    def sample_bool(self, p=0.5):
        return self.random() < p

    def sample_size(self, max_size):
        """Return a log-uniform length, often within 1 of a multiple of the SIMD width."""
        size = round(max(max_size, 1) ** self.random())
        if size > 8 and self.sample_bool():
            size = size // 8 * 8 + self.randint(-1, 1)
        return 0 if self.sample_bool(0.01) else size

    def sample_shape(self, min_ndim=0, max_ndim=4):
        sizes, remaining_elements = [], self.max_elements
        for remaining_axes in reversed(range(self.randint(min_ndim, max_ndim))):
            if remaining_axes:
                sizes.append(self.sample_size(remaining_elements))
            else:
                sizes.append(self.randint(remaining_elements // 4 + 1, remaining_elements + 1))
            remaining_elements //= max(sizes[-1], 1)
        self.shuffle(sizes)
        return tuple(sizes)

    def sample_broadcastable_shape(self, shape):
        """Return `shape` with probability 0.6, and otherwise a shape that broadcasts to it."""
        if self.sample_bool(0.6):
            return shape
        return tuple(
            1 if self.sample_bool(0.4) else n for n in shape[self.randint(0, len(shape)) :]
        )

    def normal(self, shape, std=1.0):
        return np.array(self.rng.normal(0, std, shape), self.dtype)

    def sample_broadcastable_arrays(self, names):
        shape = self.sample_shape()
        return {name: self.normal(self.sample_broadcastable_shape(shape)) for name in names}

    def sample_scalar(self):
        return self.choice([1.0, 1.0, 1.0, -0.7, -0.7, 2.5, 0.0])

    def sample_mask(self):
        p = self.choice([0.1, 0.5, 0.9, 1.0, self.random()])
        return DropoutMask(p, self.getrandbits(64), self.getrandbits(64))

    def sample_indices(self, shape, limit):
        return np.array(self.rng.integers(limit, size=shape), self.choice(["i4", "i8"]))

    def sample_axes(self, shape):
        return tuple(self.sample(range(-len(shape), 0), self.randint(0, len(shape))))

    def sample_gemm_sizes(self, max_batch_ndim):
        """Return `(batch_shape, M, K, N)` for a batched GEMM."""
        batch = tuple(self.sample_size(4) for _ in range(self.randint(0, max_batch_ndim)))
        max_size = self.choice(
            [self.max_elements**0.5, self.max_elements**0.5, self.max_elements / 8]
        )
        first = self.sample_size(max_size)
        second = self.sample_size(min(max_size, self.max_elements / max(first, 1)))
        third = self.sample_size(min(max_size, self.max_elements / max(first, second, 1)))
        sizes = [first, second, third]
        if self.sample_bool(0.2):
            sizes[2] = 1  # GEMV has separate code paths
        self.shuffle(sizes)
        return batch, *sizes


def _make_elementwise_sampler(reference, names, backward=False):
    def sample(sampler):
        operands = sampler.sample_broadcastable_arrays(names)
        if backward:
            operands["dy"] = sampler.normal(np.broadcast(*operands.values()).shape)
        return make_case(reference, **operands)

    return sample


def _sample_addmm_batch(sampler):
    batch, rows, inner, columns = sampler.sample_gemm_sizes(2)
    if sampler.sample_bool(0.15):  # enough tiny matrices to fill the SIMD lanes
        batch = *batch[:1], sampler.sample_size(70)
        rows, inner, columns = map(sampler.sample_size, (9, 9, 9))
    a = sampler.normal((*sampler.sample_broadcastable_shape(batch), rows, inner))
    b = sampler.normal((*sampler.sample_broadcastable_shape(batch), inner, columns))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)
    return make_case(matmul.addmm_batch, a=a, b=b, **_sample_addend(sampler, shape))


def _sample_addend(sampler, shape):
    c = None
    if sampler.sample_bool(0.7):
        c = sampler.normal(sampler.sample_broadcastable_shape(shape))
    return {"c": c, "alpha": sampler.sample_scalar(), "beta": sampler.sample_scalar()}


def _sample_gemm(sampler, reference=matmul.gemm):
    batch, rows, inner, columns = sampler.sample_gemm_sizes(1)
    a, b = sampler.normal((*batch, rows, inner)), sampler.normal((inner, columns), 0.3)
    trans_a, trans_b = sampler.sample_bool(), sampler.sample_bool()
    return make_case(
        reference,
        a=a.mT if trans_a else a,
        b=b.T if trans_b else b,
        trans_a=trans_a,
        trans_b=trans_b,
        activation=sampler.choice(ACTIVATIONS) if sampler.sample_bool() else None,
        **_sample_addend(sampler, (*batch, rows, columns)),
    )


def _sample_apply_gemm(sampler, backward=False):
    arguments = _sample_gemm(sampler).arguments
    forward = make_case(prepared.apply_gemm, x=arguments.pop("a"), **arguments)
    if not backward:
        return forward
    dy = sampler.normal(np.shape(forward.compute_expected()[0].value))
    return make_case(prepared.apply_gemm_grad, dy=dy, **forward.arguments)


def _sample_activate(sampler):
    x = sampler.normal(sampler.sample_shape(), sampler.choice([0.01, 1, 5]))
    return make_case(activation.activate, x=x, activation=sampler.choice(ACTIVATIONS))


def _sample_activate_grad(sampler):
    shape, name = sampler.sample_shape(), sampler.choice(ACTIVATIONS)
    dy, saved = sampler.normal(shape), sampler.normal(shape, 2)
    return make_case(activation.activate_grad, dy=dy, saved=saved, activation=name)


def _sample_dropout(sampler):
    shape = sampler.sample_shape()
    shared_axes = sampler.sample_axes(shape) if sampler.sample_bool() else ()
    return make_case(
        dropout.dropout,
        x=sampler.normal(shape),
        mask=sampler.sample_mask(),
        shared_axes=shared_axes,
    )


def _sample_glu(sampler, backward=False):
    *rows, width = shape = sampler.sample_shape(1)
    arguments = {
        "x": sampler.normal((*rows, 2 * width), 2),
        "activation": sampler.choice(ACTIVATIONS),
    }
    if backward:
        return make_case(activation.glu_grad, dy=sampler.normal(shape), **arguments)
    return make_case(activation.glu, **arguments)


def _sample_rotary(sampler):
    *rows, pairs = shape = sampler.sample_shape(1)
    cos, sin = (sampler.normal(sampler.sample_broadcastable_shape(shape)) for _ in range(2))
    x = sampler.normal((*rows, 2 * pairs))
    return make_case(rotary.rotary, x=x, cos=cos, sin=sin, interleaved=sampler.sample_bool())


def _sample_lstm_cell(sampler, backward=False):
    *rows, width = shape = sampler.sample_shape(1)
    arguments = {"gates": sampler.normal((*rows, 4 * width), 2), "cell": sampler.normal(shape)}
    if backward:
        dhidden, dcell = (
            sampler.normal(shape) if sampler.sample_bool(0.8) else None for _ in range(2)
        )
        return make_case(lstm_cell.lstm_cell_grad, dhidden=dhidden, dcell=dcell, **arguments)
    return make_case(lstm_cell.lstm_cell, **arguments)


def _make_norm_sampler(reference, with_sum=False, backward=False, has_beta=True):
    def sample(sampler):
        shape = sampler.sample_shape(1)
        arguments = {
            "x": sampler.normal(shape) + sampler.choice([0, 0, 100]),
            "residual": sampler.normal(sampler.sample_broadcastable_shape(shape))
            if sampler.sample_bool(0.7)
            else None,
            "gamma": sampler.normal(shape[-1:] if sampler.sample_bool() else (1, shape[-1])),
            "eps": sampler.choice([1e-5, 0.1]),
        }
        if with_sum:
            arguments["dropout"] = sampler.sample_mask() if sampler.sample_bool() else None
        if not backward:
            beta = {"beta": sampler.normal(shape[-1:])} if has_beta else {}
            return make_case(reference, **beta, **arguments)
        if with_sum:
            arguments |= {"dsum": sampler.normal(shape) if sampler.sample_bool() else None}
            arguments |= {"separate": sampler.sample_bool()}
        return make_case(reference, dy=sampler.normal(shape), **arguments)

    return sample


def _sample_softmax(sampler):
    x = sampler.normal(sampler.sample_shape(1), sampler.choice([1, 30]))
    return make_case(softmax.softmax, x=x, axis=sampler.choice([-1, sampler.randrange(x.ndim)]))


def _sample_softmax_grad(sampler):
    x, axis = _sample_softmax(sampler).arguments.values()
    y = softmax.softmax(x, axis).value.astype(x.dtype)
    return make_case(softmax.softmax_grad, dy=sampler.normal(x.shape), y=y, axis=axis)


def _sample_attention(sampler):
    batch, queries, keys, dim = sampler.sample_gemm_sizes(2)
    dims = max(min(dim, 200), 1), sampler.choice([min(dim, 200), sampler.sample_size(40)])
    is_packed = sampler.sample_bool(0.25)
    queries, keys = min(queries, 700), min(queries if is_packed else keys, 700)
    q = sampler.normal((*batch, queries, dims[0]))
    kv_batch = batch
    if batch and batch[-1] and sampler.sample_bool():  # grouped heads
        heads = sampler.choice([n for n in range(1, batch[-1] + 1) if batch[-1] % n == 0])
        kv_batch = (*batch[:-1], heads)
    k, v = (sampler.normal((*sampler.sample_broadcastable_shape(kv_batch), keys, n)) for n in dims)
    call = make_case(attention.attention, q=q, k=k, v=v)
    if sampler.sample_bool():
        offset = sampler.choice([0, keys - queries, sampler.sample_size(40) - 5])
        call = call.replace(causal=True, offset=min(offset, max(keys - queries, 0)))
        if sampler.sample_bool(0.3):
            call = call.replace(window=1 + sampler.sample_size(300))
        if batch and sampler.sample_bool(0.3):
            offsets = [sampler.randint(-2, max(keys - queries, 0)) for _ in range(batch[0])]
            call = call.replace(offset=offsets)
    if is_packed:
        boundaries = sorted(sampler.randint(0, keys) for _ in range(sampler.randint(0, 5)))
        call = call.replace(cu_seqlens=[0, *boundaries, keys], offset=None)
    if sampler.sample_bool():
        call = call.replace(
            bias=sampler.normal(sampler.sample_broadcastable_shape((*batch, queries, keys)))
        )
    if sampler.sample_bool():
        uniform = sampler.rng.random(sampler.sample_broadcastable_shape((*batch, queries, keys)))
        call = call.replace(mask=np.array(uniform < sampler.choice([0.05, 0.8])))
    return call.replace(
        scale=sampler.choice([None, -0.3]),
        dropout=sampler.sample_mask() if sampler.sample_bool() else None,
    )


def _run_attention_grad_with_stats(backend, dy, **arguments):
    y, stats = backend.attention(**arguments, return_stats=True)
    return backend.attention_grad(dy, **arguments, y=y, stats=stats)


@register_caller(_run_attention_grad_with_stats)
def attention_grad_with_stats(**arguments):
    return attention.attention_grad(**arguments)


def _sample_attention_grad(sampler):
    arguments = _sample_attention(sampler).arguments
    dy = sampler.normal(arguments["q"].shape[:-1] + arguments["v"].shape[-1:])
    reference = sampler.choice([attention.attention_grad, attention_grad_with_stats])
    return make_case(reference, dy=dy, **arguments)


def _sample_cross_entropy(sampler):
    *rows, classes = sampler.sample_shape(1, 3)
    classes = max(classes, 1)
    targets, ignore_index = sampler.sample_indices(rows, classes), sampler.choice([-100, 0])
    targets[sampler.rng.random(rows) < sampler.choice([0, 0.3])] = ignore_index
    return make_case(
        loss.cross_entropy,
        logits=sampler.normal((*rows, classes), sampler.choice([1, 30])),
        targets=targets,
        ignore_index=ignore_index,
        label_smoothing=sampler.choice([0.0, 0.1, 1.0]),
        reduction=sampler.choice(["mean", "sum", "none"]),
    )


def _sample_cross_entropy_grad(sampler):
    arguments = _sample_cross_entropy(sampler).arguments
    dloss = sampler.normal(arguments["targets"].shape if arguments["reduction"] == "none" else ())
    return make_case(loss.cross_entropy_grad, dloss=dloss, **arguments)


def _sample_embedding(sampler):
    *ids, width = sampler.sample_shape(1, 3)
    table = sampler.normal((sampler.randint(1, 9), width))
    return make_case(embedding.embedding, table=table, ids=sampler.sample_indices(ids, len(table)))


def _sample_embedding_grad(sampler):
    # Few repeats of each id: the error of a sum in the operands' type grows with its length.
    *ids, width = sampler.sample_shape(1, 3)
    ids, rows = [min(size, 30) for size in ids], sampler.randint(20, 60)
    dy = sampler.normal((*ids, width))
    return make_case(
        embedding.embedding_grad, dy=dy, ids=sampler.sample_indices(ids, rows), rows=rows
    )


def _sample_sum(sampler):
    x = sampler.normal(sampler.sample_shape(0, 5))
    axis = sampler.sample_axes(x.shape) if sampler.sample_bool(0.8) else None
    return make_case(
        reduction.sum, x=x, axis=axis, keepdims=sampler.sample_bool(), scale=sampler.sample_scalar()
    )


def _sample_concat(sampler):
    shape = sampler.sample_shape(1)
    axis = sampler.randrange(len(shape))
    shapes = [
        (*shape[:axis], sampler.sample_size(shape[axis]), *shape[axis + 1 :]) for _ in range(3)
    ]
    return make_case(
        views.concat, axis=axis, **{f"x{i}": sampler.normal(s) for i, s in enumerate(shapes)}
    )


def _call_adam_step_on_copies(backend, grad, step, settings, **state):
    param, mean, square = map(backend.copy, state.values())
    backend.adam_step([param], [grad], [mean], [square], [step], settings)
    return param, backend.copy(grad), mean, square


@register_caller(_call_adam_step_on_copies)
def adam_step(grad, step, settings, param, mean, square):
    norm = np.linalg.norm(grad.astype(float).ravel())
    return adam.compute_adam_step([param, grad, mean, square], step, settings, norm)


def _sample_write_kv_cache(sampler):
    batch, heads, length, dim = sampler.sample_shape(4, 4)
    spare_count = sampler.randint(0, 3)
    caches = {
        x: sampler.normal((batch, heads, length + spare_count, dim)) for x in ("keys", "values")
    }
    k, v = (sampler.normal((batch, heads, length, dim)) for _ in "kv")
    offset = [sampler.randint(0, spare_count) for _ in range(batch)]
    return make_case(kv_cache.write_kv_cache, **caches, k=k, v=v, offset=offset)


def _sample_adam_step(sampler):
    shape = sampler.sample_shape()
    state = {name: sampler.normal(shape) for name in ("grad", "param", "mean")}
    settings = AdamSettings(0.1, (0.8, 0.95), 1e-3, sampler.random(), sampler.choice([None, 2.0]))
    square = np.array(sampler.normal(shape) ** 2)
    return make_case(
        adam_step, **state, square=square, step=sampler.randint(1, 50), settings=settings
    )


def _sample_linear_cross_entropy(sampler, backward=False):
    sample_loss = _sample_cross_entropy_grad if backward else _sample_cross_entropy
    arguments = sample_loss(sampler).arguments
    *rows, classes = arguments.pop("logits").shape
    width = sampler.sample_size(20)
    arguments["x"] = sampler.normal((*rows, width))
    arguments["weight"] = sampler.normal((classes, width))
    arguments["bias"] = sampler.normal((classes,)) if sampler.sample_bool() else None
    if not backward:
        return make_case(linear_cross_entropy.linear_cross_entropy, **arguments)
    flags = {"weight_grad": sampler.sample_bool(), "bias_grad": sampler.sample_bool(0.3)}
    return make_case(linear_cross_entropy.linear_cross_entropy_grad, **arguments, **flags)


CASE_SAMPLERS_WITH_OUT = {
    "add": _make_elementwise_sampler(elementwise.add, "ab"),
    "mul": _make_elementwise_sampler(elementwise.mul, "ab"),
    "divide": _make_elementwise_sampler(elementwise.divide, "ab"),
    "mul_mul_add": _make_elementwise_sampler(elementwise.mul_mul_add, "abcd"),
    "addmm_batch": _sample_addmm_batch,
    "gemm": _sample_gemm,
    "prepare_gemm": lambda sampler: _sample_gemm(sampler, prepared.prepare_gemm),
    "apply_gemm": _sample_apply_gemm,
    "apply_gemm_grad": lambda sampler: _sample_apply_gemm(sampler, backward=True),
    "activate": _sample_activate,
    "activate_grad": _sample_activate_grad,
    "dropout": _sample_dropout,
    "add_layernorm": _make_norm_sampler(layernorm.add_layernorm),
    "add_layernorm_sum": _make_norm_sampler(layernorm.add_layernorm_sum, with_sum=True),
    "add_rmsnorm_sum": _make_norm_sampler(layernorm.add_rmsnorm_sum, with_sum=True, has_beta=False),
    "glu": _sample_glu,
    "glu_grad": lambda sampler: _sample_glu(sampler, backward=True),
    "rotary": _sample_rotary,
    "softmax": _sample_softmax,
    "softmax_grad": _sample_softmax_grad,
    "cross_entropy_grad": _sample_cross_entropy_grad,
    "embedding": _sample_embedding,
}
CASE_SAMPLERS = CASE_SAMPLERS_WITH_OUT | {
    "mul_grad": _make_elementwise_sampler(elementwise.mul_grad, "ab", backward=True),
    "mul_mul_add_grad": _make_elementwise_sampler(
        elementwise.mul_mul_add_grad, "abcd", backward=True
    ),
    "add_layernorm_grad": _make_norm_sampler(layernorm.add_layernorm_grad, backward=True),
    "add_layernorm_sum_grad": _make_norm_sampler(
        layernorm.add_layernorm_sum_grad, with_sum=True, backward=True
    ),
    "add_rmsnorm_sum_grad": _make_norm_sampler(
        layernorm.add_rmsnorm_sum_grad, with_sum=True, backward=True
    ),
    "lstm_cell": _sample_lstm_cell,
    "lstm_cell_grad": lambda sampler: _sample_lstm_cell(sampler, backward=True),
    "attention": _sample_attention,
    "attention_grad": _sample_attention_grad,
    "cross_entropy": _sample_cross_entropy,
    "linear_cross_entropy": _sample_linear_cross_entropy,
    "linear_cross_entropy_grad": lambda sampler: _sample_linear_cross_entropy(sampler, True),
    "write_kv_cache": _sample_write_kv_cache,
    "embedding_grad": _sample_embedding_grad,
    "sum": _sample_sum,
    "copy": lambda sampler: make_case(views.copy, x=sampler.normal(sampler.sample_shape(0, 5))),
    "concat": _sample_concat,
    "adam_step": _sample_adam_step,
}
