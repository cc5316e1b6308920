"""A call of each function in `backendops.torch`, beside its formula in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import backendops.torch as bt
from backendops.backend.numpy_backend import NumpyBackend
from backendops.cpu.backend import CpuBackend

ACTIVATIONS = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
TARGETS = torch.tensor([[1, -100, 6], [0, 3, -100]])
MASK = torch.tensor([[1, 1, 0, 1, 1], [1, 0, 1, 1, 0]], dtype=torch.bool)[:, None, None]
ANGLES = torch.linspace(0, 5, 10).reshape(5, 2)
LAYER_WEIGHT, LAYER_BIAS = torch.arange(28.0).sin().reshape(7, 4), torch.arange(7.0).cos()
LAYERS = {
    (dtype.itemsize, activation): bt.prepare_gemm(
        LAYER_WEIGHT.to(dtype), LAYER_BIAS.to(dtype), trans_b=True, activation=activation
    )
    for dtype in (torch.float32, torch.float64)
    for activation in (None, "tanh", "gelu")
}


class Case(NamedTuple):
    shapes: list[tuple[int, ...]]
    function: Callable
    reference: Callable

    def create_operands(self, dtype=torch.float32, requires_grad=True):
        generator = torch.Generator().manual_seed(0)
        return [
            torch.randn(shape, generator=generator).to(dtype).requires_grad_(requires_grad)
            for shape in self.shapes
        ]


class CpuSubclass(CpuBackend):
    """Unlike `cpu` itself, it also receives the small calls that an ATen op could compute."""


class RecordingBackend(NumpyBackend):
    """Records the precision that each GEMM asks for, and the operands of each `_mul`."""

    def __init__(self):
        self.precisions, self.multiplied = [], []

    def _at_precision(self, precision):
        self.precisions.append(precision)
        return self

    def _mul(self, a, b, out):
        self.multiplied.append((a, b))
        super()._mul(a, b, out)


class CallRecorder(TorchDispatchMode):
    """Collects each `(op, args)` of the namespace `backendops`, which then takes the dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "backendops":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def flatten_results(results):
    if isinstance(results, torch.Tensor):
        return [results]
    return [y for item in results for y in flatten_results(item)]


def compute_results_and_grads(function, operands):
    """Return the results, and the gradients of the operands that require one."""
    results = flatten_results(function(*operands))
    recorded = [y for y in results if y.requires_grad]
    result_grads = [torch.arange(y.numel()).cos().reshape(y.shape).to(y.dtype) for y in recorded]
    trainable = [x for x in operands if x.requires_grad]
    return [*results, *torch.autograd.grad(recorded, trainable, result_grads)]


def compute_attention(q, k, v, bias=0, *, mask=True, offset=None, window=None, scale=None):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias
    mask = torch.as_tensor(mask)
    if offset is not None:
        distance = torch.arange(q.shape[-2])[:, None] + offset - torch.arange(k.shape[-2])
        mask = mask & (distance >= 0) & (distance < (window or k.shape[-2]))
    return scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v


def compute_lstm_cell(gates, cell):
    i, f, g, o = gates.chunk(4, -1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def compute_lstm(inputs, weight, state=None, *, lengths=None, reverse=False, norm=None):
    batch, length, _ = inputs.shape
    hidden, cell = state or [inputs.new_zeros(batch, weight.shape[1])] * 2
    lengths, outputs = torch.tensor(lengths or [length] * batch)[:, None], [None] * length
    for step in reversed(range(length)) if reverse else range(length):
        gates = inputs[:, step] + hidden @ weight.T
        if norm is not None:
            gates = functional.layer_norm(gates, gates.shape[1:], *norm)
        new_hidden, new_cell = compute_lstm_cell(gates, cell)
        is_active = step < lengths
        hidden, cell = new_hidden.where(is_active, hidden), new_cell.where(is_active, cell)
        outputs[step] = new_hidden * is_active
    return torch.stack(outputs, 1), (hidden, cell)


def compute_rotary(x, interleaved):
    cos, sin = ANGLES.cos().to(x.dtype), ANGLES.sin().to(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def compute_loss(logits, **options):
    return functional.cross_entropy(logits.movedim(-1, 1), TARGETS, **options)


def compute_layer(x):
    return functional.linear(x, LAYER_WEIGHT.to(x.dtype), LAYER_BIAS.to(x.dtype))


def get_layer(x, activation=None):
    return LAYERS[max(x.element_size(), 4), activation]


def rotate(x, interleaved):
    return bt.rotary(x, ANGLES.cos().to(x.dtype), ANGLES.sin().to(x.dtype), interleaved=interleaved)


def split_heads(*operands):
    return [x.transpose(1, 2) for x in operands]


OFFSETS = torch.tensor([3, 1])
SEQUENCE_IDS = torch.tensor([0, 0, 2, 2, 2])
# fmt: off
CASES = {
    "add": Case([(2, 3), (3,)], bt.add, torch.add),
    "mul": Case([(2, 3), (2, 1)], bt.mul, torch.mul),
    "mul number": Case([(2, 3)], lambda x: bt.mul(0.1, x), lambda x: 0.1 * x),
    "mul_mul_add": Case(
        [(2, 3), (3,), (2, 3), ()], bt.mul_mul_add, lambda a, b, c, d: a * b + c * d
    ),
    **{
        name: Case([(2, 3)], getattr(bt, name), ACTIVATIONS[name])
        for name in ("relu", "sigmoid", "tanh", "silu", "gelu")
    },
    "gelu tanh": Case([(3,)], lambda x: bt.gelu(x, approximate="tanh"), ACTIVATIONS["gelu_tanh"]),
    "glu": Case([(2, 3, 4)], bt.glu, lambda x: functional.silu(x[..., :2]) * x[..., 2:]),
    "softmax": Case([(2, 3, 4)], lambda x: bt.softmax(x, 1), lambda x: x.softmax(1)),
    "embedding": Case(
        [(5, 3)], lambda table: bt.embedding(table, [[4, 0], [4, 2]]),
        lambda table: table[torch.tensor([[4, 0], [4, 2]])],
    ),
    "rotary": Case(
        [(2, 5, 3, 4)], lambda x: rotate(*split_heads(x), False),
        lambda x: compute_rotary(*split_heads(x), False),
    ),
    "rotary interleaved": Case(
        [(5, 4)], lambda x: rotate(x, True), lambda x: compute_rotary(x, True)
    ),
    "add_layernorm": Case(
        [(2, 3, 8), (3, 8), (8,), (1, 8)], bt.add_layernorm,
        lambda x, residual, gamma, beta: functional.layer_norm(x + residual, [8], gamma, beta[0]),
    ),
    "add_layernorm sum": Case(
        [(3, 8), (8,), (8,)],
        lambda x, *affine: bt.add_layernorm(x, None, *affine, eps=0.1, return_sum=True),
        lambda x, *affine: (functional.layer_norm(x, [8], *affine, eps=0.1), x * 1),
    ),
    "add_rmsnorm": Case(
        [(3, 8), (8,)], lambda x, gamma: bt.add_rmsnorm(x, None, gamma),
        lambda x, gamma: functional.rms_norm(x, [8], gamma, 1e-6),
    ),
    "add_rmsnorm sum": Case(
        [(3, 8), (3, 8), (8,)], lambda *operands: bt.add_rmsnorm(*operands, return_sum=True),
        lambda x, residual, gamma: (
            functional.rms_norm(x + residual, [8], gamma, 1e-6), x + residual
        ),
    ),
    "gemm": Case(
        [(2, 3, 4), (5, 4), (5,)], lambda *operands: bt.gemm(*operands, trans_b=True),
        functional.linear,
    ),
    "gemm gelu": Case(
        [(4,), (4, 5)], lambda a, b: bt.gemm(a, b, activation="gelu"),
        lambda a, b: functional.gelu(a @ b),
    ),
    "gemm transposed": Case(
        [(2, 4, 3), (4, 5), (2, 3, 5)],
        lambda *operands: bt.gemm(*operands, alpha=0.5, beta=2, trans_a=True, activation="tanh"),
        lambda a, b, c: (0.5 * a.mT @ b + 2 * c).tanh(),
    ),
    "addmm_batch": Case(
        [(2, 1, 3, 4), (3, 4, 5), (3, 1)],
        lambda *operands: bt.addmm_batch(*operands, alpha=2.0, beta=0.5),
        lambda a, b, c: 2 * a @ b + 0.5 * c,
    ),
    "addmm_batch matrix": Case(
        [(2, 3, 4), (4, 5), (2, 3, 5)], bt.addmm_batch, lambda a, b, c: a @ b + c
    ),
    "apply_gemm": Case([(2, 3, 4)], lambda x: bt.apply_gemm(get_layer(x), x), compute_layer),
    "apply_gemm tanh": Case(
        [(3, 4)], lambda x: bt.apply_gemm(get_layer(x, "tanh"), x),
        lambda x: compute_layer(x).tanh(),
    ),
    "apply_gemm gelu": Case(
        [(3, 4)], lambda x: bt.apply_gemm(get_layer(x, "gelu"), x),
        lambda x: functional.gelu(compute_layer(x)),
    ),
    "attention grouped": Case(
        [(2, 5, 4, 3), (2, 5, 2, 3), (2, 5, 2, 6)],
        lambda *operands: bt.attention(*split_heads(*operands), causal=True, window=3),
        lambda *operands: compute_attention(*split_heads(*operands), offset=0, window=3),
    ),
    "attention bias": Case(
        [(2, 3, 4, 6), (1, 3, 5, 6), (1, 3, 5, 2), (3, 4, 5)],
        lambda q, k, v, bias: bt.attention(q, k, v, bias=bias, mask=MASK, scale=0.3),
        lambda *operands: compute_attention(*operands, mask=MASK, scale=0.3),
    ),
    "attention offset": Case(
        [(2, 2, 3), (2, 5, 3), (2, 5, 3)],
        lambda *operands: bt.attention(*operands, causal=True, offset=3),
        lambda *operands: compute_attention(*operands, offset=3),
    ),
    "attention offsets": Case(
        [(2, 1, 2, 3), (2, 1, 5, 3), (2, 1, 5, 3)],
        lambda *operands: bt.attention(*operands, causal=True, offset=[3, 1]),
        lambda *operands: compute_attention(*operands, offset=OFFSETS.view(2, 1, 1, 1)),
    ),
    "attention packed": Case(
        [(2, 5, 3)] * 3, lambda *operands: bt.attention(*operands, cu_seqlens=[0, 2, 2, 5]),
        lambda *operands: compute_attention(*operands, mask=SEQUENCE_IDS[:, None].eq(SEQUENCE_IDS)),
    ),
    "cross_entropy": Case(
        [(2, 3, 7)], lambda logits: bt.cross_entropy(logits, TARGETS, label_smoothing=0.1),
        lambda logits: compute_loss(logits, label_smoothing=0.1),
    ),
    "cross_entropy rows": Case(
        [(2, 3, 7)], lambda logits: bt.cross_entropy(logits, TARGETS, reduction="none"),
        lambda logits: compute_loss(logits, reduction="none"),
    ),
    "linear_cross_entropy": Case(
        [(2, 3, 4), (7, 4), (7,)],
        lambda x, weight, bias: 3 * bt.linear_cross_entropy(x, weight, TARGETS, bias=bias),
        lambda *operands: 3 * compute_loss(functional.linear(*operands)),
    ),
    "linear_cross_entropy rows": Case(
        [(2, 3, 4), (7, 4)],
        lambda x, weight: bt.linear_cross_entropy(x, weight, TARGETS, reduction="none"),
        lambda x, weight: compute_loss(x @ weight.T, reduction="none"),
    ),
    "linear_cross_entropy prepared": Case(
        [(2, 3, 4)], lambda x: bt.linear_cross_entropy(x, get_layer(x), TARGETS, reduction="sum"),
        lambda x: compute_loss(compute_layer(x), reduction="sum"),
    ),
    "lstm_cell": Case([(2, 12), (2, 3)], bt.lstm_cell, compute_lstm_cell),
    "lstm": Case([(2, 3, 8), (8, 2)], bt.lstm, compute_lstm),
    "lstm options": Case(
        [(3, 4, 5), (8, 2), (3, 2), (3, 2), (8,), (8,), (8, 5), (8,)],
        lambda x, weight, hidden, cell, gamma, beta, *projection: bt.lstm(
            x, weight, (hidden, cell), lengths=[2, 0, 4], reverse=True, norm=(gamma, beta),
            projection=projection,
        ),
        lambda x, weight, hidden, cell, gamma, beta, *projection: compute_lstm(
            functional.linear(x, *projection), weight, (hidden, cell), lengths=[2, 0, 4],
            reverse=True, norm=(gamma, beta),
        ),
    ),
}
DROPOUT_CASES = {
    "dropout": Case([(4, 6)], lambda x: bt.dropout(x, 0.5, shared_axes=0), None),
    "add_layernorm dropout": Case(
        [(3, 8), (3, 8), (8,), (8,)],
        lambda *operands: bt.add_layernorm(*operands, dropout=0.5), None,
    ),
    "add_rmsnorm dropout": Case(
        [(3, 8), (3, 8), (8,)],
        lambda *operands: bt.add_rmsnorm(*operands, dropout=0.5, return_sum=True), None,
    ),
    "attention dropout": Case(
        [(2, 4, 3)] * 3, lambda *operands: bt.attention(*operands, dropout=0.5), None
    ),
}
# fmt: on
