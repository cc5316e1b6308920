"""Launches of attention for a few queries on a KV cache, split over keys to occupy every SM.

The split depends only on shapes, so a replay with other offsets gives an eager call's bits.
"""

from ..backend import Array
from . import kernels
from .attention_call import FusedCall
from .dtypes import FLOAT32
from .layout import ceil_div, ceil_power_of_two

MAX_QUERIES, MAX_DIM = 16, 256
_THREADS, _BLOCK_ROWS, _THREAD_COLUMNS, _MIN_GROUP_SIZE = 128, 4, 8, 4  # as in the kernel
_MIN_SPLIT_KEYS = 128
_MAX_SPLITS = 64
_BLOCKS_PER_SM = 6  # two waves


def launch_forward(call: FusedCall, y: Array, stats: Array | None) -> None:
    geometry, launcher = call.geometry, call.backend.launcher
    thread_count = ceil_div(max(geometry.dim, geometry.value_dim), _THREAD_COLUMNS)
    row_group_size = max(ceil_power_of_two(thread_count), _MIN_GROUP_SIZE)
    blocks_per_head = ceil_div(geometry.group_size * geometry.queries, _BLOCK_ROWS)
    block_count = geometry.total_heads // geometry.group_size * blocks_per_head
    split_count = min(
        ceil_div(geometry.keys, _MIN_SPLIT_KEYS),
        max(_BLOCKS_PER_SM * launcher.get_sm_count() // block_count, 1),
        _MAX_SPLITS,
    )
    partials = None
    if split_count > 1:
        shape = geometry.total_heads * geometry.queries, split_count, geometry.value_dim + 2
        partials = call.backend.empty(shape, FLOAT32.storage)
    grid, block = (block_count, split_count), (row_group_size, _THREADS // row_group_size)
    launcher.launch(kernels.DECODE_ATTENTION, "", grid, block, *call.arguments, partials, y, stats)
    if partials is not None:
        arguments = geometry.packed, split_count, partials, y, stats
        launcher.launch_1d(kernels.MERGE_ATTENTION_SPLITS, "", y.size, *arguments)
