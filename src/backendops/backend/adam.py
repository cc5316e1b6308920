"""The AdamW update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cython
from cython.cimports.backendops.backend.arguments import (
    check_integer,
    check_length,
    check_real,
    require_shape,
)
from cython.cimports.backendops.backend.arrays import (
    are_conforming,
    get_dtype,
    get_shape,
    get_size,
    is_contiguous,
    is_direct_device_output,
    is_direct_output,
    is_host_backend,
)
from cython.cimports.backendops.backend.operands import as_contiguous, as_float_operands
from cython.cimports.backendops.backend.outputs import copy_to_out, require_writable
from cython.cimports.numpy import import_array

from .arguments import Array
from .base import BackendBase
from .dtypes import FLOAT64, FLOAT_DTYPES, ignore_float_errors

import_array()

NORM_EPS = 1e-6  # as in PyTorch's clip_grad_norm_


@dataclass(frozen=True)
@cython.annotation_typing(False)
class AdamSettings:
    """The settings of `Backend.adam_step`, validated on construction.

    `lr` is the learning rate, `betas` the decay rates of the two moments, and `eps` what is added
    to the root of the second. A step first shrinks a parameter by `lr * weight_decay`, as in AdamW.
    `max_grad_norm` limits the gradients' joint norm, and None leaves them as they are.
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            object.__setattr__(self, name, check_real(name, getattr(self, name), 0.0))
        if self.max_grad_norm is not None:
            object.__setattr__(
                self, "max_grad_norm", check_real("max_grad_norm", self.max_grad_norm, 0)
            )
            if not self.max_grad_norm:
                raise ValueError("max_grad_norm=0 would erase every gradient; None means no limit")
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, got {self.betas!r}")
        betas = tuple(check_real("betas", beta, 0.0, 1.0) for beta in self.betas)
        if 1 in betas:
            raise ValueError(f"betas must be below 1, got {betas}")
        object.__setattr__(self, "betas", betas)

    def get_bias_corrections(self, step: int) -> tuple[float, float]:
        """Return the bias-corrected step size, and the scale of the second moment's root."""
        beta1, beta2 = self.betas
        return self.lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)

    def get_underflow_limits(self, tiny: float) -> tuple[float, float]:
        """Return the effective `eps`, and the second moment below which it is flushed to zero.

        `tiny` is the dtype's smallest normal number. Subnormals are slow, so they are kept only if
        `eps` is too small to dominate them, and only while they have ten significant bits.
        """
        if self.eps * self.eps >= tiny * 2**20:
            return self.eps, tiny
        return max(self.eps, tiny), tiny / 2**13


@cython.annotation_typing(False)
class AdamOps(BackendBase):
    def adam_step(
        self,
        params: Sequence[Array],
        grads: Sequence[Array],
        means: Sequence[Array],
        squares: Sequence[Array],
        steps: Sequence[int],
        settings: AdamSettings | Sequence[AdamSettings],
        *,
        skipped: Array | None = None,
    ) -> Array | None:
        """Update each parameter and its two moments in place. `steps` count from 1.

        `settings` is one for all the parameters, or a list with one for each. With `max_grad_norm`,
        which they must share, the gradients count as scaled down together to that norm, and the
        result is their norm before that, as a 0-d float64 array. If it is not finite, the step is
        skipped: no parameter or moment changes.

        `skipped` lets a caller count steps without synchronizing with a device. It is a 0-d
        float64 array that starts at 0. A skipped step adds 1 to it, and it is subtracted from each
        of `steps`.
        """
        if isinstance(settings, AdamSettings):
            max_grad_norm = settings.max_grad_norm
            all_settings = [settings] * check_length("params", params)
        else:
            max_grad_norm = _get_shared_max_grad_norm(settings)
            all_settings = list(settings)
        if skipped is not None:
            require_writable(self, "skipped", skipped, (), FLOAT64)
        param_count = check_length("params", params)
        if (
            check_length("grads", grads) != param_count
            or check_length("means", means) != param_count
            or check_length("squares", squares) != param_count
            or check_length("steps", steps) != param_count
        ):
            raise ValueError("params, grads, means, squares and steps must have the same length")
        if len(all_settings) != param_count:
            raise ValueError(
                f"settings must have an item for each of params, got {len(all_settings)}"
            )
        staged: list[tuple[Array, Array]] = []
        params, grads, means, squares, steps, all_settings = _check_updates(
            self, (params, grads, means, squares, steps), all_settings, staged
        )
        if not params:
            return None if max_grad_norm is None else self.zeros((), FLOAT64)
        norm = self._adam_update(
            params, grads, means, squares, steps, all_settings, max_grad_norm, skipped
        )
        for staged_copy, original in staged:
            copy_to_out(self, staged_copy, original)
        return norm

    def _adam_update(
        self,
        params: Sequence[Array],
        grads: Sequence[Array],
        means: Sequence[Array],
        squares: Sequence[Array],
        steps: Sequence[int],
        settings: Sequence[AdamSettings],
        max_grad_norm: float | None,
        skipped: Array | None,
    ) -> Array | None:
        """All of `adam_step`, on C-contiguous arrays. The parameters may differ in dtype.

        The default reads the norm on the host, so a device backend should override it.
        """
        skipped_count = 0 if skipped is None else int(self.to_numpy(skipped))
        norm = clip = None
        if max_grad_norm is not None:
            norm = self._gradient_norm(grads)
            if not math.isfinite(self.to_numpy(norm)):
                if skipped is not None:
                    skipped.fill(skipped_count + 1)
                return norm
            clip = self._clip_factor(grads, max_grad_norm)
        for param, grad, mean, square, step, param_settings in zip(
            params, grads, means, squares, steps, settings, strict=False
        ):
            self._adam_step(param, grad, mean, square, step - skipped_count, param_settings, clip)
        return norm

    @ignore_float_errors
    def _gradient_norm(self, grads: Sequence[Array]) -> Array:
        """The joint norm of C-contiguous gradients of either dtype, as a 0-d float64 array."""
        xp = self.xp
        return xp.asarray(xp.sqrt(sum(xp.square(grad, dtype=FLOAT64).sum() for grad in grads)))

    @ignore_float_errors
    def _clip_factor(self, grads: Sequence[Array], max_norm: float) -> Array:
        """`min(1, max_norm / (norm + 1e-6))` for C-contiguous gradients of either dtype.

        Only `_adam_step` reads the result, so it can stay on the device.
        """
        return self.xp.minimum(max_norm / (self._gradient_norm(grads) + NORM_EPS), 1.0)

    @ignore_float_errors
    def _adam_step(
        self,
        param: Array,
        grad: Array,
        mean: Array,
        square: Array,
        step: int,
        settings: AdamSettings,
        clip: Array | None,
    ) -> None:
        """One update of C-contiguous arrays. Moments that decay to subnormals become 0.

        Where `square` is 0 and `eps` is too small to dominate it, the magnitude of the corrected
        `mean` replaces its root. That is exact for a constant gradient whose square underflows,
        and never steps further than `lr`.
        """
        xp, tiny = self.xp, float(FLOAT_DTYPES[param.dtype].tiny)
        beta1, beta2 = settings.betas
        step_size, root_scale = settings.get_bias_corrections(step)
        eps, min_square = settings.get_underflow_limits(tiny)
        if clip is not None:
            grad = grad * clip.astype(grad.dtype)
        for moment, value, minimum in (
            (mean, beta1 * mean + (1 - beta1) * grad, tiny),
            (square, beta2 * square + (1 - beta2) * grad * grad, min_square),
        ):
            moment[...] = xp.where(abs(value) < minimum, 0, value)
        root = xp.sqrt(square) * root_scale
        if min_square < tiny:
            root = xp.where(square > 0, root, abs(mean) / (1 - beta1**step))
        param *= 1 - settings.lr * settings.weight_decay
        param -= step_size * (mean / (root + eps))


def _get_shared_max_grad_norm(settings: Sequence[AdamSettings]) -> float | None:
    if not isinstance(settings, list | tuple) or set(map(type, settings)) - {AdamSettings}:
        raise TypeError("settings must be an AdamSettings, or a list of them")
    limits: set[float | None] = {item.max_grad_norm for item in settings} or {None}
    if len(limits) > 1:
        raise ValueError(f"settings must share one max_grad_norm, got {limits}")
    return limits.pop()


@cython.cfunc
def _check_updates(
    backend: BackendBase,
    arguments: tuple[Any, ...],
    settings: list[AdamSettings],
    staged: list[tuple[Array, Array]],
) -> tuple[Any, ...]:
    """Return the six lists that `_adam_update` takes, without the empty parameters.

    `arguments` is `(params, grads, means, squares, steps)`. A parameter or moment that is not
    contiguous is replaced by a copy, and `(copy, original)` is appended to `staged`.
    """
    params, grads, means, squares, steps = [x if type(x) is list else list(x) for x in arguments]
    columns: tuple[Any, ...] = ([], [], [], [], [], [])
    index: cython.Py_ssize_t
    column: cython.Py_ssize_t
    for index in range(len(settings)):
        param, grad, mean, square = params[index], grads[index], means[index], squares[index]
        if not _are_direct_outputs(backend, grad, (param, mean, square)):
            originals = param, grad, mean, square
            param, grad, mean, square = _stage_operands(backend, originals, staged)
        row: tuple[Any, ...] = (
            param, grad, mean, square, check_integer("step", steps[index], 1), settings[index]
        )  # fmt: skip
        if get_size(param):
            for column in range(6):
                columns[column].append(row[column])
    return columns


@cython.cfunc
def _stage_operands(
    backend: BackendBase, originals: tuple[Array, ...], staged: list[tuple[Array, Array]]
) -> list[Array]:
    operands = as_float_operands(backend, "param grad mean square", originals)
    arrays = [as_contiguous(backend, x) for x in operands]
    shape, dtype = arrays[0].shape, arrays[0].dtype
    require_shape("grad", arrays[1], shape)
    for index, name in (0, "param"), (2, "mean"), (3, "square"):
        require_writable(backend, name, originals[index], shape, dtype)
        if arrays[index] is not originals[index]:
            staged.append((arrays[index], originals[index]))
    return arrays


@cython.cfunc
def _are_direct_outputs(
    backend: BackendBase, grad: Array, outputs: tuple[Array, ...]
) -> cython.bint:
    """Whether all are conforming, C-contiguous and like `grad`, and `outputs` are writable."""
    on_device: cython.bint = not is_host_backend(backend)
    operands = (grad, *outputs) if on_device else (grad,)
    if not (are_conforming(backend, operands, 0) and is_contiguous(grad)):
        return False
    shape, dtype = get_shape(grad), get_dtype(grad)
    for x in outputs:
        if on_device and not is_direct_device_output(x, shape, dtype):
            return False
        if not on_device and not is_direct_output(backend, x, shape, dtype):
            return False
    return True
