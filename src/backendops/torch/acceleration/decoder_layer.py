"""One layer of a Llama-style decoder: on tensors, and on arrays for a decoding step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backend import Array, Backend
from ...registry import get_backend
from ..activation import glu
from ..arrays import as_array, as_tensor
from ..op import get_precision
from ..rotary import rotary
from .compute_modes import to_float32
from .kv_cache import CacheWriter
from .layernorm import Norm
from .projection import Projection
from .projection_op import InputSource
from .token_layout import AttentionSettings, TokenLayout


class DecoderLayer(NamedTuple):
    module: Any
    cache_index: int
    attention_norm: Norm
    qkv: Projection
    qk_norms: tuple[Norm, Norm] | None
    head_width: int
    head_counts: list[int]  # of q, k and v
    attention: AttentionSettings
    attention_output: Projection
    mlp_norm: Norm
    gate_up: Projection
    activation: str
    down: Projection


class Batch(NamedTuple):
    """What every layer needs to know about a call. `cos` and `sin` are `(tokens, 1, width / 2)`."""

    layout: TokenLayout
    cos: Tensor
    sin: Tensor
    cache: CacheWriter | None
    past_length: int


def apply_layer(
    layer: DecoderLayer,
    batch: Batch,
    rows: Tensor | None,
    x: Tensor,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The layer's input is `x + residual`, and its output is the sum of the two results.

    With `rows`, they have only the tokens at those indices.
    """
    x, residual, source = _normalize(layer.attention_norm, x, residual)
    x = _attend(layer, batch, layer.qkv.compute_parts(x, source))
    if rows is not None:
        x, residual = x.index_select(0, rows), residual.index_select(0, rows)
    x, residual, source = _normalize(layer.mlp_norm, layer.attention_output(x), residual)
    gate_up = layer.gate_up.compute_pair(x, source)
    apply_glu = partial(_apply_glu, activation=layer.activation)
    return layer.down(apply_glu(gate_up), InputSource(apply_glu, (gate_up,))), residual


def _apply_glu(gate_up: Tensor, activation: str) -> Tensor:
    if gate_up.ndim == 2:
        return glu(gate_up, activation)
    return glu(gate_up.view(-1), activation).view(gate_up.shape[1:])  # the halves are the matrices


def _normalize(
    norm: Norm, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor, InputSource]:
    """Return `norm(x + residual)`, `x + residual`, and how to recompute the first."""
    x, residual = norm(x, residual, return_sum=True)
    source = InputSource(lambda x, gamma: norm._replace(gamma=gamma)(x), (residual, norm.gamma))
    return x, residual, source


def _attend(layer: DecoderLayer, batch: Batch, qkv: Sequence[Tensor]) -> Tensor:
    q, k, v = (x.view(x.shape[0], -1, layer.head_width) for x in qkv)
    if layer.qk_norms:
        q, k = layer.qk_norms[0](q), layer.qk_norms[1](k)
    elif v.requires_grad:
        v = v.contiguous()  # a saved view would keep the unrotated `q` and `k` allocated
    q, k = rotary(q, batch.cos, batch.sin), rotary(k, batch.cos, batch.sin)
    layout = batch.layout
    if batch.cache is not None:
        new_keys, new_values = layout.unpack_heads(k), layout.unpack_heads(v)
        keys, values = batch.cache.append_tensors(layer.cache_index, new_keys, new_values)
        if batch.past_length:
            return layout.attend_padded(q, keys, values, layer.attention)
    return layout.attend(q, k, v, layer.attention)


def is_decoding_step(layers: Sequence[DecoderLayer], batch: Batch) -> bool:
    """Whether `run_decoding_step` can compute this call."""
    return (
        len(layers) > 0
        and batch.past_length > 0
        and batch.layout.computed is None
        and not torch.is_grad_enabled()
        and get_backend().array_type is np.ndarray
        and not any(layer.attention.dropout for layer in layers)
    )


def run_decoding_step(
    layers: Sequence[DecoderLayer], batch: Batch, embeddings: Tensor
) -> tuple[Tensor, Tensor]:
    """`apply_layer` for each layer, on arrays. For a few tokens, tensor ops are mostly overhead."""
    backend, precision = get_backend(), get_precision()
    cos, sin = (as_array(batch.layout.unpack_heads(x)) for x in (batch.cos, batch.sin))
    x = as_array(embeddings)
    residual: Array = None
    gammas = [norm.gamma for layer in layers for norm in (layer.attention_norm, layer.mlp_norm)]
    gamma_pairs = as_array(torch.stack(gammas).float()).reshape(len(layers), 2, -1)
    with backend.share_threads(torch.get_num_threads()):
        for layer, (attention_gamma, mlp_gamma) in zip(layers, gamma_pairs, strict=True):
            eps = layer.attention_norm.eps
            x, residual, _ = backend.add_rmsnorm_sum(x, residual, attention_gamma, eps=eps)
            qkv = layer.qkv.apply_to_array(backend, x)
            x = _attend_to_cache(backend, layer, batch, qkv, cos, sin, precision)
            x = layer.attention_output.apply_to_array(backend, x)
            x, residual, _ = backend.add_rmsnorm_sum(x, residual, mlp_gamma, eps=layer.mlp_norm.eps)
            x = backend.glu(layer.gate_up.apply_to_array(backend, x), layer.activation)
            x = layer.down.apply_to_array(backend, x)
    return as_tensor(x), as_tensor(residual)


def _attend_to_cache(
    backend: Backend, layer: DecoderLayer, batch: Batch, qkv: Array, cos: Array, sin: Array,
    precision: str,
) -> Array:  # fmt: skip
    assert batch.cache is not None
    heads = qkv.reshape(*batch.layout.shape, -1, layer.head_width).swapaxes(1, 2)
    k_start, v_start = layer.head_counts[0], sum(layer.head_counts[:2])
    qk, v = heads[:, :v_start], heads[:, v_start:]
    if layer.qk_norms:
        for norm, part in zip(layer.qk_norms, (qk[:, :k_start], qk[:, k_start:]), strict=True):
            gamma = as_array(to_float32(norm.gamma))
            backend.add_rmsnorm(part, None, gamma, eps=norm.eps, out=part)
    qk = backend.rotary(qk, cos, sin)
    q, k = qk[:, :k_start], qk[:, k_start:]
    keys, values = batch.cache.append_arrays(layer.cache_index, k, v)
    mask, offset = batch.layout.get_mask_and_offset(keys.shape[2])
    y = backend.attention(
        q, keys, values, mask=mask, causal=True, scale=layer.attention.scale, offset=offset,
        window=layer.attention.window, precision=precision,
    )  # fmt: skip
    return y.swapaxes(1, 2).reshape(len(qkv), -1)
