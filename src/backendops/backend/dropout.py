"""Dropout, and the masks that every backend must agree on."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import check_integer, check_real, normalize_axes
from cython.cimports.backendops.backend.arrays import get_dtype, get_shape, get_size
from cython.cimports.backendops.backend.operands import as_float_operands
from cython.cimports.backendops.backend.outputs import copy_to_out, get_output_buffer
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .reduction import get_reduced_shapes

if TYPE_CHECKING:
    from . import Backend

import_array()

_MAX_UINT32 = 0xFFFFFFFF
_MAX_UINT64 = 0xFFFFFFFFFFFFFFFF
_RANDOM_RANGE = cython.declare(cython.int, 65536)
# The relative bias in a result's mean from rounding p. It is always lower for p up to 0.99.
_MAX_MEAN_BIAS = 1e-3


@cython.annotation_typing(False)
@cython.cclass
class DropoutMask:
    """`DropoutMask(p, seed, offset=0)`: the RNG state from which a backend generates a mask.

    `p` is the probability of dropping an element. `seed` and `offset` are integers below 2**64;
    give each call its own `offset`.

    Element `i`, counted in C order, is kept if its 16 random bits are at least `threshold`, and is
    then multiplied by `scale`. They are item `i % 8` of the little-endian output of Philox4x32-10,
    with `seed` as the key and `(i // 8, offset)` as the counter, low words first.
    """

    _p = cython.declare(cython.double)
    _scale = cython.declare(cython.double)
    _seed = cython.declare(cython.ulonglong)
    _offset = cython.declare(cython.ulonglong)
    _threshold = cython.declare(cython.int)

    def __init__(self, p: float, seed: int, offset: int = 0) -> None:
        self.seed, self.offset, self.p = seed, offset, p

    @property
    def p(self) -> float:
        """The probability, which `threshold` and `scale` follow.

        Near 1 it becomes the fraction that is really dropped, a multiple of 1/65536, so that
        `scale` preserves the mean.
        """
        return self._p

    @p.setter
    def p(self, value: float) -> None:
        p = cython.declare(cython.double, check_real("p", value, 0.0, 1.0))
        threshold = cython.declare(cython.int, round(p * _RANDOM_RANGE))
        if p > 0.99 and abs(threshold / _RANDOM_RANGE - p) > _MAX_MEAN_BIAS * (1 - p):
            if threshold == _RANDOM_RANGE:
                raise ValueError(
                    f"p is {p}, which is too close to 1 for 16 random bits per element;"
                    " use 0.99999 or less, or 1 to drop everything"
                )
            p = threshold / _RANDOM_RANGE
        self._p = p
        self._threshold = threshold
        self._scale = 1 / (1 - p) if p < 1 else 0.0

    @property
    def seed(self) -> int:
        """The generator's key."""
        return self._seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed = check_integer("seed", value, 0, _MAX_UINT64)

    @property
    def offset(self) -> int:
        """Which of the seed's masks this is."""
        return self._offset

    @offset.setter
    def offset(self, value: int) -> None:
        self._offset = check_integer("offset", value, 0, _MAX_UINT64)

    @property
    def threshold(self) -> int:
        """The minimum random value that is kept, from 0 to 65536."""
        return self._threshold

    @threshold.setter
    def threshold(self, value: int) -> None:
        self._threshold = check_integer("threshold", value, 0, _RANDOM_RANGE)

    @property
    def scale(self) -> float:
        """The multiplier of the elements that are kept."""
        return self._scale

    @scale.setter
    def scale(self, value: float) -> None:
        self._scale = check_real("scale", value, 0.0, sys.float_info.max)

    def __reduce__(self) -> tuple[Any, ...]:
        state = getattr(self, "__dict__", None), {"threshold": self.threshold, "scale": self.scale}
        return type(self), (self.p, self.seed, self.offset), state

    def __repr__(self) -> str:
        return f"DropoutMask(p={self.p}, seed={self.seed}, offset={self.offset})"


@cython.annotation_typing(False)
class DropoutOps(BackendBase):
    def dropout(
        self: Backend,
        x: Array,
        mask: DropoutMask,
        *,
        shared_axes: int | Iterable[int] = (),
        out: Array | None = None,
    ) -> Array:
        """`x` times 0 or `1/(1-p)`, as `mask` says. Applied to `dy`, it is its own gradient.

        One mask is repeated along `shared_axes`. The result goes into `out` if that is given.
        """
        (x,) = operands = as_float_operands(self, "x", (x,))
        require_dropout_mask("mask", mask)
        shape, dtype = get_shape(x), get_dtype(x)
        shared = normalize_axes("shared_axes", shared_axes, len(shape))
        buffer = get_output_buffer(self, out, shape, dtype, operands)
        if get_size(x) and shared:
            multipliers = self.empty(get_reduced_shapes(shape, shared)[1], dtype)
            multipliers.fill(1)
            self._dropout(multipliers, mask, multipliers)
            self._mul(x, multipliers, buffer)
        elif get_size(x):
            self._dropout(x, mask, buffer)
        return copy_to_out(self, buffer, out)

    def _dropout(self: Backend, x: Array, mask: DropoutMask, out: Array) -> None:
        """`out = x * (kept * mask.scale)`, so a dropped NaN stays NaN. `x` may be `out`."""
        counters = self.xp.arange(-(-x.size // 8), dtype=self.xp.uint64)
        kept = generate_random_bits(self.xp, mask, counters)[: x.size] >= mask.threshold
        self._mul(x, (kept.astype(x.dtype) * mask.scale).reshape(x.shape), out)


def generate_random_bits(xp: Any, mask: Any, counters: Array) -> Array:
    """Return eight 16-bit values for each counter, by Philox4x32-10 (Salmon et al., 2011)."""
    w0, w1 = counters & _MAX_UINT32, counters >> 32
    w2, w3 = (
        xp.full_like(counters, mask.offset & _MAX_UINT32),
        xp.full_like(counters, mask.offset >> 32),
    )
    key0, key1 = mask.seed & _MAX_UINT32, mask.seed >> 32
    for _ in range(10):
        left, right = w0 * 0xD2511F53, w2 * 0xCD9E8D57
        w0, w1 = (right >> 32) ^ w1 ^ key0, right & _MAX_UINT32
        w2, w3 = (left >> 32) ^ w3 ^ key1, left & _MAX_UINT32
        key0, key1 = (key0 + 0x9E3779B9) & _MAX_UINT32, (key1 + 0xBB67AE85) & _MAX_UINT32
    halves = [half for word in (w0, w1, w2, w3) for half in (word & 0xFFFF, word >> 16)]
    return xp.stack([half.astype(xp.int32) for half in halves], axis=1).reshape(-1)


def require_dropout_mask(name: str, mask: object) -> None:
    if not isinstance(mask, DropoutMask):
        raise TypeError(f"{name} must be a DropoutMask, got {type(mask).__name__}")
