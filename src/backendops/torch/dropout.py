"""Dropout, and the seeds that it takes from PyTorch's generator."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..backend import Array, Backend, DropoutMask
from .op import Function, define_op

_CPU = torch.device("cpu")  # a string would be parsed on each call


def dropout(
    x: Tensor,
    p: float,
    *,
    shared_axes: int | Iterable[int] = (),
    inplace: bool = False,
    training: bool | None = None,
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by `1/(1-p)`.

    It is active unless `training` is False, also under `torch.no_grad`, and otherwise returns `x`.
    The mask is broadcast along `shared_axes`, and follows `torch.manual_seed`. `inplace` writes the
    result to `x`.
    """
    seed = generate_seed("p", p, training is None or training)
    if seed is None:
        return x
    axes = [shared_axes] if isinstance(shared_axes, int) else list(shared_axes)
    y = apply_dropout(x, seed, p, axes)
    return x.copy_(y) if inplace else y


def generate_seed(name: str, p: float, is_active: bool = True) -> Tensor | None:
    """Return the seed of one dropout call, or None if it drops nothing.

    The seed is an operand, so that ops are deterministic, and compilers and checkpointing treat
    its generation like any other random op.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1, got {p!r}")
    return torch.randint(2**63 - 1, (), device=_CPU) if p and is_active else None


def create_mask(seed: Array | None, p: float) -> DropoutMask | None:
    return None if seed is None else DropoutMask(p, int(seed))


def _compute_dropout(backend: Backend, x: Array, seed: Array, p: float, axes: list[int]) -> Array:
    return backend.dropout(x, DropoutMask(p, int(seed)), shared_axes=axes)


apply_dropout: Function = define_op(
    "dropout(Tensor x, Tensor seed, float p, int[] shared_axes) -> Tensor",
    _compute_dropout,
    fake=lambda x, seed, p, axes: x.new_empty(x.shape),
    save=lambda ctx, y, x, seed, p, axes: [seed],
    backward=lambda ctx, dy, seed, p, axes: [apply_dropout(dy, seed, p, axes)],
)
