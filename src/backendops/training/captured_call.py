"""One recorded call: the Python state that its graph assumes, and the effects that replays have."""

import gc
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..backend import Array, DropoutMask
from ..backend.graph_interface import copy_into
from ..backend.recorded_mask import RecordedMask
from ..backend.recording import HostArgument, Recording, Span
from ..errors import GraphError
from ..graph import Tensor
from ..graph.rng import call_with_mask_factory, generator
from .adam import Adam, block_updates
from .recorded_step import RecordedStep
from .signals import call_with_signals_deferred


@dataclass(slots=True)
class Arguments:
    """The leaves of one call's nested arguments, in order."""

    kinds: list[Literal["host", "device", "tensor", "static"]] = field(default_factory=list)
    host_arrays: list[NDArray[Any]] = field(default_factory=list)
    device_arrays: list[Array] = field(default_factory=list)
    """Those of Tensors included."""
    spans: list[Span] = field(default_factory=list)
    """The memory of `device_arrays`."""
    references: list[weakref.ref[Any]] = field(default_factory=list)
    """The static arguments that the signature holds weakly."""
    awaits_backward: bool = False
    """Whether one is a result of a Graph that has not run backward."""


def get_children(value: Any) -> Iterable[Any] | None:
    """Return the items of a tuple, named tuple, list or dict, and None for anything else."""
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return list(value)
    return value.values() if type(value) is dict else None


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    children = get_children(value)
    if children is None:
        return convert(value)
    items = [map_leaves(convert, child) for child in children]
    if type(value) is dict:
        return dict(zip(value, items, strict=True))
    return getattr(value, "_make", type(value))(items)


@dataclass(slots=True)
class _TensorState:
    """A Tensor whose memory outlives the call, such as a parameter."""

    reference: weakref.ref[Tensor]
    array: Array
    carries_gradient: bool
    original_grad: Array | None
    """Its gradient before the recording, which does not run and so must not change it."""
    input_grad: Array | None
    """Where the graph reads the gradient from before the call, if there is one."""
    output_grad: Array | None = None
    may_write: bool = False


@dataclass(slots=True)
class _Output:
    """A returned device array or Tensor, which the next replay overwrites."""

    array: Array
    is_tensor: bool = False
    carries_gradient: bool = False
    name: str | None = None


class CapturedCall:
    """Records `function(*args, **kwargs)` without running it. `nested` is `(args, kwargs)`."""

    def __init__(
        self, backend: Any, function: Callable[..., Any], nested: Any, arguments: Arguments
    ) -> None:
        self.last_call = 0
        self._backend, self._references = backend, arguments.references
        self._recording: Recording = backend.create_recording()
        self._tensors: dict[int, _TensorState] = {}  # by id
        self._steps: list[RecordedStep] = []
        self._seed, self._mask_count = generator.seed, 0
        self._mask_offset: tuple[Array, NDArray[np.uint64]] | None = None  # on device and host
        self._host_arguments = [HostArgument(self._recording, x) for x in arguments.host_arrays]
        self._recording.observer = self
        try:
            # A signal handler's work, such as saving a checkpoint, must not be recorded.
            record = partial(self._record, function, nested, arguments)
            self._outputs = call_with_signals_deferred(record)
        except BaseException as error:
            error.add_note(
                "Raised while capture recorded the function, which did not run. It may not copy"
                " between the host and the device with CuPy, or call CuPy's matmul."
                if isinstance(error, RuntimeError) and not isinstance(error, GraphError)
                else "Raised while capture recorded the function, which did not run."
            )
            raise
        finally:
            self._recording.observer = None
            self._restore_grads()
        self._require_no_stored_arrays()

    # Recording

    def _record(self, function: Callable[..., Any], nested: Any, arguments: Arguments) -> Any:
        kinds, host_arguments = iter(arguments.kinds), iter(self._host_arguments)
        mirrors = iter(self._recording.mirror_arrays(arguments.device_arrays))

        def replace_argument(value: Any) -> Any:
            kind = next(kinds)
            if kind == "tensor":
                tensor = Tensor(next(mirrors), name=value.name, copy=False)
                if value._carries_gradient:
                    tensor._mark_unrecorded()
                return tensor
            if kind == "static":
                return value
            return next(host_arguments if kind == "host" else mirrors)

        args, kwargs = map_leaves(replace_argument, nested)
        with self._recording.record():
            result = call_with_mask_factory(self._create_mask, partial(function, **kwargs), args)
        return map_leaves(self._create_output, result)

    def _create_mask(self, p: float) -> DropoutMask:
        self._mask_offset = self._mask_offset or self._recording.create_input((), np.uint64)
        self._mask_count += 1
        return RecordedMask(p, self._seed, self._mask_count - 1, self._mask_offset[0])

    def _create_output(self, value: Any) -> Any:
        detach = self._recording.detach
        if isinstance(value, self._backend.array_type):
            return _Output(detach(value))
        if not isinstance(value, Tensor):
            return value
        if value._is_parameter and not self._recording.owns(value._array):
            return value
        self.observe_tensor(value)
        return _Output(detach(value._array), True, value._carries_gradient, value.name)

    def observe_tensor(self, tensor: Tensor, may_write: bool = False) -> bool:
        """Called before each use of `tensor`. Return True if its memory outlives the call."""
        array = tensor._array
        if not isinstance(array, self._backend.array_type):
            raise GraphError(
                "capture cannot replay the use of a Tensor in host memory; create it while the gpu"
                " backend is current"
            )
        if not array.size or self._recording.owns(array):
            return False
        state = self._tensors.get(id(tensor))
        if state is None or state.reference() is not tensor:
            self._recording.retain(array)
            grad = tensor._exchange_grad(None)
            state = _TensorState(weakref.ref(tensor), array, tensor._carries_gradient, grad, None)
            self._tensors[id(tensor)] = state
            if grad is not None:
                state.input_grad = self._recording.allocate_static(grad.shape, grad.dtype)
                tensor._exchange_grad(state.input_grad)
        state.may_write |= may_write
        return True

    def observe_step(self, optimizer: Adam) -> Array | None:
        """Record `optimizer.step()`, and return its result."""
        step, norm = RecordedStep.record(self._recording, optimizer, self._steps)
        self._steps.append(step)
        return norm

    def _restore_grads(self) -> None:
        """Also forget the Tensors that were created in the call, as views of outside memory."""
        for key, state in list(self._tensors.items()):
            if (tensor := state.reference()) is None:
                del self._tensors[key]
                continue
            grad = tensor._exchange_grad(state.original_grad)
            state.original_grad = None
            state.output_grad = None if grad is None else self._recording.detach(grad)

    def _require_no_stored_arrays(self) -> None:
        if self._recording.count_temporaries():
            gc.collect()
        if self._recording.count_temporaries():
            raise GraphError(
                "the captured function stored a new Tensor or device array outside itself, in a"
                " list, an attribute or a returned object, which a replay would not repeat; return"
                " it, alone or in a tuple, list or dict, or write it to an existing array. The"
                " stored value is uninitialized"
            )
        if not self.matches_state():
            raise GraphError(
                "the captured function changed requires_grad of a Tensor from outside, which a"
                " replay would not repeat; set it outside the function"
            )

    # Replaying

    def is_stale(self) -> bool:
        """Return True if something that the graph uses was freed or replaced."""
        for state in self._tensors.values():
            if (tensor := state.reference()) is None or tensor._array is not state.array:
                return True
        is_freed = any(reference() is None for reference in self._references)
        return is_freed or self._has_old_seed() or any(step.is_stale() for step in self._steps)

    def matches_state(self) -> bool:
        """Return True if an eager call would now launch what the graph does."""
        for state in self._tensors.values():
            tensor = state.reference()
            if (
                tensor is None
                or tensor._array is not state.array
                or tensor._carries_gradient is not state.carries_gradient
                or (tensor.grad is None) is not (state.input_grad is None)
            ):
                return False
        return not self._has_old_seed() and all(step.matches_state() for step in self._steps)

    def _has_old_seed(self) -> bool:
        return self._mask_count > 0 and self._seed != generator.seed

    def has_aliased_argument(self, arguments: Arguments) -> bool:
        """Return True if the function also reaches an argument's memory directly, not its copy."""
        return any(map(self._recording.is_retained, arguments.device_arrays))

    def replay(self, arguments: Arguments) -> Any:
        recording = self._recording
        recording.copy_spans(arguments.spans, to_mirror=True)
        for host_argument, array in zip(self._host_arguments, arguments.host_arrays, strict=True):
            host_argument.value = array
        for host_step in recording.host_steps:  # an invalid id raises here, before any effect
            host_step()
        tensors = [state.reference() for state in self._tensors.values()]
        with block_updates(tensors):
            call_with_signals_deferred(partial(self._launch, tensors, arguments.spans))
        for check in recording.final_checks:
            check()
        return map_leaves(self._copy_output, self._outputs)

    def _launch(self, tensors: list[Any], spans: list[Span]) -> None:
        states = list(zip(tensors, self._tensors.values(), strict=True))
        for tensor, state in states:
            if state.input_grad is not None:
                copy_into(self._backend, tensor.grad, state.input_grad)
            if state.may_write:
                tensor.get_writable_data()  # a pending backward that saved it will raise
        if self._mask_offset:
            self._mask_offset[1][()] = generator.reserve_offsets(self._mask_count)
        for step in self._steps:
            step.advance()
        self._recording.launch()
        self._recording.copy_spans(spans, to_mirror=False)
        for tensor, state in states:
            if state.input_grad is not None or state.output_grad is not None:
                tensor.grad = state.output_grad  # which copies it
        for step in self._steps:
            step.queue_norm()

    def _copy_output(self, value: Any) -> Any:
        if type(value) is HostArgument:
            return value.value
        if type(value) is not _Output:
            return value
        if not value.is_tensor:
            return self._backend.copy(value.array)
        tensor = Tensor(value.array, name=value.name)
        if value.carries_gradient:
            tensor._mark_unrecorded()
        return tensor
