"""The GPU emulator, extended with the CuPy operations that ops without a kernel use.

NumPy computes them. As in CuPy, a host array is rejected, and a result is never a scalar.
"""

import operator

import numpy as np

from tests.gpu import emulator
from tests.gpu.emulator import arrays

FUNCTIONS = [
    "abs",
    "divide",
    "equal",
    "exp",
    "expm1",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "log",
    "logaddexp",
    "maximum",
    "not_equal",
    "sign",
    "sqrt",
    "square",
    "where",
    "zeros_like",
]
OPERATORS = ["add", "sub", "mul", "truediv", "pow", "eq", "lt", "ge", "neg"]


class ArrayWithMath(arrays.Array):
    def astype(self, dtype, order="C", copy=True):
        return super().astype(dtype, order, copy)

    def __getitem__(self, key):
        if _is_advanced(key):
            return _wrap_for_device(lambda x, *indices: x[indices])(self, *key)
        return super().__getitem__(key)

    def __setitem__(self, key, value):
        if _is_advanced(key):
            _to_host(self)[tuple(map(_to_host, key))] = _to_host(value)
        else:
            super().__setitem__(key, value)


def _is_advanced(key):
    return isinstance(key, tuple) and any(isinstance(item, arrays.Array) for item in key)


def _to_host(x):
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return emulator.get_host_view(x) if isinstance(x, arrays.Array) else x


def _wrap_for_device(function):
    def call(*arguments, out=None, **options):
        result = np.asarray(function(*map(_to_host, arguments), **options))
        if out is None:
            return arrays.to_device(ArrayWithMath, result)
        emulator.get_host_view(out)[...] = result
        return out

    return call


for _name in OPERATORS:
    _function = getattr(operator, _name)
    setattr(ArrayWithMath, f"__{_name}__", _wrap_for_device(_function))
    setattr(ArrayWithMath, f"__r{_name}__", _wrap_for_device(lambda a, b, f=_function: f(b, a)))
for _name in ("any", "max", "sum"):
    setattr(ArrayWithMath, _name, _wrap_for_device(getattr(np.ndarray, _name)))


def create_cupy_with_math():
    cupy = emulator.create_fake_cupy(ArrayWithMath)
    for name in FUNCTIONS:
        setattr(cupy, name, _wrap_for_device(getattr(np, name)))
    return cupy
