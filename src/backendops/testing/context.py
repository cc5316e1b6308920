"""Test cases, and the context that runs them on a backend and compares with a reference."""

import dataclasses
import functools
import math
import re
import tracemalloc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import SkipTest

import numpy as np
from numpy.typing import ArrayLike

from ..backend import Array, Backend
from .expected import Expected, HostArray, as_float64, compare, require, require_same_bits
from .layouts import PaddedArray

Reference = Callable[..., Expected | Sequence[Expected]]
"""Computes a Backend method's expected results from NumPy arguments. Named after the method."""

_CALLERS: dict[Reference, Callable[..., Any]] = {}
_FINITE_DIFFERENCE_STEP = 1e-6
_MIN_POOLED_SIZE = 10_000
_POOL_SIZE = 524_287  # prime, so that no row or tile size is a multiple of the period


def register_caller(caller: Callable[..., Any]) -> Callable[[Any], Any]:
    """Map the decorated reference to `caller(backend, **arguments)`, not to a Backend method."""

    def decorate(reference: Reference) -> Reference:
        _CALLERS[reference] = caller
        return reference

    return decorate


@dataclass(frozen=True)
class Case:
    """One op call: its reference function, its host arguments, and each array's memory layout."""

    reference: Reference
    arguments: dict[str, Any]
    layouts: Mapping[str, str] = field(default_factory=dict)

    @property
    def arrays(self) -> dict[str, HostArray]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, np.ndarray)}

    @property
    def float_arrays(self) -> dict[str, HostArray]:
        return {name: x for name, x in self.arrays.items() if x.dtype.kind == "f"}

    def replace(self, **changes: Any) -> "Case":
        """Return a copy with the arguments in `changes` added or replaced."""
        return dataclasses.replace(self, arguments=self.arguments | changes)

    def with_layouts(self, **layouts: str) -> "Case":
        return dataclasses.replace(self, layouts=layouts)

    @np.errstate(all="ignore")
    def compute_expected(self) -> list[Expected]:
        unused = ("out", "precision")  # these do not affect the exact result
        result = self.reference(
            **{name: x for name, x in self.arguments.items() if name not in unused}
        )
        return [result] if isinstance(result, Expected) else list(result)

    def __str__(self) -> str:
        formatted = {}
        for name, x in self.arguments.items():
            layout = f" {self.layouts[name]}" if name in self.layouts else ""
            formatted[name] = f"<{x.shape}{layout}>" if isinstance(x, np.ndarray) else repr(x)
        return f"{self.reference.__name__}({', '.join(f'{n}={x}' for n, x in formatted.items())})"


def make_case(reference: Reference, /, **arguments: Any) -> Case:
    return Case(reference, arguments)


@contextmanager
def add_error_note(subject: object) -> Iterator[None]:
    """Add a note that names `subject` to any exception raised in the block."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in {subject}")
        raise


@contextmanager
def expect_error(error_type: type[Exception], name: str) -> Iterator[None]:
    """Require the block to raise `error_type` with a message that contains the word `name`."""
    try:
        yield
    except error_type as error:
        require(re.search(rf"\b{name}\b", str(error)), f"the error does not name {name}: {error}")
    else:
        raise AssertionError(f"an invalid {name} did not raise {error_type.__name__}")


@contextmanager
def trace_host_memory(backend: Backend) -> Iterator[None]:
    """Enable tracemalloc for the block, or skip the check if it cannot measure `backend`."""
    if backend.array_type is not np.ndarray or tracemalloc.is_tracing():
        raise SkipTest("requires host arrays and exclusive use of tracemalloc")
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


@functools.cache
def _get_normal_pool(dtype: np.dtype[Any]) -> HostArray:
    """Return `_POOL_SIZE` standard normal values, twice, so that any rotation is a slice."""
    return np.tile(np.random.default_rng(0).standard_normal(_POOL_SIZE).astype(dtype), 2)


class CheckContext:
    """The argument of every check: a backend, a float dtype and a seeded random generator."""

    def __init__(self, backend: Backend, dtype: str, seed: int) -> None:
        self.backend = backend
        self.dtype = np.dtype(dtype)
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> HostArray:
        """Return normal samples. A large array repeats a random rotation of a precomputed pool."""
        size = math.prod(shape)
        if size < _MIN_POOLED_SIZE:
            return self.array(self.rng.normal(mean, std, shape))
        start = self.rng.integers(_POOL_SIZE)
        values = np.resize(_get_normal_pool(self.dtype)[start:][: min(size, _POOL_SIZE)], shape)
        if std != 1 or mean:
            values *= std
            values += mean
        return values

    def full(self, value: float, *shape: int) -> HostArray:
        return np.full(shape, value, self.dtype)

    def array(self, values: ArrayLike) -> HostArray:
        return np.array(values, self.dtype)

    def to_device(self, x: HostArray, layout: str = "contiguous") -> Array:
        """Copy the host array `x` to the backend, in the named memory layout."""
        return PaddedArray(self.backend, x, layout).array

    def to_host(self, x: Array) -> HostArray:
        """Copy a backend array to the host, after checking its type."""
        array_type = self.backend.array_type
        message = f"a result has type {type(x).__name__}, expected {array_type.__name__}"
        require(isinstance(x, array_type), message)
        return self.backend.to_numpy(x).copy()

    def assert_close(
        self, label: str, actual: Array, value: ArrayLike, tolerance: ArrayLike = 0.0
    ) -> None:
        compare(label, self.to_host(actual), Expected(value, tolerance), self.dtype)

    def allocate_operands(self, call: Case) -> dict[str, PaddedArray]:
        return {
            name: PaddedArray(self.backend, x, call.layouts.get(name, "contiguous"))
            for name, x in call.arrays.items()
        }

    def invoke(self, call: Case, arrays: Mapping[str, Array]) -> list[Array]:
        """Call the backend with `arrays` substituted for the host arrays. Return its results."""
        arguments = {**call.arguments, **arrays}
        if call.reference in _CALLERS:
            results = _CALLERS[call.reference](self.backend, **arguments)
        else:
            results = getattr(self.backend, call.reference.__name__)(**arguments)
        if "out" in arguments:
            first = results[0] if isinstance(results, tuple) else results
            require(first is arguments["out"], "the returned array is not out")
        return list(results) if isinstance(results, tuple) else [results]

    def run(self, call: Case, **overrides: Array) -> list[Array]:
        """Call the backend, and require that the inputs and the padding around `out` are unchanged.

        `overrides` are passed as they are, instead of the host arrays of the same names.
        """
        with add_error_note(call):
            operands = {
                name: x for name, x in self.allocate_operands(call).items() if name not in overrides
            }
            results = self.invoke(call, {name: x.array for name, x in operands.items()} | overrides)
            if "out" in operands:
                operands.pop("out").require_padding_unchanged("memory around out was modified")
            for name, x in operands.items():
                x.require_unchanged(f"the input {name} was modified")
        return results

    def verify(
        self, call: Case, expected: Sequence[Expected] | None = None, **overrides: Array
    ) -> list[HostArray]:
        """Run `call`, and compare its results with `expected`, by default the reference's."""
        results = self.run(call, **overrides)
        with add_error_note(call):
            return self.compare(results, call.compute_expected() if expected is None else expected)

    def verify_twice(self, call: Case, expected: Sequence[Expected] | None = None) -> None:
        """Verify `call`, and require that a second run is bitwise identical."""
        for first, second in zip(self.verify(call, expected), self.run(call), strict=True):
            require_same_bits(self.to_host(second), first, f"{call} is not deterministic")

    def compare(self, results: Sequence[Array], expected: Sequence[Expected]) -> list[HostArray]:
        host_results = [self.to_host(result) for result in results]
        for index, (actual, expected_result) in enumerate(zip(host_results, expected, strict=True)):
            label = f"result {index}" if len(host_results) > 1 else "the result"
            compare(label, actual, expected_result, self.dtype)
        return host_results

    def assert_raises(self, error_type: type[Exception], name: str, call: Case) -> None:
        """Require `call` to raise `error_type`, name the argument, and modify no array."""
        with add_error_note(call):
            operands = self.allocate_operands(call)
            with expect_error(error_type, name):
                self.invoke(call, {label: x.array for label, x in operands.items()})
            for label, x in operands.items():
                x.require_unchanged(f"{label} was modified before the error")

    def check_gradients(self, forward: Case, backward: Case, names: str, dy: str = "dy") -> None:
        """Compare `backward`'s results with central differences of the backend's own `forward`.

        `names` lists the operands that those results are the gradients of. `dy` lists the arguments
        of `backward` that hold the gradients of `forward`'s leading results. Requires float64.
        """
        weights = [backward.arguments[name] for name in dy.split()]
        for name, grad in zip(names.split(), self.run(backward), strict=True):
            x = forward.arguments[name]
            for direction in (self.normal(*x.shape), self.normal(*x.shape)):
                plus, minus = (
                    self._compute_weighted_sum(
                        forward.replace(**{name: as_float64(x + step * direction)}), weights
                    )
                    for step in (_FINITE_DIFFERENCE_STEP, -_FINITE_DIFFERENCE_STEP)
                )
                slope = (plus - minus) / (2 * _FINITE_DIFFERENCE_STEP)
                terms = self.to_host(grad) * direction
                require(
                    abs(terms.sum() - slope) <= 1e-7 * (1 + abs(terms).sum()),
                    f"the gradient of {name} in {forward} gives a directional derivative of"
                    f" {terms.sum()}, but finite differences give {slope}",
                )

    def _compute_weighted_sum(self, call: Case, weights: Sequence[HostArray]) -> float:
        pairs = zip(self.run(call), weights, strict=False)
        return float(sum((self.to_host(result) * weight).sum() for result, weight in pairs))
