"""Weights files in the safetensors layout that other libraries publish and read."""

import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..backend import Array
from ..graph import Tensor
from ..imports import import_lazily
from ..registry import get_backend
from .adam import block_updates
from .atomic_write import FilePath, replace_file
from .tensor_file import CheckpointError, Source, format_names, open_tensors, write_tensors

_HALF_DTYPES = "bfloat16", "float16"


def load_weights(path: FilePath, *, widen: bool = True) -> dict[str, NDArray[Any]]:
    """Return the tensors in a safetensors file, by name, as writable NumPy arrays.

    For a sharded model, `path` is its index, such as `model.safetensors.index.json`. bfloat16 and
    float16 become float32 unless `widen` is false, and other dtypes are preserved. A damaged
    file, or one of 8-bit or smaller floats, raises CheckpointError.
    """
    path = os.fspath(path)
    if not path.lower().endswith(".json"):
        return _read_file(path, None, widen)
    arrays: dict[str, NDArray[Any]] = {}
    for shard, names in _read_index(path).items():
        arrays |= _read_file(os.path.join(os.path.dirname(path), shard), names, widen)
    return arrays


def save_weights(path: FilePath, params: Mapping[str, Tensor | Array]) -> None:
    """Write Tensors or arrays under their own names, to a file that transformers can load.

    A save that fails leaves the previous file intact.
    """
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise TypeError("params must be a dict of Tensors or arrays whose keys are strings")
    sources = {name: _make_source(name, value) for name, value in params.items()}

    def write_contents(file: BinaryIO) -> None:
        with block_updates(params.values()):
            write_tensors(file, sources, lambda: {"format": "pt"})  # transformers requires it

    replace_file(path, write_contents)


def _make_source(name: str, value: Tensor | Array) -> Source:
    if isinstance(value, Tensor):
        return Source(value._array, value.backend)
    if type(value) in (np.ndarray, np.memmap):  # of any dtype, bfloat16 too
        return Source(value)
    backend = get_backend()
    try:
        if isinstance(value, backend.array_type) and backend.array_type is not np.ndarray:
            return Source(value, backend)
        return Source(backend.to_numpy(value))
    except TypeError as error:
        raise TypeError(
            f"params[{name!r}] must be a Tensor or an unmasked numeric array"
        ) from error


def _read_file(path: str, names: list[str] | None, widen: bool) -> dict[str, NDArray[Any]]:
    with open_tensors(path, "a safetensors file") as file:
        if missing := {*(names or ())} - {*file.names}:
            raise CheckpointError(
                f"shard {path} is missing tensors listed in the index's weight_map:"
                f" {format_names(missing)}"
            )
        dtypes = {name: file.get_dtype(name) for name in names or file.names}
        widened = _HALF_DTYPES if widen else ()
        return {
            name: file.read_array(name, np.dtype(np.float32) if dtype.name in widened else dtype)
            for name, dtype in dtypes.items()
        }


def _read_index(index_path: str) -> dict[str, list[str]]:
    """Return the tensor names in each shard, by the shard's relative path."""
    json = import_lazily("json")
    names_by_shard: dict[str, list[str]] = {}
    with open(index_path, "rb") as file:
        try:
            for name, shard in json.load(file)["weight_map"].items():
                components = shard.replace("\\", "/").split("/")
                if os.path.isabs(shard) or os.pardir in components:
                    raise ValueError(f"shard {shard} is outside the index's directory")
                if components[-1] in ("", os.curdir) or b"\0" in os.fsencode(shard):
                    raise ValueError(f"shard {shard!r} is not a file name")
                names_by_shard.setdefault(shard, []).append(name)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{index_path} is damaged, or is not the index of a sharded model:"
                f" {type(error).__name__}: {error}"
            ) from error
    return names_by_shard
