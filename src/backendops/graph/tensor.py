"""Tensor: an array that can carry a gradient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..backend import Array
from ..errors import GraphError
from ..update_lock import get_update_lock
from . import reduction, unfused
from .elementwise import add, divide, mul, subtract
from .indexing import gather
from .matmul import matmul
from .tape import is_recording
from .tensor_core import TensorCore, set_tensor_class
from .views_core import basic_index, reshape, transpose

Operand: TypeAlias = Any
"""A Tensor, an array, a list or a number."""

_EXPORT_MESSAGE = (
    "converting a Tensor to an array inside a Graph would lose its gradient; use graph functions,"
    " such as stack or concat to join Tensors, or define an op with custom_op"
)

_Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]


def _make_reflected(operation: _Operator) -> _Operator:
    return lambda self, other: operation(other, self)


def _make_in_place(operation: _Operator) -> _Operator:
    """Create the augmented assignment for `operation`, such as `__iadd__` for `add`."""

    def update(self: "Tensor", other: Operand) -> "Tensor":
        is_parameter = self._is_parameter
        if is_parameter and is_recording():
            raise GraphError(
                "a parameter cannot be updated in place inside a Graph; update it after backward,"
                " or write h = h + x for a new value"
            )
        if is_parameter and _is_array(other) and other.dtype == np.float64:
            other = self.backend.asarray(other, self.dtype)  # a float64 rate promotes the step
        result = operation(self, other)
        if result.shape != self.shape:
            raise ValueError(
                f"an augmented assignment must keep the tensor's shape {self.shape}, got"
                f" {result.shape}; write h = h + x for a new value"
            )
        if is_parameter:
            self._overwrite_data(result._array)
        else:
            self._assign_result(result)
        return self

    return update


class Tensor(TensorCore):
    """`Tensor(data, requires_grad=False, name=None, *, copy=True)`: floats that ops can record.

    `data` is a float32 or float64 array, or a list or number, which becomes float32. It is copied
    to the current backend. With `copy=False` the Tensor shares the array's memory, which must not
    be modified between an op and its backward. `requires_grad=True` makes it a parameter, whose
    gradient `Graph.backward` adds to its `grad`. `name` labels it in `Graph.to_dot`.

    It has NumPy's `+`, `-`, `*`, `/`, `@` and indexing, `**` with a number, and comparisons, which
    give boolean arrays. `+=` and the other augmented assignments change the Tensor itself, as in
    PyTorch. They raise on a parameter inside a Graph, and on a view of another Tensor.
    """

    __slots__ = ("__weakref__",)
    __array_ufunc__ = None  # makes `array * tensor` call __rmul__
    __hash__ = object.__hash__  # by identity, though == compares elements
    __add__ = add
    __sub__ = subtract
    __mul__ = mul
    __truediv__ = divide
    __matmul__ = matmul
    __radd__ = _make_reflected(add)
    __rsub__ = _make_reflected(subtract)
    __rmul__ = _make_reflected(mul)
    __rtruediv__ = _make_reflected(divide)
    __rmatmul__ = _make_reflected(matmul)
    __iadd__ = _make_in_place(add)
    __isub__ = _make_in_place(subtract)
    __imul__ = _make_in_place(mul)
    __itruediv__ = _make_in_place(divide)
    __imatmul__ = _make_in_place(matmul)
    __ipow__ = _make_in_place(unfused.power)

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64."""
        dtype: np.dtype[Any] = self._array.dtype
        return dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(self._array.size)

    @property
    def T(self) -> "Tensor":  # noqa: N802 - NumPy's name
        """A view with the axes reversed."""
        return transpose(self, ())

    def numpy(self) -> NDArray[Any]:
        """The values as a NumPy array: `data` if that is on the host, and else a copy."""
        backend = self.backend
        values: NDArray[Any] = (
            self.data if backend.array_type is np.ndarray else backend.to_numpy(self._array)
        )
        return values

    def item(self) -> float:
        """The value of a Tensor of one element, as `float(t)` gives it."""
        if self.size != 1:
            raise TypeError(f"a scalar needs a Tensor of one element, got shape {self.shape}")
        return float(self.backend.to_numpy(self._array).item())

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """The same elements in another shape, where one length may be -1. A view if it can be."""
        return reshape(self, shape)

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        """A view, as in NumPy: `axes` is a permutation of all the axes, reversed by default."""
        return transpose(self, axes)

    def sum(self, axis: int | Iterable[int] | None = None, *, keepdims: bool = False) -> "Tensor":
        """The sum over one axis, several or all. `keepdims` leaves them with length 1."""
        return reduction.reduce("sum", self, axis, keepdims)

    def mean(self, axis: int | Iterable[int] | None = None, *, keepdims: bool = False) -> "Tensor":
        """The mean over one axis, several or all. `keepdims` leaves them with length 1."""
        return reduction.reduce("mean", self, axis, keepdims)

    def max(self, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> "Tensor":
        """The largest element over one axis, several or all. Ties share the gradient equally.

        `keepdims` leaves those axes in the result, with length 1.
        """
        return unfused.amax(self, axis, keepdims)

    def _overwrite_data(self, values: Array) -> None:
        with get_update_lock():
            self.get_writable_data()[...] = values

    def __getitem__(self, key: object) -> "Tensor":
        view = basic_index(self, key)
        return gather(self, key) if view is None else view

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __neg__(self) -> "Tensor":
        return mul(self, -1.0)

    def __abs__(self) -> "Tensor":
        return unfused.abs(self)

    def __pow__(self, exponent: float) -> "Tensor":
        return unfused.power(self, exponent)

    def __eq__(self, other: object) -> Array:
        return unfused.compare("equal", self, other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Array:
        return unfused.compare("not_equal", self, other) if _is_numeric(other) else NotImplemented

    def __lt__(self, other: Operand) -> Array:
        return unfused.compare("less", self, other)

    def __le__(self, other: Operand) -> Array:
        return unfused.compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> Array:
        return unfused.compare("greater", self, other)

    def __ge__(self, other: Operand) -> Array:
        return unfused.compare("greater_equal", self, other)

    def __contains__(self, value: Operand) -> bool:
        return bool(unfused.compare("equal", self, value).any())

    def __float__(self) -> float:
        return self.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self._carries_gradient and is_recording():
            raise TypeError(_EXPORT_MESSAGE)
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if self._carries_gradient and is_recording():
            raise BufferError(_EXPORT_MESSAGE)
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        values = self.backend.to_numpy(self._array)
        grad = None if self.grad is None else self.backend.to_numpy(self.grad)
        attributes = self.name, self.is_leaf, self._carries_gradient, self._is_parameter
        return restore_tensor, (type(self), values, grad, *attributes), self.__getstate__()

    def __repr__(self) -> str:
        values = self.backend.to_numpy(self._array)
        parts = [np.array2string(values, separator=", ", prefix="Tensor("), str(self.dtype)]
        if self.requires_grad:
            parts.append("requires_grad=True")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return f"Tensor({', '.join(parts)})"


def restore_tensor(
    cls: type[Tensor],
    values: NDArray[Any],
    grad: NDArray[Any] | None,
    name: str | None,
    is_leaf: bool,
    carries_gradient: bool,
    is_parameter: bool,
) -> Tensor:
    """Rebuild a copied or unpickled Tensor. Pickles store this function's name and arguments."""
    tensor = Tensor.__new__(cls)  # a subclass may take other arguments
    Tensor.__init__(tensor, values, is_parameter, name)
    tensor.requires_grad, tensor.grad = is_leaf and carries_gradient, grad
    if carries_gradient and not is_leaf:
        tensor._mark_unrecorded()
    return tensor


def _is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, Tensor)


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | Real | np.generic | list | tuple) or _is_array(value)


set_tensor_class(Tensor)
