"""Streams, events, copies and stream capture, with CUDA's rules enforced.

Work runs when it is submitted, unless its stream is capturing. A graph then holds the work's
argument bytes, and none of its memory.
"""

import ctypes
import itertools
import weakref
from functools import partial

import numpy as np

from .memory import enable_reuse, find_allocation, require
from .state import state

_HOST_TO_DEVICE, _DEVICE_TO_DEVICE = 1, 3
_CAPTURE_UNSUPPORTED, _CAPTURE_INVALIDATED = 900, 901
_DEFAULT_STREAM = 0x5EA  # its handle

_stream_handles = itertools.count(_DEFAULT_STREAM + 1)
_pinned_blocks = weakref.WeakValueDictionary()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Graph:
    def __init__(self, nodes):
        self._nodes = nodes
        state.graphs.add(self)

    def launch(self):
        require(not get_current_stream().is_capturing(), "a graph was launched during a capture")
        state.calls.append("graph")
        for node in self._nodes:
            node()


class Stream:
    def __init__(self, *, non_blocking):
        require(non_blocking, "other threads could not use the default stream during a capture")
        self.ptr = next(_stream_handles)
        self._nodes, self._is_invalidated = None, False

    def use(self):
        state.thread_local.stream = self

    def is_capturing(self):
        return self._nodes is not None

    def begin_capture(self):
        if self.ptr == _DEFAULT_STREAM:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        require(not self.is_capturing(), "the stream is already capturing")
        enable_reuse()
        self._nodes, self._is_invalidated = [], False

    def end_capture(self):
        require(self.is_capturing(), "the stream is not capturing")
        nodes, self._nodes = self._nodes, None
        if self._is_invalidated:
            raise CUDARuntimeError(_CAPTURE_INVALIDATED)
        return Graph(nodes)

    def submit(self, work):
        if self._is_invalidated:
            raise CUDARuntimeError(_CAPTURE_INVALIDATED)
        if self.is_capturing():
            self._nodes.append(work)
        else:
            work()

    def synchronize(self):
        if self.is_capturing():
            self._is_invalidated = True
            raise CUDARuntimeError(_CAPTURE_UNSUPPORTED)
        state.record_sync()


default_stream = Stream(non_blocking=True)
default_stream.ptr = _DEFAULT_STREAM


def get_current_stream():
    return getattr(state.thread_local, "stream", default_stream)


def submit(work, stream_handle=None):
    """Submit `work` to the current stream. A launch on any other one would escape a capture."""
    stream = get_current_stream()
    require(stream_handle in (None, stream.ptr), "the stream is not the current one")
    stream.submit(work)


class Event:
    """An event that is recorded while `state.is_busy` stays incomplete until the next sync."""

    def __init__(self, *, disable_timing):
        self._completes_at = 0

    def record(self, stream):
        require(not stream.is_capturing(), "a captured event cannot be queried")
        self._completes_at = state.sync_count + state.is_busy

    done = property(lambda self: state.sync_count >= self._completes_at)

    def synchronize(self):
        if not self.done:
            state.record_sync()


class Device:
    def __init__(self, device):
        self._device = device

    def __enter__(self):
        self._previous, state.device = state.device, self._device

    def __exit__(self, *_):
        state.device = self._previous


class PinnedMemory(np.ndarray):
    ptr: int


def allocate_pinned(size):
    block = PinnedMemory(size, np.uint8)
    block.ptr = block.ctypes.data
    _pinned_blocks[block.ptr] = block
    return block


def copy_async(destination, source, size, kind, stream_handle):
    """cudaMemcpyAsync."""
    require(kind in (_HOST_TO_DEVICE, _DEVICE_TO_DEVICE), f"{kind=} is not emulated")
    copy = _copy_from_host if kind == _HOST_TO_DEVICE else _copy_on_device
    if kind == _HOST_TO_DEVICE:
        require(not get_current_stream().is_capturing(), "a replay would read stale host memory")
    submit(partial(copy, destination, source, size), stream_handle)


def _view_bytes(address, size):
    return find_allocation(address).view(address, (size,), None, np.uint8)


def _copy_on_device(destination, source, size):
    _view_bytes(destination, size)[:] = _view_bytes(source, size)
    state.calls.append("copy on device")


def _copy_from_host(destination, source, size):
    is_pinned = any(0 <= source - x.ptr <= x.size - size for x in _pinned_blocks.values())
    require(is_pinned, "a copy from pageable memory may block, or read its source late")
    data = ctypes.string_at(source, size)
    _view_bytes(destination, size)[:] = np.frombuffer(data, np.uint8)
    state.calls.append("copy to device")
    if state.is_busy:
        state.unfinished_copies.append((source, data))
