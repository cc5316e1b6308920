"""A real Ctrl-C. tests/graph/test_release.py interrupts at selected points."""

import gc
import itertools
import signal
import time
import weakref

import numpy as np
from numpy.testing import assert_array_equal

import backendops as bo
from backendops.cpu.backend import CpuBackend
from tests.graph.model import TinyTransformer, random_tokens
from tests.process.child import run_function


class TrackingBackend(CpuBackend):
    def __init__(self):
        super().__init__()
        self.arrays = []

    def empty(self, shape, dtype):
        array = super().empty(shape, dtype)
        self.arrays.append(weakref.ref(array))
        return array


def interrupt_many_steps():
    gc.disable()
    signal.signal(signal.SIGPROF, signal.default_int_handler)  # Ctrl-C's handler, on a CPU timer
    model, tokens = TinyTransformer(width=128, dropout=0), random_tokens(4, 96)
    start = time.process_time()
    model.backward(tokens)
    step = time.process_time() - start
    expected, phases = [param.grad for param in model.params], []
    with bo.use_backend(TrackingBackend()) as backend:
        for delay in itertools.cycle(np.linspace(0.02, 1, 23) * step):
            try:
                signal.setitimer(signal.ITIMER_PROF, delay)
                while True:
                    phase = "forward"
                    with bo.Graph() as graph:
                        loss = model.loss(tokens)
                    phase = "backward"
                    graph.backward(loss)
            except KeyboardInterrupt as interrupt:
                if interrupt.__traceback__.tb_next:
                    phases.append(phase)
                else:  # between the calls, where a recorded graph still holds its buffers
                    graph = None
            loss = None
            assert not (model.params[0] * 2).requires_grad
            for param in model.params:
                param.grad = None
            assert not any(array() is not None for array in backend.arrays), phase
            if min(map(phases.count, ("forward", "backward"))) == 15:
                break
        model.backward(tokens)
    for param, grad in zip(model.params, expected, strict=True):
        assert_array_equal(param.grad, grad)


def test_a_signal_leaves_no_graph_recording_and_no_buffer_held():
    run_function(interrupt_many_steps, OMP_NUM_THREADS="3")
