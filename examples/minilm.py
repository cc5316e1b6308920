"""Sentence embeddings from all-MiniLM-L6-v2, on prepared GEMMs.

    python examples/minilm.py "A cat sits on the mat" "A kitten is on the rug" "Rates rose"

It needs the `minilm` extra. The model is by Sentence Transformers, under the Apache 2.0 licence.
"""

import argparse
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pretrained import (
    Weights,
    check_token_ids,
    copy_to_memmap,
    find_model,
    get_attention_precision,
    load_tokenizer,
    read_json,
    read_weights,
    reject_settings,
)
from tokenizers import normalizers

import backendops as bo

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
DEFAULT_MAX_TOKENS = 256  # the limit of NAME, for a directory that has only FILES
BERT_CONFIG = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
}
POOLING_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}
POOLING_FUNCTIONS = {
    "cls": lambda states: states[:1].sum(axis=0),  # zeros for a text with no tokens
    "mean": lambda states: states.sum(axis=0),  # the result is normalized, which cancels the count
    "max": lambda states: states.max(axis=0, initial=-1e9),
}


class Settings(NamedTuple):
    """The model's sentence-transformers configuration."""

    pooling: str
    prompt: str
    truncate_dim: int | None
    lower_case: bool
    tokenizer_options: dict[str, Any]  # keywords for loading the tokenizer
    encode_options: dict[str, Any]  # keywords for calling it


def read_pooling_mode(directory: Path, has_prompt: bool) -> str:
    pooling = {}
    modules = read_json(directory / "modules.json") or [{"type": "Pooling", "path": "1_Pooling"}]
    for module in modules:
        class_name = module["type"].rpartition(".")[2]
        if class_name == "Pooling":
            pooling = read_json(directory / module["path"] / "config.json")
        elif class_name not in ("Transformer", "Normalize"):
            raise ValueError(f"{directory} has a {class_name} module, which is not implemented")
    prefix = "pooling_mode_"  # older files have a boolean for each mode
    flags = [key.removeprefix(prefix) for key, x in pooling.items() if x and key.startswith(prefix)]
    modes = np.atleast_1d(pooling.get("pooling_mode", flags or "mean")).tolist()
    mode = next((name for name, flag in POOLING_FLAGS.items() if modes in ([name], [flag])), None)
    if mode is None or (has_prompt and not pooling.get("include_prompt", True)):
        raise ValueError(f"{directory} has pooling that is not implemented: {pooling}")
    return mode


def read_settings(directory: Path) -> Settings:
    model_config = read_json(directory / "config_sentence_transformers.json")
    prompt_name = model_config.get("default_prompt_name")
    prompt = model_config["prompts"][prompt_name] if prompt_name else ""

    path = directory / "sentence_bert_config.json"
    config = read_json(path)
    keys = ["config_args", "config_kwargs", "tokenizer_name_or_path"]
    if "message" in config.get("modality_config", {}):  # texts would go through a chat template
        keys.append("modality_config")
    reject_settings(path, {key: config[key] for key in keys if config.get(key)})

    tokenizer_options = config.get("tokenizer_args") or config.get("processor_kwargs") or {}
    if max_tokens := config.get("max_seq_length"):
        tokenizer_options.setdefault("model_max_length", max_tokens)
    elif not any((directory / x).exists() for x in ("modules.json", "tokenizer_config.json")):
        tokenizer_options.setdefault("model_max_length", DEFAULT_MAX_TOKENS)
    processing = config.get("processing_kwargs") or {}
    encode_options = {
        "truncation": True,
        **(processing.get("text") or {}),
        **(processing.get("common") or {}),
        "padding": False,
        "return_tensors": None,
    }
    return Settings(
        read_pooling_mode(directory, bool(prompt)),
        prompt,
        model_config.get("truncate_dim"),
        config.get("do_lower_case", False),
        tokenizer_options,
        encode_options,
    )


def read_model(directory: Path) -> tuple[dict[str, Any], Weights]:
    """Return a BERT model's config and weights, with query, key and value fused as `qkv`."""
    config = read_json(directory / "config.json")
    for key, value in BERT_CONFIG.items():
        if config.get(key, value) != value:
            raise ValueError(f"{directory} does not hold a BERT model with {key}={value!r}")
    weights = Weights()
    for name, array in read_weights(directory).items():  # older files use gamma and beta
        name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        weights[name.removeprefix("bert.")] = array
    for index in range(config["num_hidden_layers"]):
        prefix = f"encoder.layer.{index}.attention.self"
        for suffix in ("weight", "bias"):
            names = (f"{prefix}.{projection}.{suffix}" for projection in ("query", "key", "value"))
            weights[f"{prefix}.qkv.{suffix}"] = weights.pop_float32(*names)
    return config, weights


class MiniLM:
    """The model on the current backend. Inference needs no graph, so it calls that directly."""

    def __init__(self, source: str | Path = NAME, precision: str = "float32") -> None:
        self.directory = find_model(source, FILES)
        self.settings = read_settings(self.directory)
        config, weights = read_model(self.directory)
        self.heads, self.eps = config["num_attention_heads"], config.get("layer_norm_eps", 1e-12)
        self.backend = backend = bo.get_backend()
        self.attention = partial(backend.attention, precision=get_attention_precision(precision))

        def load_params(name: str) -> list[Any]:
            return [backend.asarray(weights.pop_float32(f"{name}.{x}")) for x in ("weight", "bias")]

        def build_linear(name: str, activation: str | None = None) -> bo.PreparedGemm:
            return backend.prepare_gemm(
                *load_params(name), trans_b=True, activation=activation, precision=precision
            )

        self.token_embeddings = backend.asarray(
            copy_to_memmap(weights.pop_float32("embeddings.word_embeddings.weight"))
        )
        self.position_embeddings = backend.asarray(
            weights["embeddings.position_embeddings.weight"]
            + weights["embeddings.token_type_embeddings.weight"][0]
        )
        self.embedding_norm = load_params("embeddings.LayerNorm")
        self.layers = [
            (
                build_linear(f"encoder.layer.{index}.attention.self.qkv"),
                build_linear(f"encoder.layer.{index}.attention.output.dense"),
                load_params(f"encoder.layer.{index}.attention.output.LayerNorm"),
                build_linear(f"encoder.layer.{index}.intermediate.dense", "gelu"),
                build_linear(f"encoder.layer.{index}.output.dense"),
                load_params(f"encoder.layer.{index}.output.LayerNorm"),
            )
            for index in range(config["num_hidden_layers"])
        ]
        backend.empty_cache()  # release the temporary buffers of weight packing

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded on first use, as `embed` does not need it."""
        tokenizer = load_tokenizer(self.directory, **self.settings.tokenizer_options)
        tokenizer.model_max_length = min(tokenizer.model_max_length, len(self.position_embeddings))
        if self.settings.lower_case:  # as a normalizer, which does not apply to special tokens
            pipeline = tokenizer.backend_tokenizer
            existing = [] if pipeline.normalizer is None else [pipeline.normalizer]
            pipeline.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
        return tokenizer

    def embed(self, ids: NDArray[np.integer], mask: NDArray[Any]) -> NDArray[np.float32]:
        """Return a unit vector for each row of `(batch, length)` ids. `mask` is 0 at padding.

        The rows are packed end to end, so padding costs no arithmetic.
        """
        backend, eps = self.backend, self.eps
        if mask.shape != ids.shape:
            raise ValueError(f"mask must have the shape of ids, {ids.shape}, got {mask.shape}")
        if ids.shape[1] > (max_length := len(self.position_embeddings)):
            raise ValueError(f"ids must be at most {max_length} tokens long, got {ids.shape[1]}")
        rows, positions = mask.nonzero()
        cu_seqlens = rows.searchsorted(np.arange(len(ids) + 1))
        x = backend.embedding(self.token_embeddings, ids[rows, positions])
        position_embeddings = backend.embedding(self.position_embeddings, positions)
        x, _ = backend.add_layernorm(x, position_embeddings, *self.embedding_norm, eps=eps)
        qkv_shape = len(x), 3, self.heads, x.shape[1] // self.heads
        for qkv_proj, out_proj, attention_norm, up_proj, down_proj, mlp_norm in self.layers:
            q, k, v = qkv_proj(x).reshape(qkv_shape).transpose(1, 2, 0, 3)
            context = self.attention(q, k, v, cu_seqlens=cu_seqlens).swapaxes(0, 1).reshape(x.shape)
            x, _ = backend.add_layernorm(out_proj(context), x, *attention_norm, eps=eps)
            x, _ = backend.add_layernorm(down_proj(up_proj(x)), x, *mlp_norm, eps=eps)
        states = backend.to_numpy(x)[:, : self.settings.truncate_dim]
        vectors = np.empty((len(ids), states.shape[1]), np.float32)
        for row, (start, stop) in enumerate(pairwise(cu_seqlens)):
            vectors[row] = POOLING_FUNCTIONS[self.settings.pooling](states[start:stop])
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def encode(self, sentences: Iterable[str], batch_size: int = 32) -> NDArray[np.float32]:
        """Return a unit vector for each sentence, so that a dot product is a cosine similarity."""
        if isinstance(sentences, str | Mapping | set):
            actual = "one string" if isinstance(sentences, str) else f"a {type(sentences).__name__}"
            raise TypeError(f"sentences must be a list of strings, got {actual}")
        texts, settings = list(sentences), self.settings
        if types := [type(text).__name__ for text in texts if not isinstance(text, str)]:
            raise TypeError(f"sentences must be a list of strings, but it holds a {types[0]}")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        vocab_size, width = self.token_embeddings.shape
        vectors = np.empty((len(texts), width), np.float32)[:, : settings.truncate_dim]
        if not texts:
            return vectors
        texts = [settings.prompt + text for text in texts]
        token_ids = self.tokenizer(texts, **settings.encode_options)["input_ids"]
        for start in range(0, len(texts), batch_size):
            batch = token_ids[start : start + batch_size]
            lengths = np.array([len(ids) for ids in batch])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.zeros(mask.shape, int)
            if mask.size:
                ids[mask] = check_token_ids([x for row in batch for x in row], vocab_size)
            vectors[start : start + batch_size] = self.embed(ids, mask)
        return vectors


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank sentences by similarity to the query.")
    add = parser.add_argument
    add("query")
    add("sentences", nargs="+")
    add("--model", default=NAME, help="a directory, or a name on the Hugging Face Hub")
    add("--precision", choices=["float32", "bfloat16", "int8"], default="float32")
    args = parser.parse_args()
    try:
        vectors = MiniLM(args.model, args.precision).encode([args.query, *args.sentences])
    except (IndexError, OSError, ValueError, bo.BackendError) as error:
        sys.exit(f"minilm: {error}")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], args.sentences, strict=True))[::-1]:
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
