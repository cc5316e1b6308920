"""A Tensor's state, and the invariant that prevents a gradient from being dropped silently.

A value that depends on a trainable tensor has an active GradSource. A graph can propagate that
value's gradient only if it is a leaf or one of the graph's own results, and rejects any other.
"""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport get_value

from ..backend.arrays cimport are_conforming, get_ndim, has_shape
from ..backend.graph_interface cimport as_float_operands
from .node cimport Node, awaits_grad, create_grad_source
from .storage cimport Storage, to_device
from .tape cimport Tape, get_active_tape, get_current_backend, is_grad_disabled

import numpy as np

from ..backend.recording import current_recording
from ..errors import GraphError

cnp.import_array()

cdef type tensor_class = TensorCore
cdef object recording_variable = current_recording


def set_tensor_class(type subclass):
    """Set the subclass of TensorCore that ops return."""
    global tensor_class
    tensor_class = subclass


cdef class TensorCore:
    """The compiled base class of Tensor."""

    def __init__(self, data, requires_grad=False, name=None, *, copy=True):
        backend = get_current_backend()
        cdef TensorCore source = data if isinstance(data, TensorCore) else None
        if source is not None:
            if carries_gradient(source) and get_active_tape() is not None:
                raise GraphError("Tensor(x) inside a Graph would lose x's gradient; use x itself")
            report_access(source)
            data = source._array
        array, = as_float_operands(backend, "data", (to_device(backend, data),))
        if not copy:
            require_shared_memory(backend, data, array)
        self._array = backend.copy(array) if copy else array[...]
        self.backend, self._shape = backend, None
        if source is None or copy:
            self.storage = Storage.__new__(Storage)
            self.storage.is_shared = not copy
        else:
            self.storage = source.storage
        self.reset_to_leaf()
        self.set_trainable(check_requires_grad(requires_grad))
        self.name = name
        if source is None or not carries_gradient(source) or carries_gradient(self):
            return
        # A copy of a leaf is a constant. Anything else is an unrecorded use of a parameter.
        if not (copy and source._is_leaf) and not is_grad_disabled():
            self._is_leaf, self.grad_source = False, source.grad_source

    cdef reset_to_leaf(self):
        self._is_leaf, self.grad_source, self.node = True, create_grad_source(False), None
        self.version = self.storage.version

    cdef set_trainable(self, bint trainable):
        self.grad_source.is_active = trainable
        if trainable:
            self.node = None
            self._is_parameter = self.storage.is_parameter = True

    cdef Node get_node(self, Tape tape):
        """Return this tensor's node on `tape`. Every Tensor operand is validated here."""
        cdef Node node = self.node
        if not carries_gradient(self):
            if node is not None and node.graph is tape.grad_source:
                return node
            if self.constant_node is None:
                self.constant_node = create_input_node(self)
            self.constant_node.name = self._name
            return self.constant_node
        if self._is_leaf:
            entry = tape.leaves.get(self.grad_source)
            if entry is not None:
                return <Node>(<tuple>entry)[1]
            node = create_input_node(self)
            node.needs_grad = node.is_leaf = True
            tape.leaves[self.grad_source] = self, node
            return node
        if not awaits_grad(node):
            raise GraphError(
                "an operand was computed from a trainable tensor outside this Graph, or in another"
                " thread, so its gradient would be lost; compute it inside the `with` block, in"
                " this thread. Only a value that must get no gradient should be detached"
            )
        if node.graph is not tape.grad_source:
            raise GraphError(
                "an operand is a result of another Graph that has not run backward, so its gradient"
                " would be lost; record both computations in one Graph. Only a value that must get"
                " no gradient should be detached"
            )
        if self.version != self.storage.version:
            raise GraphError(
                "an operand's memory was changed through another view, by an in-place dropout or an"
                " augmented assignment; use inplace=False, or h = h + x instead of h += x"
            )
        return node

    @property
    def data(self):
        """The values, as an array of the backend that shares their memory.

        Writing to it changes the tensor, but not the gradient of an op that has already read the
        tensor. Assigning an array of the same shape and dtype gives the tensor a copy of it.
        """
        report_access(self, True)
        self.storage.copy_saved_arrays(self.backend)
        return self.storage.export_alias(self._array)

    @data.setter
    def data(self, value):
        if not self._is_leaf and self.requires_grad:
            raise GraphError(
                "assigning to the data of a recorded result would lose its gradient; compute the"
                " new values with graph functions"
            )
        if self.storage.exports and value is self.storage.export_alias(self._array):
            return  # as after `w.data -= step`
        if report_access(self):
            raise GraphError(
                "capture cannot replay an assignment to data, which replaces the Tensor's array;"
                " write to the array instead, as in w.data[...] = values"
            )
        self._array = self.backend.copy(self.as_matching_array("data", value))
        self.storage = Storage.__new__(Storage)
        self.storage.is_parameter = self._is_parameter
        self.node, self.version = None, 0
        self.is_view = self.is_copy_on_write = False
        if not self._is_leaf:
            self.grad_source = None

    def get_writable_data(self):
        """Return the array for an immediate in-place update. A backward that saved it raises."""
        report_access(self, True)
        self.storage.mark_overwritten()
        # A caller may have made `data` read-only.
        return self.storage.export_alias(self._array) if self.storage.exports else self._array

    def _assign_result(self, TensorCore result not None):
        """Make this non-parameter tensor take the values and graph node of `result`."""
        if awaits_grad(self.node) and is_grad_disabled():
            raise GraphError(
                "an augmented assignment such as h += x inside no_grad would lose the gradient of"
                " h, a recorded result; write h = h + x for a new constant"
            )
        cdef bint has_views = self.storage.count_tensors() > 1 or self.storage.is_external
        cdef bint is_aliased = (
            has_views or self.storage.is_shared or self.storage.has_live_exports()
        )
        is_aliased |= report_access(self)  # the next replay reads the same memory
        # The views of a constant would receive values that carry a gradient, without a node.
        cdef bint gains_gradient = carries_gradient(result) and not carries_gradient(self)
        if not self.is_copy_on_write and (
            self.storage.is_parameter or (has_views and (self.is_view or gains_gradient))
        ):
            raise GraphError(
                "an augmented assignment such as h += x would also change a parameter or another"
                " Tensor that shares h's memory; write h = h + x for a new value"
            )
        if is_aliased and not self.is_copy_on_write:
            self.storage.copy_saved_arrays(self.backend)
            self._overwrite_data(result._array)
            self.storage.version += 1
        else:  # no alias can observe the difference, and saved arrays need no copy
            self._array, self.storage = result._array, result.storage
            self.is_view = self.is_copy_on_write = False
        self.version, self.node = self.storage.version, result.node
        self.name = self._name
        if gains_gradient or not self._is_leaf:
            self._is_leaf, self.grad_source = False, result.grad_source

    @property
    def grad(self):
        """The gradient summed over backward passes, as a backend array, or None.

        Assign None to clear it, or an array of the tensor's shape and dtype, which is copied.
        """
        report_access(self)
        return self._grad

    @grad.setter
    def grad(self, value):
        report_access(self)
        if value is None:
            self._grad = None
        elif value is not self._grad:  # they are identical after `w.grad *= scale`
            self._grad = self.backend.copy(self.as_matching_array("grad", value))

    def _exchange_grad(self, grad):
        """Set `grad` without copying it, and return the previous one."""
        previous, self._grad = self._grad, grad
        return previous

    @property
    def requires_grad(self):
        """Whether this is a trainable leaf, or a recorded result that backward will go through.

        Assign False to freeze a leaf, and True to train it.
        """
        return carries_gradient(self) and (self._is_leaf or awaits_grad(self.node))

    @requires_grad.setter
    def requires_grad(self, value):
        cdef bint trainable = check_requires_grad(value)
        report_access(self)
        if trainable == self.requires_grad:
            return
        if not self._is_leaf:
            if carries_gradient(self):
                raise GraphError(
                    "changing requires_grad on a result computed from a trainable tensor would lose"
                    " that tensor's gradient; set requires_grad on leaf tensors only"
                )
            self.reset_to_leaf()
        self.set_trainable(trainable)

    @property
    def is_leaf(self):
        """True unless it is the result of an op. Backward stores a `grad` only on a leaf."""
        return self._is_leaf

    def require_leaf(self, label):
        """Raise GraphError, naming this tensor `label`, if it is not a leaf."""
        if not self._is_leaf:
            raise GraphError(
                f"{label} is the result of an op, so backward never stores its gradient; pass the"
                " tensors that it was computed from, or for initial values create a new parameter"
                " with Tensor(values, requires_grad=True)"
            )

    @property
    def _carries_gradient(self):
        return carries_gradient(self)

    def _mark_unrecorded(self):
        """Mark a copy of a result that carries a gradient, so that every graph rejects it."""
        self._is_leaf, self.grad_source = False, create_grad_source(True)

    @property
    def name(self):
        """The label in `Graph.to_dot`, or None."""
        return self._name

    @name.setter
    def name(self, value):
        if value is not None and not isinstance(value, str):
            raise TypeError(f"name must be a string or None, got {type(value).__name__}")
        self._name = value
        if self.node is not None:
            self.node.name = value

    @property
    def shape(self):
        """The length of each axis."""
        return get_cached_shape(self)

    @property
    def ndim(self):
        """The number of axes."""
        return get_ndim(self._array)

    @cython.binding(True)  # so that help() shows its signature
    def detach(self):
        """Return a constant that shares this tensor's memory. No gradient flows through it."""
        report_access(self)
        cdef TensorCore tensor = create_tensor(self.backend, self._array, self.storage)
        tensor.reset_to_leaf()
        tensor.is_view = True
        return tensor

    cdef as_matching_array(self, str name, value):
        """Convert `value` to an array, which must have this tensor's shape and dtype."""
        data = self._array
        if isinstance(value, TensorCore):
            report_access(value)
            value = (<TensorCore>value)._array
        array = to_device(self.backend, value)
        if not are_conforming(self.backend, (data, array), 0):
            _, array = as_float_operands(self.backend, "tensor " + name, (data, array))
        if not has_shape(array, get_cached_shape(self)):
            raise ValueError(f"{name} must have shape {data.shape}, got {array.shape}")
        return array


cdef TensorCore create_tensor(backend, array, Storage storage):
    cdef TensorCore tensor = <TensorCore>tensor_class.__new__(tensor_class)
    tensor.backend, tensor._array, tensor.storage = backend, array, storage
    tensor.version = storage.version
    return tensor


cdef inline bint report_access(TensorCore tensor, bint may_write=False) except -1:
    """Return True if `capture` is recording, and the memory of `tensor` outlives the call."""
    recording = get_value(recording_variable)
    return recording is not None and recording.observer.observe_tensor(tensor, may_write)


cdef Node create_input_node(TensorCore tensor):
    cdef Node node = Node.__new__(Node)
    node.shape, node.name = get_cached_shape(tensor), tensor._name
    return node


cdef bint check_requires_grad(requires_grad) except -1:
    if not isinstance(requires_grad, (int, np.integer, np.bool_)):
        raise TypeError(f"requires_grad must be True or False, got {requires_grad!r}")
    return requires_grad


cdef require_shared_memory(backend, data, array):
    """Raise ValueError if `array`, the backend's conversion of `data`, is a copy."""
    if array is data or not isinstance(data, (cnp.ndarray, backend.array_type)):
        return
    if not isinstance(data, backend.array_type):
        raise ValueError(
            "copy=False cannot share host memory with this backend's device; use copy=True, or move"
            " data with the backend's asarray first"
        )
    if data.size and not backend.xp.may_share_memory(data, array):
        raise ValueError("copy=False cannot share unaligned or byte-swapped data; use copy=True")
