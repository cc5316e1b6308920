"""The forward half of an op: unwrapping its operands, saving arrays and recording its outputs."""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport get_value
from cpython.tuple cimport PyTuple_New

from ..backend.arrays cimport MAX_AXES, get_shape, has_shape, is_ndarray, set_tuple_item
from ..backend.graph_interface cimport is_on_host
from .backward_context cimport BackwardContext
from .node cimport GradSource, Node, create_grad_source
from .storage cimport Recomputation, SavedArray, Storage, copy_to_backend, is_unchanged, to_device
from .tape cimport get_active_tape, get_current_backend, is_grad_disabled
from .tensor_core cimport TensorCore, carries_gradient, create_tensor, get_cached_shape

from copy import deepcopy

import numpy as np

from ..backend.recording import HostArgument, current_recording
from ..errors import GraphError

cnp.import_array()

cdef enum:
    MIN_RECOMPUTED_BYTES = 1 << 20

cdef GradSource MULTIPLE_GRAD_SOURCES = create_grad_source(True)
cdef object recording_variable = current_recording
cdef type host_argument_type = HostArgument


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Op:
    """`Op(name, *operands, index_operand=-1)`: one call of a graph function.

    The function computes its output from `arrays`, calls `save_for_backward` for the operands that
    its backward function reads, and returns `record(output, backward_function, *saved)`. Each saved
    value must be passed to `record` directly, not in a container. Outside a graph nothing is saved.

    Host arrays are moved to the backend's device, except the operand at position `index_operand`:
    the backend validates indices on the host, to avoid a device synchronization.
    """

    def __init__(self, str name, *operands, Py_ssize_t index_operand=-1):
        self.initialize(name, operands, index_operand)

    cdef initialize(self, str name, tuple operands, Py_ssize_t index_operand):
        self.name, self.operands, self.index_operand = name, operands, index_operand
        self.backend = backend = get_current_backend()
        cdef Py_ssize_t index, operand_count = len(operands)
        cdef tuple arrays = PyTuple_New(operand_count), inputs
        recording = get_value(recording_variable)
        for index in range(operand_count):
            x = operands[index]
            if isinstance(x, TensorCore):
                if recording is not None:
                    recording.observer.observe_tensor(x)
                merge_grad_source(self, <TensorCore>x)
                x = (<TensorCore>x)._array
            elif isinstance(x, (list, tuple)):
                self.merge_nested_grad_sources(x, MAX_AXES)  # bounded: a list may contain itself
            elif index != index_operand and x is not None:
                x = to_device(backend, x)
            set_tuple_item(arrays, index, x)
        self.arrays, self.tape = arrays, get_active_tape()
        if self.tape is None:
            if self.grad_source is not None and is_grad_disabled():
                self.grad_source = None
            return
        inputs = PyTuple_New(operand_count)
        for index in range(operand_count):
            x = operands[index]
            if isinstance(x, TensorCore):
                set_tuple_item(inputs, index, (<TensorCore>x).get_node(self.tape))
            else:
                set_tuple_item(inputs, index, None if x is None else Node.__new__(Node))
        self.inputs, self.needs_grad = inputs, self.grad_source is not None
        if self.needs_grad:
            self.grad_source = self.tape.grad_source

    cdef merge_nested_grad_sources(self, items, int max_depth):
        """Track Tensors in a list operand, which NumPy converts to numbers outside a graph."""
        for item in items:
            if isinstance(item, TensorCore):
                merge_grad_source(self, <TensorCore>item)
            elif max_depth and isinstance(item, (list, tuple)):
                self.merge_nested_grad_sources(item, max_depth - 1)

    cpdef bint needs_input_grad(self, Py_ssize_t index) except -1:
        """Return True if operand `index` needs a gradient."""
        if not self.needs_grad:
            return False
        cdef Node node = <Node>self.inputs[index]
        return node is not None and node.needs_grad

    # Saving arrays

    cpdef save_for_backward(self, Py_ssize_t index, Py_ssize_t needed_by=-1):
        """Save and return operand `index`, or None if operand `needed_by` needs no gradient."""
        if not self.needs_grad or (needed_by >= 0 and not self.needs_input_grad(needed_by)):
            return None
        x, array = self.operands[index], self.arrays[index]
        cdef SavedArray saved
        if isinstance(x, TensorCore):
            self.last_saved = saved = (<TensorCore>x).storage.save_array(array, self.last_saved)
            if saved.storage.is_external or saved.storage.has_live_exports():
                saved.make_copy(self.backend)
                return saved.copy
            return array
        if array is not x or x is None or isinstance(x, (float, int, np.generic)):
            return array  # a copy on the device, or an immutable value
        if isinstance(x, (list, tuple)):
            return deepcopy(x)
        if index == self.index_operand and get_value(recording_variable) is not None:
            return x  # a replay validates indices before it starts, so a copy could not be checked
        if index == self.index_operand and is_ndarray(x):
            return cnp.PyArray_NewCopy(x, cnp.NPY_CORDER)
        if index == self.index_operand and is_on_host(x):
            return self.backend.to_numpy(x).copy()
        return copy_to_backend(self.backend, x)

    cpdef save_or_recompute(self, Py_ssize_t index, Py_ssize_t needed_by):
        """Return the operand's Recomputation if it is still valid, else `save_for_backward`."""
        cdef Recomputation recomputation = None
        if self.needs_input_grad(needed_by):
            recomputation = (<Node>self.inputs[index]).recomputation
        if (
            recomputation is not None
            and not (<TensorCore>self.operands[index]).storage.is_modified
            and is_unchanged(recomputation.last_saved)
        ):
            return recomputation
        return self.save_for_backward(index, needed_by)

    cpdef bint should_recompute(self, array) except -1:
        """Return True if the output `array` is large enough to recompute instead of saving."""
        return self.needs_grad and get_byte_count(array) >= MIN_RECOMPUTED_BYTES

    def set_recomputation(self, function, *arguments):
        """Declare that `function(*arguments)` reproduces the first output from saved arrays."""
        self.recomputation = Recomputation.__new__(Recomputation)
        self.recomputation.function = function
        self.recomputation.arguments = arguments
        self.recomputation.last_saved = self.last_saved

    cpdef save_output(self, array):
        """Save and return `array`, which will be recorded as an output."""
        if self.needs_grad:
            self.last_saved = (<Storage>Storage.__new__(Storage)).save_array(array, self.last_saved)
        return array

    # Recording outputs

    def record(self, array, backward_function, *saved):
        """Record `array`, a newly allocated output, and return it as a Tensor."""
        return self.record_output(array, backward_function, saved)

    cdef TensorCore record_output(self, array, backward_function, tuple saved):
        """`record`, for compiled callers."""
        return self.record_tensor(self.create_output(array), backward_function, saved)

    def record_outputs(self, arrays, backward_function, *saved):
        """Record several outputs. In backward, `dy` or any of `ctx.extra_grads` may be None."""
        cdef list tensors = [self.create_output(array) for array in arrays]
        if self.tape is not None:
            self.extra_outputs = tuple([self.attach_node(tensor) for tensor in tensors[1:]])
        else:
            for tensor in tensors:
                (<TensorCore>tensor).grad_source = self.grad_source
        self.record_tensor(tensors[0], backward_function, saved)
        return tuple(tensors)

    cdef TensorCore record_view(self, array, backward_function, tuple saved):
        """Record an output that shares the first operand's memory."""
        x = self.operands[0]
        if isinstance(x, TensorCore) and (self.tape is not None or not is_grad_disabled()):
            # A view of a parameter depends on it after this graph too, and if it is unfrozen later.
            self.grad_source = (<TensorCore>x).grad_source
        cdef TensorCore view = create_tensor(self.backend, array, self.get_input_storage())
        view.is_view = True
        return self.record_tensor(view, backward_function, saved)

    def get_in_place_buffer(self):
        """Return the first operand's array, to be overwritten and passed to `record_in_place`."""
        x, array = self.operands[0], self.arrays[0]
        if self.get_input_storage().is_parameter:
            raise GraphError(
                f"in-place {self.name} would overwrite a trainable or frozen parameter; use"
                " inplace=False"
            )
        if array is not x and not isinstance(x, TensorCore):
            raise TypeError(
                f"in-place {self.name} cannot change a host array on this backend's device; use"
                " inplace=False, or move the array with the backend's asarray first"
            )
        return array

    def record_in_place(self, array, backward_function, *saved):
        """Record the overwritten first operand as the output, and return it."""
        cdef Storage storage = self.get_input_storage()
        storage.mark_overwritten()
        storage.version += 1
        cdef TensorCore tensor
        if not isinstance(self.operands[0], TensorCore):
            tensor = create_tensor(self.backend, array[...], storage)
            return self.record_tensor(tensor, backward_function, saved)
        tensor = <TensorCore>self.operands[0]
        if self.tape is None:
            return tensor
        tensor.version, self.grad_source = storage.version, tensor.grad_source
        return self.record_tensor(tensor, backward_function, saved)

    cdef Storage get_input_storage(self):
        """Return the Storage of the first operand."""
        x = self.operands[0]
        if isinstance(x, TensorCore):
            return (<TensorCore>x).storage
        cdef Storage storage = Storage.__new__(Storage)
        storage.is_external = True
        return storage

    cdef TensorCore create_output(self, array):
        cdef SavedArray saved = self.last_saved
        while saved is not None and saved.array is not array:
            saved = saved.previous
        return create_tensor(
            self.backend, array, Storage.__new__(Storage) if saved is None else saved.storage
        )

    cdef Node attach_node(self, TensorCore tensor):
        """Create the graph node of the output `tensor`."""
        cdef Node node = Node.__new__(Node), first = <Node>self.inputs[0] if self.inputs else None
        if first is not None and first.shape is not None and has_shape(tensor._array, first.shape):
            tensor._shape = first.shape  # saves allocating a tuple
        node.shape, node.needs_grad = get_cached_shape(tensor), self.needs_grad
        node.graph = self.tape.grad_source
        tensor.grad_source, tensor.node = self.grad_source, node
        return node

    cdef TensorCore record_tensor(self, TensorCore tensor, backward_function, tuple saved):
        if self.tape is None:
            tensor.grad_source = self.grad_source
            return tensor
        cdef Node node
        cdef Py_ssize_t index
        for index in range(len(self.inputs)):
            node = <Node>self.inputs[index]
            if node is not None and node.shape is None:  # the backend has validated it by now
                node.shape = get_operand_shape(self.backend, self.arrays[index])
        cdef BackwardContext ctx = BackwardContext.__new__(BackwardContext)
        ctx.name, ctx.backend, ctx.backward_function = self.name, self.backend, backward_function
        ctx.inputs, ctx.last_saved = self.inputs, self.last_saved
        ctx.output, ctx.extra_outputs = self.attach_node(tensor), self.extra_outputs
        ctx.output.recomputation = self.recomputation
        entry = ctx, saved if self.needs_grad else None
        self.tape.entries.extend(entry)
        # A traceback may keep this Op alive.
        self.tape = self.operands = self.arrays = self.last_saved = self.recomputation = None
        return tensor


@cython.final
cdef class OptionalOutput:
    """Like `Op.save_output`, for an output that backward can do without if it is overwritten."""

    cdef SavedArray saved

    def save(self, TensorCore output not None):
        """Track the recorded `output`."""
        self.saved = output.storage.save_array(output._array, None)

    def get_array(self):
        """Return the values that forward computed, or None if they were overwritten."""
        if self.saved.is_overwritten:
            return None
        return self.saved.array if self.saved.copy is None else self.saved.copy


cdef inline void merge_grad_source(Op op, TensorCore operand) noexcept:
    if carries_gradient(operand) and operand.grad_source is not op.grad_source:
        op.grad_source = operand.grad_source if op.grad_source is None else MULTIPLE_GRAD_SOURCES


cpdef Op create_op(str name, tuple operands, Py_ssize_t index_operand=-1):
    """`Op(name, *operands, index_operand=index_operand)`, without the cost of calling a class."""
    cdef Op op = Op.__new__(Op)
    op.initialize(name, operands, index_operand)
    return op


cpdef Op create_arithmetic_op(str name, a, b):
    """Return `Op(name, a, b)`, with an integer or boolean array cast to the Tensor's dtype."""
    return create_op(name, (promote_integers(a, b), promote_integers(b, a)))


cdef inline promote_integers(x, other):
    if isinstance(x, (TensorCore, float, int)) or not isinstance(other, TensorCore):
        return x
    cdef TensorCore tensor = <TensorCore>other
    cdef bint is_array = is_ndarray(x) or type(x) in (tensor.backend.array_type, host_argument_type)
    if is_array and x.dtype.kind in "biu":
        return x.astype(tensor._array.dtype)
    return x


cdef inline Py_ssize_t get_byte_count(x) except -1:
    if is_ndarray(x):
        return cnp.PyArray_NBYTES(<cnp.ndarray>x)
    return x.nbytes


cdef tuple get_operand_shape(backend, value):
    if isinstance(value, (float, int)):
        return ()
    if isinstance(value, (cnp.ndarray, np.generic)) or type(value) is backend.array_type:
        return get_shape(value)
    if type(value) is host_argument_type:
        return value.shape
    return np.shape(value) if isinstance(value, (list, tuple)) else backend.asarray(value).shape
