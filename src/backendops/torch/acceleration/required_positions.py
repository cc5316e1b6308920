"""Tells a base model which positions the head around it reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# Booleans of shape `(batch, length)`, every position, or None for the base model's default.
RequiredPositions = NDArray[np.bool_] | Literal["all"] | None

_required_positions: ContextVar[RequiredPositions] = ContextVar("required_positions", default=None)
get_required_positions = _required_positions.get


@contextmanager
def use_required_positions(positions: RequiredPositions) -> Iterator[None]:
    token = _required_positions.set(positions)
    try:
        yield
    finally:
        _required_positions.reset(token)


# Booleans of shape `(batch, length)`, or the first position of each row.
ReadPositions = NDArray[np.bool_] | Literal["first"]

_read_positions: ContextVar[tuple[Any, ReadPositions] | None]
_read_positions = ContextVar("read_positions", default=None)


@contextmanager
def use_read_positions(base_model: Any, positions: ReadPositions) -> Iterator[None]:
    """Declare that the caller reads the outputs of `base_model` only at `positions`.

    They must be required positions too. The last layer then skips the others after its attention.
    """
    token = _read_positions.set((base_model, positions))
    try:
        yield
    finally:
        _read_positions.reset(token)


def get_read_positions(base_model: Any, shape: tuple[int, int]) -> NDArray[np.bool_] | None:
    """Return what `use_read_positions` declared, if that is at least one position of `shape`."""
    declared_model, positions = _read_positions.get() or (None, "first")
    if declared_model is not base_model:
        return None
    if isinstance(positions, str):
        return np.broadcast_to(np.arange(shape[1]) == 0, shape)
    return positions if positions.shape == shape and positions.any() else None
