"""PyTorch. `prepare` takes a compiler too, so that torch.compile runs the same code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812 - PyTorch's convention
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils import rnn

from asv_bench.workloads import LEARNING_RATE, TrainingStep
from backendops.bench import Call, Case
from backendops.bench.calls import get_first_result
from backendops.bench.cases import ADAM_LEARNING_RATE

from ..gpu_workloads import GpuWorkload
from ..pretrained_models import MiniLMInference
from ..workloads import BiLSTM, PreparedLayers
from . import DEVICE, UnsupportedWorkloadError, select_fastest
from .torch_ops import IN_PLACE_ACTIVATIONS, Function, build_function

_synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None

Compiler = Callable[[Function], Function]


def _skip_compilation(function: Function) -> Function:
    return function


def describe() -> dict[str, Any]:
    details = {"version": torch.__version__, "threads": torch.get_num_threads()}
    if DEVICE == "cuda":
        return details | {"gpu": torch.cuda.get_device_name()}
    return details | {"instruction set": torch.backends.cpu.get_cpu_capability()}


def time_with_events(function: Callable[[], None]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    function()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000


def measure_device_memory(function: Callable[[], object]) -> int:
    """Return the peak bytes that PyTorch's allocator holds in one call, from an empty cache."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    function()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_reserved()


def prepare(workload: object, compiler: Compiler = _skip_compilation) -> Call:
    if isinstance(workload, GpuWorkload):
        from . import torch_gpu  # which imports this module

        return torch_gpu.prepare(workload, compiler)
    torch.set_grad_enabled(
        isinstance(workload, TrainingStep) or getattr(workload, "backward", False)
    )
    match workload:
        case TrainingStep():
            return _prepare_training(workload, compiler)
        case BiLSTM():
            return _prepare_bilstm(workload, compiler)
        case MiniLMInference():
            from torch_reference import TorchMiniLM

            torch_model = TorchMiniLM(workload.build_model()).to(
                DEVICE, _get_weight_dtype(workload)
            )
            model, ids = compiler(torch_model.eval()), _to_tensor(workload.generate_inputs())
            return Call(lambda: model(ids).cpu(), _to_numpy, _synchronize)
        case PreparedLayers():
            a, weights = workload.generate_inputs()
            activation = workload.case.options["activation"]
            layers = [
                _LinearLayer(_to_tensor(b), _to_tensor(c), activation).eval() for b, c in weights
            ]
            forward = compiler(lambda a: [layer(a) for layer in layers])
            return Call(
                partial(forward, _to_tensor(a)), lambda results: _to_numpy(*results), _synchronize
            )
        case Case():
            return prepare_case(workload, workload.generate_inputs(), compiler)
    raise UnsupportedWorkloadError


def _get_weight_dtype(workload: Case | MiniLMInference) -> torch.dtype:
    """Constant weights are stored in low precision, which is faster than autocast."""
    return getattr(torch, workload.precision)


def make_tensors(
    case: Case, base_arrays: Sequence[NDArray[Any]]
) -> tuple[list[Tensor], Tensor | None]:
    """Return the operands of `case` in their layouts, and `dy` if it has a backward."""
    tensors = [_to_tensor(x) for x in base_arrays]
    dy = tensors.pop() if case.backward else None
    return [x.view(torch, tensor) for x, tensor in zip(case.operands, tensors, strict=True)], dy


def prepare_case(
    case: Case, base_arrays: Sequence[NDArray[Any]], compiler: Compiler = _skip_compilation
) -> Call:
    tensors, dy = make_tensors(case, base_arrays)
    if case.op == "adam":
        return _prepare_adam(*tensors, compiler)
    if case.op == "prepare_gemm":
        if case.precision != "float32":
            tensors = [x.to(_get_weight_dtype(case)) for x in tensors]
        layer = _LinearLayer(*tensors[1:], case.options["activation"]).eval()
        return Call(partial(compiler(layer.forward), tensors[0]), _to_numpy, _synchronize)
    forward = partial(compiler(_apply_autocast(case, build_function(case))), *tensors)
    return prepare_call(case, forward, tensors, dy)


def prepare_call(case: Case, forward: Function, tensors: list[Tensor], dy: Tensor | None) -> Call:
    """Return a call of `forward`, which reads `tensors`, and of its backward if `case` has one."""
    if not case.backward:
        return Call(forward, lambda y: _to_numpy(get_first_result(y)), _synchronize)
    leaves = [
        t.requires_grad_() for x, t in zip(case.operands, tensors, strict=True) if x.has_gradient
    ]
    grad = torch.autograd.grad

    def run_with_grad() -> tuple[Tensor, Sequence[Tensor]]:
        y = forward()
        y = y[0] if type(y) is tuple else y
        return y, grad(y, leaves, dy)

    def run_with_backward() -> tuple[Tensor, Sequence[Tensor]]:
        for leaf in leaves:
            leaf.grad = None
        y = forward()
        y = y[0] if type(y) is tuple else y
        y.backward(dy)
        return y, [leaf.grad for leaf in leaves]

    # grad() is faster, but can return views of dy, or one buffer for two leaves. A Graph gives each
    # leaf its own buffer, as backward() does, so in that case only backward() is equivalent.
    run = run_with_backward if _has_aliases(dy, *run_with_grad()[1]) else run_with_grad
    return Call(run, lambda returned: _to_numpy(returned[0], *returned[1]), _synchronize)


def _apply_autocast(workload: Case | TrainingStep, function: Function) -> Function:
    if workload.precision == "float32":
        return function
    return torch.autocast(DEVICE, torch.bfloat16)(function)


def _has_aliases(*tensors: Tensor) -> bool:
    return len({x.untyped_storage().data_ptr() for x in tensors}) < len(tensors)


def _prepare_bilstm(workload: BiLSTM, compiler: Compiler) -> Call:
    """Prepare torch.nn.LSTM on packed or padded sequences, whichever is faster."""
    if compiler is not _skip_compilation:
        raise UnsupportedWorkloadError  # torch.compile does not trace torch.nn.LSTM
    x, dy, *params = map(_to_tensor, workload.generate_inputs())
    lengths = _to_tensor(workload.lengths)[:, None]
    steps = torch.arange(workload.length, device=DEVICE)
    host_lengths, valid_mask = torch.tensor(workload.lengths), (steps < lengths)[..., None]
    rows = torch.arange(workload.batch)[:, None]
    reversed_steps = (lengths - 1 - steps) % workload.length
    x.requires_grad_()

    def build_lstm(*values: Tensor) -> torch.nn.LSTM:
        lstm = torch.nn.LSTM(
            workload.width, workload.width, batch_first=True, bidirectional=len(values) > 3
        )
        weights = (w for i in range(0, len(values), 3) for w in (*values[i : i + 3], 0 * values[2]))
        lstm.load_state_dict(dict(zip(lstm.state_dict(), weights, strict=True)))
        return lstm.to(DEVICE)

    bidirectional = build_lstm(*params)
    forward_lstm = build_lstm(*params[:3])
    reverse_lstm = build_lstm(*params[3:])

    def run_packed() -> Tensor:
        outputs, _ = bidirectional(rnn.pack_padded_sequence(x, host_lengths, batch_first=True))
        return rnn.pad_packed_sequence(outputs, batch_first=True)[0]

    def run_padded() -> Tensor:
        if workload.batch == 1:
            return torch.cat([forward_lstm(x)[0], reverse_lstm(x.flip(1))[0].flip(1)], -1)
        # The reverse direction must start at each sequence's own end.
        forward_outputs = forward_lstm(x)[0]
        reverse_outputs = reverse_lstm(x[rows, reversed_steps])[0][rows, reversed_steps]
        return torch.cat([forward_outputs, reverse_outputs], -1) * valid_mask

    def make_call(forward: Function, *layers: torch.nn.LSTM) -> Call:
        parameters = (pair for module in layers for pair in module.named_parameters())
        leaves = [x, *(w for name, w in parameters if "bias_hh" not in name)]

        def run() -> tuple[Tensor, ...]:
            y = forward()
            return y, *torch.autograd.grad(y, leaves, dy)

        return Call(run, lambda results: _to_numpy(*results), _synchronize)

    return select_fastest(
        [make_call(run_packed, bidirectional), make_call(run_padded, forward_lstm, reverse_lstm)]
    )


class _LinearLayer(torch.nn.Module):
    """A linear layer. torch.compile freezes and packs weights only if they are parameters."""

    def __init__(self, b: Tensor, c: Tensor, activation: str | None) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(b.T.contiguous(), requires_grad=False)
        self.bias = torch.nn.Parameter(c.contiguous(), requires_grad=False)
        self.activate = IN_PLACE_ACTIVATIONS.get(activation or "", lambda y: y)

    def forward(self, a: Tensor) -> Tensor:
        return self.activate(F.linear(a, self.weight, self.bias))


def _prepare_adam(param: Tensor, grad: Tensor, compiler: Compiler) -> Call:
    if compiler is _skip_compilation:
        param.grad = grad
        optimizer = torch.optim.AdamW([param], ADAM_LEARNING_RATE, weight_decay=0, fused=True)
        return Call(optimizer.step, lambda _: _to_numpy(param), _synchronize)

    def first_step(param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        exp_avg.lerp_(grad, 0.1)
        exp_avg_sq.lerp_(grad * grad, 0.001)
        param.addcdiv_(exp_avg, (exp_avg_sq / 0.001).sqrt() + 1e-8, value=-ADAM_LEARNING_RATE / 0.1)

    moments = torch.zeros_like(param), torch.zeros_like(param)
    step = partial(compiler(first_step), param, grad, *moments)
    return Call(step, lambda _: _to_numpy(param), _synchronize)


def _prepare_training(workload: TrainingStep, compiler: Compiler) -> Call:
    from torch_reference import TorchLSTM, TorchTransformer

    model_class = TorchLSTM if workload.layer_count is None else TorchTransformer
    model = model_class(workload.build_model()).to(DEVICE)
    ids, targets = map(_to_tensor, workload.generate_inputs())
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    compute_loss, tokens = compiler(_apply_autocast(workload, model.loss)), model.params["tokens"]
    (initial_tokens,) = _to_numpy(tokens.clone())

    def step() -> Tensor:
        loss = compute_loss(ids, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Call(
        step,
        lambda loss: workload.collect_results(loss.item(), initial_tokens, *_to_numpy(tokens)),
        _synchronize,
    )


def _to_tensor(x: NDArray[Any]) -> Tensor:
    return torch.tensor(x, device=DEVICE)


def _to_numpy(*tensors: Tensor) -> list[NDArray[Any]]:
    return [(x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True) for x in tensors]
