"""PyTorch on the workloads of gpu_workloads.py: eager or compiled, and in a CUDA graph or not."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812 - PyTorch's convention
from torch import Tensor
from torch_reference import LanguageModel, ReferenceModel, TorchTransformer, self_attention

from asv_bench.workloads import LEARNING_RATE
from backendops.bench import Call

from ..gpu_workloads import (
    WARM_UP_CALLS,
    CapturedLSTM,
    CapturedStep,
    GPT2Step,
    GpuWorkload,
    RandomLlamaDecode,
)
from . import DEVICE
from .torch_eager import Compiler, _synchronize, _to_numpy, _to_tensor
from .torch_ops import Function, _lstm_cell, _rotary

_STEPS_PER_COMPILED_CALL = 8  # an entire unrolled LSTM would compile for minutes


def prepare(workload: GpuWorkload, compiler: Compiler, uses_graph: bool = False) -> Call:
    torch.set_grad_enabled(not isinstance(workload, RandomLlamaDecode))
    torch.backends.cudnn.allow_tf32 = workload.precision != "float32"  # by default it is allowed
    capture = _capture_graph if uses_graph and DEVICE == "cuda" else _warm_up
    match workload:
        case CapturedLSTM():
            return _prepare_lstm(workload, capture)
        case RandomLlamaDecode():
            return _prepare_decode(workload, compiler, capture)
    return _prepare_training(workload, compiler, capture)


def _warm_up(function: Function) -> Function:
    for _ in range(WARM_UP_CALLS):
        function()
    return function


def _capture_graph(function: Function) -> Function:
    """Warm up `function` and record it, on one side stream. Return a function that replays it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _warm_up(function)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay(owner: Function = function) -> Any:  # `owner` keeps the graph's inputs allocated
        graph.replay()
        return result

    return replay


def _use_precision(precision: str) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=precision != "float32")


class _GPT2(LanguageModel):
    def __init__(self, workload: GPT2Step) -> None:
        params = {name: torch.from_numpy(x) for name, x in workload.generate_params().items()}
        ReferenceModel.__init__(self, params)
        self.layers, self.heads = workload.layer_count, workload.width // workload.head_dim

    def forward(self, ids: Tensor) -> Tensor:
        x = F.embedding(ids, self.params["tokens"]) + self.params["positions"]
        for layer in range(self.layers):
            qkv = self.linear(f"{layer}.qkv", self.layer_norm(f"{layer}.attention_norm", x))
            x = x + self.linear(f"{layer}.merge", self_attention(qkv, self.heads, causal=True))
            expanded = self.linear(f"{layer}.up", self.layer_norm(f"{layer}.mlp_norm", x))
            x = x + self.linear(f"{layer}.down", F.gelu(expanded, approximate="tanh"))
        return F.linear(self.layer_norm("head_norm", x), self.params["tokens"])


def _compute_lstm_loss(
    model: LanguageModel, run_steps: Function, ids: Tensor, targets: Tensor
) -> Tensor:
    """`TorchLSTM.loss`, with the loop in `run_steps`, which takes a few time steps at once."""
    inputs = model.linear("input", F.embedding(ids.T, model.params["tokens"]))
    # With the same properties as a later state, the initial one needs no compilation of its own.
    hidden, cell = (
        torch.zeros(len(ids), inputs.shape[2] // 4, device=DEVICE, requires_grad=True)
        for _ in range(2)
    )
    outputs = []
    for chunk in inputs.split(_STEPS_PER_COMPILED_CALL):
        chunk_outputs, hidden, cell = run_steps(model, chunk, hidden, cell)
        outputs.append(chunk_outputs)
    logits = model.linear("head", torch.cat(outputs))
    return F.cross_entropy(logits.flatten(0, 1), targets.T.flatten())


def _run_lstm_steps(
    model: LanguageModel, inputs: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    weight, outputs = model.params["hidden.weight"].T, []
    for x in inputs.unbind():
        hidden, cell = _lstm_cell(model.layer_norm("gates", torch.addmm(x, hidden, weight)), cell)
        outputs.append(hidden)
    return torch.stack(outputs), hidden, cell


def _prepare_training(
    workload: CapturedStep | GPT2Step, compiler: Compiler, capture: Compiler
) -> Call:
    if workload.layer_count is None:
        model = LanguageModel(workload.build_model()).to(DEVICE)
        compute_loss = partial(_compute_lstm_loss, model, compiler(_run_lstm_steps))
    else:
        is_gpt2 = isinstance(workload, GPT2Step)
        model = _GPT2(workload) if is_gpt2 else TorchTransformer(workload.build_model())
        compute_loss = compiler(model.to(DEVICE).loss)
    ids, targets = map(_to_tensor, workload.generate_inputs())
    optimizer = torch.optim.AdamW(
        model.parameters(),
        LEARNING_RATE,
        weight_decay=0,
        fused=True,
        capturable=capture is _capture_graph,
    )
    tokens = model.params["tokens"]
    (initial_tokens,) = _to_numpy(tokens.detach().clone())

    def run_step() -> Tensor:
        with _use_precision(workload.precision):
            loss = compute_loss(ids, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Call(
        capture(run_step),
        lambda loss: workload.collect_results(loss.item(), initial_tokens, *_to_numpy(tokens)),
        _synchronize,
    )


def _prepare_lstm(workload: CapturedLSTM, capture: Compiler) -> Call:
    """On a GPU this is cuDNN's LSTM, in float16 for a bfloat16 workload.

    `flatten_parameters` skips bfloat16 weights, so cuDNN would copy them in every call.
    """
    dtype = torch.float32 if workload.precision == "float32" else torch.float16
    dy, x, *params = (_to_tensor(array).to(dtype) for array in workload.generate_inputs())
    lstm = torch.nn.LSTM(
        workload.width, workload.width, batch_first=True, device=DEVICE, dtype=dtype
    )
    lstm.load_state_dict(dict(zip(lstm.state_dict(), [*params, 0 * params[2]], strict=True)))
    leaves = x.requires_grad_(), lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0

    def run() -> tuple[Tensor, ...]:
        y, _ = lstm(x)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return Call(capture(run), lambda results: _to_numpy(*results), _synchronize)


def _run_llama_layer(
    workload: RandomLlamaDecode,
    weights: list[Tensor],
    keys: Tensor,
    values: Tensor,
    x: Tensor,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
) -> Tensor:
    """One token through one layer. `x` is the float32 residual stream, of shape `(1, width)`."""
    gamma, qkv_weight, out_weight, mlp_gamma, gate_up_weight, down_weight = weights
    heads, qk_heads = workload.heads, workload.heads + workload.kv_heads
    qkv = _apply_norm_and_linear(workload, x, gamma, qkv_weight).view(1, -1, 1, workload.head_dim)
    qk = _rotary(qkv[:, :qk_heads].float(), cos, sin, False).to(qkv.dtype)
    keys.index_copy_(2, position, qk[:, heads:])
    values.index_copy_(2, position, qkv[:, qk_heads:])
    # A KV head's query heads are its queries, so that no kernel repeats the keys.
    q = qk[:, :heads].reshape(1, workload.kv_heads, workload.group_size, -1)
    context = F.scaled_dot_product_attention(q, keys, values, mask)
    x = x + F.linear(context.reshape(1, -1), out_weight)
    gate, value = _apply_norm_and_linear(workload, x, mlp_gamma, gate_up_weight).chunk(2, -1)
    return x + F.linear(F.silu(gate) * value, down_weight)


def _apply_norm_and_linear(
    workload: RandomLlamaDecode, x: Tensor, gamma: Tensor, weight: Tensor
) -> Tensor:
    return F.linear(F.rms_norm(x, gamma.shape, gamma, workload.eps).to(weight.dtype), weight)


def _prepare_decode(workload: RandomLlamaDecode, compiler: Compiler, capture: Compiler) -> Call:
    """A static KV cache, fused projections, and one compiled function for every layer."""
    dtype, capacity = getattr(torch, workload.precision), workload.context + workload.call_count
    tensors = {name: _to_tensor(x) for name, x in workload.generate_weights().items()}

    def join_weights(layer: int, *names: str) -> Tensor:
        joined = torch.cat([tensors.pop(f"model.layers.{layer}.{name}.weight") for name in names])
        return joined.to(dtype) if joined.ndim == 2 else joined

    weight_names = (
        ["input_layernorm"],
        [f"self_attn.{x}_proj" for x in "qkv"],
        ["self_attn.o_proj"],
        ["post_attention_layernorm"],
        ["mlp.gate_proj", "mlp.up_proj"],
        ["mlp.down_proj"],
    )
    cache_shape = 1, workload.kv_heads, capacity, workload.head_dim
    layers = [
        (
            [join_weights(layer, *names) for names in weight_names],
            *(torch.zeros(cache_shape, dtype=dtype, device=DEVICE) for _ in "kv"),
        )
        for layer in range(workload.layer_count)
    ]
    table, gamma = tensors["model.embed_tokens.weight"].to(dtype), tensors["model.norm.weight"]
    exponents = torch.arange(0, workload.head_dim, 2, device=DEVICE) / workload.head_dim
    frequencies, key_positions = workload.rope_theta**-exponents, torch.arange(capacity).to(DEVICE)
    token, position = (torch.zeros(1, dtype=torch.int64, device=DEVICE) for _ in range(2))
    run_layer = compiler(partial(_run_llama_layer, workload))

    def decode_token() -> Tensor:
        """Return the logits of `token` at `position`, and advance both."""
        x, angles = F.embedding(token, table).float(), position * frequencies
        mask = torch.where(key_positions <= position, 0.0, -torch.inf).to(dtype).view(1, 1, 1, -1)
        cos, sin = angles.cos(), angles.sin()
        for layer in layers:
            x = run_layer(*layer, x, position, cos, sin, mask)
        logits = _apply_norm_and_linear(workload, x, gamma, table)
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    step = capture(decode_token)
    *context_ids, first_id = workload.generate_inputs()
    position.zero_()
    for token_id in context_ids:
        token.fill_(token_id)
        step()

    def run() -> Tensor:
        token.fill_(first_id)
        position.fill_(workload.context)
        first_logits = None
        for _ in range(workload.call_count):
            logits = step()
            first_logits = logits.clone() if first_logits is None else first_logits
            token.item()
        return first_logits

    return Call(run, lambda logits: _to_numpy(logits[0]), _synchronize)
