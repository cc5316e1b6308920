"""PyTorch reference implementations of the example models, for tests and peer benchmarks.

Each is built from the backendops model that it mirrors, and copies its weights.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F  # noqa: N812 - PyTorch's convention
from torch import Tensor

if TYPE_CHECKING:
    from lstm import LayerNormLSTM
    from minilm import MiniLM
    from transformer import Transformer


class ReferenceModel(torch.nn.Module):
    """Holds the weights in `params`, under the same names as the original."""

    def __init__(self, params: dict[str, Tensor], trainable: bool = True) -> None:
        super().__init__()
        self.params = {name: torch.nn.Parameter(x, trainable) for name, x in params.items()}
        self.parameter_list = torch.nn.ParameterList(self.params.values())

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.params[f"{name}.weight"], self.params.get(f"{name}.bias"))


class LanguageModel(ReferenceModel):
    """`forward` returns the logits."""

    def __init__(self, model: "Transformer | LayerNormLSTM") -> None:
        super().__init__({name: torch.tensor(x.numpy()) for name, x in model.params.items()})

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self(ids).flatten(0, 1), targets.flatten())

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        gamma, beta = self.params[f"{name}.gamma"], self.params[f"{name}.beta"]
        return F.layer_norm(x, gamma.shape, gamma, beta)


def self_attention(
    qkv: Tensor, heads: int, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv.unflatten(2, (3, heads, -1)).unbind(2))
    context = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    return context.transpose(1, 2).flatten(2)


class TorchTransformer(LanguageModel):
    def __init__(self, model: "Transformer") -> None:
        super().__init__(model)
        self.layers, self.heads, self.dropout = model.layers, model.heads, model.dropout

    def forward(self, ids: Tensor) -> Tensor:
        x = self.apply_dropout(F.embedding(ids, self.params["tokens"]))
        x = x + self.params["positions"][: ids.shape[1]]
        for layer in range(self.layers):
            qkv = self.linear(f"{layer}.qkv", self.layer_norm(f"{layer}.attention_norm", x))
            context = self_attention(qkv, self.heads, causal=True)
            x = x + self.apply_dropout(self.linear(f"{layer}.merge", context))
            expanded = F.gelu(self.linear(f"{layer}.up", self.layer_norm(f"{layer}.mlp_norm", x)))
            x = x + self.apply_dropout(self.linear(f"{layer}.down", expanded))
        return self.linear("head", self.layer_norm("head_norm", x))

    def apply_dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.dropout and self.training else x


class TorchLSTM(LanguageModel):
    def forward(self, ids: Tensor) -> Tensor:
        tokens = self.params["tokens"]
        hidden = cell = tokens.new_zeros(len(ids), tokens.shape[1])
        recurrent_weight = self.params["hidden.weight"].T
        outputs = []
        for x in self.linear("input", F.embedding(ids.T, tokens)).unbind():
            gates = self.layer_norm("gates", torch.addmm(x, hidden, recurrent_weight))
            i, f, g, o = gates.chunk(4, dim=1)
            cell = torch.addcmul(f.sigmoid() * cell, i.sigmoid(), g.tanh())
            hidden = o.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return self.linear("head", torch.stack(outputs, dim=1))


class TorchMiniLM(ReferenceModel):
    """`forward` is equivalent to `MiniLM.embed`. A `mask` of None means no padding."""

    def __init__(self, model: "MiniLM") -> None:
        from minilm import read_model  # the other models do not need its dependencies

        _, weights = read_model(model.directory)
        super().__init__({name: torch.tensor(x) for name, x in weights.items()}, trainable=False)
        self.layers, self.heads, self.eps = len(model.layers), model.heads, model.eps
        self.positions = torch.nn.Buffer(
            self.params["embeddings.position_embeddings.weight"]
            + self.params["embeddings.token_type_embeddings.weight"][0]
        )

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        key_mask = None if mask is None else mask.bool()[:, None, None, :]
        x = F.embedding(ids, self.params["embeddings.word_embeddings.weight"])
        x = self.layer_norm("embeddings", x.add_(self.positions[: ids.shape[1]]))
        for index in range(self.layers):
            layer = f"encoder.layer.{index}"
            qkv = self.linear(f"{layer}.attention.self.qkv", x)
            context = self_attention(qkv, self.heads, key_mask)
            x = self.project_add_norm(f"{layer}.attention.output", context, x)
            expanded = F.gelu(self.linear(f"{layer}.intermediate.dense", x))
            x = self.project_add_norm(f"{layer}.output", expanded, x)
        return F.normalize((x if mask is None else x * mask[:, :, None]).sum(1))

    def project_add_norm(self, name: str, branch: Tensor, residual: Tensor) -> Tensor:
        return self.layer_norm(name, self.linear(f"{name}.dense", branch).add_(residual))

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        gamma, beta = (self.params[f"{name}.LayerNorm.{suffix}"] for suffix in ("weight", "bias"))
        return F.layer_norm(x, gamma.shape, gamma, beta, self.eps)
