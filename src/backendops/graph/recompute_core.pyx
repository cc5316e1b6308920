"""Activation checkpointing: tape segments whose saved values are freed and later recomputed.

A segment's ops are recorded as usual and stay on the tape, so gradients take the same paths in the
same order as without checkpointing. Only their saved values are freed. When backward reaches the
segment, the function is replayed on a temporary tape, whose ops supply those values.
"""

cimport cython
cimport numpy as cnp

from .backward_context cimport BackwardContext, call_backward_function
from .fingerprint cimport fingerprint_results, fingerprint_saved_values
from .node cimport GradSource, Node
from .storage cimport SavedArray, Storage, copy_to_backend
from .tape cimport Tape, copy_context_without_tape, get_active_tape, get_current_backend
from .tensor_core cimport TensorCore, create_tensor

import numpy as np

from ..backend import DropoutMask
from ..backend.graph_interface import remove_broadcast
from ..errors import GraphError
from .rng import call_with_mask_factory, get_mask_factory

cnp.import_array()

cdef str DIFFERENCE_MESSAGE = (
    "recompute's function behaved differently when backward called it again"
)


def call_as_segment(function, tuple arguments):
    """Return `function(*arguments)`, and free what its ops saved on the active tape."""
    cdef Tape tape = get_active_tape()
    cdef Segment segment = Segment.__new__(Segment)
    segment.function, segment.context = function, copy_context_without_tape()
    segment.grad_source, segment.leaves = tape.grad_source, tape.leaves
    segment.arguments = map_nested(save_argument, arguments, {})
    cdef Py_ssize_t start = len(tape.entries), op_index, entry_index
    segment.masks = MaskLog(get_mask_factory())
    results = call_with_mask_factory(segment.masks.record_mask, function, arguments)
    cdef list entry_indices = find_differentiable_ops(tape.entries, start)
    if not entry_indices:
        return results
    segment.op_fingerprints = fingerprint_ops(tape.entries, entry_indices)
    segment.results_fingerprint = fingerprint_results(results)
    cdef BackwardContext ctx
    for op_index, entry_index in enumerate(entry_indices):
        ctx = tape.entries[entry_index]
        ctx.release_saved_arrays()
        ctx.output.recomputation = None
        ctx.backward_function = _replayed_backward
        tape.entries[entry_index + 1] = segment, op_index
    return results


def _replayed_backward(BackwardContext ctx, dy, Segment segment, Py_ssize_t op_index):
    if segment.replayed_ops is None:
        segment.replay()
    cdef BackwardContext replayed
    replayed, saved = segment.replayed_ops[op_index]
    del segment.replayed_ops[op_index:]  # backward has passed the later ops
    ctx.last_saved, ctx.backward_function = replayed.last_saved, replayed.backward_function
    replayed.release()
    call_backward_function(ctx, dy, saved)


@cython.final
cdef class MaskLog:
    """The dropout masks of a segment's first call, which its replay receives in the same order."""

    cdef object factory
    cdef list masks
    cdef Py_ssize_t replayed_count

    def __init__(self, factory):
        self.factory, self.masks = factory, []

    def record_mask(self, p):
        mask = self.factory(p)
        self.masks.append(mask)
        return mask

    def replay_mask(self, p):
        cdef Py_ssize_t index = self.replayed_count
        # DropoutMask rounds a p near 1.
        if index == len(self.masks) or self.masks[index].p != DropoutMask(p, 0).p:
            raise GraphError(
                f"{DIFFERENCE_MESSAGE}: the first call had no matching dropout with p={p}; pass p"
                " as an argument"
            )
        self.replayed_count += 1
        return self.masks[index]


@cython.final
cdef class Segment:
    """One call of a checkpointed function: how to repeat it, and fingerprints of what it did."""

    cdef object function
    cdef tuple arguments
    cdef object context  # the context variables, which include the backend and the precision
    cdef MaskLog masks
    cdef GradSource grad_source  # this and `leaves` are the Graph's
    cdef dict leaves
    cdef list op_fingerprints, results_fingerprint
    cdef list replayed_ops  # a (BackwardContext, saved values) pair for each op; None until replay

    cdef replay(self):
        arguments = map_nested(restore_argument, self.arguments, {})
        function, self.function, self.arguments = self.function, None, None
        # Sharing the Graph's identity makes its results and leaves valid operands again.
        cdef Tape tape = Tape.__new__(Tape)
        tape.grad_source, tape.leaves = self.grad_source, self.leaves
        try:
            results = self.context.run(record_call, tape, function, arguments, self.masks)
        except Exception as error:
            error.add_note("Raised while backward called recompute's function a second time.")
            raise
        cdef list entry_indices = find_differentiable_ops(tape.entries, 0)
        difference = describe_difference(
            self.op_fingerprints, fingerprint_ops(tape.entries, entry_indices)
        )
        if difference is None and fingerprint_results(results) != self.results_fingerprint:
            difference = "its results differ"
        if difference is not None:
            raise GraphError(
                f"{DIFFERENCE_MESSAGE}: {difference}. Pass the variables that change, such as a"
                " loop's, as arguments; use no random numbers but dropout's; and run backward"
                " before changing a parameter or the thread count"
            )
        self.replayed_ops = [tape.entries[index:index + 2] for index in entry_indices]


def record_call(Tape tape, function, tuple arguments, MaskLog masks):
    """Return `function(*arguments)`, recorded on `tape` while its Graph is running backward."""
    tape.start_recording()
    try:
        tape.grad_source.is_active = True
        return call_with_mask_factory(masks.replay_mask, function, arguments)
    finally:
        tape.grad_source.is_active = False
        tape.stop_recording()


cdef list find_differentiable_ops(list entries, Py_ssize_t start):
    """Return the indices in a tape's `entries`, from `start`, of the ops that backward may run."""
    return [index for index in range(start, len(entries), 2) if entries[index + 1] is not None]


cdef list fingerprint_ops(list entries, list entry_indices):
    """Return `(name, inputs, output shapes, saved values)` for each op, to compare two calls."""
    cdef dict node_indices = {}  # each call has its own nodes for its intermediate results
    cdef list fingerprints = [], inputs, output_shapes
    cdef BackwardContext ctx
    cdef Node node
    for index in entry_indices:
        ctx, saved = entries[index], entries[index + 1]
        inputs, output_shapes = [], []
        for node in ctx.inputs:
            if node is None:
                inputs.append(None)
            else:
                inputs.append(node_indices.get(node, node) if node.needs_grad else node.shape)
        for node in ctx.outputs:
            node_indices[node] = len(node_indices)
            output_shapes.append(node.shape)
        if ctx.backward_function is _replayed_backward:  # in a nested segment
            values = (<Segment>saved[0]).op_fingerprints[saved[1]][3]
        else:
            values = fingerprint_saved_values(ctx, saved)
        fingerprints.append((ctx.name, inputs, output_shapes, values))
    return fingerprints


cdef describe_difference(list expected_ops, list actual_ops):
    """Describe the first difference between two results of `fingerprint_ops`, or return None."""
    for index, (expected, actual) in enumerate(zip(expected_ops, actual_ops)):
        if actual[0] != expected[0]:
            return f"op {index} is {actual[0]}, not {expected[0]}"
        if actual[1:3] != expected[1:3]:
            return f"op {index}, {actual[0]}, has other operands"
        if actual != expected:
            return f"op {index}, {actual[0]}, reads other values"
    if len(actual_ops) != len(expected_ops):
        return f"its op count is {len(actual_ops)}, not {len(expected_ops)}"
    return None


# Arguments


@cython.final
cdef class SavedTensor:
    """A Tensor argument's state at the time of the call, which a later `h += y` does not change."""

    cdef SavedArray saved
    cdef object backend, name
    cdef Node node
    cdef GradSource grad_source
    cdef bint is_leaf, is_view, is_copy_on_write

    def __init__(self, TensorCore tensor):
        self.saved = tensor.storage.save_array(tensor._array, None)
        if tensor.storage.is_external or tensor.storage.has_live_exports():
            self.saved.make_copy(tensor.backend)
        self.backend, self.name, self.node = tensor.backend, tensor._name, tensor.node
        self.grad_source, self.is_leaf = tensor.grad_source, tensor._is_leaf
        self.is_view, self.is_copy_on_write = tensor.is_view, tensor.is_copy_on_write

    cdef TensorCore restore(self):
        if self.saved.is_overwritten:
            raise GraphError(
                "an argument of recompute was overwritten before backward, by an in-place dropout"
                " or a parameter update; use inplace=False, and run backward before the update"
            )
        array, storage = self.saved.array, self.saved.storage
        if self.saved.copy is not None:  # other ops may share the copy, and `+=` would change it
            array = copy_to_backend(self.backend, self.saved.copy)
            storage = Storage.__new__(Storage)
        cdef TensorCore tensor = create_tensor(self.backend, array, storage)
        tensor._name, tensor.node = self.name, self.node
        tensor.grad_source, tensor._is_leaf = self.grad_source, self.is_leaf
        tensor.is_view, tensor.is_copy_on_write = self.is_view, self.is_copy_on_write
        return tensor


def save_argument(value):
    cdef TensorCore tensor
    if isinstance(value, TensorCore):
        tensor = value
        # A parameter keeps its identity, and a subclass, which may have attributes, its type.
        is_subclass = type(tensor).__base__ is not TensorCore
        return tensor if tensor._is_parameter or is_subclass else SavedTensor(tensor)
    if isinstance(value, cnp.ndarray):  # it may be an index that must stay on the host
        if value.size and 0 in value.strides:
            return np.broadcast_to(remove_broadcast(value).copy("K"), value.shape)
        return value.copy("K")
    backend = get_current_backend()
    return copy_to_backend(backend, value) if isinstance(value, backend.array_type) else value


def restore_argument(value):
    return (<SavedTensor>value).restore() if type(value) is SavedTensor else value


cdef map_nested(convert, value, dict converted):
    """Apply `convert` to the leaves of nested tuples, lists and dicts, once for each object."""
    key, value_type = id(value), type(value)
    if key in converted:
        return converted[key]
    if value_type is list:
        converted[key] = items = []  # before its items, which may include the list itself
        items.extend([map_nested(convert, item, converted) for item in value])
    elif value_type is dict:
        converted[key] = items = {}
        items.update({name: map_nested(convert, item, converted) for name, item in value.items()})
    elif value_type is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = tuple([map_nested(convert, item, converted) for item in value])
        converted[key] = items if value_type is tuple else value._make(items)  # a named tuple
    else:
        converted[key] = convert(value)
    return converted[key]
