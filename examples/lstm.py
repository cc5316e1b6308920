"""A language model with one layer-normalized LSTM layer."""

import numpy as np
from numpy.typing import NDArray

import backendops as bo


class LayerNormLSTM:
    """Predicts each next token. Matrices are stored `(outputs, inputs)`, as in PyTorch."""

    def __init__(self, classes: int, width: int, seed: int = 0) -> None:
        self.width = width
        normal, std = np.random.default_rng(seed).normal, width**-0.5
        arrays = {
            "tokens": normal(0, 1, (classes, width)),
            "input.weight": normal(0, std, (4 * width, width)),
            "hidden.weight": normal(0, std, (4 * width, width)),
            "gates.gamma": np.ones(4 * width),
            "gates.beta": np.repeat([0, 1, 0, 0], width),  # a forget-gate bias of 1
            "head.weight": normal(0, std, (classes, width)),
            "head.bias": np.zeros(classes),
        }
        self.params = {
            name: bo.Tensor(array.astype(np.float32), requires_grad=True, name=name)
            for name, array in arrays.items()
        }

    def logits(self, ids: NDArray[np.integer]) -> bo.Tensor:
        """Return `(batch, length, classes)` logits for `(batch, length)` token ids."""
        params = self.params
        # The input projection does not depend on the state, so one GEMM covers all time steps.
        embeddings = bo.embedding(params["tokens"], ids)
        inputs = bo.gemm(embeddings, params["input.weight"], trans_b=True)
        norm = params["gates.gamma"], params["gates.beta"]
        outputs, _ = bo.lstm(inputs, params["hidden.weight"], norm=norm)
        return bo.gemm(outputs, params["head.weight"], params["head.bias"], trans_b=True)

    def loss(self, ids: NDArray[np.integer], targets: NDArray[np.integer]) -> bo.Tensor:
        """Return the mean cross-entropy against `(batch, length)` targets."""
        return bo.cross_entropy(self.logits(ids), targets)
