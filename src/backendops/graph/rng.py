"""The random number generator state for dropout."""

import os
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from ..backend import DropoutMask
from ..backend.arguments import check_integer
from ..backend.recording import get_recording
from ..errors import GraphError

_Result = TypeVar("_Result")

_POSITION_BITS = 44


class DropoutGenerator:
    """Assigns consecutive Philox offsets of one seed. Each `stream` is a disjoint range of them."""

    def __init__(self) -> None:
        self.stream = 0
        self.seed = self.position = 0
        self._is_seeded = False
        self._initialize_process()

    def _initialize_process(self) -> None:
        self._lock = threading.Lock()  # after a fork, the old one may be held
        if not self._is_seeded:
            self.seed = int.from_bytes(os.urandom(8), "little")

    def set_state(self, seed: int, position: int = 0) -> None:
        seed = check_integer("seed", seed, 0, 2**64 - 1)
        position = check_integer("position", position, 0, 2**_POSITION_BITS - 1)
        if get_recording():
            raise GraphError("capture cannot replay seed(); call it outside the captured function")
        with self._lock:
            self.seed, self.position, self._is_seeded = seed, position, True

    def create_mask(self, p: float) -> DropoutMask:
        with self._lock:
            mask = DropoutMask(p, self.seed, self.stream << _POSITION_BITS | self.position)
            self.position += 1
        return mask

    def reserve_offsets(self, count: int) -> int:
        """Advance as `count` masks would, and return the first one's offset."""
        with self._lock:
            self.position += count
            return self.stream << _POSITION_BITS | self.position - count


generator = DropoutGenerator()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=generator._initialize_process)

_MaskFactory = Callable[[float], DropoutMask]
_mask_factory: ContextVar[_MaskFactory] = ContextVar(
    "backendops_mask_factory", default=generator.create_mask
)
get_mask_factory = _mask_factory.get


def call_with_mask_factory(
    factory: _MaskFactory, function: Callable[..., _Result], arguments: Iterable[Any] = ()
) -> _Result:
    """Return `function(*arguments)`, whose dropout calls take their masks from `factory`."""
    token = _mask_factory.set(factory)
    try:
        return function(*arguments)
    finally:
        _mask_factory.reset(token)


def seed(n: int) -> None:
    """Make subsequent dropout masks identical on every run, backend and thread count."""
    generator.set_state(n)
