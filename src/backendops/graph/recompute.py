"""Control over what a Graph saves: activation checkpointing, and blocks that it does not record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

from .recompute_core import call_as_segment
from .tape import NoGradScope, is_recording

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


def recompute(function: Callable[[*_Arguments], _Result], *args: *_Arguments) -> _Result:
    """Return `function(*args)`, and save only `args` for backward, which calls `function` again.

    This is activation checkpointing. The results and gradients are those of the direct call, bit
    for bit, also for the tensors that `function` closes over. The second call has the first one's
    dropout masks, precision and backend. Calls may be nested. Outside a Graph it is a direct call.

    `args` and the results may be of any type. Tensors and arrays among `args`, also inside tuples,
    lists and dicts, are saved with their current values. Anything else that `function` reads, such
    as a parameter, must not change before backward, which raises GraphError if the calls differ.
    Side effects happen twice.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    return call_as_segment(function, args) if is_recording() else function(*args)


@contextmanager
def no_grad() -> Iterator[None]:
    """Record nothing and turn dropout off, in a `with` block, in this thread or task.

    The block's results are constants, which any Graph accepts, even if they depend on parameters.
    A Graph that is entered inside the block records as usual.
    """
    with NoGradScope():
        yield
