"""The definition of each op: validation, hooks and their defaults, one file per family."""

from collections.abc import Callable
from typing import Any

from .activation import ACTIVATIONS, GRAD_READS_INPUT, ActivationOps
from .adam import AdamOps, AdamSettings
from .arguments import Array, Shape
from .attention import AttentionOps
from .attention_blocks import AttentionBlockOps, ScoreBlock, ScoreOrigin
from .attention_segments import AttentionSegmentOps
from .attention_settings import AttentionPositions, AttentionSettings
from .dropout import DropoutMask, DropoutOps
from .elementwise import ElementwiseOps
from .embedding import EmbeddingOps
from .kv_cache import KVCacheOps
from .layernorm import LayerNormOps
from .linear_cross_entropy import LinearCrossEntropyOps
from .loss import LossOps
from .lstm import LstmOps
from .lstm_cell import LstmCellOps
from .matmul import MatmulOps
from .prepared import PreparedGemm, PreparedGemmOps
from .reduction import ReductionOps
from .rotary import RotaryOps
from .signatures import check_overrides
from .softmax import SoftmaxOps
from .views import ViewOps

__all__ = [
    "ACTIVATIONS",
    "GRAD_READS_INPUT",
    "HOOKS",
    "AdamSettings",
    "Array",
    "AttentionPositions",
    "AttentionSettings",
    "Backend",
    "DropoutMask",
    "PreparedGemm",
    "ScoreBlock",
    "ScoreOrigin",
    "Shape",
]


class Backend(
    ActivationOps,
    AdamOps,
    AttentionOps,
    AttentionBlockOps,
    AttentionSegmentOps,
    DropoutOps,
    ElementwiseOps,
    EmbeddingOps,
    KVCacheOps,
    LayerNormOps,
    LinearCrossEntropyOps,
    LossOps,
    LstmCellOps,
    LstmOps,
    MatmulOps,
    PreparedGemmOps,
    ReductionOps,
    RotaryOps,
    SoftmaxOps,
    ViewOps,
):
    """Forward and backward kernels on one kind of array.

    A public method validates its operands and then calls a hook. Every method whose name starts
    with one underscore is a hook, and `backendops.backend.HOOKS` has them all. A subclass must
    implement six: `_addmm_batch`, `_gemm`, `_mul`, `_mul_mul_add`, `_add_layernorm` and
    `_add_layernorm_grad`. The others have default implementations.

    Unless its docstring says otherwise, a hook may assume that

    - float operands are aligned `array_type` arrays, all float32 or all float64, none empty;
    - inputs have any strides, zero and negative ones included, and may be read-only;
    - `out` is C-contiguous, is uninitialized, and overlaps no input that is not `out` itself.

    It must fill `out`, write to no input, and be safe to call from several threads.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_overrides(cls, Backend, HOOKS)


HOOKS: dict[str, Callable[..., Any]] = {
    name: method
    for family in Backend.__mro__
    for name, method in vars(family).items()
    if callable(method) and name.startswith("_") and not name.startswith("__")
}
"""Every hook by name, family by family. Each one's docstring is its contract."""
