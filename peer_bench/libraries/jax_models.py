"""JAX equivalents of the example models, with each step compiled as one function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from asv_bench.workloads import HEAD_COUNT, LEARNING_RATE, TrainingStep
from backendops.bench import Call

from ..pretrained_models import MiniLMInference
from ..workloads import BiLSTM
from . import formulas

Params = dict[str, Array]

gelu = partial(jax.nn.gelu, approximate=False)
lstm_cell = partial(formulas.lstm_cell, jnp, jax.nn.sigmoid)


def layernorm(x: Array, gamma: Array, beta: Array, eps: float = 1e-5) -> Array:
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + eps) * gamma + beta


def attention(
    q: Array, k: Array, v: Array, bias: Array | None = None, *, causal: bool, window: int = 0
) -> Array:
    scores = formulas.compute_attention_scores(q, k, bias)
    if causal:
        scores = jnp.where(formulas.build_causal_mask(q.shape[-2], window), scores, -jnp.inf)
    return formulas.grouped_matmul(jax.nn.softmax(scores), v)


def lstm(
    inputs: Array, weight: Array, valid_mask: Array | None = None, reverse: bool = False
) -> Array:
    """`valid_mask` is 0 past a sequence's end, which holds the state at 0 in either direction."""

    def step(state: Any, step_inputs: Any) -> Any:
        state = lstm_cell(step_inputs[0] + state[0] @ weight.T, state[1])
        state = state if valid_mask is None else tuple(x * step_inputs[1] for x in state)
        return state, state[0]

    zeros = jnp.zeros((len(inputs), weight.shape[1]), inputs.dtype)
    steps = [x.swapaxes(0, 1) for x in (inputs, valid_mask) if x is not None]
    return jax.lax.scan(step, (zeros, zeros), steps, reverse=reverse)[1].swapaxes(0, 1)


def cross_entropy(logits: Array, targets: Array) -> Array:
    target_logits = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    return (jax.nn.logsumexp(logits, axis=1) - target_logits).mean()


def adam(
    param: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    grad: Array,
    step: Array | int,
    learning_rate: float,
) -> tuple[Array, Array, Array]:
    exp_avg, exp_avg_sq = 0.9 * exp_avg + 0.1 * grad, 0.999 * exp_avg_sq + 0.001 * grad * grad
    denominator = jnp.sqrt(exp_avg_sq / (1 - 0.999**step))
    update = learning_rate / (1 - 0.9**step) * exp_avg / (denominator + 1e-8)
    return param - update, exp_avg, exp_avg_sq


def prepare_training(workload: TrainingStep) -> Call:
    initial_params = {name: x.numpy() for name, x in workload.build_model().params.items()}
    ids, targets = map(jnp.array, workload.generate_inputs())
    compute_logits = (
        _compute_lstm_logits
        if workload.layer_count is None
        else partial(_compute_transformer_logits, workload.layer_count)
    )

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(state: Any, step: Array, ids: Array, targets: Array) -> Any:
        params = {name: entry[0] for name, entry in state.items()}
        compute_loss_and_grads = jax.value_and_grad(
            lambda params: cross_entropy(compute_logits(params, ids), targets.ravel())
        )
        loss, grads = compute_loss_and_grads(params)
        state = {name: adam(*state[name], grads[name], step, LEARNING_RATE) for name in state}
        return state, step + 1, loss

    state = {
        name: (x, jnp.zeros_like(x), jnp.zeros_like(x))
        for name, x in _convert_params(initial_params).items()
    }
    step = jnp.float32(1)

    def run() -> Array:
        nonlocal state, step
        state, step, loss = update(state, step, ids, targets)
        return loss.block_until_ready()

    return Call(
        run,
        lambda loss: workload.collect_results(
            float(loss), initial_params["tokens"], np.array(state["tokens"][0])
        ),
    )


def prepare_bilstm(workload: BiLSTM) -> Call:
    @jax.jit
    def compute(valid_mask: Array, x: Array, dy: Array, *params: Array) -> tuple[Array, ...]:
        def forward(x: Array, *params: Array) -> Array:
            directions = [
                lstm(x @ params[i].T + params[i + 2], params[i + 1], valid_mask, reverse=i > 0)
                for i in (0, 3)
            ]
            return jnp.concatenate(directions, -1)

        y, vjp = jax.vjp(forward, x, *params)
        return y, *vjp(dy)

    is_valid = np.arange(workload.length) < workload.lengths[:, None]
    valid_mask = is_valid[..., None].astype(np.float32)
    arrays = [jnp.array(x) for x in (valid_mask, *workload.generate_inputs())]
    return Call(lambda: jax.block_until_ready(compute(*arrays)), lambda x: [*map(np.asarray, x)])


def prepare_minilm(workload: MiniLMInference) -> Call:
    from minilm import read_model

    model = workload.build_model()
    params = _convert_params(read_model(workload.directory)[1])
    ids = jnp.array(workload.generate_inputs())
    embed = jax.jit(partial(_compute_minilm_embeddings, len(model.layers), model.heads, model.eps))
    return Call(lambda: np.asarray(embed(params, ids)), lambda embeddings: [embeddings])


def _convert_params(arrays: dict[str, Any]) -> Params:
    """Transpose linear weights to `(inputs, outputs)`, the layout that JAX models use."""
    return {
        name: jnp.array(x.T if name.endswith(".weight") and "embeddings" not in name else x)
        for name, x in arrays.items()
    }


def _linear(params: Params, name: str, x: Array) -> Array:
    return x @ params[f"{name}.weight"] + params.get(f"{name}.bias", 0)


def _attend(qkv: Array, ids: Array, heads: int, causal: bool) -> Array:
    q, k, v = qkv.reshape(*ids.shape, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    return attention(q, k, v, causal=causal).transpose(0, 2, 1, 3).reshape(ids.size, -1)


def _compute_transformer_logits(layer_count: int, params: Params, ids: Array) -> Array:
    def norm(name: str, x: Array) -> Array:
        return layernorm(x, params[f"{name}.gamma"], params[f"{name}.beta"])

    x = (params["tokens"][ids] + params["positions"]).reshape(ids.size, -1)
    for layer in range(layer_count):
        qkv = _linear(params, f"{layer}.qkv", norm(f"{layer}.attention_norm", x))
        x += _linear(params, f"{layer}.merge", _attend(qkv, ids, HEAD_COUNT, causal=True))
        expanded = gelu(_linear(params, f"{layer}.up", norm(f"{layer}.mlp_norm", x)))
        x += _linear(params, f"{layer}.down", expanded)
    return _linear(params, "head", norm("head_norm", x))


def _compute_lstm_logits(params: Params, ids: Array) -> Array:
    def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = state
        gates = layernorm(
            _linear(params, "hidden", hidden) + x, params["gates.gamma"], params["gates.beta"]
        )
        hidden, cell = lstm_cell(gates, cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros((len(ids), params["tokens"].shape[1]))
    _, outputs = jax.lax.scan(
        step, (zeros, zeros), _linear(params, "input", params["tokens"][ids.T])
    )
    return _linear(params, "head", outputs.swapaxes(0, 1).reshape(ids.size, -1))


def _compute_minilm_embeddings(
    layer_count: int, heads: int, eps: float, params: Params, ids: Array
) -> Array:
    def norm(name: str, x: Array) -> Array:
        return layernorm(
            x, params[f"{name}.LayerNorm.weight"], params[f"{name}.LayerNorm.bias"], eps
        )

    def add_and_norm(name: str, branch: Array, residual: Array) -> Array:
        return norm(name, _linear(params, f"{name}.dense", branch) + residual)

    words, positions, token_types = (
        params[f"embeddings.{table}_embeddings.weight"]
        for table in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[ids] + positions[: ids.shape[1]] + token_types[0])
    x = x.reshape(ids.size, -1)
    for index in range(layer_count):
        layer = f"encoder.layer.{index}"
        qkv = _linear(params, f"{layer}.attention.self.qkv", x)
        x = add_and_norm(f"{layer}.attention.output", _attend(qkv, ids, heads, causal=False), x)
        expanded = gelu(_linear(params, f"{layer}.intermediate.dense", x))
        x = add_and_norm(f"{layer}.output", expanded, x)
    sums = x.reshape(*ids.shape, -1).sum(1)
    return sums / jnp.linalg.norm(sums, axis=1, keepdims=True)
