"""Reverse-mode autodiff: each function calls the backend and records a backward function."""

from .activation import gelu, glu, relu, sigmoid, silu, tanh
from .attention import attention
from .custom import custom_op
from .dropout import dropout
from .elementwise import add, mul, mul_mul_add
from .embedding import embedding
from .graph import Graph
from .layernorm import add_layernorm, add_rmsnorm
from .linear_cross_entropy import linear_cross_entropy
from .loss import cross_entropy
from .lstm import lstm
from .lstm_cell import lstm_cell
from .matmul import addmm_batch, gemm
from .prepared import apply_gemm
from .recompute import no_grad, recompute
from .rng import seed
from .rotary import rotary
from .softmax import softmax
from .tensor import Tensor
from .unfused import abs, exp, log, log_softmax, maximum, normalize, sqrt, where
from .views import concat, stack

__all__ = [
    "Graph", "Tensor", "abs", "add", "add_layernorm", "add_rmsnorm", "addmm_batch", "apply_gemm",
    "attention", "concat", "cross_entropy", "custom_op", "dropout", "embedding", "exp", "gelu",
    "gemm", "glu", "linear_cross_entropy", "log", "log_softmax", "lstm", "lstm_cell", "maximum",
    "mul", "mul_mul_add", "no_grad", "normalize", "recompute", "relu", "rotary", "seed", "sigmoid",
    "silu", "softmax", "sqrt", "stack", "tanh", "where",
]  # fmt: skip
