"""A Llama, Mistral, Qwen2 or Qwen3 decoder: its weights, and its forward passes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llama_cache import KVCache
from llama_config import compute_rotary_frequencies, compute_windows, read_config
from numpy.typing import NDArray
from pretrained import (
    Weights,
    check_token_ids,
    copy_to_memmap,
    find_model,
    get_attention_precision,
    read_weights,
)

import backendops as bo

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ["config.json", "model.safetensors"]
MIN_KEY_COUNT = 256
# CUDA graphs hold the addresses of one KV cache, so they are reused and freed with it.
CAPTURED_STEPS: WeakKeyDictionary[KVCache, Callable[..., Any]] = WeakKeyDictionary()

Ids = Sequence[int] | NDArray[np.integer]
Decoder = Callable[[NDArray[np.int64], Sequence[int]], NDArray[np.float32]]
Attend = Callable[[int, Any, Any, Any], Any]
"""Attention as a function of a layer's index, and `(batch, heads, length, head_dim)` q, k and v."""
SelectRows = Callable[[Any], Any] | None


class Layer(NamedTuple):
    attention_gamma: Any
    qkv_proj: Callable[[Any], Any]
    qk_gammas: list[Any]  # empty, unless each head of q and k is normalized, as in Qwen3
    out_proj: Callable[[Any], Any]
    mlp_gamma: Any
    gate_up_proj: Callable[[Any], Any]
    down_proj: Callable[[Any], Any]


class LlamaModel:
    """The model on the current backend, with its weights packed in `precision`.

    finetune_model.py trains the same layers by replacing `ops`, `build_linear`, `build_gamma` and
    `add_rmsnorm`.
    """

    def __init__(self, source: str | Path = NAME, precision: str = "float32") -> None:
        self.directory = directory = find_model(source, MODEL_FILES)
        self.config = config = read_config(directory)
        self.backend, self.precision = bo.get_backend(), precision
        self.ops: Any = self.backend  # inference needs no graph
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        self.head_dim = config.get("head_dim", config["hidden_size"] // self.heads)
        self.eps = config.get("rms_norm_eps", 1e-6)
        self.frequencies = compute_rotary_frequencies(config, self.head_dim)
        self.windows = compute_windows(config)
        self.attention_precision = get_attention_precision(precision)
        weights = read_weights(directory, widen=False)
        table = weights["model.embed_tokens.weight"]
        if config.get("tie_word_embeddings"):
            weights.setdefault("lm_head.weight", table)
        self.embedding_table = copy_to_memmap(table)
        del table, weights["model.embed_tokens.weight"]
        names = map("model.layers.{}".format, range(config["num_hidden_layers"]))
        self.layers = [self.build_layer(weights, name) for name in names]
        self.final_gamma = self.build_gamma(weights, "model.norm")
        self.backend.empty_cache()  # return freed memory before the largest matrix is widened
        self.lm_head = self.build_linear(weights, "lm_head")
        if unused := [name for name in weights if not name.endswith("inv_freq")]:
            raise ValueError(f"{directory} has weights that its config does not use: {unused[:3]}")
        self.backend.empty_cache()  # release the temporary buffers of weight packing

    def build_layer(self, weights: Weights, name: str) -> Layer:
        qk_norms = ["q_norm", "k_norm"] if self.config.get("model_type") == "qwen3" else []
        return Layer(
            self.build_gamma(weights, f"{name}.input_layernorm"),
            self.build_linear(weights, *(f"{name}.self_attn.{x}_proj" for x in "qkv")),
            [self.build_gamma(weights, f"{name}.self_attn.{x}") for x in qk_norms],
            self.build_linear(weights, f"{name}.self_attn.o_proj"),
            self.build_gamma(weights, f"{name}.post_attention_layernorm"),
            self.build_linear(weights, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
            self.build_linear(weights, f"{name}.mlp.down_proj"),
        )

    def fuse_weights(self, weights: Weights, names: Sequence[str]) -> list[Any]:
        """Concatenate the weights, and any biases, of projections that share an input."""
        flag = "attention_bias" if "self_attn" in names[0] else "mlp_bias"
        has_bias = self.config.get(flag) and names[0] != "lm_head"
        has_bias = has_bias or (self.config.get("model_type") == "qwen2" and "q_proj" in names[0])
        suffixes = ["weight", "bias"] if has_bias else ["weight"]
        return [weights.pop_float32(*(f"{name}.{x}" for name in names)) for x in suffixes]

    def build_linear(self, weights: Weights, *names: str) -> Callable[[Any], Any]:
        arrays = map(self.backend.asarray, self.fuse_weights(weights, names))
        return self.backend.prepare_gemm(*arrays, trans_b=True, precision=self.precision)

    def build_gamma(self, weights: Weights, name: str) -> Any:
        return self.backend.asarray(weights.pop_float32(f"{name}.weight"))

    def add_rmsnorm(self, x: Any, residual: Any, gamma: Any) -> tuple[Any, Any]:
        """Return `rmsnorm(x + residual)` and `x + residual`."""
        return self.backend.add_rmsnorm_sum(x, residual, gamma, eps=self.eps)[:2]

    def embed_tokens(self, ids: NDArray[Any], positions: NDArray[Any]) -> list[NDArray[Any]]:
        """Return the embeddings, and RoPE's cos and sin for `(..., length)` positions."""
        angles = positions.astype(np.float32)[..., None, :, None] * self.frequencies
        embeddings = self.embedding_table[ids.ravel()].astype(np.float32, copy=False)
        return [embeddings, np.cos(angles), np.sin(angles)]

    def apply_layers(self, inputs: Sequence[Any], attend: Attend, select_rows: SelectRows) -> Any:
        """Return the final hidden states for the result of `embed_tokens`, with a row per token.

        With `select_rows`, the last layer drops the other rows after its attention.
        """
        x, cos, sin = map(self.backend.asarray, inputs)
        rope, residual, last = (cos, sin), None, len(self.layers) - 1
        for index in range(last):
            x, residual = self.apply_layer(index, rope, attend, None, x, residual)
        x, residual = self.apply_layer(last, rope, attend, select_rows, x, residual)
        return self.add_rmsnorm(x, residual, self.final_gamma)[0]

    def apply_layer(
        self,
        index: int,
        rope: tuple[Any, Any],
        attend: Attend,
        select_rows: SelectRows,
        x: Any,
        residual: Any,
    ) -> tuple[Any, Any]:
        """Return the MLP's output and the residual stream, which the next norm adds together."""
        layer, ops, (cos, sin) = self.layers[index], self.ops, rope
        heads, qk_heads, token_count = self.heads, self.heads + self.kv_heads, x.shape[0]
        x, residual = self.add_rmsnorm(x, residual, layer.attention_gamma)
        qkv = layer.qkv_proj(x).reshape(-1, cos.shape[-2], qk_heads + self.kv_heads, self.head_dim)
        qkv = qkv.transpose(0, 2, 1, 3)
        if layer.qk_gammas:
            q = self.add_rmsnorm(qkv[:, :heads], None, layer.qk_gammas[0])[0]
            k = self.add_rmsnorm(qkv[:, heads:qk_heads], None, layer.qk_gammas[1])[0]
            q, k = ops.rotary(q, cos, sin), ops.rotary(k, cos, sin)
        else:
            rotated = ops.rotary(qkv[:, :qk_heads], cos, sin)
            q, k = rotated[:, :heads], rotated[:, heads:]
        x = attend(index, q, k, qkv[:, qk_heads:]).transpose(0, 2, 1, 3).reshape(token_count, -1)
        if select_rows:
            x, residual = select_rows(x), select_rows(residual)
        x, residual = self.add_rmsnorm(layer.out_proj(x), residual, layer.mlp_gamma)
        return layer.down_proj(ops.glu(layer.gate_up_proj(x))), residual

    def attend(
        self, index: int, q: Any, k: Any, v: Any, offset: Any = None, cu_seqlens: Any = None
    ) -> Any:
        """The causal attention of layer `index`."""
        window, precision = self.windows[index], self.attention_precision
        return self.backend.attention(
            q, k, v, causal=True, offset=offset, window=window, cu_seqlens=cu_seqlens,
            precision=precision,
        )  # fmt: skip

    def check_ids(self, ids: Ids, start: int = 0, count: int = 0) -> NDArray[np.int64]:
        """Return `ids` as an array, if they are valid at `start` with `count` tokens after them."""
        array = check_token_ids(ids, len(self.embedding_table))
        max_length = self.config["max_position_embeddings"]
        if not 0 <= count <= max_length - start - len(array):
            raise ValueError(
                f"{len(array)} ids at position {start} and a count of {count} must fit in "
                f"{max_length} tokens, the model's max_position_embeddings"
            )
        return array.astype(np.int64, copy=False)

    def logits(self, ids: Ids) -> NDArray[np.float32]:
        """Return the next-token logits, with a row for each of `ids`."""
        inputs = self.embed_tokens(self.check_ids(ids), np.arange(len(ids)))
        return self.backend.to_numpy(self.lm_head(self.apply_layers(inputs, self.attend, None)))

    def new_cache(self, length: int, row_count: int = 1) -> KVCache:
        """Allocate a KV cache for `row_count` sequences of up to `length` tokens."""
        shape = row_count, self.kv_heads, length, self.head_dim
        dtype = np.float32 if self.precision == "float32" else np.float16
        return KVCache(self.backend, len(self.layers), shape, dtype)

    def prefill(self, prompts: Sequence[Ids], cache: KVCache, first_row: int = 0) -> NDArray[Any]:
        """Fill a row of `cache` from each prompt, and return the logits of each one's last token.

        The prompts are packed end to end, with no padding.
        """
        arrays = [self.check_ids(ids) for ids in prompts]
        cache.truncate(arrays, [0] * len(arrays), first_row)
        cu_seqlens = np.cumsum([0, *map(len, arrays)])
        positions = np.concatenate([np.arange(len(ids)) for ids in arrays])

        def attend(index: int, q: Any, k: Any, v: Any) -> Any:
            for row, (start, stop) in enumerate(pairwise(cu_seqlens), first_row):
                keys, values = (x[row : row + 1] for x in cache.layers[index])
                self.backend.write_kv_cache(keys, values, k[:, :, start:stop], v[:, :, start:stop])
            return self.attend(index, q, k, v, cu_seqlens=cu_seqlens)

        inputs = self.embed_tokens(np.concatenate(arrays), positions)
        gather_last = partial(self.backend.embedding, ids=cu_seqlens[1:] - 1)
        last_states = self.apply_layers(inputs, attend, gather_last)
        cache.append_ids(arrays, first_row)
        return self.backend.to_numpy(self.lm_head(last_states))

    def run_step(
        self, cache: KVCache, is_last_only: bool, key_count: int, offsets: Any, *inputs: Any
    ) -> Any:
        """The device work of `decode`. Tokens and positions are arrays, so it can be captured."""
        layer_caches = cache.slice_layers(len(offsets), key_count)
        length = len(inputs[0]) // len(offsets)

        def attend(index: int, q: Any, k: Any, v: Any) -> Any:
            keys, values = layer_caches[index]
            self.backend.write_kv_cache(keys, values, k, v, offset=offsets)
            return self.attend(index, q, keys, values, offsets)

        select_rows = itemgetter(np.s_[length - 1 :: length]) if is_last_only else None
        return self.lm_head(self.apply_layers(inputs, attend, select_rows))

    def build_decoder(self, cache: KVCache, is_last_only: bool = False) -> Decoder:
        """Return `decode(ids, starts)`, which appends tokens to the first rows of `cache`.

        `ids` is `(batch, length)`, from `check_ids` or the sampler, and row `i` goes at position
        `starts[i]`. The result is the `(batch, length, vocab_size)` logits, of length 1 if
        `is_last_only`. On a GPU, each shape is replayed as a CUDA graph.
        """
        step = CAPTURED_STEPS.setdefault(cache, bo.capture(type(self).run_step))

        def decode(ids: NDArray[np.int64], starts: Sequence[int]) -> NDArray[np.float32]:
            cache.truncate(ids, starts)
            offsets = np.array(starts, np.int64)
            inputs = self.embed_tokens(ids, offsets[:, None] + np.arange(ids.shape[1]))
            # A power of two, so that a growing context needs few CUDA graphs.
            key_count = max(MIN_KEY_COUNT, 1 << int(max(starts) + ids.shape[1] - 1).bit_length())
            with bo.use_backend(self.backend):
                result = step(self, cache, is_last_only, key_count, offsets, *inputs)
            logits = self.backend.to_numpy(result)
            cache.append_ids(ids)
            return logits.reshape(len(ids), -1, logits.shape[-1])

        return decode

    def next_logits(self, ids: Ids, cache: KVCache, start: int) -> NDArray[np.float32]:
        """Write `ids` to `cache` at position `start`, and return the last one's logits."""
        if start == 0:
            return self.prefill([ids], cache)[0]
        decode = self.build_decoder(cache, is_last_only=True)
        return decode(self.check_ids(ids, start)[None], [start])[0, 0]
