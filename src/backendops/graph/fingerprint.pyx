"""Small summaries of a checkpointed call, which compare equal if its replay computed the same.

Results are checksummed in full. The arrays saved for backward are many times larger, so only a
sample of each is, and parameters are tracked through their Storage.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport lround, pow
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ..backend.arrays cimport get_dtype, get_shape, get_size
from .backward_context cimport BackwardContext
from .storage cimport Recomputation, SavedArray
from .tensor_core cimport TensorCore

from ..backend.recording import get_recording

cnp.import_array()

cdef enum:
    SAMPLE_SIZE = 1024  # elements, approximately
    MAX_UNSAMPLED_SIZE = 8192  # hashing that many takes as long as gathering a sample
    LANE_COUNT = 8  # independent hash states, which hide the latency of the multiplication

cdef uint64_t HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # odd


cdef list fingerprint_saved_values(BackwardContext ctx, tuple saved_values):
    """Summarize everything that the backward function of `ctx` reads."""
    cdef list fingerprint = [fingerprint_value(ctx.backend, saved_values)]
    cdef SavedArray saved = ctx.last_saved
    while saved is not None:
        if saved.storage.is_parameter:
            fingerprint.append(ParameterState(ctx.backend, saved))
        saved = saved.previous
    return fingerprint


cdef list fingerprint_results(results):
    """Return a checksum for each Tensor in `results` and its nested tuples, lists and dicts."""
    cdef list checksums = [], pending = [results]
    cdef set visited_ids = set()
    while pending:
        value = pending.pop()
        if isinstance(value, TensorCore):
            tensor = <TensorCore>value
            checksums.append(compute_checksum(tensor.backend, tensor._array))
        elif isinstance(value, (tuple, list, dict)) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)
    return checksums


cdef fingerprint_value(backend, value):
    if isinstance(value, (tuple, list)):
        return [fingerprint_value(backend, item) for item in value]
    if isinstance(value, dict):
        return fingerprint_value(backend, list(value.items()))
    if value is None:
        return None
    if isinstance(value, (int, float, str, slice, cnp.generic)):
        return value if value == value else "nan"
    if isinstance(value, cnp.ndarray) or isinstance(value, backend.array_type):
        return get_shape(value), get_dtype(value), compute_checksum(backend, sample_array(value))
    if type(value) is Recomputation:  # the other call may have saved the array itself
        return Wildcard()
    return type(value)


@cython.final
cdef class Wildcard:
    """Equal to any value."""

    def __eq__(self, other):
        return True


@cython.final
cdef class ParameterState:
    """A parameter's values when an op saved them. Nothing is read unless they may have changed."""

    cdef object backend
    cdef SavedArray saved

    def __init__(self, backend, SavedArray saved):
        self.backend, self.saved = backend, saved.storage.save_array(saved.array, None)
        self.saved.copy, self.saved.is_overwritten = saved.copy, saved.is_overwritten

    def __eq__(self, other):
        if type(other) is not ParameterState:
            return False
        cdef SavedArray a = self.saved, b = (<ParameterState>other).saved
        if a.is_overwritten or b.is_overwritten:
            return False
        if a.storage is b.storage and a.copy is b.copy:
            return True
        return self.compute_checksum() == (<ParameterState>other).compute_checksum()

    cdef compute_checksum(self):
        array = self.saved.array if self.saved.copy is None else self.saved.copy
        return compute_checksum(self.backend, array)


cdef sample_array(array):
    """Return `array` if it is small, else a view of about SAMPLE_SIZE evenly spaced elements."""
    if get_size(array) <= MAX_UNSAMPLED_SIZE:
        return array
    cdef tuple shape = get_shape(array)
    cdef Py_ssize_t length, axis_count = len(shape) - shape.count(1)
    cdef Py_ssize_t samples_per_axis = max(2, lround(pow(SAMPLE_SIZE, 1.0 / axis_count)))
    return array[tuple([slice(None, None, length // samples_per_axis | 1) for length in shape])]


cdef compute_checksum(backend, array):
    """Hash the elements of `array` in C order. It is not cryptographic."""
    if get_recording() is not None:  # nothing has run yet; the eager call before was checked
        return None
    cdef cnp.ndarray host = cnp.PyArray_GETCONTIGUOUS(
        array if isinstance(array, cnp.ndarray) else backend.to_numpy(array)
    )
    cdef const char* data = cnp.PyArray_BYTES(host)
    cdef uint64_t[LANE_COUNT] states = [0, 0, 0, 0, 0, 0, 0, 0]
    cdef uint64_t word, checksum = 0
    cdef Py_ssize_t block, lane, offset, byte_count = cnp.PyArray_NBYTES(host)
    cdef Py_ssize_t block_count = byte_count // <Py_ssize_t>sizeof(states)
    for block in range(block_count):
        for lane in range(LANE_COUNT):
            memcpy(&word, data + (block * LANE_COUNT + lane) * sizeof(word), sizeof(word))
            states[lane] = update_hash(states[lane], word)
    for lane in range(LANE_COUNT):
        checksum = update_hash(checksum, states[lane])
    for offset in range(block_count * sizeof(states), byte_count):
        checksum = update_hash(checksum, <unsigned char>data[offset])
    return checksum


cdef inline uint64_t update_hash(uint64_t state, uint64_t word) noexcept:
    """It is a bijection of either argument, so a change to one word always changes the hash."""
    state = (state + word) * HASH_MULTIPLIER
    return (state << 29) | (state >> 35)
