"""A transformer block that uses nearly every op, for tests of entire training steps."""

import numpy as np

import backendops as bo

CLASSES = 16
HEADS = 2


class TinyTransformer:
    def __init__(self, width=16, dropout=0.1):
        rng = np.random.default_rng(0)
        shapes = {
            "table": (CLASSES, width),
            "w_qkv": (width, 3 * width),
            "w_up": (width, 2 * width),
            "b_up": (2 * width,),
            "w_down": (2 * width, width),
            "gamma": (width,),
            "beta": (width,),
        }
        self.params = [
            bo.Tensor(rng.standard_normal(shape, np.float32) / width**0.5, True, name)
            for name, shape in shapes.items()
        ]
        self.dropout = dropout

    def loss(self, tokens):
        """The loss of predicting each of a `(batch, length)` array of tokens from itself."""
        table, w_qkv, w_up, b_up, w_down, gamma, beta = self.params
        x = bo.dropout(bo.embedding(table, tokens), self.dropout, inplace=True)
        q, k, v = (x @ w_qkv).reshape(*tokens.shape, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        attended = bo.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)
        h, x = bo.add_layernorm(attended, x, gamma, beta, dropout=self.dropout, return_sum=True)
        h = bo.gemm(bo.gemm(h, w_up, b_up, activation="gelu"), w_down, x)
        return bo.cross_entropy(bo.gemm(h, table, trans_b=True), tokens)

    def backward(self, tokens):
        with bo.Graph() as graph:
            loss = self.loss(tokens)
        graph.backward(loss)
        return float(loss)


def random_tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(CLASSES, size=(batch, length))
