"""Keep a fine-tuning run from overwriting a model, or resuming another run's checkpoint."""

import hashlib
import json
from pathlib import Path

import numpy as np
from finetune_export import ADAPTER_DIRECTORY
from finetune_model import LoraLlama
from finetune_weights import WeightReader
from llama_config import IMPLEMENTED_KEYS
from tokenizers import Tokenizer

import backendops as bo

CHECKPOINT_NAME = "checkpoint.safetensors"
# The files that an export would overwrite, or that transformers would load together with it.
MODEL_FILE_PATTERNS = [
    *("*.safetensors", "*.bin", "*.index.json", "*config.json"),
    *("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*chat_template*"),
    f"{ADAPTER_DIRECTORY}/adapter_*",
]


def check_output_directory(output_directory: Path, base_directory: Path) -> None:
    """Reject a directory with model files, unless they belong to a run that can be resumed."""
    checkpoint = output_directory / CHECKPOINT_NAME
    if checkpoint.exists() and not output_directory.samefile(base_directory):
        return  # `Checkpoint.load` checks that it is of this data and base model
    for pattern in MODEL_FILE_PATTERNS:
        if path := next(output_directory.glob(pattern), None):
            name = path.relative_to(output_directory).as_posix()
            raise ValueError(
                f"{output_directory} already holds a model's {name}; choose another --out"
            )


def hash_base_model(model: LoraLlama) -> str:
    """Hash the base model's architecture and every weight, whatever its path and sharding."""
    config = {key: x for key, x in model.config.items() if IMPLEMENTED_KEYS.fullmatch(key)}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    reader = WeightReader(model.directory)
    for name in reader.shapes:
        for _, block in reader.read_blocks(name):
            digest.update(block)
    return digest.hexdigest()


def hash_legacy_origin(model: LoraLlama, text: str) -> str:
    """Return the "origin" by which a checkpoint of 0.2.0 identifies its text and base model."""
    tokenizer = Tokenizer.from_file(str(model.directory / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    digest = hashlib.sha256(np.array(tokenizer.encode(text).ids))
    for _, block in WeightReader(model.directory).read_blocks("model.norm.weight"):
        digest.update(block)
    return digest.hexdigest()


class Checkpoint:
    """A run's checkpoint file. `text` is the training text, or None for JSON Lines."""

    def __init__(
        self, output_directory: Path, model: LoraLlama, data_digest: str, text: str | None
    ) -> None:
        self.path, self.model, self.text = output_directory / CHECKPOINT_NAME, model, text
        self.hashes = {"text": data_digest, "base_model": hash_base_model(model)}

    def load(self, optimizer: bo.Adam) -> int:
        """Restore the parameters and `optimizer`, and return the step, or 0 if there is no file."""
        if not self.path.exists():
            return 0
        extra = bo.load_checkpoint(self.path, self.model.params, optimizer)
        stored, expected = extra if isinstance(extra, dict) else {}, self.hashes
        if "origin" in stored and self.text is not None:
            expected = {"origin": hash_legacy_origin(self.model, self.text)}
        if any(stored.get(key) != value for key, value in expected.items()):
            raise ValueError(f"{self.path} is of another text or model; choose another --out")
        return stored["step"]

    def save(self, optimizer: bo.Adam, step: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        extra = {"step": step, **self.hashes}
        bo.save_checkpoint(self.path, self.model.params, optimizer, extra=extra)
