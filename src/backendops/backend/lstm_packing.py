"""The packed layout of a padded batch, in which each LSTM step reads one block of rows.

As in PyTorch's PackedSequence, rows are sorted longest first, and tokens are stored step by step
with no padding. The rows still active at a step are then the first rows of the step before.

An array of states has `batch` rows of initial state and then one row for each token. Rows of
length 0 come first of all, where the hooks do not see them.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import GraphError
from .arguments import Array, as_host_integers
from .host_data import is_on_host
from .recording import HostArgument

if TYPE_CHECKING:
    from . import Backend


class Packing(NamedTuple):
    """Vectors of row indices, on the backend's device. A position is `row * length + time`."""

    sizes: list[int]
    """The number of active rows at each step. It is on the host."""
    order: Array
    """The row of the batch for each initial state."""
    initial: Array
    """The initial state for each row of the batch."""
    final: Array
    """The final state for each row of the batch."""
    positions: Array
    """The position of each token."""
    previous: Array
    """The state that each token starts from."""
    tokens: Array
    """The token at each position. Padding has the number of tokens, and so one row more."""


def pack_batch(backend: Backend, batch: int, length: int, lengths: Any, reverse: bool) -> Packing:
    """Check `lengths`, and lay out a batch. With `reverse`, each row starts at its own end."""
    lengths = (length,) * batch if lengths is None else _check_lengths(lengths, batch, length)
    sizes, vectors, slices = _compute_layout(lengths, length, reverse)
    vectors = backend._from_host(vectors)  # one transfer serves them all
    return Packing(list(sizes), *map(vectors.__getitem__, slices))


def _check_lengths(lengths: Any, batch: int, length: int) -> tuple[int, ...]:
    if type(lengths) is HostArgument:
        raise GraphError(
            "capture cannot replay lengths that change, because they determine the shapes of the"
            " LSTM's GEMMs; pass them as a tuple, which records a graph for each distinct value"
        )
    if not is_on_host(lengths):
        raise TypeError("lengths must be on the host, as a list or a NumPy array")
    host = as_host_integers("lengths", lengths)
    if host.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), one for each row, got {host.shape}")
    values = tuple(host.tolist())
    if values and not 0 <= min(values) <= max(values) <= length:
        invalid = next(x for x in values if not 0 <= x <= length)
        raise ValueError(f"lengths must be in [0, {length}], the inputs' length, got {invalid}")
    return values


@lru_cache(maxsize=4)  # both directions of every layer have the same lengths
def _compute_layout(
    row_lengths: tuple[int, ...], length: int, reverse: bool
) -> tuple[tuple[int, ...], NDArray[np.int64], tuple[slice, ...]]:
    """`Packing.sizes`, the other vectors concatenated, and the slice of each."""
    lengths = np.array(row_lengths, np.int64)
    batch = len(lengths)
    empty_count = np.count_nonzero(lengths == 0)
    order = np.argsort(np.where(lengths, -lengths, -length - 1), kind="stable")
    initial = np.argsort(order)
    step, rank = np.nonzero(np.arange(length)[:, None] < lengths[order[empty_count:]])
    sizes = np.bincount(step)
    rows = order[empty_count + rank]
    token_count = len(step)
    positions = rows * length + (lengths[rows] - 1 - step if reverse else step)
    # The first state row that each step reads, and the first that the last step writes.
    state_offsets = np.concatenate([[empty_count], batch + np.cumsum(sizes) - sizes])
    final = state_offsets[lengths] + initial - empty_count
    tokens = np.full(batch * length, token_count)
    tokens[positions] = np.arange(token_count)
    vectors = order, initial, final, positions, state_offsets[step] + rank, tokens
    concatenated = np.concatenate(vectors, dtype=np.int64)
    bounds = pairwise(accumulate(map(len, vectors), initial=0))
    return tuple(sizes.tolist()), concatenated, tuple(starmap(slice, bounds))
