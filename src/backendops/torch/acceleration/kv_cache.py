"""Reads and extends transformers' dynamic KV cache."""

import sys
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...backend import Shape
from ...backend.dtypes import BFLOAT16_BITS
from ..arrays import as_array, as_tensor, describe_view
from .compute_modes import to_float32
from .module_checks import is_library_function
from .patch import UnsupportedError

HostArray = NDArray[Any]

_MIN_SPARE_POSITIONS = 64
_BUFFER_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: BFLOAT16_BITS,
}
# Each cache layer's buffer, with `_locate_contents` of the layer after the last write to it.
_buffers: WeakKeyDictionary[Any, tuple[ref[HostArray], tuple[bytes, bytes]]] = WeakKeyDictionary()


def create_cache(config: Any) -> Any:
    return sys.modules["transformers.cache_utils"].DynamicCache(config=config)


def get_past_length(cache: Any) -> int:
    """Return the number of positions that `cache` has seen, if it is of a supported class."""
    classes = sys.modules["transformers.cache_utils"]
    layer_types = {classes.DynamicLayer, classes.DynamicSlidingWindowLayer}
    if type(cache) is not classes.DynamicCache or not layer_types >= set(map(type, cache.layers)):
        raise UnsupportedError(
            f"the cache is a {type(cache).__name__}, and not a DynamicCache of dynamic layers"
        )
    return int(cache.get_seq_length())


class CacheWriter:
    """Appends one call's `(batch, heads, length, width)` keys and values to a cache.

    They are float32, and the cache holds the model's `dtype`. Both methods return the layer's
    contents, in a dtype that attention takes.
    """

    def __init__(self, cache: Any, dtype: torch.dtype) -> None:
        self._cache, self._dtype = cache, dtype
        self._layer_type = sys.modules["transformers.cache_utils"].DynamicLayer
        self._can_use_buffers = (
            dtype in _BUFFER_DTYPES
            and not cache.offloading
            and is_library_function(cache.update)
            and is_library_function(self._layer_type.update)
        )

    def append_tensors(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Call `cache.update`, which copies the layer's entire contents."""
        keys, values = self._cache.update(keys.to(self._dtype), values.to(self._dtype), index)
        return to_float32(keys), to_float32(values)

    def append_arrays(
        self, index: int, keys: HostArray, values: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Write to spare capacity if possible. Earlier views keep their values."""
        layer = self._cache.layers[index] if index < len(self._cache.layers) else None
        buffer = None
        if self._can_use_buffers and type(layer) is self._layer_type:
            buffer = _reserve_buffer(layer, keys.shape, self._dtype)
        if layer is None or buffer is None:
            key_tensor, value_tensor = self.append_tensors(
                index, as_tensor(keys), as_tensor(values)
            )
            return as_array(key_tensor), as_array(value_tensor)
        start = layer.keys.shape[2]
        stop = start + keys.shape[2]
        pair = np.array((keys, values))
        if self._dtype is not torch.float32:
            pair = _view_array(as_tensor(pair).to(self._dtype))
        buffer[:, :, :, start:stop] = pair
        keys, values = buffer[0, :, :, :stop], buffer[1, :, :, :stop]
        layer.keys, layer.values = as_tensor(keys), as_tensor(values)
        _buffers[layer] = ref(buffer), _locate_contents(layer)
        return keys, values


def _view_array(x: Tensor) -> HostArray:
    array: HostArray = as_array(x.view(torch.uint16) if x.dtype is torch.bfloat16 else x)
    return array


def _locate_contents(layer: Any) -> tuple[bytes, bytes]:
    return describe_view(layer.keys), describe_view(layer.values)


def _reserve_buffer(layer: Any, new_shape: Shape, dtype: torch.dtype) -> HostArray | None:
    """Return a `(2, batch, heads, capacity, width)` array that starts with the layer's contents.

    It has capacity for keys of `new_shape` after them. Return None if those do not match the layer.
    """
    keys, values = layer.keys, layer.values
    batch, heads, length, width = new_shape
    past_length = layer.get_seq_length()
    past_shape, stop = (batch, heads, past_length, width), past_length + length
    if not past_length or keys.shape != past_shape or keys.dtype is not dtype:
        return None
    if (entry := _buffers.get(layer)) and entry[1] == _locate_contents(layer):
        buffer = entry[0]()
        if buffer is not None and buffer.shape[3] >= stop:
            return buffer
    if values.shape != past_shape or values.dtype is not dtype:
        return None
    capacity = stop + max(stop // 8, _MIN_SPARE_POSITIONS)
    buffer = np.zeros((2, batch, heads, capacity, width), _BUFFER_DTYPES[dtype])
    buffer[0, :, :, :past_length] = _view_array(keys)
    buffer[1, :, :, :past_length] = _view_array(values)
    return buffer
