"""The pretrained models in other libraries' formats."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .. import CACHE_DIRECTORY
from ..pretrained_models import MiniLMInference


def get_converted_model(name: str, write_model: Callable[[str], object]) -> str:
    """Return the cached file or directory `name`, which `write_model` creates if missing."""
    if not (path := CACHE_DIRECTORY / name).exists():
        # Rename on success, so that a failure leaves no partial output.
        with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            write_model(str(temporary_path := Path(directory, name)))
            temporary_path.rename(path)
    return str(path)


def download_minilm_onnx(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def make_minilm_inputs(workload: MiniLMInference) -> dict[str, Any]:
    ids = workload.generate_inputs()
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
