"""Backend discovery through entry points, and selection of the current backend."""

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from .backend import Backend
from .errors import BackendError
from .imports import defer_forks, import_lazily

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

__all__ = ["get_backend", "list_backends", "use_backend"]

ENTRY_POINT_GROUP = "backendops.backends"
ENVIRONMENT_VARIABLE = "BACKENDOPS_BACKEND"
DEFAULT_BACKEND_NAME = "cpu"

selected_backend: ContextVar[Backend | None] = ContextVar("backendops_backend", default=None)
_default_backend: Backend | None = None
_loaded_backends: dict[str, Backend] = {}


def list_backends() -> list[str]:
    """Return the names of the installed backends. None of them is imported."""
    return sorted(_read_entry_points()[0])


def list_distributions(name: str) -> list[str]:
    """Return the name and version of each distribution that registers the backend `name`."""
    entries = _read_entry_points()[0][name]
    return sorted(f"{e.dist.name} {e.dist.version}" if e.dist else e.value for e in entries)


def load_default_backend() -> str:
    """Load the backend that `BACKENDOPS_BACKEND` selects, and return its name."""
    preference = os.environ.get(ENVIRONMENT_VARIABLE, "")
    try:
        return load_first_available(preference)
    except BackendError as error:
        if preference.strip():
            error.args = (f"{error}\n(chosen by {ENVIRONMENT_VARIABLE}={preference})",)
        raise


def get_backend(name: str | Backend | None = None) -> Backend:
    """Return the backend called `name`, or by default the current one. Raises BackendError.

    `name` may be a comma-separated list, of which the first that loads is used. The current backend
    is that of the innermost `use_backend`, or else the one that `BACKENDOPS_BACKEND` named when it
    was first needed, or else "cpu".
    """
    global _default_backend
    if name is not None:
        return _resolve_backend(name)
    backend = selected_backend.get() or _default_backend
    if backend is None:
        backend = _default_backend = _loaded_backends[load_default_backend()]
    return backend


@contextmanager
def use_backend(backend: str | Backend) -> Iterator[Backend]:
    """Make a backend the current one in this thread or task, for a `with` block.

    `backend` is a name, as for `get_backend`, or an instance. `with ... as` gives the instance.
    """
    instance = _resolve_backend(backend)
    token = selected_backend.set(instance)
    try:
        yield instance
    finally:
        selected_backend.reset(token)


def _resolve_backend(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a Backend, got {backend!r}")
    return _loaded_backends[load_first_available(backend)]


@defer_forks()
def _read_entry_points() -> "tuple[dict[str, list[EntryPoint]], list[str]]":
    """Return the entry points by backend name, and an error for each plugin that cannot be read.

    Distributions are read one by one, as `entry_points()` fails if any of them has a bad line.
    """
    from importlib import metadata  # slow to import

    entries_by_name: dict[str, list[EntryPoint]] = {}
    errors = []
    for distribution in metadata.distributions():
        text = ""
        try:
            text = distribution.read_text("entry_points.txt") or ""
            if ENTRY_POINT_GROUP not in text:
                continue
            for entry in distribution.entry_points.select(group=ENTRY_POINT_GROUP):
                entries = entries_by_name.setdefault(entry.name.lower(), [])
                if not entries or _get_project_name(entry) not in map(_get_project_name, entries):
                    entries.append(entry)  # a later copy on sys.path is shadowed
        except Exception as error:  # its type depends on the malformed line and on Python's version
            if ENTRY_POINT_GROUP in text:
                errors.append(f"{distribution.name} has an invalid entry point ({error})")
    return entries_by_name, errors


def _get_project_name(entry: "EntryPoint") -> str:
    """Return the normalized name of an entry point's distribution."""
    return re.sub(r"[-_.]+", "-", entry.dist.name if entry.dist else "").lower()


def load_first_available(preference: str) -> str:
    """Load the first available backend in a comma-separated list, and return its name."""
    names = [name for part in preference.lower().split(",") if (name := part.strip())]
    names = names or [DEFAULT_BACKEND_NAME]
    failures = []
    for name in names:
        try:
            if name not in _loaded_backends:
                _loaded_backends.setdefault(name, _load_backend(name))  # the first thread wins
            return name
        except BackendError as error:
            if len(names) == 1:
                raise
            failures.append(str(error))
    raise BackendError("none of the listed backends loads:\n" + "\n".join(failures))


@defer_forks()
def _load_backend(name: str) -> Backend:
    installed, errors = _read_entry_points()
    if name not in installed:
        known = ", ".join(sorted(installed)) or "none, as backendops itself is not installed"
        raise BackendError("; ".join([f"unknown backend {name!r}", f"installed: {known}", *errors]))
    entry, *duplicates = installed[name]
    if duplicates:
        providers = " and ".join(list_distributions(name))
        raise BackendError(f"backend {name!r} is registered by {providers}; uninstall one")
    try:
        import_lazily(entry.module)
        backend_class = entry.load()
        if not (isinstance(backend_class, type) and issubclass(backend_class, Backend)):
            raise BackendError(f"{entry.value} is not a subclass of backendops.Backend")
        if inspect.isabstract(backend_class):
            missing = ", ".join(sorted(backend_class.__abstractmethods__))
            raise BackendError(f"{entry.value} does not implement these hooks: {missing}")
        return backend_class()
    except (Exception, SystemExit) as error:
        prefix = "" if isinstance(error, BackendError) else f"{type(error).__name__}: "
        raise BackendError(f"backend {name!r} cannot load: {prefix}{error}") from error
