"""A Llama-style model with LoRA adapters beside its frozen, prepared weights."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from finetune_data import IGNORE_INDEX, PackedBatch
from llama_model import NAME, LlamaModel
from pretrained import Weights, release_pages

import backendops as bo


class LoraLlama(LlamaModel):
    """Each frozen matrix `w` acts as `w + up @ down`. Those two are trained, with the norms.

    `precision` is that of the frozen matrices. With `recompute`, each layer saves only its inputs
    for backward.
    """

    def __init__(
        self,
        source: str | Path = NAME,
        rank: int = 8,
        precision: str = "float32",
        recompute: bool = False,
    ) -> None:
        self.rank, self.recompute, self.rng = rank, recompute, np.random.default_rng(0)
        self.adapters: dict[str, bo.Tensor] = {}
        self.gammas: dict[str, bo.Tensor] = {}
        # Fused projections share one adapter. This has each one's adapter name and rows of `up`.
        self.projections: dict[str, tuple[str, slice]] = {}
        super().__init__(source, precision)
        self.ops = bo  # the graph's functions have the names and arguments of the backend's methods
        if self.config.get("attention_dropout"):
            raise ValueError(f"{self.directory} sets attention_dropout, which is not implemented")
        self.params = self.adapters | self.gammas

    def build_linear(self, weights: Weights, *names: str) -> Callable[[Any], Any]:
        if names == ("lm_head",):  # it may be tied to the embedding table, which is frozen
            return super().build_linear(weights, *names)
        out_features = 0
        for name in names:
            row_count, in_features = weights[f"{name}.weight"].shape
            self.projections[name] = names[0], slice(out_features, out_features + row_count)
            out_features += row_count
        frozen = super().build_linear(weights, *names)
        initial = self.rng.standard_normal((self.rank, in_features), np.float32) / in_features**0.5
        down = bo.Tensor(initial, requires_grad=True)
        up = bo.Tensor(np.zeros((out_features, self.rank), np.float32), requires_grad=True)
        self.adapters |= {f"{names[0]}.down": down, f"{names[0]}.up": up}

        def apply_lora(x: Any) -> bo.Tensor:
            low_rank = bo.gemm(x, down, trans_b=True)
            return bo.gemm(low_rank, up, bo.apply_gemm(frozen, x), trans_b=True)

        return apply_lora

    def build_gamma(self, weights: Weights, name: str) -> bo.Tensor:
        key = f"{name}.weight"
        return self.gammas.setdefault(key, bo.Tensor(weights.pop_float32(key), requires_grad=True))

    def add_rmsnorm(self, x: Any, residual: Any, gamma: Any) -> tuple[Any, Any]:
        return bo.add_rmsnorm(x, residual, gamma, eps=self.eps, return_sum=True)

    def apply_layer(self, *arguments: Any) -> tuple[Any, Any]:
        *settings, x, residual = arguments
        layer = partial(super().apply_layer, *settings)
        return bo.recompute(layer, x, residual) if self.recompute else layer(x, residual)

    def compute_loss_sum(self, batch: PackedBatch) -> bo.Tensor:
        """Return the cross-entropy summed over the labelled tokens."""

        def attend(index: int, q: Any, k: Any, v: Any) -> bo.Tensor:
            v = bo.concat([v])  # a copy, as saving the view would keep the unrotated q and k alive
            window = self.windows[index]
            return bo.attention(q, k, v, causal=True, window=window, cu_seqlens=batch.cu_seqlens)

        inputs = self.embed_tokens(batch.ids, batch.positions)
        release_pages(self.embedding_table)  # a long run reads most of its rows
        labelled = np.flatnonzero(batch.targets != IGNORE_INDEX)
        hidden_states = self.apply_layers(inputs, attend, itemgetter(labelled))
        targets = batch.targets[labelled]
        return bo.linear_cross_entropy(hidden_states, self.lm_head, targets, reduction="sum")

    def get_adapter(self, projection: str) -> tuple[Any, Any]:
        """Return `up` and `down` on the host, for a name such as "model.layers.0.mlp.up_proj"."""
        name, rows = self.projections[projection]
        return self.adapters[f"{name}.up"].numpy()[rows], self.adapters[f"{name}.down"].numpy()
