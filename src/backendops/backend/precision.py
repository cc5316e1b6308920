"""The precision of GEMMs. A backend is allowed to use a lower one, but never required to."""

from collections.abc import Callable
from contextvars import ContextVar, Token
from functools import wraps
from typing import ParamSpec, TypeVar

from .arguments import check_choice
from .dtypes import WEIGHT_FORMATS

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

PRECISIONS = ("float32", "bfloat16")
PREPARED_PRECISIONS = ("float32", *WEIGHT_FORMATS)

_current_precision = ContextVar("backendops_precision", default="float32")
get_current_precision = _current_precision.get


class PrecisionScope:
    """A `with` block or a decorator. `contextmanager` would cost more than a small GEMM."""

    __slots__ = ("_precision", "_token")

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._token: Token[str] | None = None

    def __enter__(self) -> None:
        if self._token is not None:
            raise RuntimeError("this block was already entered; call use_precision again")
        self._token = _current_precision.set(self._precision)

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        assert self._token is not None
        _current_precision.reset(self._token)

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            token = _current_precision.set(self._precision)
            try:
                return function(*args, **kwargs)
            finally:
                _current_precision.reset(token)

        return call


def use_precision(precision: str) -> PrecisionScope:
    """Let the graph's GEMMs cast their float32 operands to a lower precision, in a `with` block.

    `precision` is "bfloat16", or "float32" for no cast. It holds in this thread or task, for
    `gemm`, `@`, `addmm_batch`, `linear_cross_entropy`, `attention` and `lstm`, and backward uses
    what forward used. Arrays, sums and results stay float32, and float64 is never lowered. A
    backend may be more exact than asked, and is wherever that is faster. Backend methods take
    `precision` as a keyword instead. The result is also a decorator.
    """
    return PrecisionScope(check_choice("precision", precision, PRECISIONS))
