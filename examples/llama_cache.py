"""The KV cache of llama_model.py, with a row for each sequence of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import backendops as bo


class KVCache:
    """Each layer's keys and values, of `shape`: `(rows, kv_heads, capacity, head_dim)`.

    Row `i` holds the tokens `token_ids[i, : lengths[i]]`. The rest of it is uninitialized.
    """

    def __init__(
        self, backend: bo.Backend, layer_count: int, shape: tuple[int, ...], dtype: DTypeLike
    ) -> None:
        row_count, _, self.capacity, _ = shape
        self.layers = [[backend.empty(shape, dtype) for _ in "kv"] for _ in range(layer_count)]
        self.token_ids = np.empty((row_count, self.capacity), np.int64)
        self.lengths = [0] * row_count
        self._views: dict[tuple[int, int], list[list[Any]]] = {}

    def slice_layers(self, row_count: int, key_count: int) -> list[list[Any]]:
        """Return views of `layers`. They are memoized, as consecutive steps use the same ones."""
        key, index = (row_count, key_count), np.s_[:row_count, :, :key_count]
        if key not in self._views:
            self._views = {key: [[x[index] for x in layer] for layer in self.layers]}
        return self._views[key]

    def get_ids(self, row: int = 0) -> NDArray[np.int64]:
        """Return the ids of the tokens that `row` holds."""
        return self.token_ids[row, : self.lengths[row]]

    def check_write(self, row: int, start: int, token_count: int) -> None:
        """Raise ValueError if the tokens would follow uninitialized ones, or overflow the row."""
        if row >= len(self.lengths):
            raise ValueError(f"the batch has more sequences than the KV cache's {row} rows")
        length = self.lengths[row]
        if not 0 <= start <= length:
            raise ValueError(f"start must be from 0 to the {length} cached tokens: {start}")
        if start + token_count > self.capacity:
            raise ValueError(
                f"{token_count} tokens at start={start} exceed the KV cache's capacity, "
                f"{self.capacity}"
            )

    def truncate(self, batch: Sequence[Any], starts: Sequence[int], first_row: int = 0) -> None:
        """Check that each sequence of `batch` fits at its start, and drop the tokens from there."""
        for row, (ids, start) in enumerate(zip(batch, starts, strict=True), first_row):
            self.check_write(row, start, len(ids))
        self.lengths[first_row : first_row + len(starts)] = starts

    def append_ids(self, batch: Sequence[Any], first_row: int = 0) -> None:
        """Record the ids in `batch`, once every layer has written their keys and values."""
        for row, ids in enumerate(batch, first_row):
            start = self.lengths[row]
            self.token_ids[row, start : start + len(ids)] = ids
            self.lengths[row] += len(ids)

    def move_row(self, source: int, destination: int) -> None:
        length = self.lengths[source]
        for keys, values in self.layers:
            keys[destination, :, :length] = keys[source, :, :length]
            values[destination, :, :length] = values[source, :, :length]
        self.token_ids[destination, :length] = self.get_ids(source)
        self.lengths[destination], self.lengths[source] = length, 0
