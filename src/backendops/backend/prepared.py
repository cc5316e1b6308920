"""GEMMs with constant, prepacked weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .activation import ACTIVATIONS, GRAD_READS_INPUT
from .arguments import Array, Shape, check_choice, check_real, require_shape
from .base import BackendBase
from .dtypes import FLOAT32, WEIGHT_FORMATS
from .matmul import call_packed_gemm, check_packed_operand, check_right_operand, select_backend
from .operands import as_float_arrays
from .outputs import require_writable
from .precision import PREPARED_PRECISIONS

if TYPE_CHECKING:
    from . import Backend

SLICE_ALIGNMENT = 64  # of the slices that `_index_packed` takes
_FORMAT_NAMES = {entry.storage_dtype: name for name, entry in WEIGHT_FORMATS.items()}


class PreparedGemmOps(BackendBase):
    def prepare_gemm(
        self: Backend,
        b: Array,
        c: Array | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        trans_a: object = False,
        trans_b: object = False,
        activation: str | None = None,
        precision: str = "float32",
    ) -> PreparedGemm:
        """`gemm` as a function of `a` alone, with its own packed copies of `b` and `c`.

        The arguments are those of `gemm`, but `precision` may also be "int8", which lets the
        backend quantize the weights once, and each call's input. `cpu` then stores the weights in
        about a quarter of the bytes, or half in "bfloat16". Use it for weights that serve many
        calls: `layer = be.prepare_gemm(w, bias, trans_b=True)`, and then `y = layer(x)`.
        """
        b, c = as_float_arrays(self, "b c", b, c, optional=1)
        alpha, beta = check_real("alpha", alpha), check_real("beta", beta)
        if activation is not None:
            check_choice("activation", activation, ACTIVATIONS)
        b = check_right_operand(b, trans_b)
        if c is not None and c.shape[-1:] not in ((), (1,), b.shape[1:]):
            raise ValueError(f"c must broadcast to {b.shape[1]} columns, got shape {c.shape}")
        return PreparedGemm(self, b, c, alpha, beta, bool(trans_a), activation, precision)

    def apply_gemm(
        self: Backend, layer: PreparedGemm, x: Array, *, out: Array | None = None
    ) -> Array:
        """`layer(x)`, for a `layer` from `prepare_gemm`.

        The result goes into `out` if that is given.
        """
        return layer(check_layer_input(self, layer, x), out=out)

    def apply_gemm_grad(
        self: Backend,
        dy: Array,
        layer: PreparedGemm,
        x: Array | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """The gradient of `apply_gemm` with respect to `x`, computed at the precision of `layer`.

        `dy` is the gradient of the result. `x` is needed only if `layer` has an activation, whose
        input is then computed again. The first call adds a transposed copy of the weights to
        `layer`. The result goes into `out` if that is given.
        """
        (inner_size, _), _, trans_a, activation = check_layer(self, "layer", layer)
        dy = check_packed_operand(self, layer._state, "dy", dy, True)
        is_transposed = trans_a and dy.ndim > 1
        shape = (*dy.shape[:-1], inner_size)
        if is_transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if out is not None:
            require_writable(self, "out", out, shape, dy.dtype)
        if x is not None:
            x = check_layer_input(self, layer, x)
            require_shape("x", x, shape)
        if activation is not None:
            if x is None:
                raise ValueError(f"x is required, because layer has the activation {activation!r}")
            saved = compute_preactivation(layer, x) if activation in GRAD_READS_INPUT else layer(x)
            dy = self.activate_grad(dy, saved, activation, out=saved)
        if not is_transposed:
            return multiply_transposed(layer, dy, out)
        dx = self.empty(shape, dy.dtype) if out is None else out
        multiply_transposed(layer, dy, dx.swapaxes(-1, -2))
        return dx

    def _pack(self, b: Array) -> Any:
        """Return a copy of a matrix, in the layout that `_packed_gemm` reads fastest."""
        return self.copy(b)

    def _unpack(self, packed: Any, shape: Shape) -> Array:
        """Return the matrix that `_pack` was given, or `RoundedWeights` that pack identically."""
        return packed

    def _pack_low_precision(self, weights: RoundedWeights) -> Any:
        """`_pack`, for the low-precision host matrix that a pickle holds."""
        return self._pack(self.asarray(weights.dequantize()))

    def _pack_transposed(self, packed: Any, shape: Shape) -> Any:
        """`_pack`, for the transpose of the matrix of this `shape` that `packed` holds."""
        return self._pack(_unpack_to_floats(self, packed, shape).T)

    def _index_packed(self, packed: Any, shape: Shape, rows: slice, columns: Any) -> Any:
        """`_pack`, for `b[rows, columns]` of the matrix `b` of this `shape` that `packed` holds.

        `columns` is a slice or a host vector of valid indices. A slice is not empty, and each of
        its bounds is a multiple of 64 or the axis's length. The result may be a view of `packed`.
        """
        return self._pack(_unpack_to_floats(self, packed, shape)[rows, columns])

    def _packed_gemm(
        self: Backend,
        a: Array,
        packed: Any,
        c: Array | None,
        alpha: float,
        beta: float,
        activation: str | None,
        out: Array,
    ) -> None:
        """`_gemm` on a packed `b`, then the activation if there is one."""
        if activation is None:
            self._gemm(a, packed, c, alpha, beta, out)
        else:
            self._gemm_activate(a, packed, c, alpha, beta, activation, out)


class RoundedWeights(NamedTuple):
    """A low-precision `(K, N)` matrix, as a pickle stores it. `_unpack` may return one.

    `values` has the storage dtype of one of `WEIGHT_FORMATS`. A quantized format has `scales`, with
    one row for every `group_size` rows of `values`.
    """

    values: NDArray[Any]
    scales: NDArray[np.float32] | None = None
    group_size: int = 1

    @property
    def format_name(self) -> str:
        return _FORMAT_NAMES[self.values.dtype]

    def dequantize(self) -> NDArray[np.float32]:
        """Return the matrix in float32, on the host."""
        return WEIGHT_FORMATS[self.format_name].dequantize(*self)


class LayerSettings(NamedTuple):
    """What an op needs to know about a `PreparedGemm`. `shape` is `(K, N)`, after `trans_b`."""

    shape: Shape
    dtype: np.dtype[Any]
    trans_a: bool
    activation: str | None


class PreparedGemm:
    """The result of `Backend.prepare_gemm`: call it on `a`. It pickles, and is thread-safe."""

    # With no __dict__, assigning to a setting, which would have no effect, is an error.
    __slots__ = (
        "__weakref__",
        "_backend",
        "_compute_backend",
        "_precision",
        "_settings",
        "_state",
        "_transposed",
    )

    def __init__(
        self,
        backend: Backend,
        b: Array,
        c: Array | None,
        alpha: float,
        beta: float,
        trans_a: bool,
        activation: str | None,
        precision: str = "float32",
    ) -> None:
        is_low_precision = isinstance(b, RoundedWeights)  # as it is in a pickle
        shape, dtype = (b.values.shape, FLOAT32) if is_low_precision else (b.shape, b.dtype)
        self._backend = backend
        self._precision = precision
        self._compute_backend = select_backend(backend, precision, dtype, PREPARED_PRECISIONS)
        if 0 in shape:
            packed = None
        elif is_low_precision:
            packed = self._compute_backend._pack_low_precision(b)
        else:
            packed = self._compute_backend._pack(b)
        b_prototype = backend.zeros((), dtype)
        c = None if c is None else backend.copy(c)
        self._state = packed, b_prototype, shape, c, alpha, beta, trans_a, activation
        self._settings = LayerSettings(shape, b_prototype.dtype, trans_a, activation)
        self._transposed: Any = None  # the packed transpose, which the first gradient creates

    def __call__(self, a: Array, *, out: Array | None = None) -> Array:
        """Multiply `a` by the weights. The result goes into `out` if that is given."""
        return call_packed_gemm(self._backend, self._compute_backend, a, self._state, out)

    def __reduce__(self) -> tuple[Any, ...]:
        # The packed layout depends on the processor, so a pickle holds the unpacked matrix.
        packed, b_prototype, shape, *settings = self._state
        if packed is None:
            b = self._backend.empty(shape, b_prototype.dtype)
        else:
            b = self._compute_backend._unpack(packed, shape)
        return PreparedGemm, (self._backend, b, *settings, self._precision)


def check_layer(backend: Backend, name: str, layer: object) -> LayerSettings:
    """Return the settings of `layer`, which must be a `PreparedGemm` on `backend`'s arrays."""
    if not isinstance(layer, PreparedGemm):
        raise TypeError(
            f"{name} must be a PreparedGemm, got {type(layer).__name__}; create one with the"
            " backend's prepare_gemm"
        )
    if layer._backend is not backend and layer._backend.array_type is not backend.array_type:
        raise TypeError(
            f"{name} was prepared by {type(layer._backend).__name__}, whose arrays"
            f" {type(backend).__name__} cannot use; call prepare_gemm on the backend in use"
        )
    return layer._settings


def check_layer_input(backend: Backend, layer: PreparedGemm, x: Array) -> Array:
    """Return `x` as an array that `layer` can multiply."""
    check_layer(backend, "layer", layer)
    return check_packed_operand(backend, layer._state, "x", x, False)


def compute_preactivation(layer: PreparedGemm, x: Array) -> Array:
    """Return `layer(x)` without its activation."""
    state = (*layer._state[:-1], None)
    return call_packed_gemm(layer._backend, layer._compute_backend, x, state, None)


def multiply_transposed(
    layer: PreparedGemm, dy: Array, out: Array | None = None, *, accumulate: bool = False
) -> Array:
    """`out = alpha * dy @ b.T`, with the `alpha` and `b` of `layer`, or `+=` with `accumulate`."""
    _, b_prototype, shape, _, alpha, _, _, _ = layer._state
    addend = out if accumulate else None
    state = _get_transposed(layer), b_prototype, shape[::-1], addend, alpha, 1.0, False, None
    return call_packed_gemm(layer._backend, layer._compute_backend, dy, state, out)


def slice_columns(layer: PreparedGemm, columns: slice, needs_grad: bool) -> PreparedGemm:
    """Return the layer that computes `layer(x)[..., columns]`, for a slice as in `_index_packed`.

    With `needs_grad`, it also takes its transposed weights from those of `layer`.
    """
    packed, b_prototype, shape, c, alpha, beta, trans_a, activation = layer._state
    backend, inner = layer._compute_backend, slice(0, shape[0])
    if c is not None and c.shape[-1:] == shape[1:]:
        c = c[..., columns]
    result = object.__new__(PreparedGemm)
    result._backend, result._compute_backend = layer._backend, backend
    result._precision, result._transposed = layer._precision, None
    packed = backend._index_packed(packed, shape, inner, columns)
    sliced_shape = shape[0], columns.stop - columns.start
    result._state = packed, b_prototype, sliced_shape, c, alpha, beta, trans_a, activation
    result._settings = LayerSettings(sliced_shape, *layer._settings[1:])
    if needs_grad:
        transposed = _get_transposed(layer)
        result._transposed = backend._index_packed(transposed, shape[::-1], columns, inner)
    return result


def gather_columns(layer: PreparedGemm, indices: NDArray[np.int64]) -> Array:
    """Return `alpha * b[:, indices].T`, with the `alpha` and the nonempty `b` of `layer`."""
    packed, _, shape, _, alpha, *_ = layer._state
    backend = layer._compute_backend
    packed = backend._index_packed(packed, shape, slice(0, shape[0]), indices)
    return layer._backend.mul(_unpack_to_floats(backend, packed, (shape[0], len(indices))).T, alpha)


def _get_transposed(layer: PreparedGemm) -> Any:
    if layer._transposed is None and (packed := layer._state[0]) is not None:
        # Threads that race here store equal values. A lock could stay held in a forked child.
        layer._transposed = layer._compute_backend._pack_transposed(packed, layer._settings.shape)
    return layer._transposed


def _unpack_to_floats(backend: PreparedGemmOps, packed: Any, shape: Shape) -> Array:
    b = backend._unpack(packed, shape)
    return backend.asarray(b.dequantize()) if isinstance(b, RoundedWeights) else b
