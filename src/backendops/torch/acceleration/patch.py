"""The object that replaces a module's `forward`."""

import inspect
import logging
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..eager import is_traced

logger = logging.getLogger("backendops.torch")

_ATTRIBUTE_NAMES = "forward", "__reduce_ex__", "_replicate_for_data_parallel"


class UnsupportedError(Exception):
    """The call needs the module's original forward. The message is the reason."""


class Options(NamedTuple):
    """The arguments of `accelerate`."""

    precision: str = "float32"
    return_logits: bool = False
    remove_padding: bool | None = None


class Patch:
    """A module's `forward` attribute, which shadows the method of its class.

    The module keeps its class, parameters and submodules. Each call inspects them again, so that
    any later change takes effect, and runs either fused ops or the original method.
    """

    def __init__(self, module: Any, options: Options) -> None:
        # During copying and unpickling, `module` has no attributes yet.
        # A strong reference would be a cycle, which holds the weights until a garbage collection.
        self._module_reference = weakref.ref(module)
        self.options = options
        self._logged_reasons: set[str] = set()

    def install(self) -> None:
        """Shadow the module's `forward`, and the methods that would share it with a copy."""
        attributes = self, self._reduce_module, self._replicate_module
        vars(self.module).update(zip(_ATTRIBUTE_NAMES, attributes, strict=True))

    @property
    def module(self) -> Any:
        module = self._module_reference()
        if module is None:
            raise ReferenceError(
                "the module of this accelerated forward was deleted; hold a reference to it"
            )
        return module

    def plan(self, *args: Any, **kwargs: Any) -> Callable[[], Any] | None:
        """Return a function that computes the call, or None to run the original.

        Raises `UnsupportedError` if only the original gives the right result. It changes no
        argument or parameter, so that the original can still run.
        """
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_traced() or not self.is_profitable(args):
            return self.call_original(*args, **kwargs)
        return self.dispatch(*args, **kwargs)

    def is_profitable(self, args: tuple[Any, ...]) -> bool:
        """Whether the call is large enough to outweigh PyTorch's lower cost per call."""
        return True

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        try:
            compute = None if is_transformed() else self.plan(*args, **kwargs)
        except UnsupportedError as error:
            self.log_fallback(str(error))
            compute = None
        return self.call_original(*args, **kwargs) if compute is None else compute()

    def call_original(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        return type(module).forward(module, *args, **kwargs)

    def log_fallback(self, reason: str) -> None:
        if reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            logger.info("%s runs its original forward: %s", type(self.module).__name__, reason)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        """Trainer and `generate` select their arguments by the signature of `forward`."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return type(self.module).forward.__code__

    def _reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, by which any copy gets a patch of its own."""
        module = self.module
        module_type: Any = type(module)
        create, arguments, state, *items = module_type.__reduce_ex__(module, protocol)
        state = dict(state)
        remove_patch(state)
        if vars(module).get("forward") is self:
            create, arguments = _create_patched, (type(self), self.options, create, arguments)
        return create, arguments, state, *items

    def _replicate_module(self) -> Any:
        """nn.DataParallel's replicas are on GPUs, so they run the original forward."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        remove_patch(vars(replica))
        return replica

    def __getstate__(self) -> tuple[Any, Options]:
        return self.module, self.options  # a copy builds its own caches

    def __setstate__(self, state: tuple[Any, Options]) -> None:
        type(self).__init__(self, *state)


def remove_patch(attributes: dict[str, Any]) -> None:
    """Delete what `Patch.install` added to a module's attributes."""
    for name in _ATTRIBUTE_NAMES:
        value = attributes.get(name)
        if isinstance(getattr(value, "__self__", value), Patch):
            del attributes[name]


def _create_patched(
    patch_type: type[Patch], options: Options, create: Callable[..., Any], arguments: Any
) -> Any:
    module = create(*arguments)
    patch_type(module, options).install()
    return module


def is_transformed() -> bool:
    """Whether a tracer, a mode, torch.func or forward-mode AD must see PyTorch's ops."""
    return (
        is_traced()
        or forward_ad._current_level >= 0
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
    )
