"""Locate a pretrained model and load its files, for minilm.py, llama.py and finetune.py."""

import json
import mmap
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

import backendops as bo

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
DOWNLOAD_PATTERNS = [
    *("*config*.json", "modules.json", "model*.safetensors*"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"),
]


class Weights(dict[str, NDArray[Any]]):
    """A model's tensors by name. A missing name raises ValueError."""

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"the model's weights have no tensor named {name}")

    def pop_float32(self, *names: str) -> NDArray[np.float32]:
        """Remove `names` and concatenate them on axis 0, so that packing frees their memory."""
        arrays = [self[name] for name in names]
        for name in names:
            del self[name]
        if len(arrays) == 1:
            return arrays[0].astype(np.float32, copy=False)
        return np.concatenate(arrays, dtype=np.float32)


def find_model(source: str | Path, required_files: list[str]) -> Path:
    """Return the model's directory. `source` is that, or a name on the Hugging Face Hub."""
    directory = Path(source)
    if not directory.is_dir():
        if not (isinstance(source, str) and HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(f"{source} is neither a directory nor a name like owner/model")
        directory = Path(snapshot_download(source, allow_patterns=DOWNLOAD_PATTERNS))
    present = {file.name.removesuffix(".index.json") for file in directory.iterdir()}
    if missing := [name for name in required_files if name not in present]:
        raise FileNotFoundError(f"{directory} lacks {', '.join(missing)}")
    return directory


def read_json(path: Path) -> Any:
    """Parse `path`, or return an empty dict if it does not exist."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def reject_settings(path: Path, unimplemented: dict[str, Any]) -> None:
    """Raise ValueError if `unimplemented`, a subset of the settings in `path`, is not empty."""
    if unimplemented:
        settings = ", ".join(f"{key}={value!r}" for key, value in unimplemented.items())
        raise ValueError(f"{path} has settings that are not implemented: {settings}")


def read_weights(directory: Path, widen: bool = True) -> Weights:
    """Load a single or sharded model, in float32 if `widen` and otherwise in its stored dtypes."""
    path = directory / "model.safetensors"
    if not path.exists():
        path = directory / "model.safetensors.index.json"
    arrays = bo.load_weights(path, widen=widen)
    if widen:
        arrays = {name: x.astype(np.float32, copy=False) for name, x in arrays.items()}
    return Weights(arrays)


def copy_to_memmap(table: NDArray[Any]) -> NDArray[Any]:
    """Copy `table` to a memory-mapped temporary file, so that only the rows read are resident."""
    with tempfile.TemporaryFile() as file:
        file.writelines(table.view(np.uint8))  # one large write would be mapped in huge pages
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(table.shape, table.dtype, mapping)


def release_pages(table: NDArray[Any]) -> None:
    """Remove a result of `copy_to_memmap` from resident memory, until its rows are read again."""
    table.base.madvise(mmap.MADV_DONTNEED)


def get_attention_precision(precision: str) -> str:
    """Attention has no int8 mode, so an int8 model runs it in bfloat16."""
    return "bfloat16" if precision == "int8" else precision


def load_tokenizer(directory: Path, **options: Any) -> Any:
    """Return `AutoTokenizer.from_pretrained(directory, **options)`."""
    # Silence the import-time notice that PyTorch is absent: tokenizers do not need it.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer  # takes seconds, which callers with token ids avoid

    find_model(directory, ["tokenizer.json"])  # or transformers may build an empty vocabulary
    try:
        return AutoTokenizer.from_pretrained(directory, **options | {"trust_remote_code": False})
    except Exception as error:  # the tokenizers package raises the base class
        raise ValueError(f"cannot load the tokenizer in {directory}: {error!r}") from error


def check_token_ids(ids: Any, vocab_size: int) -> NDArray[np.integer]:
    """Return `ids` as a 1-D array, after checking that each has a row in the embedding table."""
    ids = np.asarray(ids)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise ValueError("ids must be a flat list of one or more integers")
    if (invalid := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise IndexError(
            f"token id {invalid[0]} has no embedding row: ids must be from 0 to {vocab_size - 1}"
        )
    return ids
