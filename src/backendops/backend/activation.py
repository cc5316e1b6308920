"""Activation functions, and the gated linear unit that is built on them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.backendops.backend.arguments import (
    check_choice,
    get_halved_shape,
    require_shape,
)
from cython.cimports.backendops.backend.arrays import get_dtype, get_shape, get_size
from cython.cimports.backendops.backend.operands import as_float_operands, as_rows
from cython.cimports.backendops.backend.outputs import copy_to_out, get_output_buffer
from cython.cimports.numpy import import_array

from ..imports import import_lazily
from .arguments import Array
from .base import BackendBase
from .dtypes import FLOAT64, ignore_float_errors

if TYPE_CHECKING:
    from . import Backend

import_array()

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "silu")

GRAD_READS_INPUT = ("gelu", "gelu_tanh", "silu")
"""The activations whose gradient needs their input. The others' needs their output."""

_SATURATION_LIMIT = 800.0  # beyond this, the GELU and SiLU gates are 0 or 1, even in float64
_GELU_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_TANH_CUBIC = 0.044715


@cython.annotation_typing(False)
class ActivationOps(BackendBase):
    def activate(self, x: Array, activation: str, *, out: Array | None = None) -> Array:
        """Apply "relu", "gelu", "gelu_tanh", "tanh", "sigmoid" or "silu" to each element.

        The result goes into `out` if that is given.
        """
        check_choice("activation", activation, ACTIVATIONS)
        (x,) = operands = as_float_operands(self, "x", (x,))
        buffer = get_output_buffer(self, out, get_shape(x), get_dtype(x), operands)
        if get_size(buffer):
            self._activate(x, activation, buffer)
        return copy_to_out(self, buffer, out)

    def activate_grad(
        self, dy: Array, saved: Array, activation: str, *, out: Array | None = None
    ) -> Array:
        """The gradient of `activate`. `saved` is the input of a GELU or SiLU, else the output.

        The result goes into `out` if that is given.
        """
        check_choice("activation", activation, ACTIVATIONS)
        dy, saved = operands = as_float_operands(self, "dy saved", (dy, saved))
        shape = get_shape(saved)
        require_shape("dy", dy, shape)
        buffer = get_output_buffer(self, out, shape, get_dtype(dy), operands)
        if get_size(buffer):
            self._activate_grad(dy, saved, activation, buffer)
        return copy_to_out(self, buffer, out)

    def glu(
        self: Backend, x: Array, activation: str = "silu", *, out: Array | None = None
    ) -> Array:
        """`activation(first half) * second half` of the last axis, whose length must be even.

        The result goes into `out` if that is given.
        """
        if not isinstance(activation, str) and hasattr(activation, "shape"):
            raise TypeError(
                "activation must be a name, got an array; glu takes the gate and the value as the"
                " two halves of the last axis of x, so concatenate them"
            )
        check_choice("activation", activation, ACTIVATIONS)
        (x,) = operands = as_float_operands(self, "x", (x,))
        buffer = get_output_buffer(self, out, get_halved_shape("x", x), get_dtype(x), (), operands)
        if get_size(buffer):
            self._glu(as_rows(self, x), activation, as_rows(self, buffer))
        return copy_to_out(self, buffer, out)

    def glu_grad(
        self: Backend, dy: Array, x: Array, activation: str = "silu", *, out: Array | None = None
    ) -> Array:
        """The gradient of `glu`, from that of its result and its input `x`.

        `activation` is the one that `glu` had. The result goes into `out` if that is given.
        """
        check_choice("activation", activation, ACTIVATIONS)
        dy, x = operands = as_float_operands(self, "dy x", (dy, x))
        require_shape("dy", dy, get_halved_shape("x", x))
        buffer = get_output_buffer(self, out, get_shape(x), get_dtype(x), (), operands)
        if get_size(buffer):
            rows = as_rows(self, buffer)
            self._glu_grad(as_rows(self, dy), as_rows(self, x), activation, rows)
        return copy_to_out(self, buffer, out)

    @ignore_float_errors
    def _activate(self, x: Array, activation: str, out: Array) -> None:
        """`out = activation(x)`. `x` may be `out`."""
        xp = self.xp
        if activation == "relu":
            out[...] = xp.where(x < 0, 0, x)
        elif activation == "tanh":
            xp.tanh(x, out=out)
        elif activation == "sigmoid":
            out[...] = 1 / (1 + xp.exp(-x))
        else:
            x = xp.maximum(x.astype(FLOAT64), -_SATURATION_LIMIT)
            out[...] = x * _compute_gate(self, x, activation)

    @ignore_float_errors
    def _activate_grad(self, dy: Array, saved: Array, activation: str, out: Array) -> None:
        """`out = dy * activation'`. Either input may be `out`."""
        xp = self.xp
        if activation == "relu":
            out[...] = xp.where(saved <= 0, 0, dy)
        elif activation == "tanh":
            out[...] = dy * ((1 - saved) * (1 + saved))
        elif activation == "sigmoid":
            out[...] = dy * (saved * (1 - saved))
        else:
            x = xp.clip(saved.astype(FLOAT64), -_SATURATION_LIMIT, _SATURATION_LIMIT)
            gate = _compute_gate(self, x, activation)
            if activation == "gelu":
                dgate = xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
            elif activation == "silu":
                dgate = gate * (1 - gate)
            else:
                dgate = gate * (1 - gate) * _GELU_TANH_SLOPE * (1 + 3 * _GELU_TANH_CUBIC * x * x)
            out[...] = dy * (gate + x * dgate)

    def _glu(self: Backend, x: Array, activation: str, out: Array) -> None:
        """`out = activation(first half) * second half` of each row. `x` has contiguous rows."""
        width = out.shape[1]
        self._activate(x[:, :width], activation, out)
        self._mul(out, x[:, width:], out)

    def _glu_grad(self: Backend, dy: Array, x: Array, activation: str, out: Array) -> None:
        """Fill `out` with the gradient of both halves. `dy` and `x` have contiguous rows."""
        width = dy.shape[1]
        gate, up = x[:, :width], x[:, width:]
        activated, dgate, dup = [self.empty(dy.shape, dy.dtype) for _ in range(3)]
        self._activate(gate, activation, activated)
        self._mul_grad(dy, activated, up, dgate, dup)
        saved = gate if activation in GRAD_READS_INPUT else activated
        self._activate_grad(dgate, saved, activation, dgate)
        self._concat((dgate, dup), 1, out)


def _compute_gate(backend: BackendBase, x: Array, activation: Any) -> Array:
    """Return the gate of a GELU or SiLU, whose result is `x * gate`."""
    if activation == "silu":
        return 1 / (1 + backend.xp.exp(-x))
    if activation == "gelu_tanh":
        return 1 / (1 + backend.xp.exp(-_GELU_TANH_SLOPE * x * (1 + _GELU_TANH_CUBIC * x * x)))
    ndtr = import_lazily("scipy.special").ndtr  # slow to import, and array namespaces have no erf
    return backend.asarray(ndtr(backend.to_numpy(x)))
