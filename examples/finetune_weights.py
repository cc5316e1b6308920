"""Read a base model's exact weights block by block, to hash or merge them in little memory."""

from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy, for safe_open)
import numpy as np
from numpy.typing import NDArray
from pretrained import read_json
from safetensors import safe_open

BLOCK_ROWS = 1024


class WeightReader:
    """Tensors in order of name, from files that `read_weights` has already validated."""

    def __init__(self, directory: Path) -> None:
        if (path := directory / "model.safetensors").exists():
            with safe_open(path, "np") as file:
                shards = dict.fromkeys(file.keys(), path.name)
        else:
            shards = read_json(directory / "model.safetensors.index.json")["weight_map"]
        self.paths = {name: directory / shards[name] for name in sorted(shards)}
        self.shapes: dict[str, list[int]] = {}
        for name, path in self.paths.items():
            with safe_open(path, "np") as file:
                self.shapes[name] = file.get_slice(name).get_shape()

    def read_blocks(self, name: str) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        """Yield consecutive ranges of the tensor's rows, with their values."""
        row_count = self.shapes[name][0]
        for start in range(0, row_count, BLOCK_ROWS):
            rows = slice(start, min(start + BLOCK_ROWS, row_count))
            with safe_open(self.paths[name], "np") as file:  # closing unmaps the pages it read
                block = file.get_slice(name)[rows].astype(np.float32)
            yield rows, block
