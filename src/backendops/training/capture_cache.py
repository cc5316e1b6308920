"""`capture`: choosing between an eager call, a recording and a replay."""

import threading
import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from ..backend import Backend
from ..backend.arguments import check_integer
from ..backend.host_data import as_host_array, is_on_host
from ..backend.precision import get_current_precision
from ..backend.recording import CapturingBackend, get_recording
from ..graph import Tensor
from ..graph.rng import generator
from ..graph.tape import is_in_no_grad, is_recording
from ..registry import get_backend
from .captured_call import Arguments, CapturedCall, get_children

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_MAX_WARM_SIGNATURES = 1024
# A full cache replaces only a graph that this many calls have not used. Recording costs more than
# an eager call, so signatures that alternate must not evict each other.
MIN_IDLE_CALLS = 256


def capture(
    function: Callable[_Parameters, _Result], *, max_graphs: int = 16
) -> Callable[_Parameters, _Result]:
    """Return `function`, replayed as a CUDA graph on `gpu`. Any other backend calls it.

    For each signature of the arguments, the first call is eager, the second records, and
    later ones run none of the function's Python. The signature has the shapes, strides and dtypes
    of arrays and Tensors, also inside tuples, lists and dicts, and the values of other arguments.

    A replay gives the same bits as a call. It follows the values of array arguments, parameters and
    gradients, Adam's settings and step count, and the dropout generator. Any other Python value
    that `function` reads is fixed, and its other side effects are not repeated. Returned Tensors
    and device arrays are copies.

    Recording raises GraphError if `function` reads a device value on the host, computes on a NumPy
    argument other than by taking views, uses another NumPy array, or stores a new device array.

    At most `max_graphs` graphs exist, each with its own memory. Other signatures get eager calls.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    cache = _GraphCache(function, check_integer("max_graphs", max_graphs, 1))

    @wraps(function, updated=())
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        backend = get_backend()
        # An enclosing Graph or capture records the function's ops itself.
        if not isinstance(backend, CapturingBackend) or is_recording() or get_recording():
            return function(*args, **kwargs)
        return cast("_Result", cache.call(backend, args, kwargs))

    return call


class _GraphCache:
    """The recorded graphs of one function.

    A signature includes the thread and the stream, so replays of one graph never overlap.
    """

    def __init__(self, function: Callable[..., Any], max_graphs: int) -> None:
        self._function, self._max_graphs = function, max_graphs
        self._lock = threading.Lock()  # for changes to the two dicts
        # One signature may have several graphs, such as with and without an earlier gradient.
        self._graphs: dict[Hashable, tuple[CapturedCall, ...]] = {}
        self._warm_hashes: dict[int, None] = {}  # of signatures after an eager call, oldest first
        self._call_count = 0

    def call(self, backend: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._call_count += 1
        arguments = Arguments()
        structure = _describe_argument(backend, (args, kwargs), arguments)
        if arguments.awaits_backward:
            return self._function(*args, **kwargs)
        layout = None
        if arguments.device_arrays:
            arguments.spans, layout = backend.locate_arrays(arguments.device_arrays)
        context = backend, backend.get_stream_key(), get_current_precision(), is_in_no_grad()
        signature = structure, layout, context, threading.get_ident()
        graph = next((x for x in self._graphs.get(signature, ()) if x.matches_state()), None)
        if graph is None:
            # A graph fixes the dropout seed, so one is not recorded while that keeps changing.
            warm_hash = hash((signature, generator.seed))
            if not self._should_record(warm_hash):
                result = self._function(*args, **kwargs)
                self._mark_warm(warm_hash)
                return result
            graph = CapturedCall(backend, self._function, (args, kwargs), arguments)
            with self._lock:
                self._warm_hashes.pop(warm_hash, None)
                self._graphs[signature] = (*self._graphs.get(signature, ()), graph)
        graph.last_call = self._call_count
        if graph.has_aliased_argument(arguments):
            return self._function(*args, **kwargs)
        return graph.replay(arguments)

    def _mark_warm(self, signature_hash: int) -> None:
        """The eager call has compiled the kernels, and created handles and other lazy state."""
        with self._lock:
            self._warm_hashes[signature_hash] = None
            if len(self._warm_hashes) > _MAX_WARM_SIGNATURES:
                del self._warm_hashes[next(iter(self._warm_hashes))]

    def _should_record(self, signature_hash: int) -> bool:
        """Free the graphs that can never replay, and return True if a new one may be recorded."""
        with self._lock:
            graphs = [x for group in self._graphs.values() for x in group if not x.is_stale()]
            is_warm = signature_hash in self._warm_hashes
            if is_warm and len(graphs) >= self._max_graphs:
                oldest = min(graphs, key=lambda graph: graph.last_call)
                if self._call_count - oldest.last_call > MIN_IDLE_CALLS:
                    graphs.remove(oldest)
            self._graphs = {
                signature: remaining
                for signature, group in self._graphs.items()
                if (remaining := tuple(graph for graph in group if graph in graphs))
            }
            return is_warm and len(graphs) < self._max_graphs


def _describe_argument(backend: Backend, value: Any, arguments: Arguments) -> Any:
    """Return the part of the signature for `value`, and add its arrays to `arguments`."""
    if (children := get_children(value)) is not None:
        keys = tuple(value) if type(value) is dict else None
        return type(value), keys, *[_describe_argument(backend, x, arguments) for x in children]
    if type(value) is Tensor and not value._is_parameter:
        arguments.kinds.append("tensor")
        arguments.device_arrays.append(backend.asarray(value._array))
        arguments.awaits_backward |= value.requires_grad
        return Tensor, value._carries_gradient
    if hasattr(value, "__dlpack__") and not isinstance(value, Tensor | np.generic):
        if not is_on_host(value):
            arguments.kinds.append("device")
            arguments.device_arrays.append(backend.asarray(value))
            return "device"
        array = as_host_array("an argument", value)
        arguments.kinds.append("host")
        arguments.host_arrays.append(array)
        return "host", array.shape, array.strides, array.dtype
    arguments.kinds.append("static")
    if isinstance(value, float | np.floating):
        return type(value), repr(value)  # NaN must equal itself, and -0.0 must differ from 0.0
    value_type: Any = type(value)
    if value_type.__hash__ is None:
        raise TypeError(
            "an argument of a captured function must be an array, a Tensor, a tuple, list or dict"
            f" of arguments, or hashable, got {type(value).__name__}"
        )
    if value_type.__hash__ is object.__hash__ and value_type.__weakrefoffset__:
        # Its graphs are freed once it is, such as those of a discarded KV cache.
        arguments.references.append(weakref.ref(value))
        return arguments.references[-1]
    return value_type, value
