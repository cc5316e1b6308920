"""The checks on a subclass's overrides: their signatures, and the hooks that depend on them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import BackendError


def check_overrides(
    backend_class: type, base_class: type, hooks: Mapping[str, Callable[..., Any]]
) -> None:
    """Raise a BackendError for the first override that cannot be called as its hook is.

    Those inherited from another subclass of `base_class` were checked when it was defined.
    """
    checked_classes = [x for x in backend_class.__bases__ if issubclass(x, base_class)]
    inherited = {x for base in checked_classes for x in base.__mro__}
    new_names = {name for x in backend_class.__mro__ if x not in inherited for name in vars(x)}
    for name, hook in hooks.items():
        override = getattr(backend_class, name) if name in new_names else hook
        if override is hook or isinstance(override, property):
            continue
        try:
            signature = inspect.signature(override)
        except ValueError:  # a compiled function need not expose a signature
            continue
        except TypeError:
            raise BackendError(
                f"{backend_class.__name__}.{name} overrides a hook, so it must be callable;"
                f" got {override!r}"
            ) from None
        code = inspect.unwrap(hook).__code__
        expected = code.co_varnames[: code.co_argcount]
        takes_self = _is_instance_method(inspect.getattr_static(backend_class, name))
        if not _accepts_arguments(signature, expected if takes_self else expected[1:]):
            raise BackendError(
                f"{backend_class.__name__}.{name} takes ({', '.join(signature.parameters)}), but"
                f" the hook is called with ({', '.join(expected)}), by position"
            )


def restore_default_hook(backend_class: type, family: type, name: str, dependency: str) -> None:
    """Reset the hook `name` to the default in `family` if `dependency` was overridden after it.

    The inherited override of `name` would bypass that `dependency`, or misread its result.
    """
    default = vars(family)[name]
    definer = next(x for x in backend_class.__mro__ if vars(x).keys() & {name, dependency})
    if name not in vars(definer) and getattr(backend_class, name) is not default:
        setattr(backend_class, name, default)


def _is_instance_method(attribute: object) -> bool:
    return hasattr(attribute, "__get__") and not isinstance(attribute, staticmethod | classmethod)


def _accepts_arguments(signature: inspect.Signature, names: tuple[str, ...]) -> bool:
    """Parameters may be renamed, but the hook's own names in another order are a mistake."""
    try:
        bound_names = tuple(signature.bind(*names).arguments)
    except TypeError:
        return False
    return bound_names == names or set(bound_names) != set(names)
