"""A causal, pre-norm transformer language model."""

import numpy as np
from numpy.typing import NDArray

import backendops as bo


class Transformer:
    """Predicts each next token. Matrices are stored `(outputs, inputs)`, as in PyTorch."""

    def __init__(
        self,
        classes: int,
        width: int,
        layers: int,
        heads: int,
        max_length: int,
        dropout: float = 0.0,
        seed: int = 0,
    ) -> None:
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, got {width} and {heads}")
        self.layers, self.heads, self.max_length, self.dropout = layers, heads, max_length, dropout
        normal = np.random.default_rng(seed).normal
        arrays = {
            "tokens": normal(0, 0.1, (classes, width)),
            "positions": normal(0, 0.1, (max_length, width)),
        }

        def add_linear(name: str, in_features: int, out_features: int) -> None:
            arrays[f"{name}.weight"] = normal(
                0, (3 * in_features) ** -0.5, (out_features, in_features)
            )
            arrays[f"{name}.bias"] = np.zeros(out_features)

        def add_norm(name: str) -> None:
            arrays[f"{name}.gamma"], arrays[f"{name}.beta"] = np.ones(width), np.zeros(width)

        for layer in range(layers):
            add_norm(f"{layer}.attention_norm")
            add_linear(f"{layer}.qkv", width, 3 * width)
            add_linear(f"{layer}.merge", width, width)
            add_norm(f"{layer}.mlp_norm")
            add_linear(f"{layer}.up", width, 4 * width)
            add_linear(f"{layer}.down", 4 * width, width)
        add_norm("head_norm")
        add_linear("head", width, classes)
        self.params = {
            name: bo.Tensor(array.astype(np.float32), requires_grad=True, name=name)
            for name, array in arrays.items()
        }

    def logits(self, ids: NDArray[np.integer]) -> bo.Tensor:
        """Return `(batch, length, classes)` logits for `(batch, length)` token ids."""
        length = ids.shape[1]
        if length > self.max_length:
            raise ValueError(f"ids must be at most {self.max_length} tokens long, got {length}")
        # The residual addition of each branch is fused into the next layer norm.
        branch = bo.embedding(self.params["tokens"], ids)
        residual = self.params["positions"][:length]
        for layer in range(self.layers):
            x, residual = self._add_layernorm(f"{layer}.attention_norm", branch, residual)
            context = self._self_attention(self._linear(f"{layer}.qkv", x))
            branch = self._linear(f"{layer}.merge", context)
            x, residual = self._add_layernorm(f"{layer}.mlp_norm", branch, residual)
            branch = self._linear(f"{layer}.down", self._linear(f"{layer}.up", x, "gelu"))
        x, _ = self._add_layernorm("head_norm", branch, residual)
        return self._linear("head", x)

    def loss(self, ids: NDArray[np.integer], targets: NDArray[np.integer]) -> bo.Tensor:
        """Return the mean cross-entropy against `(batch, length)` targets."""
        return bo.cross_entropy(self.logits(ids), targets)

    def _self_attention(self, qkv: bo.Tensor) -> bo.Tensor:
        batch, length, _ = qkv.shape
        q, k, v = qkv.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)  # views
        context = bo.attention(q, k, v, causal=True)
        return context.transpose(0, 2, 1, 3).reshape(batch, length, -1)

    def _linear(self, name: str, x: bo.Tensor, activation: str | None = None) -> bo.Tensor:
        weight, bias = self.params[f"{name}.weight"], self.params[f"{name}.bias"]
        return bo.gemm(x, weight, bias, trans_b=True, activation=activation)

    def _add_layernorm(
        self, name: str, branch: bo.Tensor, residual: bo.Tensor
    ) -> tuple[bo.Tensor, bo.Tensor]:
        gamma, beta = self.params[f"{name}.gamma"], self.params[f"{name}.beta"]
        return bo.add_layernorm(
            branch, residual, gamma, beta, dropout=self.dropout, return_sum=True
        )
