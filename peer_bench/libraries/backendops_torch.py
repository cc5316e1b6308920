"""backendops.torch, called and differentiated like PyTorch's own ops."""

import torch

import backendops.torch as bt
from backendops.bench import Call
from backendops.bench.calls import bind_function

from ..workloads import TorchCase
from .torch_eager import make_tensors, prepare_call


def prepare(case: TorchCase) -> Call:
    torch.set_grad_enabled(case.backward)
    operands, dy = make_tensors(case, case.generate_inputs())
    return prepare_call(case, bind_function(bt, bt.prepare_gemm, case, operands), operands, dy)
