"""Runs checks in a child process, so that a crash or a device fault fails only one check."""

import faulthandler
import multiprocessing
import signal
import traceback
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from .. import registry
from ..backend import Backend
from ..errors import BackendError
from . import checks
from .check import Check, Result


def run_isolated(preference: str | None, selected: Iterable[Check]) -> Generator[Any, None, None]:
    """Yield the backend's name and class name, and then the `Result` of each check.

    `preference` is a comma-separated list of backend names, or None for the default. The backend
    is loaded only in the child process, which is restarted if it exits or its backend becomes
    unusable. A result's error is a RuntimeError that contains the child's traceback.
    """
    pending = deque(check.name for check in selected)
    header_sent = unusable = False
    while pending:
        with _spawn_child(preference, list(pending), unusable) as (child, messages):
            header = next(messages, None)
            if not isinstance(header, tuple):
                raise header or BackendError(f"loading the backend {_describe_exit(child)}")
            if not header_sent:
                yield header
            preference, header_sent, unusable = header[0], True, False
            for message in messages:
                result, unusable = message
                pending.popleft()
                yield result
            if pending and not unusable:
                yield Result(pending.popleft(), RuntimeError(f"this check {_describe_exit(child)}"))


@contextmanager
def _spawn_child(*arguments: Any) -> Iterator[tuple[BaseProcess, Iterator[Any]]]:
    """Start `_run_checks` in a child process. Yield the process and an iterator of its messages."""
    context = multiprocessing.get_context("spawn")  # a CUDA context is invalid after a fork
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_run_checks, args=(writer, *arguments))

    def receive_messages() -> Iterator[Any]:
        with suppress(EOFError):
            while True:
                yield reader.recv()
        child.join()

    with writer:
        child.start()
    try:
        yield child, receive_messages()
    finally:
        child.kill()
        child.join()
        reader.close()


def _describe_exit(child: BaseProcess) -> str:
    status = child.exitcode or 0
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"ended the process: {cause}"


def _run_checks(
    parent: Connection, preference: str | None, names: list[str], unusable: bool
) -> None:
    """The child's entry point. `unusable` is True if the previous child's backend became so."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent kills this process
    faulthandler.enable()  # print a traceback on a crash
    try:
        backend_name = (
            registry.load_first_available(preference)
            if preference
            else registry.load_default_backend()
        )
    except BackendError as error:
        parent.send(error)
        return
    backend = registry.get_backend(backend_name)
    parent.send((backend_name, f"{type(backend).__module__}.{type(backend).__qualname__}"))
    should_restart = not unusable or _is_usable(backend)
    checks_by_name = {check.name: check for check in checks(huge=True)}
    for name in names:
        result, unusable = checks_by_name[name].run(backend), False
        if result.error is not None:
            unusable = should_restart and not _is_usable(backend)
            result = Result(name, RuntimeError("".join(traceback.format_exception(result.error))))
        parent.send((result, unusable))
        if unusable:
            return


def _is_usable(backend: Backend) -> bool:
    """Run a trivial op. After a device fault, such as an illegal address, every CUDA call fails."""
    try:
        backend.to_numpy(backend.mul([2.0], [3.0]))
    except Exception:
        return False
    return True
