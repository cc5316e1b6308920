"""The connection between an op and autograd. It is compiled, as every recorded call runs it."""

from .eager cimport ALL_OUTPUTS, Kernel, get_current_backend

import torch

from ..registry import use_backend

cdef extern from "Python.h":
    object PyInstanceMethod_New(object function)

cdef object is_grad_enabled = torch.is_grad_enabled


cdef class GradientFormula:
    """An op's `save` and `backward`, as `define_op` takes them, in the forms that autograd calls.

    A `result_count` of None means that every output is a result.
    """

    cdef object name, save, backward
    cdef Py_ssize_t operand_count, result_count
    cdef tuple no_grads
    cdef readonly tuple setting_names

    def __init__(self, schema, save, backward, result_count):
        self.name = schema.name.partition("::")[2]
        self.save, self.backward = save, backward
        self.result_count = ALL_OUTPUTS if result_count is None else result_count
        self.operand_count = sum(["Tensor" in str(each.type) for each in schema.arguments])
        self.no_grads = (None,) * len(schema.arguments)
        self.setting_names = tuple([each.name for each in schema.arguments[self.operand_count:]])

    def setup_context(self, ctx, inputs, output):
        """Prepare backward after a call through the dispatcher, which returns every output."""
        if type(output) is tuple:
            ctx.mark_non_differentiable(*[y for y in output[self.result_count:] if y is not None])
        ctx.is_eager = False
        self.save_context(ctx, get_current_backend(), inputs, output)

    def create_recorder(self, Kernel kernel not None):
        """Return a function that runs `kernel` and records it for backward, with no dispatch."""
        def forward(ctx, *inputs):
            backend = get_current_backend()
            output = kernel.run(backend, inputs, False, ALL_OUTPUTS)
            self.save_context(ctx, backend, inputs, output)
            return (<tuple>output)[:self.result_count] if type(output) is tuple else output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self.run_backward)}
        class_name = "Backendops" + self.name.title().replace("_", "")
        function = type(class_name, (torch.autograd.Function,), methods)
        context_class = function._backward_cls
        context_class.is_eager = True
        # The inherited `apply` only looks `backward` up, in two Python calls.
        context_class.apply = PyInstanceMethod_New(self.run_backward)
        # `Function.apply` only adds a check for functorch's transforms, which `EagerCall` has made.
        return super(torch.autograd.Function, function).apply

    cdef save_context(self, ctx, backend, tuple inputs, output):
        # These attributes are all that `set_materialize_grads` and `save_for_backward` assign.
        if type(output) is tuple:
            ctx.materialize_grads = False
        ctx.backend, ctx.settings = backend, inputs[self.operand_count:]
        if self.save is None:
            ctx.to_save = inputs[:self.operand_count]
        else:
            ctx.to_save = tuple(self.save(*((ctx, output) + inputs)))

    def run_backward(self, ctx, *output_grads):
        if self.backward is None or is_grad_enabled():
            raise NotImplementedError(
                f"backendops.torch's {self.name} has no second derivative, so its backward cannot"
                " run with create_graph=True"
            )
        if ctx.backend is not get_current_backend():
            with use_backend(ctx.backend):
                return self.run_backward(ctx, *output_grads)
        cdef tuple result_grads = output_grads[:self.result_count]
        for grad in result_grads:
            if grad is not None:
                break
        else:
            return self.no_grads
        cdef tuple saved = ctx.saved_tensors, settings = ctx.settings
        cdef tuple grads = tuple(self.backward(*((ctx,) + result_grads + saved + settings)))
        return grads + self.no_grads[len(grads):]
